"""Turns values into items, with the flags that Django's PyMemcacheCache uses."""

import pickle
from dataclasses import dataclass
from io import BytesIO
from typing import Any, TypeAlias

from django.db.models import Model, QuerySet

from ..server import Item

_BYTES, _PICKLE, _INTEGER, _TEXT = 0, 1, 2, 16
_MAX_INTEGER_BITS = 64
# Marks a tagged item that may be a lock or a counter. It keeps its place when it is outdated.
HELD_FLAG = 1 << 29

Rows: TypeAlias = "Model | QuerySet[Any]"


@dataclass(frozen=True)
class Dumped:
    """An item, with the saved model instances and the QuerySets that are anywhere in its value."""

    item: Item
    rows: tuple[Rows, ...] = ()

    @property
    def number(self) -> int | None:
        return int(self.item.data) if self.item.flags == _INTEGER else None


class _RowFinder(pickle.Pickler):
    def __init__(self, file: BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.rows: list[Rows] = []

    def reducer_override(self, value: Any) -> Any:
        # isinstance() would take a lazy object for the one that it wraps, which comes here too.
        kind = type(value)
        if issubclass(kind, QuerySet) or (issubclass(kind, Model) and not value._state.adding):
            self.rows.append(value)
        return NotImplemented


def dumps(value: object) -> Dumped:
    if type(value) is bytes:
        return Dumped(Item(value, _BYTES))
    # The server can increment a number only in decimal digits.
    if type(value) is int and value.bit_length() <= _MAX_INTEGER_BITS:
        return Dumped(Item(b"%d" % value, _INTEGER))
    if type(value) is str:
        return Dumped(Item(value.encode(errors="surrogatepass"), _TEXT))
    finder = _RowFinder(file := BytesIO())
    finder.dump(value)
    return Dumped(Item(file.getvalue(), _PICKLE), tuple(finder.rows))


def loads(item: Item) -> Any:
    """Raises any exception for an item that other code wrote."""
    flags = item.flags & ~HELD_FLAG
    if flags == _BYTES:
        return item.data
    if flags == _INTEGER:
        return int(item.data)
    if flags == _TEXT:
        return item.data.decode(errors="surrogatepass")
    if flags == _PICKLE:
        return pickle.loads(item.data)
    raise ValueError(f"the flags {item.flags} are unknown")
