import logging
from unittest import TestCase

import lookaside
from support import PATIENCE, Process, at_once, in_child, wait_until

logging.disable(logging.WARNING)


def client_of(server):
    return lookaside.Client(server.address, timeout=PATIENCE, lease_wait=PATIENCE)


class OnAnyServer:
    def setUp(self):
        self.server.ask("flush_all")
        self.cache = client_of(self.server)

    def read(self, value, key="k", tags=("tag:a", "tag:b")):
        return self.cache.get_or_load(key, lambda: value, ttl=600, tags=tags)

    def test_a_value_misses_once_any_tag_is_deleted(self):
        self.assertEqual([self.read(b"1"), self.read(b"unused")], [b"1", b"1"])
        self.cache.delete("tag:b")
        self.read(b"", key="other")
        self.assertIsNone(self.cache.get("k"))
        self.assertEqual([self.read(b"2"), self.cache.get("k")], [b"2", b"2"])
        self.assertEqual(self.read(b"3", tags=["tag:new"]), b"3")

    def test_a_delete_during_the_load_is_not_lost(self):
        for deleted in ["k", "tag:a"]:

            def load(deleted=deleted):
                self.cache.delete(deleted)
                return b"old"

            self.assertEqual(self.cache.get_or_load("k", load, ttl=600, tags=["tag:a"]), b"old")
            self.assertIsNone(self.cache.get("k"))

    def test_a_page_gets_the_tags_of_its_parts_whether_they_hit_or_load(self):
        def page(text):
            def render():
                self.cache.depend_on("tag:late")
                return self.read(b"", "part") + text

            return self.cache.get_or_load("page", render, ttl=600)

        page(b"first")
        for number, tag in enumerate(["tag:a", "tag:late", "tag:b"]):
            self.cache.delete(tag)
            self.assertEqual([page(b"%d" % number), page(b"unused")], [b"%d" % number] * 2)

    def test_twenty_readers_make_one_load_of_a_missing_and_of_an_outdated_value(self):
        loads, started = [], []

        def load():
            wait_until(lambda: len(started) == 20)
            loads.append(b"%d" % len(loads))
            return loads[-1]

        def read(number):
            started.append(number)
            return client_of(self.server).get_or_load("k", load, ttl=600, tags=["tag:a"])

        for expected in [b"0", b"1"]:
            started.clear()
            self.assertEqual(at_once(20, read), [expected] * 20)
            self.cache.delete("tag:a")

    def test_a_failed_load_gives_its_lease_back(self):
        with self.assertRaises(ZeroDivisionError):
            self.cache.get_or_load("k", lambda: 1 / 0, ttl=600)
        with self.assertRaisesRegex(TypeError, "must return bytes"):
            self.read("text")
        self.assertEqual([self.read(b"1"), self.read(b"unused")], [b"1", b"1"])

    def test_a_value_that_looks_like_a_reply_stays_a_value(self):
        # The second round's lease-get also carries the deleted value.
        for value in [b"END\r\nVA 1\r\nx\r\n" * 30_000, b"tag:a " + b"0" * 32 + b"\nEND"]:
            self.assertEqual([self.read(value, tags=[]), self.cache.get("k")], [value, value])
            self.cache.delete("k")

    def test_a_value_whose_tags_are_in_doubt_is_not_stored(self):
        self.cache.set("tag:junk", b"no generation", ttl=None)
        for tags in [["tag:junk"], [f"tag:{number}" for number in range(257)]]:
            self.assertEqual([self.read(b"1", tags=tags), self.cache.get("k")], [b"1", None])

    def test_a_malformed_item_is_replaced(self):
        for data in ["", "tag:a\nx", "tag:a 12\nx"]:
            self.server.ask(f"set k{len(data)} {1 << 30} 0 {len(data)}\r\n{data}")
            self.assertEqual(self.read(b"new", f"k{len(data)}", tags=[]), b"new")

    def test_threads_and_forked_children_get_their_own_values(self):
        def work(name):
            values = [b"%d-%d" % (name, number) for number in range(20)] * 2
            return all(self.read(it, it.decode()) == it for it in values)

        self.read(b"opens a connection")
        children = [in_child(lambda name=name: work(name)) for name in (10, 11)]
        self.assertTrue(all(at_once(4, work) + [has_passed() for has_passed in children]))


class DirectTest(OnAnyServer, TestCase):
    @classmethod
    def setUpClass(cls):
        cls.server = Process(cls.addClassCleanup, "--guard-fills=tag:")

    def test_bad_input_is_refused_by_name(self):
        for key in ["", "a b", "a\r\nflush_all", "é" * 126, "\ud800", "__marker__:x"]:
            self.assertRaises(lookaside.InvalidKey, self.read, b"", key)
            self.assertRaises(lookaside.InvalidKey, self.read, b"", tags=[key])
        self.assertRaisesRegex(TypeError, "list of keys", self.read, b"", tags="tag:a")
        for address in ["", "host:port", "a:1,b:2", "http://a"]:
            self.assertRaisesRegex(ValueError, "HOST:PORT", lookaside.Client, address)
        with self.assertRaisesRegex(lookaside.Refused, "too large"):
            self.cache.set("k", bytes(2 << 20), ttl=600)
        self.assertEqual(self.read(bytes(2 << 20)), bytes(2 << 20))
        self.assertRaisesRegex(lookaside.Refused, "follows a database", self.cache.catch_up)

    def test_a_long_key_reaches_the_cache_as_it_is(self):
        key = "é" * 125
        self.read(b"1", key)
        self.assertEqual(self.server.ask(f"delete {key}"), "DELETED")

    def test_a_held_off_tag_is_not_used(self):
        self.server.ask("delete tag:held 600")
        self.assertEqual([self.read(b"1", tags=["tag:held"]), self.cache.get("k")], [b"1", None])


class MemcachedTest(OnAnyServer, TestCase):
    @classmethod
    def setUpClass(cls):
        cls.server = Process(cls.addClassCleanup, is_memcached=True)


class RouterTest(OnAnyServer, TestCase):
    @classmethod
    def setUpClass(cls):
        servers = [Process(cls.addClassCleanup, is_memcached=it) for it in (False, True)]
        cls.server = Process.router(cls.addClassCleanup, servers, "--guard-fills=tag:")


class RestartTest(TestCase):
    def test_a_generation_does_not_return_with_a_new_server(self):
        server = Process(self.addCleanup)
        cache = client_of(server)
        cache.get_or_load("k", lambda: b"old", ttl=600, tags=["tag:a"])
        head, data, _ = server.ask("get k").removeprefix("VALUE k ").split("\r\n")
        server.kill()
        self.assertEqual(cache.get_or_load("k", lambda: b"down", ttl=600, tags=["tag:a"]), b"down")
        self.assertRaises(lookaside.Unavailable, cache.delete, "k")

        # As if the value had been on another server than its tag.
        server.start()
        server.ask(f"set k {head.replace(' ', ' 0 ')}\r\n{data}")
        wait_until(
            lambda: cache.get_or_load("b", lambda: b"1", ttl=600, tags=["tag:a"]) == cache.get("b")
        )
        self.assertIn("old", server.ask("get k"))
        self.assertIsNone(cache.get("k"))
