from project import CacheTest, await_following, closing, next_request, request, sql, templates

# isort: split
from unittest import mock

from django.core.cache import InvalidCacheKey, cache
from django.core.exceptions import ImproperlyConfigured
from django.db import connection
from django.db.models import Count

from blog.models import Author, Comment, Post
from lookaside.django import LookasideCache
from support import Process, at_once, in_child, wait_until


class BackendTest(CacheTest):
    def survivors(self, loaders, change):
        """The values that are still cached after the change."""
        for key, load in loaders.items():
            next_request()
            cache.get_or_set(key, load)
        self.assertEqual(cache.get_many(loaders).keys(), loaders.keys())
        change()
        next_request()
        return " ".join(key for key in loaders if key in cache)

    def test_a_change_removes_just_the_values_that_read_its_rows(self):
        post, other = self.post, self.other
        loaders = {
            "row": self.title,
            "rows": lambda: Post.objects.in_bulk([post.id, other.id]),
            "list": lambda: Post.objects.filter(author_id=self.ada.id),
            "all": Post.objects.count,
            "count": lambda: post.comment_set.count(),
            "join": lambda: Post.objects.select_related("author").get(id=post.id),
            "sum": lambda: Author.objects.annotate(Count("post__comment")),
            "raw": lambda: sql("SELECT name FROM blog_author"),
        }
        for change, expected in [
            (lambda: self.retitle("second"), "count raw"),
            (lambda: Post.objects.filter(id=other.id).update(title=""), "row list count join raw"),
            (lambda: Comment.objects.create(post=other), "row rows list all count join raw"),
            (lambda: Comment.objects.create(post=post), "row rows list all join raw"),
            (lambda: sql("UPDATE blog_author SET name = 'x'"), "row rows list all count"),
            (lambda: self.bob.post_set.update(author=self.ada), "row count join raw"),
        ]:
            self.assertEqual(self.survivors(loaders, change), expected)

    def test_a_change_between_the_query_and_the_fill_is_not_lost(self):
        def overtaken():
            title = self.title()
            at_once(1, closing(lambda _: self.retitle(title + "+")))
            return title

        self.assertEqual(cache.get_or_set("k", overtaken), "first")
        self.assertNotIn("k", cache)
        # The second round has a lease, since the first has shown that the key gets filled.
        for store in [cache.set, cache.set, cache.add]:
            next_request()
            self.assertIsNone(cache.get("k"))
            store("k", overtaken())
            self.assertNotIn("k", cache)

    def test_a_set_or_add_after_a_miss_gets_the_tags_of_the_queries_between(self):
        for number, store in enumerate([cache.set, cache.set, cache.add]):
            self.assertIsNone(cache.get("k"))
            store("k", title := self.title())
            self.assertEqual(cache.get("k"), title)
            self.retitle(str(number))
        cache.get_many(["a", "b"])
        cache.set_many({"a": self.title(), "b": 1})
        cache.set("state", "has no tags")
        self.assertEqual(len(cache.get_many(["a", "b", "state"])), 3)
        self.retitle("last")
        self.assertEqual(list(cache.get_many(["a", "b", "state"])), ["state"])

    def test_twenty_readers_make_one_load(self):
        def load():
            wait_until(lambda: len(started) == 20)
            loads.append(self.title())
            return loads[-1]

        def get_and_set():
            if (value := cache.get("herd:2")) is None:
                cache.set("herd:2", value := load())
            return value

        def read(call):
            with request():
                started.append(call)
                return call()

        cache.get("herd:1")
        cache.set("herd:1", "shows that such keys get filled")
        for call in [lambda: cache.get_or_set("k", load), get_and_set]:
            for title in ["missing", "outdated"]:
                started, loads = [], []
                self.retitle(title)
                titles = at_once(20, closing(lambda _, call=call: read(call)))
                self.assertEqual((titles, loads), ([title] * 20, [title]))

    def test_a_set_after_a_hit_is_an_update_despite_an_earlier_miss(self):
        self.assertIsNone(cache.get("runs"))
        self.retitle("second")
        at_once(1, lambda _: cache.set("runs", 1))
        cache.set("runs", cache.get("runs") + 1)
        self.assertEqual(cache.get("runs"), 2)

    def test_a_counter_gets_its_first_value_while_another_reader_has_the_lease(self):
        self.use(self.server, lease_wait=0)
        self.assertIn("LVALUE", self.server.ask("lease-get :1:visits"))
        self.assertEqual([cache.get_or_set("visits", 0), cache.incr("visits")], [0, 1])

    def test_a_key_that_nobody_fills_takes_no_lease(self):
        before = self.server.stat("leases_given")
        self.assertEqual(at_once(4, lambda _: cache.get("maintenance", False)), [False] * 4)
        self.assertEqual(self.server.stat("leases_given"), before)

    def test_in_doubt_neither_a_value_nor_the_value_around_it_is_cached(self):
        sql("CREATE OR REPLACE VIEW titles AS SELECT title FROM blog_post")
        for load, doubt in [
            (lambda: sql("SELECT * FROM titles"), "no template titles=tag:titles"),
            (lambda: sql("SELECT * FROM information_schema.schemata"), "are not known"),
            (lambda: sql("WITH a AS (SELECT 1) SELECT * FROM a"), "not understood"),
            (lambda: Post.objects.using("snapshots").count(), "the database 'snapshots'"),
        ]:
            next_request()
            with self.assertLogs("lookaside", "DEBUG") as logs:
                cache.get_or_set("outer", lambda load=load: cache.get_or_set("inner", load))
            self.assertIn(doubt, logs.output[-1])
            self.assertEqual(cache.get_many(["outer", "inner"]), {})

    def test_only_tags_that_a_template_deletes_are_used(self):
        flags = [
            "*_post=tag:{@table}",
            "blog_author(name)=tag:blog_author",
            "blog_author=:1:a:{id}",
        ]
        server = Process(
            self.addCleanup, *self.follow("2"), *(f"--invalidate={it}" for it in flags)
        )
        await_following(server)
        self.use(server)
        self.assertEqual(self.survivors({"row": self.title}, self.other.delete), "")
        cache.set("a:1", "a template deletes this, and no tag tells of that")
        cache.get_or_set("page", lambda: cache.get("a:1"))
        next_request()
        cache.get_or_set("authors", Author.objects.count)
        self.assertEqual(list(cache.get_many(["a:1", "page", "authors"])), ["a:1"])
        self.use(server, ignored_tables=["*_author"])
        self.assertEqual(
            self.survivors({"authors": Author.objects.count}, self.bob.delete), "authors"
        )

    def test_the_templates_of_another_database_do_not_count(self):
        flags = self.follow("3")
        flags[1] = f"blog={flags[1]}"
        server = Process(self.addCleanup, *flags, "--invalidate=blog:blog_post=tag:blog_post")
        await_following(server)
        self.use(server)
        self.assertEqual(self.survivors({"row": self.title}, self.other.delete), "")
        with mock.patch.dict(connection.settings_dict, NAME="test_app"):
            cache.get_or_set("row", self.title)
        self.assertNotIn("row", cache)

    def test_a_cache_that_follows_nothing_keeps_only_what_is_not_from_the_database(self):
        self.use(Process(self.addCleanup))
        cache.get_or_set("title", self.title)
        cache.get_or_set("sum", lambda: 1 + 1)
        self.assertEqual(cache.get_many(["title", "sum"]), {"sum": 2})

    def test_a_value_keeps_its_tags_through_incr_and_a_new_version(self):
        cache.get_or_set("count", Post.objects.count)
        self.assertEqual([cache.incr("count", 5), cache.incr_version("count")], [7, 2])
        self.assertEqual(cache.get("count", version=2), 7)
        self.other.delete()
        next_request()
        self.assertRaises(ValueError, cache.incr, "count", version=2)
        self.assertFalse(cache.touch("count", version=2))
        self.assertEqual([cache.add("count", it, version=2) for it in (1, 2)], [True, False])

    def test_values_come_back_as_they_were(self):
        values = [None, True, -1, 2**70, 1.5, "é\ud800", b"\n", {"a": [1]}, Post.objects.first()]
        cache.set_many(dict(enumerate(values)), timeout=40 * 24 * 3600)
        self.assertEqual([cache.get(key, "absent") for key in range(len(values))], values)
        self.assertEqual(cache.set_many({0: bytes(2 << 20), 1: ""}, timeout=0), [0])
        self.assertEqual(cache.get_many([0, 1]), {})
        self.server.ask("set :1:k 1 0 9\r\nno pickle")
        self.assertEqual([cache.get_or_set("k", it) for it in ("new", "unused")], ["new", "new"])

    def test_a_forked_child_shares_no_connection(self):
        def work(name):
            return all(cache.get_or_set(f"{name}:{it}", it) == it for it in [*range(30)] * 2)

        children = [in_child(lambda name=name: work(name)) for name in "ab"]
        self.assertTrue(all([work("parent"), *(has_passed() for has_passed in children)]))

    def test_bad_settings_and_keys_are_refused_by_name(self):
        for location, options, cause in [
            (["a:1", "b:1"], {}, "their router"),
            ("a:1;b:1", {}, "their router"),
            ("redis://a", {}, "HOST:PORT"),
            ("a:1", {"use_pooling": True}, "'use_pooling', but lookaside takes timeout"),
            ("a:1", {"ignored_tables": "a"}, "a list of names"),
            ("a:1", {"timeout": 0}, "above 0"),
        ]:
            with self.assertRaisesRegex(ImproperlyConfigured, cause):
                LookasideCache(location, {"OPTIONS": options})
        for key in ["a b", "é" * 130]:
            self.assertRaises(InvalidCacheKey, cache.get, key)

    def test_the_command_prints_the_templates_of_each_model(self):
        keys = ["tag:blog_post", "tag:blog_post:{id}", "tag:blog_post:author_id:{author_id}"]
        self.assertEqual(templates().split()[-3:], [f"--invalidate=blog_post={it}" for it in keys])
        last = templates("--toml", "--no-foreign-keys").splitlines()[-1]
        self.assertEqual(last, 'blog_post = ["tag:blog_post", "tag:blog_post:{id}"]')
