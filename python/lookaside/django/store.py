"""Reads and writes items on behalf of the backend, and decides which writes are fills."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from ..errors import CacheError, Unconfirmed
from ..look_aside import is_in_event_loop
from ..recording import Recording, record, spoil_all
from ..server import Item, Lease, NoLease
from ..tags import TAGGED_FLAG, Entry
from . import fills, scope, watcher
from .cluster import Cluster
from .serializer import HELD_FLAG, Dumped
from .transaction import Deferred

# Django's own keys. A fragment or a page may show anything that its request has read, even before
# the miss. Under the third, Django keeps the headers that a page varies on.
_RENDERED = ("template.cache.", "views.decorators.cache.cache_page.")
_PAGE_HEADERS = "views.decorators.cache.cache_header."

_VARYING_PART = re.compile(r"[0-9a-f]{8,}|\d+")
_MAX_FAMILIES = 10_000
# The forms of the keys that this process has set after a miss. Only those are worth a lease, since
# readers of a key that nobody fills would wait for each other in vain.
_filled_families: set[str] = set()


class Store:
    """`key` is always the key in the cache, and `name` the one that the application gave."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._steps = cluster, cluster.steps

    def get(self, key: str, name: str, *, has_start: bool) -> Item | None:
        """After a miss, the scope remembers it for the `set` that may follow."""
        scope.current().run_postponed()
        is_fillable = name.startswith((*_RENDERED, _PAGE_HEADERS))
        lease: Lease | NoLease | None = None
        if (is_fillable or _family(key) in _filled_families) and self._may_lease():
            found = self._get_or_lease(key)
            if isinstance(found, Item):
                return found
            lease = found or NoLease.FORBIDDEN
        elif entry := self.peek([key]).get(key):
            return entry.value
        self._note_miss(key, lease).has_start = has_start
        return None

    def get_many(self, keys: Sequence[str]) -> dict[str, Item]:
        found = self.peek(keys)
        for key in keys:
            if key not in found:
                self._note_miss(key, None)
        return {key: entry.value for key, entry in found.items()}

    def has(self, key: str, name: str) -> bool:
        # Django asks whether a new session's key is free, and does not fill it.
        return bool(self.peek([key]) if name.startswith(fills.SESSIONS) else self.get_many([key]))

    def peek(self, keys: Sequence[str]) -> dict[str, Entry]:
        """Reads with no intent to fill."""
        # Before the read, or this could confirm deletes that come only after it.
        sees_own_writes = self._sees_own_writes()
        entries = self._steps.get_many(keys) if self._is_readable() else {}
        found = {key: it for key, it in entries.items() if self._accept(key, it, sees_own_writes)}
        for transaction in watcher.uncommitted():
            for key in keys:
                if (self._cluster, key) in transaction.deferred:
                    found.pop(key, None)
                    deferred = transaction.deferred[self._cluster, key]
                    if deferred and (deferred.ttl is None or deferred.ttl > 0):
                        spoil_all("it uses a value that awaits a commit")
                        found[key] = Entry(deferred.item, {})
        return found

    def get_or_load(
        self, key: str, name: str, default: object, load: Callable[[], Dumped], ttl: float | None
    ) -> Item:
        """`load` makes its value from `default`, which the application gave."""
        may_lease = self._may_lease()
        if may_lease:
            found = self._get_or_lease(key)
        else:
            found = entry.value if (entry := self.peek([key]).get(key)) else None
        if isinstance(found, Item):
            return found
        try:
            with record(self._cluster.server) as own:
                value = load()
            recording = Recording(self._cluster.server)
            if not self._cluster.options.is_plain(name):
                recording = fills.of_load(self._cluster, name, value, own, default)
        except BaseException:
            if found is not None:
                self._steps.release(found)
            raise
        item = value.item
        if not recording.is_empty:
            fills.explain(recording)
            self._note_present(key, is_tagged=True)
            scope.current().note_tagged(self._cluster, key, value.number)
        if found is not None and self._steps.fill(found, item, recording, ttl):
            return item
        if not recording.is_empty:
            return item
        if watcher.uncommitted():
            self.put(key, item, ttl)
        # The lease may be that of a `get` that never fills, and a counter needs its first value.
        elif found is None and not (may_lease and self._is_named(key)):
            with suppress(CacheError):
                self._add(key, item, ttl)
        # Callers that race with a value of their own, such as a random token, must agree on one.
        winner = self.peek([key]).get(key)
        return winner.value if winner else item

    def set(self, key: str, name: str, value: Dumped, ttl: float | None) -> bool:
        """Returns False if the cache failed. A fill that is dropped is no failure."""
        here, item = scope.current(), value.item
        miss = here.take_miss(self._cluster, key)
        lease = miss.lease if miss else None
        if name.startswith(_PAGE_HEADERS):
            store = partial(self._set_fill, key, item, ttl, Recording(self._cluster.server), None)
            # Readers wait for this key. If they saw it before the page, one would render that too.
            here.postponed.append(store)
            if not (here.is_request and isinstance(lease, Lease)):
                here.run_postponed()
            return True
        if name.startswith(_RENDERED):
            self._set_fill(key, item, ttl, fills.of_page(self._cluster), lease)
            here.run_postponed()
            return True
        if miss is not None:
            if len(_filled_families) >= _MAX_FAMILIES:
                _filled_families.clear()
            _filled_families.add(_family(key))
        recording = fills.of_write(self._cluster, key, name, value, miss)
        if recording.is_empty:
            return self.put(key, item, ttl)
        here.note_tagged(self._cluster, key, value.number)
        self._take_deferred(key)
        # A number that no query has made since its miss may be the start of a counter.
        may_count = value.number is not None and miss and miss.recording.is_empty
        if may_count and not self._is_named(key):
            fills.explain(recording)
            return self._cluster.set(key, fills.held(item, recording), ttl)
        if watcher.uncommitted():
            if isinstance(lease, Lease):
                self._steps.release(lease)
            return self.put(key, item, ttl, is_private=True)
        if miss is None:
            return self._replace(key, item, ttl, recording)
        self._set_fill(key, item, ttl, recording, lease)
        return True

    def put(self, key: str, item: Item, ttl: float | None, *, is_private: bool = False) -> bool:
        """A `set` that is no fill."""
        self._take_deferred(key)
        if not (transactions := watcher.uncommitted()):
            return self._cluster.set(key, item, ttl)
        if transactions[0].defer(self._cluster, key, item, ttl, is_private=is_private):
            return True
        self._cluster.delete(key)
        return False

    def add(self, key: str, name: str, value: Dumped, ttl: float | None) -> bool:
        """It takes effect at once and whatever its tags, even in a transaction, as a lock must."""
        here, item = scope.current(), value.item
        here.release_lease(self._cluster, key)
        miss = here.take_miss(self._cluster, key)
        self.apply_deferred(key)
        recording = fills.of_write(self._cluster, key, name, value, miss)
        if not recording.is_empty:
            fills.explain(recording)
            here.note_tagged(self._cluster, key)
            item = fills.held(item, recording)
        try:
            return self._add(key, item, ttl)
        except CacheError as error:
            # Django takes False for a session key that is in use, and tries 10,000 others.
            if isinstance(error, Unconfirmed) or name.startswith(fills.SESSIONS):
                raise
            return False

    def touch(self, key: str, ttl: float | None) -> bool:
        self.apply_deferred(key)
        with suppress(CacheError):
            if self.peek([key]) or self._is_held(key):
                return self._cluster.server.touch(key, ttl)
        return False

    def delete(self, key: str) -> bool:
        self._forget_number(key)
        had_deferred = self._take_deferred(key) is not None
        return self._cluster.delete(key) or had_deferred

    def clear(self) -> None:
        for transaction in watcher.uncommitted():
            transaction.deferred.clear()
        self._cluster.server.flush()
        scope.current().tagged.clear()
        # Tests clear the cache, and nothing else would part one test's reads from the next one's.
        if not scope.current().is_request:
            scope.begin_again()

    def apply_deferred(self, key: str) -> None:
        """For a command whose result depends on the stored item."""
        if any((self._cluster, key) in it.deferred for it in watcher.uncommitted()):
            deferred = self._take_deferred(key)
            if deferred is None or deferred.is_private:
                self._cluster.delete(key)
            else:
                self._cluster.set(key, deferred.item, deferred.ttl)

    def _forget_number(self, key: str) -> None:
        if (self._cluster, key) in (here := scope.current()).tagged:
            here.note_tagged(self._cluster, key)

    def _take_deferred(self, key: str) -> Deferred | None:
        taken = [it.deferred.pop((self._cluster, key), None) for it in watcher.uncommitted()]
        return next(filter(None, taken), None)

    def _is_held(self, key: str) -> bool:
        """Whether it may be a lock, which outlasts its tags. Raises CacheError."""
        self._cluster.deliver_deletes()
        item = self._cluster.server.get_many([key]).get(key)
        return item is not None and bool(item.flags & HELD_FLAG)

    def _is_readable(self) -> bool:
        try:
            self._cluster.deliver_deletes()
        except CacheError:
            return False
        return True

    def _sees_own_writes(self) -> bool:
        return not watcher.uncommitted() and self._cluster.is_caught_up()

    def _may_lease(self) -> bool:
        return self._sees_own_writes() and self._is_readable()

    def _get_or_lease(self, key: str) -> Item | Lease | None:
        scope.current().release_lease(self._cluster, key)
        found = self._steps.get_or_lease(key)
        if not isinstance(found, Entry):
            return found
        return found.value if self._accept(key, found, sees_own_writes=True) else None

    def _accept(self, key: str, entry: Entry, sees_own_writes: bool) -> bool:
        """Whether a hit may be used. If so, the values being made from it get its tags."""
        is_named = not entry.generations and self._is_named(key)
        if (entry.generations or is_named) and not sees_own_writes:
            return False
        if is_named:
            spoil_all("it uses a value that a template may delete, and that has no tags")
        else:
            self._note_present(key, is_tagged=bool(entry.generations))
        self._steps.pass_on(entry)
        return True

    def _note_present(self, key: str, *, is_tagged: bool) -> None:
        """The key has been set since any miss here, so the next `set` is an update."""
        here = scope.current()
        here.release_lease(self._cluster, key)
        here.take_miss(self._cluster, key)
        if not is_tagged:
            here.tagged.pop((self._cluster, key), None)
        elif (self._cluster, key) not in here.tagged:
            here.note_tagged(self._cluster, key)

    def _is_named(self, key: str) -> bool:
        """Whether a template may delete the key."""
        templates = self._cluster.templates()
        return templates is None or templates.may_name(key)

    def _note_miss(self, key: str, lease: Lease | NoLease | None) -> scope.Miss:
        self._forget_number(key)
        here = scope.current()
        miss = here.note_miss(self._cluster, key, lease)
        # The thread of an event loop cannot look for the connections of its request.
        if here.is_blind and is_in_event_loop():
            miss.recording.spoil(scope.UNSEEN_QUERIES)
        return miss

    def _replace(self, key: str, item: Item, ttl: float | None, recording: Recording) -> bool:
        """A `set` with tags that follows no miss. The old value goes even if it is dropped."""
        fills.explain(recording)
        with suppress(CacheError):
            if tagged := self._steps.storable(key, item, recording):
                return self._cluster.set(key, tagged, ttl)
        self._cluster.delete(key)
        return True

    def _set_fill(
        self,
        key: str,
        item: Item,
        ttl: float | None,
        recording: Recording,
        lease: Lease | NoLease | None,
    ) -> None:
        fills.explain(recording)
        server = self._cluster.server
        if isinstance(lease, Lease) and self._steps.fill(lease, item, recording, ttl):
            return
        with suppress(CacheError):
            if lease is None and (tagged := self._steps.storable(key, item, recording)):
                server.set(key, tagged, ttl)
            # The dropped fill may have been an update, which such an item would outlive.
            elif (old := server.get_many([key]).get(key)) and (
                old.flags & HELD_FLAG or not old.flags & TAGGED_FLAG
            ):
                server.delete(key)

    def _add(self, key: str, item: Item, ttl: float | None) -> bool:
        """Raises CacheError."""
        server = self._cluster.server
        self._cluster.deliver_deletes()
        if server.add(key, item, ttl):
            return True
        # To the application, a fill whose tag was deleted is absent.
        old = server.get_version(key)
        if old is None or old.item.flags & HELD_FLAG or self._steps.current({key: old.item}):
            return False
        return server.compare_and_set(key, old.cas, item, ttl)


def _family(key: str) -> str:
    return _VARYING_PART.sub("0", key)
