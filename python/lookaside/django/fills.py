"""Decides which tags a value gets. One with no tags and no doubt is stored as it is."""

from ..log import warn
from ..recording import OUTDATED, Recording
from ..server import Item
from ..tags import Entry, encode, new_generation
from . import origin, scope, watcher
from .cluster import Cluster
from .scope import Miss
from .serializer import HELD_FLAG, Dumped

# The start of the keys of both of Django's session engines.
SESSIONS = "django.contrib.sessions.cache"
_SESSION_TAG = "tag:django_session"
# No key of this name is ever stored, so a value that carries it always misses.
_DOUBT_TAG = "tag:in-doubt"


def of_write(cluster: Cluster, key: str, name: str, value: Dumped, miss: Miss | None) -> Recording:
    """For `set` and `add`."""
    own = miss.recording if miss else Recording(cluster.server)
    if cluster.options.is_plain(name):
        return Recording(cluster.server)
    if name.startswith(SESSIONS):
        return own
    here = scope.current()
    was_tagged = (cluster, key) in here.tagged
    if miss is None:
        is_fill = here.may_have_forgotten(cluster, key)
    else:
        is_fill = not (miss.has_start and own.is_empty)
    if not (is_fill or was_tagged or value.rows):
        return own
    return _checked(cluster, _with_earlier(cluster, own, with_session=miss is None), value)


def of_load(
    cluster: Cluster, name: str, value: Dumped, own: Recording, default: object
) -> Recording:
    """For `get_or_set`. A ready value that has no rows is a token, or the start of a counter."""
    if callable(default):
        is_alone = origin.is_self_contained(default, name, has_queried=not own.is_empty)
    else:
        is_alone = own.is_empty and not value.rows
    return _checked(cluster, own if is_alone else _with_earlier(cluster, own), value)


def of_page(cluster: Cluster) -> Recording:
    """For a page or a fragment."""
    here = scope.current()
    recording = _with_earlier(cluster, Recording(cluster.server), with_session=True)
    if cluster in here.written:
        recording.spoil(scope.WRITES)
    return recording


def held(item: Item, recording: Recording) -> Item:
    """For what may be a lock or a counter, and so must be stored even in doubt."""
    generations = {_DOUBT_TAG: new_generation()} if recording.doubt else recording.generations
    return encode(Entry(Item(item.data, item.flags | HELD_FLAG), dict(generations)))


def explain(recording: Recording) -> None:
    if recording.doubt not in (None, OUTDATED):
        warn(f"a value is not cached, because {recording.doubt}")
    if recording.doubt not in (None, scope.UNSEEN_QUERIES) and not scope.current().is_request:
        warn(
            "outside a request, a value depends on all that its thread has read, and one is not "
            "cached. Put each piece of work in lookaside.django.job()"
        )


def _with_earlier(cluster: Cluster, own: Recording, *, with_session: bool = False) -> Recording:
    """Adds all that the scope has read, since any of it may be in a variable."""
    whole, both = scope.current().whole(cluster), Recording(cluster.server)
    earlier = dict(whole.generations)
    if not with_session:
        # Nearly every request reads its session, and every login deletes this tag.
        earlier.pop(_SESSION_TAG, None)
    both.doubt = own.doubt or whole.doubt
    both.merge(cluster.server, own.generations)
    both.merge(cluster.server, earlier)
    return both


def _checked(cluster: Cluster, recording: Recording, value: Dumped) -> Recording:
    origin.require_tags(value.rows, recording, cluster.options)
    if not recording.is_empty and watcher.uncommitted():
        recording.spoil("it is stored in a transaction that has written")
    return recording
