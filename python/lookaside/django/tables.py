"""The tables of the project's models, and the names of their tags."""

import re
from dataclasses import dataclass
from functools import cache
from typing import Any
from uuid import UUID

from django.apps import apps
from django.db import models


@dataclass(frozen=True)
class Table:
    name: str
    # An unmanaged model may stand for a view, whose changes are never logged.
    is_managed: bool
    primary_key: str | None
    # The primary key and the foreign keys whose values Python and the log spell alike.
    key_types: dict[str, type]

    def tag(self, column: str | None = None, value: object = None) -> str:
        """The tag of the whole table, or of its rows that have this value in this column."""
        if column is None:
            return f"tag:{self.name}"
        if column == self.primary_key:
            return f"tag:{self.name}:{value}"
        return f"tag:{self.name}:{column}:{value}"

    def key_template(self, column: str | None = None) -> str:
        """What follows `=` in the template that deletes such tags."""
        return self.tag(column, f"{{{column}}}")


@cache
def tables(vendor: str) -> dict[str, Table]:
    """By name. A table whose name would need quoting in a template is left out."""
    found: dict[str, Table] = {}
    for model in apps.get_models(include_auto_created=True):
        meta = model._meta
        is_known = meta.db_table in found and found[meta.db_table].is_managed
        if meta.proxy or is_known or not re.fullmatch(r"\w{1,100}", meta.db_table, re.ASCII):
            continue
        key_types = {
            field.column: key_type
            for field in meta.local_fields
            if field.column and re.fullmatch(r"\w{1,100}", field.column, re.ASCII)
            if field.primary_key or field.is_relation
            if (key_type := _key_type(field, vendor))
        }
        found[meta.db_table] = Table(meta.db_table, meta.managed, meta.pk.column, key_types)
    return found


def _key_type(field: "models.Field[Any, Any]", vendor: str) -> type | None:
    """Text is left out, since a collation can make different texts equal."""
    while isinstance(field, models.ForeignKey):
        field = field.target_field
    if isinstance(field, models.IntegerField):
        return int
    return UUID if isinstance(field, models.UUIDField) and vendor == "postgresql" else None
