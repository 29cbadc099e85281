"""Which tags the cache's templates delete, and so which tags a query can be given."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from urllib.parse import unquote

from .sql import Read
from .tables import Table

# A query for more rows than this gets its table's tag.
_MAX_ROW_TAGS = 32
# [DATABASE:][QUALIFIER.]TABLE=KEY:deletes
_TEMPLATE_STAT = re.compile(r"(?:(\w+):)?(?:([^=]*)\.)?([^=.]*)=(.*):deletes", re.DOTALL)


@dataclass(frozen=True)
class Database:
    """One of Django's databases."""

    vendor: str
    name: str


@dataclass(frozen=True)
class _Template:
    database: Database | None
    # A database, or in PostgreSQL a schema.
    qualifier: str
    table: str
    key: str


class Templates:
    """What one answer to `stats pipeline` says."""

    def __init__(self, stats: Sequence[tuple[str, str]]) -> None:
        # By the name that its templates start with, which for one database may be empty.
        self._followed: dict[str, Database] = {}
        for name, url in stats:
            if found := re.fullmatch(r"database(?::(\w+):url)?", name):
                vendor = "mysql" if url.startswith("mysql:") else "postgresql"
                self._followed[found[1] or ""] = Database(vendor, url.rpartition("/")[2])
        self._templates = [
            _Template(self._followed.get(found[1] or ""), found[2] or "", found[3], found[4])
            for name, _ in stats
            if (found := _TEMPLATE_STAT.fullmatch(unquote(name)))
        ]
        self._prefixes = tuple({it.key.partition("{")[0].rstrip("*") for it in self._templates})
        self._verdicts: dict[tuple[Database, str, str | None], bool] = {}

    @property
    def follows_database(self) -> bool:
        return bool(self._followed)

    def may_name(self, key: str) -> bool:
        return key.startswith(self._prefixes)

    def tags_of(
        self, database: Database, table: Table, read: Read, parameters: Sequence[object]
    ) -> list[str] | None:
        """The narrowest tags that a change of the rows read would delete, if there are any."""
        by_narrowness = sorted(read.filters, key=lambda it: it[0] != table.primary_key)
        for column, indices in by_narrowness if parameters else ():
            key_type = table.key_types.get(column)
            if key_type and len(indices) <= _MAX_ROW_TAGS and self.deletes(database, table, column):
                values = [_spelling(parameters[index], key_type) for index in indices]
                if None not in values:
                    return [table.tag(column, value) for value in values]
        return [table.tag()] if self.deletes(database, table, None) else None

    def deletes(self, database: Database, table: Table, column: str | None) -> bool:
        """Whether some template deletes the table's tag, or the tags of this column."""
        question = (database, table.name, column)
        if question not in self._verdicts:
            self._verdicts[question] = self._finds_template(database, table, column)
        return self._verdicts[question]

    def _finds_template(self, database: Database, table: Table, column: str | None) -> bool:
        # A template for some columns only, or with a lookup, matches neither the table nor the key.
        qualifiers = ("", "public" if database.vendor == "postgresql" else database.name)
        return any(
            it.database == database
            and it.qualifier in qualifiers
            and (fnmatchcase(table.name, it.table) if table.is_managed else table.name == it.table)
            and it.key.replace("{@table}", table.name) == table.key_template(column)
            for it in self._templates
        )


class AssumedTemplates(Templates):
    """Those that the command `lookaside_templates` prints, on the word of the settings."""

    def __init__(self) -> None:
        super().__init__([])

    @property
    def follows_database(self) -> bool:
        return True

    def deletes(self, database: Database, table: Table, column: str | None) -> bool:
        return table.is_managed


def _spelling(value: object, key_type: type) -> str | None:
    """psycopg wraps an integer in a subclass, which prints in its own way."""
    if not isinstance(value, key_type) or isinstance(value, bool):
        return None
    return str(int(value) if isinstance(value, int) else value)
