"""Pages and fragments, through Django's real WSGI and ASGI handlers."""

from project import CacheTest, caches_at, closing

# isort: split
import asyncio
import json
import subprocess
import sys

from django.conf import settings
from django.contrib.messages import get_messages, info
from django.core.cache import cache
from django.core.handlers.asgi import ASGIHandler
from django.db import connections
from django.http import HttpResponse
from django.middleware.csrf import get_token
from django.template import engines
from django.template.response import TemplateResponse
from django.test import Client, override_settings
from django.urls import path
from django.views.decorators import cache as stock

from blog.models import Post
from lookaside.django import cache_page
from support import at_once, wait_until

# One entry for each time that a view has made its value, and not found it cached.
loads = []
# A load waits until that is true.
gate = [lambda: True]


def loaded(title):
    wait_until(gate[0])
    loads.append(title)
    return title


def template(text):
    return engines["django"].from_string("{% load cache %}" + text)


def plain(request, pk):
    return HttpResponse(loaded(Post.objects.get(pk=pk).title))


def lazy(request, pk):
    context = {"title": lambda: loaded(Post.objects.get(pk=pk).title)}
    return TemplateResponse(request, template("{{ title }}"), context)


def render_fragment(post):
    """The post was read before the fragment's miss."""
    text = "{% cache 600 title pk %}{{ title }}{% endcache %}"
    return HttpResponse(template(text).render({"pk": post.pk, "title": lambda: loaded(post.title)}))


def fragment(request, pk):
    return render_fragment(Post.objects.get(pk=pk))


async def async_plain(request, pk):
    loads.append(title := (await Post.objects.aget(pk=pk)).title)
    return HttpResponse(title)


async def async_fragment(request, pk):
    (post,) = await asyncio.gather(Post.objects.aget(pk=pk))
    return render_fragment(post)


async def async_get_or_set(request, pk):
    title = await cache.aget_or_set(f"a{pk}", lambda: loaded(Post.objects.get(pk=pk).title))
    return HttpResponse(title)


async def async_get_and_set(request, pk):
    if (title := await cache.aget(f"b{pk}")) is None:
        loads.append(title := (await Post.objects.aget(pk=pk)).title)
        await cache.aset(f"b{pk}", title)
    return HttpResponse(title)


def greeting(request):
    if "name" in request.GET:
        request.session["name"] = request.GET["name"]
    return HttpResponse(loaded(request.session.get("name", "stranger")))


def notices(request):
    if "add" in request.GET:
        info(request, "saved")
        return HttpResponse()
    text = "{% if messages %}{% for it in messages %}{{ it }}{% endfor %}{% endif %}"
    return HttpResponse(template(text).render({"messages": get_messages(request)}))


VIEWS = {
    "page": cache_page(600)(plain),
    "lazy_page": cache_page(600)(lazy),
    "stock_page": stock.cache_page(600)(plain),
    "fragment": fragment,
    "async_page": cache_page(600)(async_plain),
    "async_stock_page": stock.cache_page(600)(async_plain),
    "async_fragment": async_fragment,
    "async_get_or_set": async_get_or_set,
    "async_get_and_set": async_get_and_set,
}
urlpatterns = [path(f"{name}/<int:pk>", view) for name, view in (VIEWS | {"plain": plain}).items()]
urlpatterns += [
    path("greeting", cache_page(600)(greeting)),
    path("notices", cache_page(600)(notices)),
    path("form", cache_page(600)(lambda request: HttpResponse(get_token(request)))),
]


async def asgi_get(url):
    messages, body = asyncio.Queue(), []
    messages.put_nowait({"type": "http.request"})

    async def send(message):
        body.append(message.get("body", b""))

    scope = {"type": "http", "method": "GET", "path": url, "headers": [(b"host", b"testserver")]}
    await ASGIHandler()(scope, messages.get, send)
    return b"".join(body).decode()


def wsgi_get(url):
    return Client().get(url).text


