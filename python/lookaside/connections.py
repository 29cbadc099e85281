"""Pooled connections to one address, and what happens when they fail."""

import os
import select
import socket
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar
from urllib.parse import urlsplit

from meta_memcache_socket import MemcacheSocket

from .errors import Unavailable
from .log import warn

T = TypeVar("T")

_DEFAULT_PORT = 11211
_MAX_IDLE = 32
_BUFFER_BYTES = 128 * 1024
_RECONNECT_SECONDS = 0.5


class _Connection:
    def __init__(self, stream: socket.socket) -> None:
        self.stream = stream
        self.meta = MemcacheSocket(stream, _BUFFER_BYTES)
        # After a fork, the child must not use its parent's connections.
        self.pid = os.getpid()

    def is_dropped(self) -> bool:
        """Between exchanges, the only thing to read is that the server has closed it."""
        poller = select.poll()
        poller.register(self.stream, select.POLLIN)
        return bool(poller.poll(0))

    def __del__(self) -> None:
        self.stream.close()


class Connections:
    """Any thread may use it, and so may a child process after a fork."""

    def __init__(self, address: str, timeout: float) -> None:
        if not 0 < timeout <= 3600:
            raise ValueError(f"a timeout must be above 0 and at most 3600 seconds, not {timeout!r}")
        self.address = address
        # It changes whenever the server may have been replaced by another.
        self.epoch = object()
        self._target = _parse_address(address)
        self._timeout = timeout
        self._paused_until = 0.0
        self._no_connect_until = 0.0
        self._idle: deque[_Connection] = deque(maxlen=_MAX_IDLE)

    def run(self, exchange: Callable[[MemcacheSocket], T], *, repeatable: bool) -> T:
        """Runs the exchange on one connection, which is closed if the exchange raises.

        A connection can break unnoticed while it is idle, so a `repeatable` exchange that finds its
        connection broken is repeated on a new one.
        """
        return self._run(lambda connection: exchange(connection.meta), repeatable)

    def run_on_socket(self, exchange: Callable[[socket.socket], T], *, repeatable: bool) -> T:
        """Like `run`, for a reply that the client library cannot read."""
        return self._run(lambda connection: exchange(connection.stream), repeatable)

    def _run(self, exchange: Callable[[_Connection], T], repeatable: bool) -> T:
        if time.monotonic() < self._paused_until:
            raise self._just_failed()
        connection = self._take()
        try:
            result = exchange(connection)
        except BaseException as error:
            connection.stream.close()
            if not isinstance(error, OSError):
                raise
            self._idle.clear()
            self.epoch = object()
            if not repeatable or isinstance(error, TimeoutError):
                raise self._fail(error) from error
        else:
            self._idle.append(connection)
            return result
        return self._run(exchange, repeatable=False)

    def _take(self) -> _Connection:
        with suppress(IndexError):
            # A command sent on a closed connection cannot be told from one that took effect.
            while (connection := self._idle.pop()).pid != os.getpid() or connection.is_dropped():
                self.epoch = object()
            return connection
        if time.monotonic() < self._no_connect_until:
            raise self._just_failed()
        try:
            return _Connection(self._connect())
        except OSError as error:
            self._no_connect_until = time.monotonic() + _RECONNECT_SECONDS
            raise self._fail(error) from None

    def _just_failed(self) -> Unavailable:
        return Unavailable(f"the cache at {self.address} has just failed to answer")

    def _fail(self, cause: BaseException) -> Unavailable:
        self.epoch = object()
        if isinstance(cause, TimeoutError):
            # Calls fail at once for a while, so that a page does not wait for each of its keys.
            self._paused_until = time.monotonic() + 2 * self._timeout
        message = f"the cache at {self.address} did not answer: {cause}"
        warn(message)
        return Unavailable(message)

    def _connect(self) -> socket.socket:
        if isinstance(self._target, tuple):
            stream = socket.create_connection(self._target, self._timeout)
            stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return stream
        stream = socket.socket(socket.AF_UNIX)
        try:
            stream.settimeout(self._timeout)
            stream.connect(self._target)
        except OSError:
            stream.close()
            raise
        return stream


def _parse_address(address: str) -> tuple[str, int] | str:
    """A host and a port, or the path of a unix socket."""
    if address.startswith("unix:"):
        return address.removeprefix("unix:")
    try:
        parts = urlsplit("//" + address)
        if parts.hostname and parts.netloc == address and not set(address) & set("@,; "):
            return parts.hostname, parts.port or _DEFAULT_PORT
    except ValueError:
        pass
    raise ValueError(f"{address!r} is not HOST:PORT, [IPV6]:PORT or unix:PATH")
