"""A Django cache whose values miss once the rows that they were made from change."""

from .backend import LookasideCache
from .pages import cache_page
from .scope import job

__all__ = ["LookasideCache", "cache_page", "job"]
