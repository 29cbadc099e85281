"""How a tagged value is stored: a line of tags with their generations, and then the value."""

import hashlib
import re
import secrets
from dataclasses import dataclass

from .keys import encode_key
from .server import Item

# The bit of an item's flags which says that its data starts with the line of tags.
TAGGED_FLAG = 1 << 30
MAX_TAGS = 256

# The generation that each tag had before a value was loaded.
Generations = dict[str, bytes]

_GENERATION = re.compile(rb"[0-9a-f]{32}")


@dataclass(frozen=True)
class Entry:
    """A value, and the tags that it carries."""

    value: Item
    generations: Generations


def new_generation() -> bytes:
    """A counter or a clock could repeat after an eviction or a restart, and revive an old value."""
    return secrets.token_hex(16).encode()


def is_generation(data: bytes) -> bool:
    return _GENERATION.fullmatch(data) is not None


def encode(entry: Entry) -> Item:
    """A value with no tags is stored as it is."""
    if not entry.generations:
        return entry.value
    line = b" ".join(b"%b %b" % (tag.encode(), it) for tag, it in entry.generations.items())
    return Item(line + b"\n" + entry.value.data, entry.value.flags | TAGGED_FLAG)


def decode(item: Item) -> Entry | None:
    """None if the item is malformed."""
    if not item.flags & TAGGED_FLAG:
        return Entry(item, {})
    line = _tag_line(item)
    words = line.split(b" ", 2 * MAX_TAGS)
    try:
        pairs = zip(words[::2], words[1::2], strict=True)
        generations = {tag.decode(): generation for tag, generation in pairs}
        for tag in generations:
            encode_key(tag)
    except ValueError:
        return None
    if 2 * len(generations) != len(words) or not all(map(is_generation, generations.values())):
        return None
    return Entry(Item(item.data[len(line) + 1 :], item.flags & ~TAGGED_FLAG), generations)


def claim_key(key: str, item: Item) -> str:
    """The key that a reader adds to win the right to delete this outdated item."""
    digest = hashlib.md5(key.encode() + b" " + _tag_line(item), usedforsecurity=False)
    return "tag-claim:" + digest.hexdigest()


def _tag_line(item: Item) -> bytes:
    return item.data[: max(item.data.find(b"\n"), 0)] if item.flags & TAGGED_FLAG else b""
