"""What one request has read, and the misses that it has yet to fill.

Outside a request, each thread or task has one scope until it clears the cache or begins a job.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from asgiref.sync import SyncToAsync

from ..recording import Recording
from ..server import Lease, NoLease
from .cluster import Cluster, clusters

_MAX_MISSES = 10_000
_FORGOTTEN_BYTES = 1 << 20
_MAX_WINDOWS = 64
UNSEEN_QUERIES = "queries may have run before the backend was loaded"
WRITES = "it runs a write, or a query that is not understood"


@dataclass
class Miss:
    """A key that `get` did not find, and that a `set` may fill."""

    # What has been read since.
    recording: Recording
    # None if no lease was asked for.
    lease: Lease | NoLease | None
    # The `get` had a default such as 0 or [], as one does that goes on to count.
    has_start: bool = False


class Scope:
    def __init__(self, *, is_request: bool = False, is_blind: bool = False) -> None:
        self.is_request = is_request
        # Its request began before the backend was loaded, and may use a connection that is unseen.
        self.is_blind = is_blind
        self.postponed: list[Callable[[], object]] = []
        # The caches to which a write of this scope matters.
        self.written: set[Cluster] = set()
        # Keys that were read or filled with tags, each with the number that it was filled with.
        self.tagged: dict[tuple[Cluster, str], int | None] = {}
        self._whole = {cluster: Recording(cluster.server) for cluster in list(clusters.values())}
        self._windows: deque[Recording] = deque()
        self._misses: dict[tuple[Cluster, str], Miss] = {}
        # A Bloom filter of the keys that `_misses` and `tagged` had no room for.
        self._forgotten = bytearray()
        if is_blind:
            self.spoil(UNSEEN_QUERIES)

    def recordings(self) -> Iterator[Recording]:
        yield from list(self._whole.values())
        yield from list(self._windows)

    def spoil(self, doubt: str) -> None:
        for recording in self.recordings():
            recording.spoil(doubt)

    def whole(self, cluster: Cluster) -> Recording:
        """All that has been read in this scope."""
        if cluster not in self._whole:
            late = Recording(cluster.server)
            if not all(it.is_empty for it in self.recordings()):
                late.spoil(UNSEEN_QUERIES)
            self._whole.setdefault(cluster, late)
        return self._whole[cluster]

    def note_miss(self, cluster: Cluster, key: str, lease: Lease | NoLease | None) -> Miss:
        """After a second miss of a key, its value may still be made from reads before that."""
        if (miss := self._misses.get((cluster, key))) is None:
            if len(self._misses) >= _MAX_MISSES:
                self._forget_oldest(self._misses)
            miss = self._misses[cluster, key] = Miss(self._open_window(cluster), None)
        miss.lease = lease or miss.lease
        return miss

    def note_tagged(self, cluster: Cluster, key: str, number: int | None = None) -> None:
        if len(self.tagged) >= _MAX_MISSES and (cluster, key) not in self.tagged:
            self._forget_oldest(self.tagged)
        self.tagged[cluster, key] = number

    def may_have_forgotten(self, cluster: Cluster, key: str) -> bool:
        """Whether the key may have missed, or had tags, too long ago for its record to be kept."""
        index, bit = _place_in_filter((cluster, key))
        return bool(self._forgotten and self._forgotten[index] & bit)

    def take_miss(self, cluster: Cluster, key: str) -> Miss | None:
        return self._misses.pop((cluster, key), None)

    def release_lease(self, cluster: Cluster, key: str) -> None:
        """Lets a second read of a key go ahead, which would wait for the first one's lease."""
        miss = self._misses.get((cluster, key))
        if miss is not None and isinstance(lease := miss.lease, Lease):
            miss.lease = NoLease.FORBIDDEN
            cluster.steps.release(lease)

    def run_postponed(self) -> None:
        actions, self.postponed = self.postponed, []
        for action in actions:
            action()

    def close(self) -> None:
        self.run_postponed()
        for cluster, key in list(self._misses):
            self.release_lease(cluster, key)

    def _forget_oldest(self, records: dict[tuple[Cluster, str], Any]) -> None:
        oldest = next(iter(records))
        index, bit = _place_in_filter(oldest)
        self._forgotten = self._forgotten or bytearray(_FORGOTTEN_BYTES)
        self._forgotten[index] |= bit
        records.pop(oldest, None)

    def _open_window(self, cluster: Cluster) -> Recording:
        """Misses with no read between them share a recording, which keeps a query cheap."""
        last = self._windows[-1] if self._windows else None
        if last is not None and last.is_empty and last.server is cluster.server:
            return last
        if len(self._windows) >= _MAX_WINDOWS:
            self._windows.popleft().spoil(f"over {_MAX_WINDOWS} loads began after it")
        window = Recording(cluster.server)
        self._windows.append(window)
        return window


def _place_in_filter(key: tuple[Cluster, str]) -> tuple[int, int]:
    """The index of a byte, and a mask of one of its bits."""
    index, bit = divmod(hash(key) % (8 * _FORGOTTEN_BYTES), 8)
    return index, 1 << bit


_of_context: ContextVar[Scope | None] = ContextVar("lookaside.scope", default=None)
# Under ASGI, a receiver of request_started runs in a task of its own, and cannot set a context
# variable for the view. But Django gives each request an object by which asgiref picks its thread.
_of_asgi_request: WeakKeyDictionary[object, Scope] = WeakKeyDictionary()


def current() -> Scope:
    scope, asgi_request = _of_context.get(), SyncToAsync.thread_sensitive_context.get(None)
    if asgi_request is not None and not (scope and scope.is_request):
        known = _of_asgi_request.get(asgi_request)
        return known or _of_asgi_request.setdefault(asgi_request, Scope(is_blind=True))
    if scope is None:
        _of_context.set(scope := Scope())
    return scope


def begin_request() -> None:
    _replace(Scope(is_request=True))


@contextmanager
def job() -> Iterator[None]:
    """Outside a request, marks work that uses nothing that was read before it.

    Its values then depend only on what it reads. It is also a decorator.
    """
    if current().is_request:
        yield
        return
    outer, inner = current(), Scope(is_request=True)
    token = _of_context.set(inner)
    try:
        yield
    finally:
        _of_context.reset(token)
        inner.close()
        # What the job has read may outlive it.
        if not all(it.is_empty for it in inner.recordings()):
            outer.spoil("it is loaded after a job, and outside any")


def begin_again() -> None:
    """Begins a scope that is no request's."""
    _replace(Scope())


def _replace(scope: Scope) -> None:
    if (asgi_request := SyncToAsync.thread_sensitive_context.get(None)) is not None:
        old, _of_asgi_request[asgi_request] = _of_asgi_request.get(asgi_request), scope
    else:
        old = _of_context.get()
        _of_context.set(scope)
    if old is not None:
        old.close()
