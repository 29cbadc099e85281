"""Which texts can be keys."""

import re

from .errors import InvalidKey

_MAX_BYTES = 250
_SEPARATOR = re.compile(rb"[\x00-\x20\x7f]")
# A router answers these itself, or keeps its own state under them.
_RESERVED_PREFIXES = (b"__mcrouter__.", b"__lookaside__:", b"__marker__:")


def encode_key(key: str) -> bytes:
    """The key as it is sent. Raises InvalidKey for one that could break a command."""
    try:
        encoded = key.encode()
    except UnicodeEncodeError:
        cause = "it is not valid Unicode"
    else:
        if not 1 <= len(encoded) <= _MAX_BYTES:
            cause = f"it must have 1 to {_MAX_BYTES} bytes"
        elif _SEPARATOR.search(encoded):
            cause = "it has a space or a control character"
        elif encoded.startswith(_RESERVED_PREFIXES):
            cause = "its prefix is reserved"
        else:
            return encoded
    raise InvalidKey(f"{key[:_MAX_BYTES]!r} cannot be a key: {cause}")
