"""Why a call failed."""


class CacheError(Exception):
    """The cache did not do what was asked."""


class Unavailable(CacheError):
    """The cache did not answer. A change may or may not have been made."""


class Unconfirmed(Unavailable):
    """The connection broke during an `add`, and the key now has a value that may be its own."""


class Refused(CacheError):
    """The cache answered with an error, as it does for a value that is too large."""


class InvalidKey(ValueError):
    """The text cannot be a key or a tag. Nothing was sent."""
