"""What the open transaction of one database connection means for the cache."""

import time
from dataclasses import dataclass

from django.db.backends.base.base import BaseDatabaseWrapper

from ..server import Item
from .cluster import Cluster, clusters

_MAX_DEFERRED = 10_000
_MAX_SAVEPOINTS = 10_000


@dataclass(frozen=True)
class Deferred:
    """A `set` that waits for the commit, since its value may be made from uncommitted rows."""

    item: Item
    # By the monotonic clock. None is never.
    expires: float | None
    # How many savepoints were known when it was made.
    savepoints: int
    # It is made of rows, so it lasts only until the next write, and the commit deletes its key.
    is_private: bool

    @property
    def ttl(self) -> float | None:
        return None if self.expires is None else self.expires - time.monotonic()


class Transaction:
    def __init__(self, connection: BaseDatabaseWrapper) -> None:
        self._connection = connection
        self.has_written = self._has_private = False
        # A BEGIN statement has opened it, which Django does not know of.
        self.is_raw = False
        # Whether each statement sees all earlier commits. None until that has been looked up.
        self.reads_committed: bool | None = None
        # None stands for a delete.
        self.deferred: dict[tuple[Cluster, str], Deferred | None] = {}
        # For each name, how many savepoints were known before its first use.
        self._savepoints: dict[str | None, int] = {}

    @property
    def is_open(self) -> bool:
        connection = self._connection
        is_begun = connection.in_atomic_block or not connection.autocommit or self.is_raw
        return is_begun and connection.connection is not None

    def defer(
        self, cluster: Cluster, key: str, item: Item, ttl: float | None, *, is_private: bool
    ) -> bool:
        """Returns whether there was room."""
        if len(self.deferred) >= _MAX_DEFERRED and (cluster, key) not in self.deferred:
            return False
        expires = None if ttl is None else time.monotonic() + ttl
        self.deferred[cluster, key] = Deferred(item, expires, len(self._savepoints), is_private)
        self._has_private |= is_private
        return True

    def note_write(self) -> None:
        self.has_written = True
        if self._has_private:
            self._has_private = False
            self.deferred = {
                key: None if it and it.is_private else it for key, it in self.deferred.items()
            }

    def note_savepoint(self, name: str) -> None:
        if len(self._savepoints) < _MAX_SAVEPOINTS:
            self._savepoints.setdefault(name, len(self._savepoints))

    def doubt_deferred(self, since: str | None = None) -> None:
        """Some of the writes may be undone, so neither the new values nor the old can be kept.

        The sets from before the savepoint `since` stay, if that is known.
        """
        earlier = self._savepoints.get(since, -1)
        self.deferred = {
            key: it if it and it.savepoints <= earlier else None
            for key, it in self.deferred.items()
        }

    def has_fresh_snapshot(self) -> bool:
        """Whether the next statement sees all commits so far, as a tag's generation needs."""
        connection = self._connection
        if connection.vendor == "mysql":
            level = getattr(connection, "isolation_level", None)
            if not self.is_open:
                return level != "read uncommitted"
            return level == "read committed" and self.reads_committed is not False
        if not self.is_open:
            return True
        if self.reads_committed is None and connection.vendor == "postgresql":
            # Django only assumes a level, which the server's own settings can change.
            with connection.wrap_database_errors, connection.connection.cursor() as cursor:
                cursor.execute("SHOW transaction_isolation")
                self.reads_committed = cursor.fetchone()[0] == "read committed"
        return bool(self.reads_committed)

    def publish(self) -> None:
        """Call it after the commit."""
        for cluster in list(clusters.values()) if self.has_written else ():
            if self._connection.alias in cluster.options.databases:
                cluster.committed()
        for (cluster, key), deferred in self.deferred.items():
            if deferred is None or deferred.is_private:
                cluster.delete(key)
            else:
                cluster.set(key, deferred.item, deferred.ttl)
