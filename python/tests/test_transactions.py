from project import IS_POSTGRES, CacheTest, closing, next_request, sql

# isort: split
from contextlib import suppress
from unittest import skipUnless

from django.core.cache import cache
from django.db import connections, transaction

from blog.models import Post
from support import at_once


def seen_by_others(key):
    return at_once(1, lambda _: cache.get(key))[0]


class TransactionTest(CacheTest):
    def cached_title(self):
        return cache.get_or_set("title", self.title)

    def test_a_writer_reads_its_own_commit_however_it_commits(self):
        def in_atomic(title):
            with transaction.atomic():
                transaction.on_commit(lambda: self.assertEqual(self.cached_title(), title))
                self.retitle(title)

        def by_hand(title):
            transaction.set_autocommit(False)
            self.retitle(title)
            transaction.commit()
            transaction.set_autocommit(True)

        def in_sql(title):
            sql("BEGIN")
            self.retitle(title)
            sql("COMMIT")

        for write in [self.retitle, in_atomic, by_hand, in_sql]:
            before = self.server.stat("cmd_catch_up")
            for number in range(5):
                self.cached_title()
                write(title := f"{write.__name__} {number}")
                self.assertEqual(self.cached_title(), title)
            self.assertEqual(self.server.stat("cmd_catch_up") - before, 5)

    def test_a_transaction_that_only_reads_uses_the_cache(self):
        before = self.server.stat("cmd_catch_up")
        with transaction.atomic(), transaction.atomic():
            self.cached_title()
        self.assertEqual(seen_by_others("title"), "first")
        self.assertEqual(self.server.stat("cmd_catch_up"), before)

    def test_uncommitted_rows_are_read_by_their_writer_and_never_cached(self):
        self.cached_title()
        with suppress(InterruptedError), transaction.atomic():
            self.retitle("uncommitted")
            self.assertEqual(self.cached_title(), "uncommitted")
            cache.get_or_set("loaded", self.title)
            cache.get("filled")
            cache.set("filled", self.title())
            cache.set("set", self.title())
            self.assertEqual(cache.get("set"), "uncommitted")
            keys = ["title", "loaded", "filled", "set"]
            self.assertEqual([seen_by_others(key) for key in keys], ["first", None, None, None])
            raise InterruptedError
        self.assertEqual(cache.get_many(keys), {"title": "first"})

    def test_a_set_waits_for_the_commit_but_a_lock_does_not(self):
        cache.set_many({"undone": "old", "deleted": "old"})
        with transaction.atomic():
            self.retitle("second")
            cache.set("earlier", 1)
            with suppress(InterruptedError), transaction.atomic():
                with transaction.atomic():
                    cache.set("undone", "new")
                raise InterruptedError
            cache.set_many({"kept": 1, "deleted": 1, "counter": 1})
            self.assertTrue(cache.delete("deleted") and cache.add("lock", 1))
            self.assertEqual(cache.incr("counter"), 2)
            self.assertEqual([seen_by_others("lock"), seen_by_others("kept")], [1, None])
        found = cache.get_many(["undone", "deleted", "earlier", "kept", "counter"])
        self.assertEqual(found, {"earlier": 1, "kept": 1, "counter": 2})

    def test_a_read_from_an_old_snapshot_is_not_cached(self):
        self.use(self.server, databases=["default", "snapshots"])
        self.addCleanup(connections["snapshots"].close)
        titles = Post.objects.using("snapshots").filter(id=self.post.id).values_list("title")
        with transaction.atomic("snapshots"):
            titles.get()
            at_once(1, closing(lambda _: self.retitle("second")))
            self.assertEqual(cache.get_or_set("title", titles.get), ("first",))
        self.assertNotIn("title", cache)
        next_request()
        cache.get_or_set("title", titles.get)
        self.assertEqual(cache.get("title"), ("second",))

    def test_nothing_is_cached_from_a_connection_whose_session_was_changed(self):
        self.addCleanup(connections["default"].close)
        sql("SET SESSION TRANSACTION ISOLATION LEVEL READ UNCOMMITTED")
        self.cached_title()
        self.assertNotIn("title", cache)
        connections["default"].close()
        next_request()
        self.cached_title()
        self.assertIn("title", cache)

    @skipUnless(IS_POSTGRES, "only PostgreSQL has a search path")
    def test_a_function_can_change_the_search_path_too(self):
        self.addCleanup(connections["default"].close)
        sql("SELECT set_config('search_path', 'tenant, public', false)")
        self.cached_title()
        self.assertNotIn("title", cache)
