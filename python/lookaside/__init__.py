"""A client of the lookaside cache, with leases and tags. `lookaside.django` is its backend."""

from .client import Client
from .errors import CacheError, InvalidKey, Refused, Unavailable, Unconfirmed

__all__ = ["CacheError", "Client", "InvalidKey", "Refused", "Unavailable", "Unconfirmed"]