class RequestTest(CacheTest):
    def setUp(self):
        super().setUp()
        self.enterContext(override_settings(ROOT_URLCONF=__name__))
        # Under ASGI each request has a thread, whose connection must end with it.
        connections.settings["default"]["CONN_MAX_AGE"] = 0
        gate[0] = lambda: True

    def check(self, get, names):
        """In another thread, where no request is under way."""
        for name in names:
            loads.clear()
            cache.clear()
            for title in ["a", "b"]:
                self.retitle(title)
                self.other.save()
                urls = [f"/{name}/{self.post.pk}"] * 2
                bodies = at_once(1, closing(lambda _, urls=urls: [get(url) for url in urls]))
                self.assertEqual(bodies, [[title, title]], name)
            self.assertEqual(loads, ["a", "b"], name)

    def test_under_wsgi_each_kind_of_view_is_cached_until_its_row_changes(self):
        self.check(wsgi_get, VIEWS)

    def test_under_asgi_each_kind_of_view_is_cached_until_its_row_changes(self):
        self.check(lambda url: asyncio.run(asgi_get(url)), VIEWS)

    def test_the_middleware_for_a_whole_site_works_too(self):
        names = ["UpdateCacheMiddleware", "FetchFromCacheMiddleware"]
        with override_settings(MIDDLEWARE=[f"django.middleware.cache.{it}" for it in names]):
            self.check(wsgi_get, ["plain"])
            self.check(lambda url: asyncio.run(asgi_get(url)), ["plain"])

    def test_concurrent_requests_render_a_page_once_and_keep_their_tags_apart(self):
        async def herd():
            urls = [f"/page/{post.pk}" for post in (self.post, self.other)]
            return await asyncio.gather(*map(asgi_get, urls * 10))

        for title, expected in [("a", ["a", "other"]), ("b", ["b"])]:
            self.retitle(title)
            loads.clear()
            before = self.server.stat("cmd_get")
            gate[0] = lambda before=before: self.server.stat("cmd_get") > before + 100
            self.assertEqual(at_once(1, lambda _: asyncio.run(herd())), [[title, "other"] * 10])
            self.assertEqual(sorted(loads), expected)

    def test_a_browser_is_told_not_to_keep_the_page(self):
        for _ in ["miss", "hit"]:
            headers = Client().get(f"/lazy_page/{self.post.pk}").headers
            self.assertEqual(
                (headers["Cache-Control"], headers.get("Expires")), ("max-age=0", None)
            )

    @override_settings(
        MIDDLEWARE=[
            "django.contrib.sessions.middleware.SessionMiddleware",
            "django.middleware.csrf.CsrfViewMiddleware",
        ],
        SESSION_ENGINE="django.contrib.sessions.backends.cache",
    )
    def test_a_page_of_one_visitor_is_not_served_to_another(self):
        visitors = {name: Client() for name in ["Ada", "Bob", "stranger"]}
        for name in ["Ada", "Bob"]:
            visitors[name].get("/greeting", {"name": name})
        loads.clear()
        for name, visitor in [*visitors.items()] * 2:
            self.assertEqual(visitor.get("/greeting").text, name)
        self.assertEqual(loads, list(visitors))
        self.assertNotEqual(Client().get("/form").text, Client().get("/form").text)

    @override_settings(
        MIDDLEWARE=[
            "django.contrib.sessions.middleware.SessionMiddleware",
            "django.contrib.messages.middleware.MessageMiddleware",
        ],
        SESSION_ENGINE="django.contrib.sessions.backends.cache",
    )
    def test_a_message_is_shown_once_and_only_to_its_visitor(self):
        for storage in ["fallback.FallbackStorage", "session.SessionStorage"]:
            name = "django.contrib.messages.storage." + storage
            with self.subTest(storage), override_settings(MESSAGE_STORAGE=name):
                cache.clear()
                for visitor in [Client(), Client()]:
                    self.assertEqual(visitor.get("/notices").text, "")
                    visitor.get("/notices?add")
                    pages = [it.get("/notices").text for it in [Client(), visitor, visitor]]
                    self.assertEqual(pages, ["", "saved", ""])

    def test_a_request_gives_its_unused_leases_back(self):
        before = self.server.stat("lease_hot_misses")
        for _ in range(2):
            self.assertRaises(Post.DoesNotExist, wsgi_get, "/page/0")
        self.assertEqual(self.server.stat("lease_hot_misses"), before)

    def test_the_backend_alone_is_enough_and_the_app_only_loads_it_sooner(self):
        script = """if True:
            import json, sys, django
            from django.conf import settings
            settings.configure(**json.loads(sys.argv[1]))
            django.setup()
            from blog.models import Post
            from django.template import Context, Template
            from django.core.signals import request_started
            fragment = Template("{% load cache %}{% cache 600 f %}{{ title }}{% endcache %}")
            for title in sys.argv[2:]:
                request_started.send(None)
                Post.objects.count()
                print(fragment.render(Context({"title": title})), end="")
        """
        for apps, expected in [(["blog"], "abb"), (["blog", "lookaside.django"], "aaa")]:
            cache.clear()
            own = {"INSTALLED_APPS": apps, "CACHES": caches_at(self.server)}
            own |= {name: getattr(settings, name) for name in ["DATABASES", "TEMPLATES"]}
            command = [sys.executable, "-c", script, json.dumps(own), *"abc"]
            self.assertEqual(subprocess.check_output(command, text=True), expected)
