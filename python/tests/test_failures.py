from project import CacheTest, await_following, sql, templates

# isort: split
from tempfile import NamedTemporaryFile

from django.contrib.sessions.backends.cache import SessionStore
from django.core.cache import cache
from django.test import Client

from lookaside import Refused, Unavailable
from support import Process, wait_until


class FailureTest(CacheTest):
    def test_the_site_works_while_the_cache_is_down_and_caches_again_afterwards(self):
        flags = [*self.follow("2"), *templates().split()]
        server, url = Process(self.addCleanup, *flags), f"/posts/{self.post.id}/"
        self.use(server)
        Client().get(url)
        server.kill()
        self.assertIn(
            "second", Client().post(url + "retitle", {"title": "second"}, follow=True).text
        )
        self.assertEqual(cache.set_many({"k": 1}), ["k"])
        self.assertFalse(
            cache.get("k") or cache.add("k", 1) or cache.touch("k") or cache.delete("k")
        )
        self.assertRaises(ValueError, cache.incr, "k")
        server.start(*flags)
        wait_until(lambda: self.is_title_cached("second"))

    def test_a_new_session_fails_at_once_while_the_cache_is_down_and_one_line_is_logged(self):
        self.use(server := Process(self.addCleanup))
        server.kill()
        with self.assertLogs() as logs:
            for _ in range(3):
                self.assertRaises(Unavailable, SessionStore().create)
        self.assertEqual([(it.name, it.exc_info) for it in logs.records], [("lookaside", None)])

    def test_counters_and_locks_work_at_once_after_a_restart_has_closed_the_idle_connections(self):
        self.use(server := Process(self.addCleanup))
        for call, result in [(cache.incr, 7), (cache.add, False)]:
            with self.subTest(call.__name__):
                cache.set("k", 0)
                server.kill()
                server.start()
                server.ask("set :1:k 2 0 1\r\n5")
                self.assertEqual(call("k", 2), result)

    def test_a_router_that_refuses_to_clear_is_told_of_its_flag(self):
        config = self.enterContext(NamedTemporaryFile("w", suffix=".toml"))
        print(f"pool.default.servers = ['{self.server.address}']", file=config, flush=True)
        self.use(Process(self.addCleanup, "--config", config.name, "--async-dir=spools"))
        self.assertRaisesRegex(Refused, "--enable-flush-cmd", cache.clear)

    def test_changes_that_a_frozen_cache_missed_are_made_before_it_is_read_again(self):
        self.use(self.server, timeout=0.2)
        wait_until(lambda: not cache.set_many({"a": "old", "b": "old", "kept": "old"}))
        self.server.freeze()
        try:
            self.assertIsNone(cache.get("kept"))
            cache.set("a", "new")
            cache.delete("b")
        finally:
            self.server.thaw()
        wait_until(lambda: "kept" in cache)
        self.assertNotIn("old", cache.get_many(["a", "b"]).values())

    def test_a_writer_does_not_read_its_old_value_while_the_log_is_stuck(self):
        self.use(self.server, catch_up_timeout=0.3)
        wait_until(lambda: self.is_title_cached("first"))
        cache.set("state", 1)
        sql("ALTER ROLE cache NOLOGIN")
        try:
            sql("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'cache'")
            wait_until(lambda: self.server.stat("pipeline_connected") == 0)
            self.retitle("second")
            self.assertIn("first", self.server.ask("get :1:title"))
            self.assertEqual(
                [cache.get_or_set("title", self.title), cache.get("state")], ["second", 1]
            )
        finally:
            sql("ALTER ROLE cache LOGIN")
        wait_until(lambda: self.is_title_cached("second"))

    def test_nothing_from_the_database_is_served_or_stored_while_the_cache_lags(self):
        flags = [*self.follow("3"), *templates().split(), "--max-lag=2s"]
        server = Process(self.addCleanup, *flags)
        await_following(server)
        self.use(server, read_own_writes=False)
        wait_until(lambda: self.is_title_cached("first"))
        sql("ALTER ROLE cache NOLOGIN")
        try:
            sql("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'cache'")
            wait_until(lambda: "title" not in cache)
            for title in ["second", "third"]:
                self.retitle(title)
                self.assertEqual(cache.get_or_set("title", self.title), title)
            self.assertNotIn("third", server.ask("get :1:title"))
        finally:
            sql("ALTER ROLE cache LOGIN")
        wait_until(lambda: self.is_title_cached("third"))
