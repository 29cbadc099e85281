"""Tells what a value may be made of, from the rows that it holds and from what its loader uses."""

from collections.abc import Iterator, Sequence
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from uuid import UUID
from weakref import WeakKeyDictionary, WeakSet

from django.db import connections
from django.db.models import Manager, Model

from ..recording import Recording
from .options import Options
from .serializer import Rows
from .tables import tables

_MAX_FUNCTIONS = 20

# The variables of each loader's first call, and the loaders that have had one outside their key.
_first_variables: WeakKeyDictionary[CodeType, list[str]] = WeakKeyDictionary()
_unspelled: WeakSet[CodeType] = WeakSet()


def require_tags(rows: Sequence[Rows], recording: Recording, options: Options) -> None:
    """Spoils the recording if a row has no tag in it, as one that another request has read."""
    for row in rows:
        table = (row if isinstance(row, Model) else row.model)._meta.db_table
        if recording.doubt is None and not (
            options.ignores(table) or _has_tag(row, table, recording)
        ):
            recording.spoil(f"it holds a row of {table} that its request has not read")


def is_self_contained(load: object, name: str, *, has_queried: bool) -> bool:
    """Whether a loader can use nothing that was read before it, other than what its key spells.

    The functions that it names are taken to keep no rows in global variables.
    """
    if isinstance(load, MethodType):
        # The manager of a relation has the instance that it belongs to.
        return isinstance(load.__self__, Manager) and not hasattr(load.__self__, "instance")
    if isinstance(load, BuiltinFunctionType):
        return isinstance(load.__self__, ModuleType)
    if not isinstance(load, FunctionType):
        return False
    # With no query to take it as an argument, a variable is in the key only by chance.
    words = name.split(":") if has_queried else []
    functions, spelled = [load], []
    for function in functions:
        for value in _variables(function):
            if type(value) is FunctionType:
                # functools.wraps changes the function's own name, but not that of its code.
                if "<locals>" in value.__code__.co_qualname and value not in functions:
                    functions.append(value)
            elif type(value) in (int, str, UUID) and str(value) in words:
                words.remove(str(value))
                spelled.append(str(value))
            elif not issubclass(type(value), type | ModuleType | BuiltinFunctionType):
                if has_queried:
                    _unspelled.add(load.__code__)
                return False
        if len(functions) > _MAX_FUNCTIONS:
            return False
    return _varies_with_key(load.__code__, spelled)


def _varies_with_key(code: CodeType, spelled: list[str]) -> bool:
    """One call proves nothing, since post 1 may well be by author 1."""
    first = _first_variables.setdefault(code, spelled)
    return not spelled or (code not in _unspelled and spelled != first)


def _has_tag(row: Rows, name: str, recording: Recording) -> bool:
    tags = recording.generations
    if f"tag:{name}" in tags:
        return True
    if not isinstance(row, Model):
        return row.query.is_empty() or any(tag.startswith(f"tag:{name}:") for tag in tags)
    if (table := tables(connections[row._state.db or "default"].vendor).get(name)) is None:
        return False
    for field in row._meta.concrete_fields:
        if field.column not in table.key_types:
            continue
        if field.attname in vars(row):
            if table.tag(field.column, vars(row)[field.attname]) in tags:
                return True
        # The query has filtered by a column that it did not fetch.
        elif any(tag.startswith(table.tag(field.column, "")) for tag in tags):
            return True
    return False


def _variables(function: FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:
            continue
    defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    yield from (value for value in defaults if value is not None)
    known = function.__globals__
    yield from (known[name] for name in _names(function.__code__) if name in known)


def _names(code: CodeType) -> set[str]:
    inner = (_names(it) for it in code.co_consts if isinstance(it, CodeType))
    return set(code.co_names).union(*inner)
