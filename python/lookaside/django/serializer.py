"""Turns values into items, with the flags that Django's PyMemcacheCache uses."""

import pickle
from typing import Any

from ..server import Item

_BYTES, _PICKLE, _INTEGER, _TEXT = 0, 1, 2, 16
_MAX_INTEGER_BITS = 64


def dumps(value: object) -> Item:
    if type(value) is bytes:
        return Item(value, _BYTES)
    # The server can increment a number only in decimal digits.
    if type(value) is int and value.bit_length() <= _MAX_INTEGER_BITS:
        return Item(b"%d" % value, _INTEGER)
    if type(value) is str:
        return Item(value.encode(errors="surrogatepass"), _TEXT)
    return Item(pickle.dumps(value, pickle.HIGHEST_PROTOCOL), _PICKLE)


def loads(item: Item) -> Any:
    """Raises any exception for an item that other code wrote."""
    if item.flags == _BYTES:
        return item.data
    if item.flags == _INTEGER:
        return int(item.data)
    if item.flags == _TEXT:
        return item.data.decode(errors="surrogatepass")
    if item.flags == _PICKLE:
        return pickle.loads(item.data)
    raise ValueError(f"the flags {item.flags} are unknown")
