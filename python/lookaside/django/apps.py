"""The entry of INSTALLED_APPS."""

from django.apps import AppConfig
from django.conf import settings
from django.core.cache import caches
from django.utils.module_loading import import_string

from .backend import LookasideCache


class LookasideConfig(AppConfig):
    name = "lookaside.django"
    label = "lookaside"

    def ready(self) -> None:
        """Django makes a backend only at its first use, and it would miss the queries before."""
        for alias, parameters in settings.CACHES.items():
            if issubclass(import_string(str(parameters["BACKEND"])), LookasideCache):
                caches.create_connection(alias)
