"""Django's cache API."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from asgiref.sync import sync_to_async
from django.core.cache.backends.base import (
    DEFAULT_TIMEOUT,
    BaseCache,
    InvalidCacheKey,
    memcache_key_warnings,
)

from .. import tags
from ..errors import CacheError, InvalidKey, Refused
from ..keys import encode_key
from ..log import warn
from ..server import Item
from . import scope, serializer, watcher
from .cluster import Cluster, clusters
from .options import Options
from .store import Store

_ABSENT = object()
_INCREMENT_ATTEMPTS = 100
# A default of 0, or an empty one of these, is what a count or a history starts from.
_STARTS = (int, float, list, dict, set)


def _in_thread(name: str) -> Any:
    """The async form of a method. Django's own are made of several calls, and are not atomic."""

    async def method(self: BaseCache, *arguments: Any, **keywords: Any) -> Any:
        return await sync_to_async(getattr(self, name))(*arguments, **keywords)

    return method


class LookasideCache(BaseCache):
    """A backend whose fills take leases, and carry the tags of the queries that made them."""

    def __init__(self, location: str | Sequence[str], params: dict[str, Any]) -> None:
        options = Options.parse(location, params.get("OPTIONS") or {})
        super().__init__({**params, "OPTIONS": {}})
        self._cluster = clusters.get(options) or watcher.register(Cluster(options))
        self._store = Store(self._cluster)

    def validate_key(self, key: Any) -> None:
        for warning in memcache_key_warnings(key):
            raise InvalidCacheKey(warning)
        try:
            encode_key(key)
        except InvalidKey as error:
            raise InvalidCacheKey(str(error)) from None

    def get(self, key: Any, default: Any = None, version: int | None = None) -> Any:
        made = self.make_and_validate_key(key, version)
        has_start = type(default) in _STARTS and not default
        return self._value(made, self._store.get(made, str(key), has_start=has_start), default)

    def get_many(self, keys: Iterable[Any], version: int | None = None) -> dict[Any, Any]:
        names = {self.make_and_validate_key(key, version): key for key in keys}
        items = self._store.get_many(list(names))
        values = {names[made]: self._value(made, item, _ABSENT) for made, item in items.items()}
        return {key: value for key, value in values.items() if value is not _ABSENT}

    def has_key(self, key: Any, version: int | None = None) -> bool:
        return self._store.has(self.make_and_validate_key(key, version), str(key))

    def get_or_set(
        self, key: Any, default: Any, timeout: Any = DEFAULT_TIMEOUT, version: int | None = None
    ) -> Any:
        made, loaded = self.make_and_validate_key(key, version), []

        def load() -> serializer.Dumped:
            value = default() if callable(default) else default
            # A QuerySet runs its query only now, and that must be recorded too.
            dumped = serializer.dumps(value)
            loaded.append((dumped.item, value))
            return dumped

        # An item that cannot be read is deleted, so the second round loads.
        for _ in range(2):
            item = self._store.get_or_load(made, str(key), default, load, self._ttl(timeout))
            if loaded and loaded[0][0] is item:
                break
            if (value := self._value(made, item, _ABSENT)) is not _ABSENT:
                return value
        if not loaded:
            load()
        return loaded[-1][1]

    def set(
        self, key: Any, value: Any, timeout: Any = DEFAULT_TIMEOUT, version: int | None = None
    ) -> None:
        self.set_many({key: value}, timeout, version)

    def set_many(
        self, data: dict[Any, Any], timeout: Any = DEFAULT_TIMEOUT, version: int | None = None
    ) -> list[Any]:
        ttl, made = self._ttl(timeout), {it: self.make_and_validate_key(it, version) for it in data}
        return [
            key
            for key, value in data.items()
            if not self._store.set(made[key], str(key), serializer.dumps(value), ttl)
        ]

    def add(
        self, key: Any, value: Any, timeout: Any = DEFAULT_TIMEOUT, version: int | None = None
    ) -> bool:
        made = self.make_and_validate_key(key, version)
        return self._store.add(made, str(key), serializer.dumps(value), self._ttl(timeout))

    def touch(self, key: Any, timeout: Any = DEFAULT_TIMEOUT, version: int | None = None) -> bool:
        return self._store.touch(self.make_and_validate_key(key, version), self._ttl(timeout))

    def delete(self, key: Any, version: int | None = None) -> bool:
        return self._store.delete(self.make_and_validate_key(key, version))

    def incr(self, key: Any, delta: int = 1, version: int | None = None) -> int:
        made, number = self.make_and_validate_key(key, version), None
        self._store.apply_deferred(made)
        scope.current().release_lease(self._cluster, made)
        with suppress(CacheError):
            self._cluster.deliver_deletes()
            try:
                number = self._cluster.server.increment(made, delta)
            except Refused:
                number = self._increment_in_client(made, delta)
        # A fill can be dropped or outdated at once, but its caller counts on finding it.
        here = scope.current()
        if (filled := here.tagged.get((self._cluster, made))) is not None:
            number = filled + delta if number is None else number
            here.note_tagged(self._cluster, made, number if here.is_request else None)
        if number is None:
            raise ValueError(f"Key '{key}' not found")
        return number

    def incr_version(self, key: Any, delta: int = 1, version: int | None = None) -> int:
        """Unlike Django's own, it keeps the value's tags."""
        version = self.version if version is None else version
        old, new = (self.make_and_validate_key(key, it) for it in (version, version + delta))
        if (entry := self._store.peek([old]).get(old)) is None:
            raise ValueError(f"Key '{key}' not found")
        self._store.put(new, tags.encode(entry), self._ttl(DEFAULT_TIMEOUT))
        self._store.delete(old)
        return version + delta

    def clear(self) -> None:
        self._store.clear()

    aget_many = _in_thread("get_many")
    aget_or_set = _in_thread("get_or_set")
    ahas_key = _in_thread("has_key")
    aset_many = _in_thread("set_many")
    adelete_many = _in_thread("delete_many")
    aincr = _in_thread("incr")
    aincr_version = _in_thread("incr_version")

    def _ttl(self, timeout: Any) -> float | None:
        seconds = self.default_timeout if timeout is DEFAULT_TIMEOUT else timeout
        return None if seconds is None else float(seconds)

    def _value(self, key: str, item: Item | None, default: Any) -> Any:
        if item is None:
            return default
        try:
            return serializer.loads(item)
        except Exception as error:
            # A release can rename a class that older values were pickled with.
            warn(f"a cached value could not be read, and is deleted: {type(error).__name__}")
            self._store.delete(key)
            scope.current().note_miss(self._cluster, key, None)
            return default

    def _increment_in_client(self, key: str, delta: int) -> int | None:
        """For what the server cannot increment, such as a number with tags."""
        server = self._cluster.server
        for _ in range(_INCREMENT_ATTEMPTS):
            old = server.get_version(key)
            if old is None:
                return None
            # What was added and is now incremented is a counter, which no change may reset.
            if is_counter := old.item.flags & serializer.HELD_FLAG:
                entry = tags.decode(old.item)
                scope.current().tagged.pop((self._cluster, key), None)
            else:
                entry = self._cluster.steps.current({key: old.item}).get(key)
            if entry is None:
                return None
            number: int = serializer.loads(entry.value) + delta
            generations = {} if is_counter else entry.generations
            item = tags.encode(tags.Entry(serializer.dumps(number).item, generations))
            if server.compare_and_set(key, old.cas, item, old.ttl):
                return number
        return None
