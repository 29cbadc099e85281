"""What counts as made from the database, and what as a lock or a counter."""

from project import CacheTest, closing, next_request, sql

# isort: split
from contextlib import suppress
from functools import wraps

from django.contrib.sessions.backends.cache import SessionStore
from django.core.cache import cache
from django.db import transaction

from blog.models import Comment, Post
from lookaside.django import job, scope
from support import at_once


def read_in_doubt():
    sql("SELECT * FROM information_schema.schemata")


class OriginTest(CacheTest):
    def read(self):
        return Post.objects.get(id=self.post.id)

    def test_a_value_that_was_read_before_its_miss_is_cached_until_its_row_changes(self):
        def evaluated():
            bool(posts := Post.objects.filter(id=self.post.id).values_list("title"))
            return posts

        def derived(key, derive):
            cache.get("source")
            cache.set("source", title := self.title())
            cache.get(key)
            cache.set(key, derive(title))

        def partly_read(key):
            post = self.read()
            cache.get_or_set(key, lambda: (post.title, post.author.name))

        def set_again(key):
            cache.get_or_set(key, self.title)
            next_request()
            cache.set(key, cache.get(key))

        def set_twice(key):
            cache.get(key)
            cache.set(key, title := self.title())
            cache.set(key, title.upper())

        for name, store in {
            "evaluated": lambda key: cache.get_or_set(key, evaluated()),
            "instance": lambda key: cache.get_or_set(key, self.read()),
            "set": lambda key: cache.set(key, {"posts": [self.read()]}),
            "add": lambda key: cache.add(key, evaluated()),
            "text": lambda key: derived(key, str.upper),
            "number": lambda key: derived(key, len),
            "has_key": lambda key: cache.has_key(key) or cache.set(key, self.title()),
            "partly": partly_read,
            "again": set_again,
            "twice": set_twice,
        }.items():
            with self.subTest(name):
                store(name)
                self.assertIn(name, cache)
                self.retitle(name)
                self.assertNotIn(name, cache)

    def test_a_set_is_a_fill_even_after_more_misses_than_are_remembered(self):
        keys = [f"title:{number}" for number in range(10_001)]
        self.assertEqual(cache.get_many(keys), {})
        cache.set(keys[0], self.title())
        self.assertEqual(cache.get(keys[0]), "first")
        self.retitle("second")
        self.assertNotIn(keys[0], cache)

    def test_a_set_replaces_a_value_that_was_filled_since_its_miss(self):
        for key in ["k:1", "k:2"]:
            cache.get(key)
            cache.get_or_set(key, self.title)
            cache.set(key, "edited")
            self.assertEqual(cache.get(key), "edited")

    def test_a_row_that_was_changed_or_read_by_another_request_is_not_stored(self):
        post = self.read()
        self.update_title("second")
        cache.set_many({"changed": "old", "foreign": "old"})
        cache.set("changed", post)
        next_request()
        Post.objects.get(id=self.other.id)
        cache.set("foreign", post)
        self.assertEqual(cache.get_many(["changed", "foreign"]), {})

    def test_a_row_that_is_rolled_back_is_seen_only_by_its_writer(self):
        post = self.read()
        with suppress(InterruptedError), transaction.atomic():
            post.title = "uncommitted"
            post.save()
            cache.set("post", post)
            cache.get_or_set("title", lambda: post.title)
            self.assertEqual(cache.get("post").title, "uncommitted")
            self.update_title("later")
            self.assertNotIn("post", cache)
            raise InterruptedError
        self.assertEqual(cache.get_many(["post", "title"]), {})

    def test_a_loader_that_uses_only_its_key_does_not_depend_on_earlier_reads(self):
        for pk in [self.post.id, self.other.id]:
            cache.get_or_set(f"post:{pk}", lambda pk=pk: Post.objects.get(id=pk))
        self.retitle("second")
        self.assertIn(f"post:{self.other.id}", cache)

    def test_a_variable_that_is_in_the_key_by_chance_is_not_trusted(self):
        def fill(number, length):
            key = f"length:{number}"
            cache.get_or_set(key, lambda: Comment.objects.filter(id=length).count() + length)

        # The first match, and any after a mismatch.
        for title, number in [("a", 1), ("abc", 2), ("abcd", 4)]:
            self.retitle(title)
            next_request()
            fill(number, len(self.read().title))
            self.assertIn(f"length:{number}", cache)
            self.retitle("changed")
            self.assertNotIn(f"length:{number}", cache)

    def test_a_lock_has_one_holder_whatever_was_read(self):
        # Such keys then take leases, whose readers delete what is outdated.
        cache.get("lock:0")
        cache.set("lock:0", "filled")
        for key, read in [("lock:1", self.title), ("lock:2", read_in_doubt)]:
            taken = []
            for holder in "AB":
                cache.get(key)
                read()
                taken.append(cache.add(key, holder))
                self.retitle(key + holder)
            self.assertEqual(taken, [True, False])
            self.assertTrue(cache.delete(key) and cache.add(key, "C"))

    def test_touch_renews_a_lock_whatever_was_read(self):
        for key, read in [("lock:1", self.title), ("lock:2", read_in_doubt)]:
            cache.get(key)
            read()
            cache.add(key, "A", 600)
            self.retitle(key)
            self.assertTrue(cache.touch(key, None))
            self.assertEqual(self.server.ask(f"mg :1:{key} t"), "HD t-1")

    def test_touch_does_not_save_a_value_that_its_transaction_has_replaced(self):
        cache.set("post", "old")
        with transaction.atomic():
            self.update_title("second")
            cache.set("post", self.read())
            self.update_title("third")
            cache.touch("post")
        self.assertNotIn("post", cache)

    def test_a_loader_depends_on_a_variable_that_only_seems_to_be_harmless(self):
        def in_wrapper():
            title = self.title()
            wrapper = wraps(read_in_doubt)(lambda: title)
            cache.get_or_set("v1.5:k", lambda: wrapper())

        def in_version():
            length = len(self.title())
            cache.get_or_set("v1.5:k", lambda: length + Comment.objects.count())

        for store, title in [(in_wrapper, "fifth"), (in_version, "second")]:
            with self.subTest(store.__name__):
                store()
                self.assertIn("v1.5:k", cache)
                self.retitle(title)
                self.assertIsNone(cache.get("v1.5:k"))
            cache.delete("v1.5:k")

    def test_a_counter_counts_across_writes_and_earlier_reads(self):
        for number in range(4):
            self.title()
            self.assertEqual(cache.get("started", 0), number)
            Comment.objects.create(post=self.post)
            cache.set("started", number + 1)
            self.retitle(str(number))
        for number in range(4):
            self.assertEqual(cache.get("bare") or 0, number)
            Comment.objects.create(post=self.post)
            cache.set("bare", number + 1)

    def test_incr_finds_the_number_that_was_just_stored(self):
        for store in [cache.add, cache.set, cache.get_or_set]:
            for read in [self.title, read_in_doubt]:
                key = f"{store.__name__}:{read.__name__}"
                read()
                cache.get(key)
                self.update_title(key)
                store(key, 0)
                self.assertEqual(cache.incr(key), 1)
                self.retitle("again")
                self.assertEqual([cache.incr(key), cache.get(key)], [2, 2])
        cache.get("count")
        read_in_doubt()
        cache.set("count", 5)
        self.assertEqual([cache.incr("count"), cache.get("count")], [6, None])

    def test_sessions_and_plain_keys_are_stored_whatever_was_read(self):
        self.use(self.server, plain_keys=["sent:*"])
        cache.get("sent:1")
        read_in_doubt()
        cache.set("sent:1", True)
        session = SessionStore()
        session["post"] = self.read()
        session.save()
        self.retitle("second")
        self.assertEqual(SessionStore(session.session_key)["post"].title, "first")
        self.assertTrue(cache.get("sent:1"))

    def test_a_worker_caches_again_in_each_job(self):
        def work(_):
            for title in "ab":
                self.update_title(title)
                with job():
                    cache.get_or_set("title", self.title)
                    self.assertEqual(cache.get("title"), title)
            return scope.current().is_request

        self.assertEqual(at_once(1, closing(work)), [False])
