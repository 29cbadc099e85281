"""The commands of one cache or router. Each raises CacheError if it fails."""

import math
import socket
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from itertools import islice
from typing import BinaryIO, Literal

from meta_memcache_socket import MemcacheSocket, Value

from .connections import Connections
from .errors import Refused, Unconfirmed
from .keys import encode_key

# A server stops reading while its replies go unread, so requests are sent a batch at a time.
_BATCH_KEYS = 100
_MAX_STATS = 100_000
_MAX_LINE_BYTES = 64 * 1024
_MAX_VALUE_BYTES = 1 << 30
_MAX_RELATIVE_SECONDS = 30 * 24 * 3600
_MAX_DATE = 2**31 - 1
_LEASE_SECONDS = 10
_HOT_MISS_TOKEN = 1


@dataclass(frozen=True)
class Item:
    """What is stored under a key."""

    data: bytes
    flags: int = 0


@dataclass(frozen=True)
class Version:
    """An item as it was read, for `compare_and_set`. A TTL of None is for ever."""

    item: Item
    cas: int
    ttl: int | None


@dataclass(frozen=True)
class Lease:
    """The right to fill a key, until the key is written or deleted."""

    key: str
    token: int
    # memcached has no leases. There the token is the CAS value of an empty item.
    is_placeholder: bool = False
    taken_at: float = field(default_factory=time.monotonic)


class NoLease(Enum):
    """Why a reader got no lease."""

    PRESENT = "the key has a value"
    TAKEN = "another reader has the lease"
    FORBIDDEN = "the key cannot be filled now"


class Server:
    """Any thread may use it, and so may a child process after a fork."""

    def __init__(self, address: str, timeout: float, catch_up_timeout: float) -> None:
        if not 0 < catch_up_timeout <= 60:
            raise ValueError(f"catch_up waits above 0 and at most 60 s, not {catch_up_timeout!r}")
        self.address = address
        self._connections = Connections(address, timeout)
        self._patient_connections = Connections(address, timeout + catch_up_timeout)
        self._catch_up_ms = math.ceil(catch_up_timeout * 1000)
        self._has_leases: tuple[object, bool] = (None, False)

    @property
    def epoch(self) -> object:
        """It changes whenever the server may have been replaced by another."""
        return self._connections.epoch

    def get_many(self, keys: Sequence[str]) -> dict[str, Item]:
        def exchange(connection: MemcacheSocket) -> dict[str, Item]:
            found = _fetch(connection, keys, b"v f")
            return {key: _item(value) for key, value in found.items()}

        return self._connections.run(exchange, repeatable=True) if keys else {}

    def get_version(self, key: str) -> Version | None:
        found = self._connections.run(lambda it: _fetch(it, [key], b"v f c t"), repeatable=True)
        if (value := found.get(key)) is None:
            return None
        ttl = None if value.flags.ttl == -1 else value.flags.ttl
        return Version(_item(value), value.flags.cas_token or 0, ttl)

    def get_or_add_many(self, drafts: dict[str, bytes]) -> dict[str, bytes]:
        """Each key's value, which is its draft if it had none. A refused draft is left out.

        The miss and the `add` share a connection, as the server's fill guard needs.
        """

        def exchange(connection: MemcacheSocket) -> dict[str, bytes]:
            found = {key: it.value for key, it in _fetch(connection, drafts, b"v").items()}
            for key, draft in drafts.items():
                if key not in found:
                    reply = _ask(connection, _storage(b"add", key, Item(draft), None))
                    if reply == b"STORED":
                        found[key] = draft
            return found

        return self._connections.run(exchange, repeatable=False)

    def set(self, key: str, item: Item, ttl: float | None) -> None:
        self._ask(_storage(b"set", key, item, ttl), repeatable=True)

    def add(self, key: str, item: Item, ttl: float | None) -> bool:
        command, attempts = _storage(b"add", key, item, ttl), 0

        def exchange(connection: MemcacheSocket) -> bool:
            nonlocal attempts
            attempts += 1
            return _ask(connection, command) == b"STORED"

        is_stored = self._connections.run(exchange, repeatable=True)
        # The first attempt may have stored the very item that refused the second.
        if not is_stored and attempts > 1:
            raise Unconfirmed(f"the connection to {self.address} broke during an add of {key}")
        return is_stored

    def compare_and_set(self, key: str, cas: int, item: Item, ttl: float | None) -> bool:
        return self._ask(_storage(b"cas", key, item, ttl, cas), repeatable=False) == b"STORED"

    def delete(self, key: str) -> bool:
        return self._ask(b"delete %b\r\n" % encode_key(key), repeatable=True) == b"DELETED"

    def touch(self, key: str, ttl: float | None) -> bool:
        command = b"touch %b %d\r\n" % (encode_key(key), _exptime(ttl))
        return self._ask(command, repeatable=True) == b"TOUCHED"

    def increment(self, key: str, amount: int) -> int | None:
        """The new number, which stops at 0, or None if the key is absent."""
        name = b"incr" if amount >= 0 else b"decr"
        reply = self._ask(b"%b %b %d\r\n" % (name, encode_key(key), abs(amount)), repeatable=False)
        return int(reply) if reply.strip().isdigit() else None

    def flush(self) -> None:
        try:
            self._ask(b"flush_all\r\n", repeatable=True)
        except Refused as error:
            if "Command disabled" not in str(error):
                raise
            raise Refused(f"{error}. A router needs --enable-flush-cmd for that") from None

    def lease(self, key: str) -> Lease | NoLease:
        """For a key that has just missed."""
        if not self._gives_leases():
            return self._placeholder(key)
        command = b"lease-get %b\r\n" % encode_key(key)

        # The library would wait for an END after an error, and stop at an END inside a value.
        def exchange(stream: socket.socket) -> list[bytes]:
            stream.sendall(command)
            with stream.makefile("rb") as replies:
                words = _read_line(replies).split()
                if words[:1] in ([b"VALUE"], [b"LVALUE"]):
                    _skip_value(replies, words[-1])
            return words

        match self._connections.run_on_socket(exchange, repeatable=True):
            case [b"VALUE", *_]:
                return NoLease.PRESENT
            case [b"LVALUE", _, token, _, _] if token.isdigit() and int(token) > 0:
                return Lease(key, int(token)) if int(token) > _HOT_MISS_TOKEN else NoLease.TAKEN
        return NoLease.FORBIDDEN

    def fill(self, lease: Lease, item: Item, ttl: float | None) -> bool:
        """Stores the item if the lease still holds. A TTL of 0 only gives the lease back."""
        if lease.is_placeholder:
            return self.compare_and_set(lease.key, lease.token, item, ttl)
        key, data = encode_key(lease.key), item.data
        fields = (key, lease.token, item.flags, _exptime(ttl), len(data), data)
        command = b"lease-set %b %d %d %d %d\r\n%b\r\n" % fields
        return self._ask(command, repeatable=True) == b"STORED"

    def catch_up(self) -> bool:
        """Whether all that was committed before this call has been deleted in time."""
        command = b"catch_up %d\r\n" % self._catch_up_ms
        reply = self._patient_connections.run(lambda it: _ask(it, command), repeatable=True)
        return reply == b"OK"

    def stats(self, group: Literal["", "pipeline"] = "") -> list[tuple[str, str]]:
        """Names with their values. There are none if the server has no such group."""

        def exchange(stream: socket.socket) -> list[tuple[str, str]]:
            stream.sendall(f"stats {group}".strip().encode() + b"\r\n")
            stats: list[tuple[str, str]] = []
            with stream.makefile("rb") as replies:
                for _ in range(_MAX_STATS):
                    line = _read_line(replies).decode(errors="replace")
                    if not line.startswith("STAT "):
                        return stats
                    name, _, value = line.removeprefix("STAT ").rstrip().partition(" ")
                    stats.append((name, value))
            raise ConnectionError("the reply to stats has no end")

        return self._connections.run_on_socket(exchange, repeatable=True)

    def _ask(self, command: bytes, *, repeatable: bool) -> bytes:
        return self._connections.run(lambda it: _ask(it, command), repeatable=repeatable)

    def _gives_leases(self) -> bool:
        epoch, has_leases = self._has_leases
        if epoch is not self.epoch:
            epoch = self.epoch
            has_leases = "lookaside_version" in dict(self.stats())
            self._has_leases = (epoch, has_leases)
        return has_leases

    def _placeholder(self, key: str) -> Lease | NoLease:
        command = b"mg %b v c N%d\r\n" % (encode_key(key), _LEASE_SECONDS)

        def exchange(connection: MemcacheSocket) -> Lease | NoLease:
            connection.sendall(command, False)
            reply = connection.get_response()
            if not isinstance(reply, Value) or not reply.flags.cas_token:
                return NoLease.FORBIDDEN
            if reply.flags.win is None:
                return NoLease.PRESENT
            return Lease(key, reply.flags.cas_token, True) if reply.flags.win else NoLease.TAKEN

        return self._connections.run(exchange, repeatable=True)


