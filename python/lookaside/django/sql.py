"""Works out from a statement's text which tables it reads.

Only forms that are known to be harmless are accepted. Anything else may read any table.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

from .sql_words import ENDS_OF_FROM, ENDS_OF_WHERE, HARMLESS_BEFORE_PARENTHESIS, NOT_ALIASES

_MAX_CHARACTERS = 1_000_000
_MAX_REMEMBERED_CHARACTERS = 10_000
_MAX_DEPTH = 50


class Kind(Enum):
    READ = auto()
    # Also a SELECT that is not understood, since a function in it may write.
    WRITE = auto()
    SETTING = auto()
    SET_TRANSACTION = auto()
    # A setting after which a name may mean another table, or a read may see other rows.
    REDIRECTION = auto()
    SAVEPOINT = auto()
    ROLLBACK_TO_SAVEPOINT = auto()
    BEGIN = auto()
    COMMIT = auto()
    ROLLBACK = auto()


@dataclass(frozen=True)
class Read:
    """One table of a query."""

    table: str
    # Columns that must equal one of some parameters, with the indices of those parameters.
    filters: tuple[tuple[str, tuple[int, ...]], ...] = ()


@dataclass(frozen=True)
class Statement:
    kind: Kind
    # None if the tables are not known.
    reads: tuple[Read, ...] | None = None
    parameter_count: int = 0
    # The table that a plain INSERT, UPDATE or DELETE names, or the name of a savepoint.
    target: str | None = None
    # A write that may also be a REDIRECTION.
    may_redirect: bool = False
    # The columns that a write with a target returns. None if they are not known.
    returned: tuple[str, ...] | None = None


class _Token(NamedTuple):
    """A word's text is in upper case, and a parameter's is its index."""

    kind: str
    text: str
    # What is between a pair of parentheses.
    inner: tuple["_Token", ...] = ()


class _NotUnderstood(Exception):
    pass


_FLAGS = re.IGNORECASE | re.DOTALL
# MySQL runs a comment that starts with ! or M!, and only PostgreSQL nests comments.
# No quantifier is possessive, since Python before 3.11.5 gets those wrong around a lookahead.
_COMMENT = r"/\*(?!!|M!)(?:[^*/]|\*(?!/)|/(?!\*))*\*/"
_START = re.compile(rf"(?:\s|\(|{_COMMENT})*(\w+)", _FLAGS)
_TARGET = re.compile(r'\s*(?:INSERT INTO|UPDATE|DELETE FROM) ["`](\w+)["`](?: |$)', _FLAGS)
_RETURNING = re.compile(r"\bRETURNING\b|;", _FLAGS)
_ONE_COLUMN = re.compile(r'RETURNING ["`]\w+["`]\.["`](\w+)["`]', _FLAGS)
_REDIRECTION = re.compile(r"search_path|\bSCHEMA\b|SERIALIZABLE|REPEATABLE|UNCOMMITTED", _FLAGS)
_SECOND_STATEMENT = re.compile(r";\s*(?!SET\b)\S", _FLAGS)
_SAVEPOINT = re.compile(r'(?:ROLLBACK TO )?SAVEPOINT ["`]?(\w+)["`]?', _FLAGS)
_TOKEN = re.compile(
    rf"""(?P<space>\s+|{_COMMENT}|;\s*$)
    |(?P<word>[^\W\d]\w*)
    |(?P<name>"[^"]*"(?!")|`[^`]*`(?!`))
    |(?P<parameter>%s)
    |(?P<literal>'[^']*'|\d+(?:\.\d*)?(?!\w)|%\(\w+\)s)
    |(?P<symbol>(?!--|/\*)(?:%%|\#>|[-+*/%<>=!~^&|?@:.,()\[\]]))""",
    re.VERBOSE,
)
_DOT, _COMMA, _EQUALS = (_Token("symbol", text) for text in ".,=")
_NOTHING = _Token("", "")


def classify(sql: object) -> Statement:
    statement = _classify(sql)
    # As by set_config(), or by a SET among other statements.
    if statement == Statement(Kind.WRITE) and "search_path" in str(sql).lower():
        return Statement(Kind.WRITE, may_redirect=True)
    return statement


def _classify(sql: object) -> Statement:
    if not isinstance(sql, str) or not (start := _START.match(sql)):
        return Statement(Kind.WRITE)
    word = start[1].upper()
    if word == "SELECT" and len(sql) <= _MAX_CHARACTERS:
        is_short = len(sql) <= _MAX_REMEMBERED_CHARACTERS
        return _parse_select(sql) if is_short else _parse_select.__wrapped__(sql)
    if target := _TARGET.match(sql):
        return Statement(Kind.WRITE, target=target[1], returned=_returned(sql))
    if _SECOND_STATEMENT.search(sql):
        return Statement(Kind.WRITE)
    match word:
        case "SET" if re.match(r"\s*SET\s+TRANSACTION\b", sql, _FLAGS):
            return Statement(Kind.SET_TRANSACTION)
        # MariaDB's SET STATEMENT runs another statement.
        case "SET" if re.search(r"\bSTATEMENT\b", sql, _FLAGS) is None:
            return Statement(Kind.REDIRECTION if _REDIRECTION.search(sql) else Kind.SETTING)
        # SQLite's, which Django runs between tests.
        case "PRAGMA":
            return Statement(Kind.SETTING)
        case "USE":
            return Statement(Kind.REDIRECTION)
        case "SHOW":
            return Statement(Kind.READ)
        case "SAVEPOINT" | "RELEASE":
            return Statement(Kind.SAVEPOINT, target=_savepoint(sql))
        case "ROLLBACK":
            is_partial = re.search(r"\bTO\b", sql, _FLAGS)
            kind = Kind.ROLLBACK_TO_SAVEPOINT if is_partial else Kind.ROLLBACK
            return Statement(kind, target=_savepoint(sql))
        case "BEGIN" | "START" if re.search(r"\bATOMIC\b", sql, _FLAGS) is None:
            return Statement(Kind.BEGIN)
        case "COMMIT" | "END":
            return Statement(Kind.COMMIT)
    return Statement(Kind.WRITE)


def _returned(sql: str) -> tuple[str, ...] | None:
    if not (start := _RETURNING.search(sql)):
        return ()
    column = _ONE_COLUMN.fullmatch(sql, start.start())
    return (column[1],) if column else None


def _savepoint(sql: str) -> str | None:
    """The name of the savepoint that is set or rolled back to, if the form is Django's."""
    found = _SAVEPOINT.fullmatch(sql)
    return found[1].lower() if found else None


@lru_cache(maxsize=2048)
def _parse_select(sql: str) -> Statement:
    try:
        tokens, parameter_count = _tokenize(sql)
        tables = list(_tables(tokens))
    except _NotUnderstood:
        return Statement(Kind.WRITE)
    if None in tables:
        return Statement(Kind.READ)
    filters = _filters(tokens)
    reads = (
        Read(table, tuple(filters.get(table, ())) if tables.count(table) == 1 else ())
        for table in dict.fromkeys(tables)
        if table is not None
    )
    return Statement(Kind.READ, tuple(reads), parameter_count)


def _tokenize(sql: str) -> tuple[tuple[_Token, ...], int]:
    # Whether a backslash escapes a quote depends on the database and its settings.
    if "\\" in sql:
        raise _NotUnderstood
    levels: list[list[_Token]] = [[]]
    position = parameter_count = 0
    while position < len(sql):
        if not (found := _TOKEN.match(sql, position)):
            raise _NotUnderstood
        kind, text, position = str(found.lastgroup), found[0], found.end()
        if text == "(" and len(levels) <= _MAX_DEPTH:
            levels.append([])
        elif text == ")" and len(levels) > 1:
            inner = tuple(levels.pop())
            levels[-1].append(_Token("group", "", inner))
        elif text in "()":
            raise _NotUnderstood
        elif kind == "parameter":
            levels[-1].append(_Token(kind, str(parameter_count)))
            parameter_count += 1
        elif kind != "space":
            levels[-1].append(_Token(kind, text[1:-1] if kind == "name" else text.upper()))
    if len(levels) > 1:
        raise _NotUnderstood
    return tuple(levels[0]), parameter_count


def _at(tokens: tuple[_Token, ...], index: int) -> _Token:
    return tokens[index] if 0 <= index < len(tokens) else _NOTHING


def _keyword(tokens: tuple[_Token, ...], index: int) -> str:
    """Empty for any other token. After a dot, even a reserved word is a name."""
    token = _at(tokens, index)
    return token.text if token.kind == "word" and _at(tokens, index - 1) != _DOT else ""


def _identifier(token: _Token) -> str | None:
    return {"name": token.text, "word": token.text.lower()}.get(token.kind)


def _tables(tokens: tuple[_Token, ...]) -> Iterator[str | None]:
    """Each mention of a table, or None for a source of rows that is no plain table."""
    is_in_select = is_in_from = False
    for index, token in enumerate(tokens):
        word, following = _keyword(tokens, index), _at(tokens, index + 1)
        if word in ("INTO", "TABLE") or (word == "WITH" and following.text != "TIME"):
            raise _NotUnderstood
        is_call = following.kind == "group" and token.kind in ("word", "name")
        if is_call and word not in HARMLESS_BEFORE_PARENTHESIS:
            raise _NotUnderstood
        yield from _tables(token.inner)

        # FROM is also part of EXTRACT(x FROM y), and of IS [NOT] DISTINCT FROM.
        starts_from = word == "FROM" and is_in_select and _keyword(tokens, index - 1) != "DISTINCT"
        is_in_select = is_in_select or word == "SELECT"
        is_in_from = starts_from or (is_in_from and word not in ENDS_OF_FROM)
        if starts_from or word in ("JOIN", "STRAIGHT_JOIN") or (is_in_from and token == _COMMA):
            if _at(tokens, index + 2) == _DOT or _at(tokens, index + 2).kind == "group":
                yield None
            elif not _is_query(following.inner):
                yield _identifier(following)


def _is_query(tokens: tuple[_Token, ...]) -> bool:
    """As opposed to tables that are joined in parentheses."""
    if _keyword(tokens, 0) == "SELECT":
        return True
    is_compound = _keyword(tokens, 1) in ("UNION", "INTERSECT", "EXCEPT")
    return is_compound and _is_query(tokens[0].inner)


def _filters(tokens: tuple[_Token, ...]) -> dict[str, list[tuple[str, tuple[int, ...]]]]:
    """By table, the conditions that each row of the outermost query must meet."""
    words = [_keyword(tokens, index) for index in range(len(tokens))]
    if "WHERE" not in words or not {"UNION", "INTERSECT", "EXCEPT"}.isdisjoint(words):
        return {}
    start = words.index("WHERE") + 1
    end = next((it for it in range(start, len(words)) if words[it] in ENDS_OF_WHERE), len(words))
    # Under an alias, a table's name could stand for another table.
    unaliased = {
        _identifier(tokens[index + 1])
        for index in range(start - 2)
        if words[index] in ("FROM", "JOIN") and words[index + 2] in NOT_ALIASES
    }
    filters: dict[str, list[tuple[str, tuple[int, ...]]]] = {}
    for condition in _conjuncts(tokens[start:end]):
        if len(condition) != 5 or condition[1] != _DOT:
            continue
        table, column = _identifier(condition[0]), _identifier(condition[2])
        operator, operand = condition[3:]
        if operator == _EQUALS:
            values: tuple[_Token, ...] = (operand,)
        elif operator == ("word", "IN", ()) and set(operand.inner[1::2]) <= {_COMMA}:
            values = operand.inner[::2]
        else:
            continue
        if table in unaliased and table and column and {it.kind for it in values} == {"parameter"}:
            filters.setdefault(table, []).append((column, tuple(int(it.text) for it in values)))
    return filters


def _conjuncts(tokens: tuple[_Token, ...]) -> Iterator[tuple[_Token, ...]]:
    """The parts of a condition that must all hold. There are none if AND may not be outermost."""
    looser = {"OR", "XOR", "BETWEEN", "CASE", "SELECT", "|", ":", "["}
    if any(token.text in looser for token in tokens if token.kind != "name"):
        return
    ands = [index for index in range(len(tokens)) if _keyword(tokens, index) == "AND"]
    for before, after in zip([-1, *ands], [*ands, len(tokens)], strict=True):
        part = tokens[before + 1 : after]
        if len(part) == 1:
            yield from _conjuncts(part[0].inner)
        elif part:
            yield part
