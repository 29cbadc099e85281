"""The steps of a read and of a fill, with leases and tags. None raises for the cache's sake."""

import asyncio
import time
from collections.abc import Collection, Sequence
from contextlib import suppress

from . import tags
from .errors import CacheError, Refused
from .log import logger, warn
from .recording import Recording, open_recordings
from .server import Item, Lease, NoLease, Server
from .tags import Entry, Generations

_FIRST_BACKOFF_SECONDS = 0.002
_MAX_BACKOFF_SECONDS = 0.05
# If the winner of a claim dies before its delete, others wait no longer than this.
_CLAIM_SECONDS = 2
# An `add` can lose to another reader's, or be dropped by the fill guard after a delete.
_GENERATION_ATTEMPTS = 3
_MAX_UNFILLED = 10_000
# No lease is shorter, so a quicker load has lost its lease to a change of the key.
_SLOW_LOAD_SECONDS = 1


class LookAside:
    """Any thread may use it, and so may a child process after a fork."""

    def __init__(self, server: Server, lease_wait: float, held_flag: int = 0) -> None:
        """An item with `held_flag` in its flags is not deleted for being outdated."""
        if not lease_wait >= 0:
            raise ValueError(f"the wait for a lease must be 0 s or more, not {lease_wait!r}")
        self.server = server
        self._lease_wait, self._held_flag = lease_wait, held_flag
        # Keys whose last load stored nothing. Readers that waited for those would load in turn.
        self._unfilled: set[str] = set()

    def get_many(self, keys: Sequence[str]) -> dict[str, Entry]:
        """The values whose tags are all current."""
        try:
            return self.current(self.server.get_many(keys))
        except CacheError:
            return {}

    def current(self, items: dict[str, Item]) -> dict[str, Entry]:
        """Those of the items whose tags are all current. Raises CacheError."""
        entries = {key: entry for key, item in items.items() if (entry := tags.decode(item))}
        names = {tag for entry in entries.values() for tag in entry.generations}
        now = {tag: item.data for tag, item in self.server.get_many(list(names)).items()}
        return {key: it for key, it in entries.items() if it.generations.items() <= now.items()}

    def get_or_lease(self, key: str, required_tags: Collection[str] = ()) -> Entry | Lease | None:
        """The value, or the right to fill it, or neither. Waits while another reader loads."""
        deadline, backoff = time.monotonic() + self._lease_wait, _FIRST_BACKOFF_SECONDS
        while True:
            try:
                outcome = self._try_get_or_lease(key, required_tags)
            except CacheError:
                return None
            if isinstance(outcome, Entry):
                self._unfilled.discard(key)
            if not isinstance(outcome, NoLease):
                return outcome
            # A sleep in an event loop could stop the very task that has the lease.
            if outcome is NoLease.FORBIDDEN or key in self._unfilled or is_in_event_loop():
                return None
            if time.monotonic() >= deadline:
                self._note_unfilled(key)
                return None
            time.sleep(backoff)
            backoff = min(2 * backoff, _MAX_BACKOFF_SECONDS)

    def pass_on(self, entry: Entry) -> None:
        """Gives the tags of a hit to the values that are being made from it."""
        if entry.generations:
            for recording in open_recordings():
                recording.merge(self.server, entry.generations)

    def depend_on(self, names: Collection[str], recordings: Sequence[Recording]) -> None:
        """Adds tags to the recordings. Call it before reading the rows that the tags stand for."""
        new = {name for name in names for it in recordings if name not in it.generations}
        generations = self._generations(new)
        for recording in recordings:
            if generations is None:
                recording.spoil("the generations of its tags could not be read")
            else:
                recording.merge(self.server, generations)

    def fill(self, lease: Lease, value: Item, recording: Recording, ttl: float | None) -> bool:
        """Stores the value if that is safe, and ends the lease either way."""
        try:
            if item := self.storable(lease.key, value, recording):
                self._unfilled.discard(lease.key)
                is_stored = self.server.fill(lease, item, ttl)
                if not is_stored and time.monotonic() - lease.taken_at >= _SLOW_LOAD_SECONDS:
                    warn(
                        "a slow load has lost its lease, and is not cached. Unless its key was "
                        "changed meanwhile, raise the cache's --lease-seconds"
                    )
                return is_stored
        except Refused as error:
            warn(str(error))
        except CacheError:
            pass
        self.release(lease)
        return False

    def storable(self, key: str, value: Item, recording: Recording) -> Item | None:
        """The value with its tags, unless it is in doubt or outdated already. Raises CacheError."""
        if recording.doubt is not None:
            logger.debug("%s is not cached, because %s", key, recording.doubt)
            return None
        item = tags.encode(Entry(value, dict(recording.generations)))
        return item if self.current({key: item}) else None

    def release(self, lease: Lease) -> None:
        """Gives a lease back unused, so that others need not wait for it to expire."""
        self._note_unfilled(lease.key)
        with suppress(CacheError):
            self.server.fill(lease, Item(b""), 0)

    def _try_get_or_lease(self, key: str, required: Collection[str]) -> Entry | Lease | NoLease:
        if items := self.server.get_many([key]):
            entry = self.current(items).get(key)
            if entry is not None and all(tag in entry.generations for tag in required):
                return entry
            if items[key].flags & self._held_flag:
                return NoLease.FORBIDDEN
            # If every reader deleted the outdated item, each would void the last one's lease.
            if not self.server.add(tags.claim_key(key, items[key]), Item(b""), _CLAIM_SECONDS):
                return NoLease.TAKEN
            self.server.delete(key)
        return self.server.lease(key)

    def _generations(self, names: Collection[str]) -> Generations | None:
        """None if some tag has none and cannot be given one, as while invalidation lags."""
        if len(names) > tags.MAX_TAGS:
            return None
        found: Generations = {}
        for _ in range(_GENERATION_ATTEMPTS):
            # Each attempt has its own drafts, since an earlier one may have been stored after all.
            if drafts := {name: tags.new_generation() for name in names if name not in found}:
                with suppress(CacheError):
                    found |= self.server.get_or_add_many(drafts)
        is_whole = len(found) == len(names) and all(map(tags.is_generation, found.values()))
        return found if is_whole else None

    def _note_unfilled(self, key: str) -> None:
        if len(self._unfilled) >= _MAX_UNFILLED:
            self._unfilled.clear()
        self._unfilled.add(key)


def is_in_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
