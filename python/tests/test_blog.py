"""Readers and writers race on the example blog, and then every cached value is checked.

ROUNDS and REQUESTS in the environment make the run longer.
"""

from project import NO_CACHE, CacheTest, await_following, closing, sql, templates

# isort: split
import os
import random
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

from django.core.cache import cache
from django.db import connection, connections, transaction
from django.test import Client, override_settings

from blog.models import Author, Comment, Post
from support import Process, at_once

KINDS = {
    "row": "/posts/{post}/title",
    "list": "/authors/{author}/titles",
    "count": "/posts/{post}/count",
    "join": "/posts/{post}/byline",
    "fragment": "/posts/{post}/comments",
    "page": "/posts/{post}/",
}
PROCESSES, THREADS, POSTS, AUTHORS = 2, 3, 6, 3
ROUNDS, REQUESTS = int(os.environ.get("ROUNDS", 2)), int(os.environ.get("REQUESTS", 30))
WRITE_SHARE = 0.05


class Visitor:
    def __init__(self, after_query=lambda: None):
        self.client, self.after_query, self.queries = Client(), after_query, 0

    def _count(self, execute, *arguments):
        self.queries += 1
        result = execute(*arguments)
        self.after_query()
        return result

    def get(self, kind, post):
        """The body, and whether it was a hit. A page can be rendered again with no query."""
        before = self.queries
        with connection.execute_wrapper(self._count):
            response = self.client.get(KINDS[kind].format(post=post.id, author=post.author_id))
        assert response.status_code == 200
        is_rendered = getattr(response.wsgi_request, "_cache_update_cache", False)
        return response.text, self.queries == before and not is_rendered


def change(post):
    """Outdates every kind of value that shows this post."""
    with transaction.atomic():
        comment = Comment.objects.create(post=post, text="")
        Post.objects.filter(id=post.id).update(title=f"comment {comment.id}")


def visit(seed, own, posts, last_kind):
    """One thread's requests. No other thread retitles its own post."""
    # The delay between a query and its fill lets writers in.
    dice, visitor, counts = random.Random(seed), Visitor(lambda: time.sleep(0.005)), Counter()
    for number in range(REQUESTS):
        text, post = f"{seed}.{number}", dice.choice(posts)
        if dice.random() >= WRITE_SHARE:
            kind = dice.choice(list(KINDS))
            counts[kind, "hits"] += visitor.get(kind, post)[1]
            counts[kind, "reads"] += 1
            continue
        counts["writes"] += 1
        if (choice := dice.random()) < 0.4:
            page = visitor.client.post(f"/posts/{own.id}/retitle", {"title": text}, follow=True)
            counts["unseen"] += f"<title>{text}<" not in page.text
        elif choice < 0.8:
            page = visitor.client.post(f"/posts/{post.id}/comment", {"text": text}, follow=True)
            counts["unseen"] += f"<p>{text}<" not in page.text
        else:
            # As another program would, behind Django's back.
            rename = "UPDATE blog_author SET name = %s WHERE id = %s"
            connection.ensure_connection()
            connection.connection.execute(rename, [text, post.author_id])
    # A later write would hide a stale fill, so the last read is one that a write overtakes.
    change(own)
    Visitor(lambda: at_once(1, closing(lambda _: change(own)))).get(last_kind, own)
    return counts


def work(number, process, posts):
    def run(thread):
        index = process * THREADS + thread
        return visit(f"{number}.{index}", posts[index], posts, list(KINDS)[index])

    return sum(at_once(THREADS, closing(run)), Counter())


def read_all(posts):
    visitor = Visitor()
    return {(kind, post.id): visitor.get(kind, post) for kind in KINDS for post in posts}


class BlogTest(CacheTest):
    def race(self, name, server, rounds=ROUNDS):
        sql("DELETE FROM blog_post")
        authors = [Author.objects.create(name="") for _ in range(AUTHORS)]
        posts = [Post.objects.create(author=authors[it % AUTHORS]) for it in range(POSTS)]
        cache.clear()
        read_all(posts)
        counts = Counter()
        for number in range(rounds):
            connections.close_all()
            with ProcessPoolExecutor(PROCESSES, get_context("fork")) as processes:
                runs = [processes.submit(work, number, it, posts) for it in range(PROCESSES)]
                counts += sum((run.result() for run in runs), Counter())
            server.ask("catch_up 60000")
            cached = read_all(posts)
            with override_settings(CACHES=NO_CACHE):
                for (kind, post), (body, _) in read_all(posts).items():
                    counts[kind, "stale"] += cached[kind, post][0] != body
        print(f"\n{name}: {counts['writes']} writes, {counts['unseen']} not seen by their writer")
        for kind in KINDS:
            hits, reads, stale = (counts[kind, it] for it in ["hits", "reads", "stale"])
            print(
                f"{kind:>9}: {stale} stale of {rounds * POSTS}; {hits / reads:.0%} of {reads} hit"
            )
        return counts, posts

    def check(self, name, server):
        counts, posts = self.race(name, server)
        self.assertEqual({kind: counts[kind, "stale"] for kind in KINDS}, dict.fromkeys(KINDS, 0))
        self.assertEqual(counts["unseen"], 0)
        # A cache that deleted everything would have no stale value either.
        Client().post(f"/posts/{posts[0].id}/comment", {"text": "last"})
        misses = [key for key, (_, is_hit) in read_all(posts).items() if not is_hit]
        self.assertEqual(misses, [(kind, posts[0].id) for kind in ["count", "fragment", "page"]])
        for kind in KINDS:
            self.assertGreater(counts[kind, "hits"], counts[kind, "reads"] / 4, kind)

    def test_directly(self):
        self.check("direct", self.server)

    def test_through_a_router(self):
        servers = [Process(self.addCleanup, is_memcached=it) for it in (False, True)]
        flags, config = self.follow("2"), templates("--toml")
        router = Process.router(self.addCleanup, servers, *flags, more_config=config)
        await_following(router)
        self.use(router)
        self.check("through a router, to lookaside and memcached", router)
        self.assertTrue(all(server.stat("get_hits") > 100 for server in servers))

    def test_the_check_fails_for_every_kind_without_invalidation(self):
        server = Process(self.addCleanup)
        self.use(server, assume_templates=True, read_own_writes=False)
        counts, _ = self.race("with no invalidation", server, rounds=1)
        self.assertEqual([kind for kind in KINDS if not counts[kind, "stale"]], [])
        self.assertGreater(counts["unseen"], 0)
