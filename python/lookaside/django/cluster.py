"""What a process knows of one cache. Django makes a backend for each thread, and they share it."""

import time

from django.core.exceptions import ImproperlyConfigured

from ..errors import CacheError, Refused, Unavailable
from ..log import warn
from ..look_aside import LookAside
from ..server import Item, Server
from .options import Options
from .serializer import HELD_FLAG
from .templates import AssumedTemplates, Templates

_TEMPLATES_SECONDS = 5.0
_FIRST_BACKOFF_SECONDS = 0.1
_MAX_BACKOFF_SECONDS = 5.0
_MAX_UNDELIVERED = 10_000


class Cluster:
    """It takes no lock, which a fork could leave held. Races only repeat work or cause a miss."""

    def __init__(self, options: Options) -> None:
        self.options = options
        try:
            self.server = Server(options.address, options.timeout, options.catch_up_timeout)
            self.steps = LookAside(self.server, options.lease_wait, HELD_FLAG)
        except ValueError as error:
            raise ImproperlyConfigured(f"The lookaside cache cannot be used: {error}.") from None
        self._templates: tuple[Templates, object, float] | None = None
        # These differ while the deletes of some commit of this process are unconfirmed.
        self._last_unconfirmed = self._last_confirmed = object()
        self._next_catch_up, self._backoff = 0.0, _FIRST_BACKOFF_SECONDS
        # Keys whose old values may have outlived a failed change, each with a mark of that failure.
        self._undelivered: dict[str, object] = {}

    def templates(self) -> Templates | None:
        """None while the cache does not answer."""
        if self.options.assume_templates:
            return AssumedTemplates()
        known, epoch, now = self._templates, self.server.epoch, time.monotonic()
        if known is None or known[1] is not epoch or now >= known[2]:
            try:
                templates = Templates(self.server.stats("pipeline"))
            except CacheError:
                return None
            known = self._templates = (templates, epoch, now + _TEMPLATES_SECONDS)
        return known[0]

    def committed(self) -> None:
        """Waits for the deletes of a commit, so that every process misses what it has changed."""
        if not self._catch_up():
            self.fall_behind()

    def fall_behind(self) -> None:
        """Notes a commit whose deletes may still be on their way."""
        self._last_unconfirmed = object()

    def is_caught_up(self) -> bool:
        return self._last_unconfirmed is self._last_confirmed or self._catch_up()

    def set(self, key: str, item: Item, ttl: float | None) -> bool:
        """If it fails, the old value is deleted as soon as that is possible."""
        try:
            self.deliver_deletes()
            self.server.set(key, item, ttl)
        except CacheError as error:
            if isinstance(error, Refused):
                warn(str(error))
            self.delete(key)
            return False
        return True

    def delete(self, key: str) -> bool:
        """If it fails, it is repeated before the next use of the cache."""
        try:
            self.deliver_deletes()
            return self.server.delete(key)
        except CacheError as error:
            if len(self._undelivered) >= _MAX_UNDELIVERED and key not in self._undelivered:
                message = f"{error}, and {_MAX_UNDELIVERED} deletes are waiting for it already"
                raise Unavailable(message) from error
            self._undelivered[key] = object()
            return False

    def deliver_deletes(self) -> None:
        """Raises CacheError if some are left, and the cache must then not be read."""
        for key, mark in self._undelivered.copy().items():
            self.server.delete(key)
            if self._undelivered.get(key) is mark:
                self._undelivered.pop(key, None)

    def _catch_up(self) -> bool:
        if not self.options.read_own_writes:
            return True
        commit, templates = self._last_unconfirmed, self.templates()
        if templates is None or time.monotonic() < self._next_catch_up:
            return False
        try:
            failure = (
                None if not templates.follows_database or self.server.catch_up() else "timeout"
            )
        except CacheError as error:
            failure = str(error)
        if failure is None:
            self._last_confirmed, self._backoff = commit, _FIRST_BACKOFF_SECONDS
            return True
        warn(f"values from the database miss until catch_up succeeds, which failed: {failure}")
        # Without a pause, every write and every read would wait for the whole timeout.
        self._next_catch_up = time.monotonic() + self._backoff
        self._backoff = min(2 * self._backoff, _MAX_BACKOFF_SECONDS)
        return False


# Those of this process, by their settings.
clusters: dict[Options, Cluster] = {}
