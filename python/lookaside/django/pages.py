"""Caches a view's pages on the server only."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from asgiref.sync import iscoroutinefunction, sync_to_async
from django.contrib.messages import get_messages
from django.http import HttpRequest, HttpResponse
from django.middleware.cache import CacheMiddleware
from django.utils.cache import patch_cache_control, patch_vary_headers

View = TypeVar("View", bound=Callable[..., Any])


def cache_page(
    timeout: float, *, cache: str | None = None, key_prefix: str | None = None
) -> Callable[[View], View]:
    """Like Django's decorator, whose pages the backend tags with the tables that were read.

    Django's also tells browsers to keep the page for the timeout, where no change can reach it.
    This one has them ask again, and does not block the event loop of an async view. It also keeps
    one visitor's page from the others, which Django's middleware arranges too late for a decorator.
    """

    def decorate(view: View) -> View:
        middleware = CacheMiddleware(
            view, page_timeout=timeout, cache_alias=cache, key_prefix=key_prefix
        )

        def fetch(request: HttpRequest) -> HttpResponse | None:
            response = middleware.process_request(request)
            return None if response is None else _revalidated(response)

        def store(request: HttpRequest, response: Any) -> Any:
            if not getattr(response, "is_rendered", True):
                response.add_post_render_callback(lambda rendered: store(request, rendered))
                return response
            if _will_set_cookie(request):
                return response
            if _has_read_cookie(request):
                patch_vary_headers(response, ["Cookie"])
            return _revalidated(middleware.process_response(request, response))

        def sync_view(request: HttpRequest, *arguments: Any, **keywords: Any) -> Any:
            if (response := fetch(request)) is not None:
                return response
            return store(request, view(request, *arguments, **keywords))

        async def async_view(request: HttpRequest, *arguments: Any, **keywords: Any) -> Any:
            if (response := await sync_to_async(fetch)(request)) is not None:
                return response
            return await sync_to_async(store)(request, await view(request, *arguments, **keywords))

        return cast(View, wraps(view)(async_view if iscoroutinefunction(view) else sync_view))

    return decorate


def _will_set_cookie(request: HttpRequest) -> bool:
    """Whether the page has a CSRF token, has changed the session, or shows or adds a message."""
    messages = get_messages(request)
    if getattr(messages, "added_new", False) or (_has_read_messages(request) and messages):
        return True
    is_modified = getattr(getattr(request, "session", None), "modified", False)
    return bool(is_modified or request.META.get("CSRF_COOKIE_NEEDS_UPDATE"))


def _has_read_cookie(request: HttpRequest) -> bool:
    """Whether the page may show the session, the user or their messages."""
    is_accessed = getattr(getattr(request, "session", None), "accessed", False)
    return is_accessed or _has_read_messages(request)


def _has_read_messages(request: HttpRequest) -> bool:
    """`{% if messages %}` loads them, but does not mark them as used."""
    messages = get_messages(request)
    return getattr(messages, "used", False) or hasattr(messages, "_loaded_data")


def _revalidated(response: Any) -> Any:
    if response.has_header("Expires"):
        del response["Expires"]
        del response["Age"]
        patch_cache_control(response, max_age=0)
    return response
