"""Collects the tags of the values that are being loaded.

Whatever a loader reads goes to every recording that is open around it. That is how a part passes
its tags on to the page that uses it.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from .server import Server
from .tags import MAX_TAGS, Generations

OUTDATED = "one of its tags was deleted during the load"


class Recording:
    """The tags of one value, which is to be stored in `server`."""

    def __init__(self, server: Server) -> None:
        self.server = server
        self.generations: Generations = {}
        # Why the value must not be cached.
        self.doubt: str | None = None

    @property
    def is_empty(self) -> bool:
        return not self.generations and self.doubt is None

    def merge(self, server: Server, generations: Generations) -> None:
        """Takes in generations that were read from `server`."""
        if self.doubt is not None or not generations:
            return
        if server.address != self.server.address:
            self.spoil("it uses a tagged value of another cache")
        elif any(self.generations.setdefault(tag, it) != it for tag, it in generations.items()):
            self.spoil(OUTDATED)
        elif len(self.generations) > MAX_TAGS:
            self.spoil(f"it has over {MAX_TAGS} tags")

    def spoil(self, doubt: str) -> None:
        self.doubt = self.doubt or doubt


_loaders: ContextVar[tuple[Recording, ...]] = ContextVar("lookaside.loaders", default=())
# A framework adds a function here, to give the recordings that are not bound to a block of code.
other_sources: list[Callable[[], Iterable[Recording]]] = []


@contextmanager
def record(server: Server) -> Iterator[Recording]:
    recording = Recording(server)
    token = _loaders.set((*_loaders.get(), recording))
    try:
        yield recording
    finally:
        _loaders.reset(token)


def open_recordings() -> list[Recording]:
    """Those of the calling thread or task whose values can still be cached."""
    others = (recording for source in other_sources for recording in source())
    return [recording for recording in (*_loaders.get(), *others) if recording.doubt is None]


def open_loaders() -> tuple[Recording, ...]:
    """Those that `record` has opened in the calling thread or task."""
    return _loaders.get()


def spoil_all(doubt: str) -> None:
    for recording in open_recordings():
        recording.spoil(doubt)
