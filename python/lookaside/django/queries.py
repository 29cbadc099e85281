"""Gives the open recordings the tags of a query, before the query runs."""

from django.apps import apps
from django.db.backends.base.base import BaseDatabaseWrapper

from ..recording import Recording
from .cluster import Cluster
from .sql import Statement
from .tables import Table, tables
from .templates import Database


class _Uncovered(Exception):
    """No tag would be deleted when the query's result changes. The text says why."""


def tag_query(
    cluster: Cluster,
    recordings: list[Recording],
    connection: BaseDatabaseWrapper,
    statement: Statement,
    parameters: object,
) -> None:
    try:
        names = _tags(cluster, connection, statement, parameters)
    except _Uncovered as doubt:
        for recording in recordings:
            recording.spoil(str(doubt))
    else:
        cluster.steps.depend_on(names, recordings)


def _tags(
    cluster: Cluster, connection: BaseDatabaseWrapper, statement: Statement, parameters: object
) -> list[str]:
    if statement.reads is None:
        raise _Uncovered("the tables of one of its queries are not known")
    reads = [read for read in statement.reads if not cluster.options.ignores(read.table)]
    if not reads:
        return []
    if connection.alias not in cluster.options.databases:
        raise _Uncovered(f"it reads the database {connection.alias!r}, which OPTIONS do not list")
    if not apps.models_ready:
        raise _Uncovered("it runs a query before the models are loaded")
    if (templates := cluster.templates()) is None:
        raise _Uncovered("the cache does not answer")
    database = Database(connection.vendor, connection.settings_dict["NAME"])
    # The driver also takes a %s inside quotes for a parameter, which would shift the indices.
    if not isinstance(parameters, list | tuple) or len(parameters) != statement.parameter_count:
        parameters = ()
    names = []
    for read in reads:
        table = tables(database.vendor).get(read.table) or Table(read.table, False, None, {})
        if (found := templates.tags_of(database, table, read, parameters)) is None:
            raise _Uncovered(
                f"the cache at {cluster.server.address} has no template "
                f"{table.name}={table.tag()} for the database {database.name}"
            )
        names += found
    return names