def _ask(connection: MemcacheSocket, command: bytes) -> bytes:
    reply = connection.raw_cmd(command)
    if reply.startswith((b"ERROR", b"CLIENT_ERROR", b"SERVER_ERROR")):
        name = command.partition(b" ")[0].strip().decode()
        raise Refused(f"the cache refused {name}: {reply.decode(errors='replace')}")
    return reply


def _fetch(connection: MemcacheSocket, keys: Iterable[str], flags: bytes) -> dict[str, Value]:
    """The library's own commands would hash a long key, which a template could then not name."""
    found, remaining = {}, iter(keys)
    while batch := list(islice(remaining, _BATCH_KEYS)):
        commands = (b"mg %b %b\r\n" % (encode_key(key), flags) for key in batch)
        connection.sendall(b"".join(commands), False)
        for key in batch:
            reply = connection.get_response()
            # An item that someone is to refresh is a placeholder, or is marked stale.
            if isinstance(reply, Value) and reply.flags.win is None and not reply.flags.stale:
                found[key] = reply
    return found


def _item(value: Value) -> Item:
    return Item(value.value, value.flags.client_flag or 0)


def _read_line(replies: BinaryIO) -> bytes:
    if not (line := replies.readline(_MAX_LINE_BYTES)).endswith(b"\n"):
        raise ConnectionError("a reply was cut short")
    return line


def _skip_value(replies: BinaryIO, length: bytes) -> None:
    """Reads a value, and the END after it."""
    if not length.isdigit() or len(length) > 10 or int(length) > _MAX_VALUE_BYTES:
        raise ConnectionError("a reply has a value of no valid length")
    if not replies.read(int(length) + 7).endswith(b"\r\nEND\r\n"):
        raise ConnectionError("a reply was cut short")


def _storage(name: bytes, key: str, item: Item, ttl: float | None, cas: int | None = None) -> bytes:
    line = b"%b %b %d %d %d" % (name, encode_key(key), item.flags, _exptime(ttl), len(item.data))
    return b"%b%b\r\n%b\r\n" % (line, b"" if cas is None else b" %d" % cas, item.data)


def _exptime(ttl: float | None) -> int:
    """To memcached, 0 means for ever, and over 30 days means a date."""
    if ttl is None or time.time() + ttl > _MAX_DATE:
        return 0
    if not ttl > 0:
        return -1
    return math.ceil(ttl if ttl <= _MAX_RELATIVE_SECONDS else time.time() + ttl)
