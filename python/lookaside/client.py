"""The client that an application holds."""

from collections.abc import Callable, Iterable

from .keys import encode_key
from .look_aside import LookAside
from .recording import open_recordings, record
from .server import Item, Lease, Server
from .tags import Entry


class Client:
    """A connection to one cache or router, for any threads, and for children after a fork.

    Values are bytes. Times are in seconds, and a TTL of None is for ever. A read never fails for
    the cache's sake: it misses. A change that the cache does not confirm raises CacheError.
    """

    def __init__(
        self,
        address: str = "127.0.0.1:11211",
        *,
        timeout: float = 2.0,
        lease_wait: float = 3.0,
        catch_up_timeout: float = 1.0,
    ) -> None:
        self._server = Server(address, timeout, catch_up_timeout)
        self._steps = LookAside(self._server, lease_wait)

    def get_or_load(
        self, key: str, load: Callable[[], bytes], *, ttl: float | None, tags: Iterable[str] = ()
    ) -> bytes:
        """The cached value, or else the loader's.

        Of all callers that miss together, in any process, one loads and the others wait for it. The
        value misses once the key or any of its tags is deleted, even during the load. It also gets
        the tags of every cached value that the loader reads.
        """
        if isinstance(tags, str):
            raise TypeError("tags must be a list of keys, not one string")
        names = _checked(tags)
        found = self._steps.get_or_lease(key, names)
        if isinstance(found, Entry):
            self._steps.pass_on(found)
            return found.value.data
        try:
            with record(self._server) as recording:
                self.depend_on(*names)
                value = load()
            if not isinstance(value, bytes):
                raise TypeError(f"a loader must return bytes, not {type(value).__name__}")
        except BaseException:
            if isinstance(found, Lease):
                self._steps.release(found)
            raise
        if isinstance(found, Lease):
            self._steps.fill(found, Item(value), recording, ttl)
        return value

    def depend_on(self, *tags: str) -> None:
        """In a loader, adds tags to its value. Call it before reading the rows they stand for."""
        self._steps.depend_on(_checked(tags), open_recordings())

    def get(self, key: str) -> bytes | None:
        """None for a miss, for a value whose tag was deleted, and if the cache does not answer."""
        if (entry := self._steps.get_many([key]).get(key)) is None:
            return None
        self._steps.pass_on(entry)
        return entry.value.data

    def set(self, key: str, value: bytes, *, ttl: float | None) -> None:
        """To cache what a database has, use `get_or_load`, which cannot store an outdated value."""
        self._server.set(key, Item(value), ttl)

    def delete(self, key: str) -> bool:
        """Deletes a value or a tag, and returns whether it was known to be present."""
        return self._server.delete(key)

    def catch_up(self) -> bool:
        """Call it after a commit. Returns whether the commit's keys and tags were deleted in time.

        Raises Refused if the cache follows no database.
        """
        return self._server.catch_up()


def _checked(tags: Iterable[str]) -> frozenset[str]:
    names = frozenset(tags)
    for name in names:
        encode_key(name)
    return names
