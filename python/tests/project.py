"""Sets the example blog up on the database at DATABASE_URL, as the user `blog`."""

import logging
import os
from contextlib import contextmanager
from io import StringIO
from unittest import TestCase
from urllib.parse import urlsplit

import django
from django.conf import settings
from django.core.cache import cache
from django.core.management import call_command
from django.db import connection, connections
from django.test import override_settings

from blog import settings as example
from lookaside.django import scope
from lookaside.django.cluster import clusters
from support import PATIENCE, Process, wait_until

URL = urlsplit(os.environ["DATABASE_URL"])
IS_POSTGRES = URL.scheme == "postgres"
# With no repeats, a value that is stored after its delete stays, and is noticed.
FOLLOW = ["--follow", URL.geturl(), "--state-dir=state", "--delete-again=off"]
NO_CACHE = {"default": {"BACKEND": "django.core.cache.backends.dummy.DummyCache"}}

if not IS_POSTGRES:
    import pymysql

    pymysql.install_as_MySQLdb()
DATABASE = {
    "ENGINE": "django.db.backends." + ("postgresql" if IS_POSTGRES else "mysql"),
    "HOST": URL.hostname,
    "PORT": URL.port,
    "NAME": URL.path[1:],
    "USER": "blog",
    "PASSWORD": URL.password,
    "CONN_MAX_AGE": None,
}
repeatable = "-c default_transaction_isolation=repeatable\\ read"
snapshots = {"options": repeatable} if IS_POSTGRES else {"isolation_level": "repeatable read"}
settings.configure(
    **{name: value for name, value in vars(example).items() if name.isupper()}
    | {
        "ALLOWED_HOSTS": ["*"],
        "CACHES": NO_CACHE,
        "DATABASES": {"default": DATABASE, "snapshots": {**DATABASE, "OPTIONS": snapshots}},
    }
)
django.setup()
logging.getLogger().addHandler(logging.NullHandler())
call_command("migrate", run_syncdb=True, verbosity=0)


def sql(statement, *parameters):
    with connection.cursor() as cursor:
        cursor.execute(statement, parameters or None)
        return cursor.fetchall() if cursor.description else None


if IS_POSTGRES:
    sql("ALTER TABLE blog_post REPLICA IDENTITY FULL")
    sql("ALTER TABLE blog_comment REPLICA IDENTITY FULL")


def templates(*flags):
    """What the command prints."""
    call_command("lookaside_templates", *flags, stdout=(output := StringIO()))
    return output.getvalue()


def caches_at(server, **options):
    patient = dict.fromkeys(["timeout", "lease_wait", "catch_up_timeout"], PATIENCE)
    default = {**example.CACHES["default"], "LOCATION": server.address}
    return {"default": {**default, "OPTIONS": patient | options}}


def await_following(server):
    """The templates' keys miss for a moment after a start."""
    wait_until(lambda: server.ask("catch_up") == "OK")
    wait_until(
        lambda: "VALUE" in server.ask("set tag:blog_post:0 0 0 0\r\n\r\nget tag:blog_post:0")
    )


@contextmanager
def request():
    """Stands in for a request, for the tests that call the cache themselves."""
    scope.begin_request()
    try:
        yield
    finally:
        scope.begin_again()


next_request = scope.begin_request


def closing(call):
    """For a thread, which would leave its connection open."""

    def run(*arguments):
        try:
            return call(*arguments)
        finally:
            connections.close_all()

    return run


class CacheTest(TestCase):
    """Each test has a post by Ada and one by Bob, and an empty cache that follows the database."""

    @classmethod
    def setUpClass(cls):
        cls.server = Process(cls.addClassCleanup, *cls.follow(), *templates().split())
        await_following(cls.server)

    @classmethod
    def follow(cls, suffix=""):
        """In PostgreSQL, each process needs a slot of its own."""
        slot = f"?slot={cls.__name__.lower()}{suffix}" if IS_POSTGRES else ""
        return [FOLLOW[0], FOLLOW[1] + slot, *FOLLOW[2:]]

    def setUp(self):
        from blog.models import Author, Post

        for table in ["blog_comment", "blog_post", "blog_author"]:
            sql(f"DELETE FROM {table}")
        self.ada, self.bob = (Author.objects.create(name=name) for name in ["Ada", "Bob"])
        self.post = Post.objects.create(author=self.ada, title="first")
        self.other = Post.objects.create(author=self.bob, title="other")
        self.assertEqual(self.server.ask("catch_up 60000\r\nflush_all").split(), ["OK", "OK"])
        self.addCleanup(clusters.clear)
        self.use(self.server)
        self.enterContext(request())

    def use(self, server, **options):
        clusters.clear()
        self.enterContext(override_settings(CACHES=caches_at(server, **options)))
        cache.has_key("loads_the_backend")

    def title(self):
        return type(self.post).objects.get(id=self.post.id).title

    def update_title(self, title):
        type(self.post).objects.filter(id=self.post.id).update(title=title)

    def retitle(self, title):
        """The next request then begins, which has not read the old title."""
        self.update_title(title)
        next_request()

    def is_title_cached(self, title):
        next_request()
        return cache.get_or_set("title", self.title) == cache.get("title") == title
