"""The LOCATION and the OPTIONS of a backend."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from fnmatch import fnmatchcase
from typing import Any

from django.core.exceptions import ImproperlyConfigured


@dataclass(frozen=True)
class Options:
    """Each field but the address is one of OPTIONS. `docs/guides/django.md` describes them."""

    address: str
    timeout: float = 2.0
    lease_wait: float = 3.0
    catch_up_timeout: float = 1.0
    read_own_writes: bool = True
    assume_templates: bool = False
    databases: tuple[str, ...] = ("default",)
    ignored_tables: tuple[str, ...] = ()
    plain_keys: tuple[str, ...] = ()

    @classmethod
    def parse(cls, location: str | Sequence[str], options: Mapping[str, Any]) -> "Options":
        addresses = [location] if isinstance(location, str) else list(location)
        if len(addresses) > 1 or set("".join(addresses)) & set(",;"):
            raise ImproperlyConfigured(
                "LOCATION must be one address. For several servers, give that of their router."
            )
        defaults = {it.name: it.default for it in fields(cls) if it.name != "address"}
        values: dict[str, Any] = {}
        for name, value in options.items():
            if name not in defaults:
                known = ", ".join(defaults)
                raise ImproperlyConfigured(f"OPTIONS has {name!r}, but lookaside takes {known}.")
            values[name] = _checked(name, value, defaults[name])
        return cls("".join(addresses) or "127.0.0.1:11211", **values)

    def ignores(self, table: str) -> bool:
        return any(fnmatchcase(table, pattern) for pattern in self.ignored_tables)

    def is_plain(self, name: str) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in self.plain_keys)


def _checked(name: str, value: object, default: object) -> object:
    if isinstance(default, tuple):
        if isinstance(value, list | tuple) and all(isinstance(it, str) for it in value):
            return tuple(value)
        expected = "a list of names"
    elif isinstance(default, bool):
        if isinstance(value, bool):
            return value
        expected = "True or False"
    else:
        if isinstance(value, int | float):
            return value
        expected = "a number of seconds"
    raise ImproperlyConfigured(f"OPTIONS[{name!r}] must be {expected}, not {value!r}.")
