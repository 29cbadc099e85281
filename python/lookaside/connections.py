"""Pooled connections to one address, and what happens when they fail."""

import socket
import time
from collections.abc import Callable
from typing import TypeVar
from urllib.parse import urlsplit

from meta_memcache.connection.pool import ConnectionPool
from meta_memcache.errors import MemcacheServerError
from meta_memcache_socket import MemcacheSocket

from .errors import Unavailable
from .log import warn

T = TypeVar("T")

_DEFAULT_PORT = 11211
_MAX_IDLE = 32
_BUFFER_BYTES = 128 * 1024
_RECONNECT_SECONDS = 0.5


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
        self._pool = self._new_pool()

    def run(
        self,
        exchange: Callable[[MemcacheSocket], T],
        *,
        repeatable: bool,
        is_complete: Callable[[T], bool] = lambda _: True,
    ) -> T:
        """Runs the exchange on one connection, which is kept only if the reply is complete.

        A restart of the server breaks the idle connections, so a `repeatable` exchange that finds
        its connection broken is repeated on a new one.
        """
        self._check_pause()
        pool, is_reusable = self._pool, False
        try:
            connection = pool.pop_connection()
        except MemcacheServerError as error:
            raise self._fail(error.__cause__ or error) from None
        try:
            result = exchange(connection)
            is_reusable = is_complete(result)
            return result
        except OSError as error:
            self._pool, self.epoch = self._new_pool(), object()
            if not repeatable or isinstance(error, TimeoutError):
                raise self._fail(error) from error
        finally:
            if is_reusable:
                pool.release_connection(connection, error=False)
            else:
                connection.close()
        return self.run(exchange, repeatable=False, is_complete=is_complete)

    def run_apart(self, exchange: Callable[[socket.socket], T]) -> T:
        """Runs an exchange that the client library cannot read, on a socket of its own."""
        self._check_pause()
        try:
            with self._connect() as stream:
                return exchange(stream)
        except OSError as error:
            raise self._fail(error) from error

    def _check_pause(self) -> None:
        if time.monotonic() < self._paused_until:
            raise Unavailable(f"the cache at {self.address} has just failed to answer")

    def _fail(self, cause: BaseException) -> Unavailable:
        self.epoch = object()
        if isinstance(cause, TimeoutError):
            # Calls fail at once for a while, so that a page does not wait for each of its keys.
            self._paused_until = time.monotonic() + 2 * self._timeout
        message = f"the cache at {self.address} did not answer: {cause}"
        warn(message)
        return Unavailable(message)

    def _new_pool(self) -> ConnectionPool:
        return ConnectionPool(
            self.address,
            self._connect,
            initial_pool_size=0,
            max_pool_size=_MAX_IDLE,
            mark_down_period_s=_RECONNECT_SECONDS,
            read_buffer_size=_BUFFER_BYTES,
        )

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
