"""Watches Django's database connections and its requests."""

from collections.abc import Callable
from typing import Any

from django.apps import apps
from django.core.signals import request_finished, request_started
from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.signals import connection_created

from .. import recording
from . import scope
from .cluster import Cluster, clusters
from .queries import tag_query
from .sql import Kind, Statement, classify
from .tables import tables
from .transaction import Transaction


class _Watcher:
    """Sees each statement of one connection, and the end of each transaction."""

    def __init__(self, connection: BaseDatabaseWrapper) -> None:
        self._connection = connection
        self.reset()
        # Django pops the last wrapper when a block of execute_wrapper() ends.
        connection.execute_wrappers.insert(0, self)
        # Django has no signal for these, and on_commit() needs an atomic block.
        self._commit, self._rollback = connection.commit, connection.rollback
        connection.commit = self._watch_commit  # type: ignore[method-assign]
        connection.rollback = self._watch_rollback  # type: ignore[method-assign]

    def reset(self) -> None:
        self.transaction = Transaction(self._connection)
        self._is_redirected = False

    def __call__(
        self, execute: Callable[..., Any], sql: str, parameters: Any, many: bool, context: Any
    ) -> Any:
        statement = classify(sql)
        self.notice_end()
        self._before(statement, () if many else parameters)
        try:
            result = execute(sql, parameters, many, context)
            if statement.kind is Kind.COMMIT:
                self._end().publish()
            elif statement.kind is Kind.ROLLBACK:
                self._end()
            return result
        finally:
            # Even a write that has failed may have taken effect.
            self.notice_end()

    def notice_end(self) -> None:
        """Ends a transaction that has had no commit or rollback, such as a write in autocommit."""
        if not self.transaction.is_open:
            self.transaction.doubt_deferred()
            self._end().publish()

    def _before(self, statement: Statement, parameters: object) -> None:
        match statement.kind:
            case Kind.READ:
                self._record_read(statement, parameters)
            case Kind.WRITE:
                self.transaction.note_write()
                self._is_redirected |= statement.may_redirect
                self._record_write(statement)
            case Kind.SET_TRANSACTION if self._connection.vendor == "postgresql":
                self.transaction.reads_committed = None
            # In MySQL, SET TRANSACTION is for the next transaction.
            case Kind.REDIRECTION | Kind.SET_TRANSACTION:
                self._is_redirected = True
            case Kind.BEGIN:
                self.transaction.is_raw, self.transaction.reads_committed = True, False
            case Kind.SAVEPOINT if statement.target:
                self.transaction.note_savepoint(statement.target)
            case Kind.ROLLBACK_TO_SAVEPOINT:
                self.transaction.doubt_deferred(since=statement.target)

    def _record_write(self, statement: Statement) -> None:
        target, here = statement.target, scope.current()
        table = tables(self._connection.vendor).get(target) if target and apps.ready else None
        returns_data = statement.returned not in [(), (table and table.primary_key,)]
        for cluster, recordings in _recordings_by_cluster():
            if target and cluster.options.ignores(target):
                continue
            # A hit would skip the write of a page or a loader, which one between two calls is not.
            here.written.add(cluster)
            for it in recordings:
                if returns_data or it in recording.open_loaders():
                    it.spoil(scope.WRITES)

    def _record_read(self, statement: Statement, parameters: object) -> None:
        if statement.reads == () or not (by_cluster := _recordings_by_cluster()):
            return
        if self.transaction.has_written:
            recording.spoil_all("it reads in a transaction that has written")
        elif self._is_redirected:
            recording.spoil_all("a statement has changed its connection's schema or isolation")
        elif not self.transaction.has_fresh_snapshot():
            recording.spoil_all("it reads in a transaction that is not READ COMMITTED")
        else:
            for cluster, recordings in by_cluster:
                tag_query(cluster, recordings, self._connection, statement, parameters)

    def _watch_commit(self) -> None:
        try:
            self._commit()
        except BaseException:
            # Django refuses to commit inside an atomic block, and the transaction then goes on.
            if not self._connection.in_atomic_block:
                self.transaction.doubt_deferred()
                self._end().publish()
            raise
        self._end().publish()

    def _watch_rollback(self) -> None:
        self._rollback()
        self._end()

    def _end(self) -> Transaction:
        ended, self.transaction = self.transaction, Transaction(self._connection)
        return ended


def register(cluster: Cluster) -> Cluster:
    """Begins to watch on behalf of a cache. Returns the one that won, if threads race."""
    cluster = clusters.setdefault(cluster.options, cluster)
    if any(it.connection is not None for it in connections.all(initialized_only=True)):
        cluster.fall_behind()
    if _recordings_of_scope not in recording.other_sources:
        recording.other_sources.append(_recordings_of_scope)
    connection_created.connect(_on_connection_created)
    request_started.connect(_on_request_started)
    request_finished.connect(_on_request_finished)
    _watchers()
    return cluster


def uncommitted() -> list[Transaction]:
    """The calling thread's transactions that have written, and are still open."""
    watchers = _watchers()
    for watcher in watchers:
        watcher.notice_end()
    return [watcher.transaction for watcher in watchers if watcher.transaction.has_written]


def _recordings_of_scope() -> list[recording.Recording]:
    return list(scope.current().recordings())


def _recordings_by_cluster() -> list[tuple[Cluster, list[recording.Recording]]]:
    every = recording.open_recordings()
    return [
        (cluster, own)
        for cluster in list(clusters.values())
        if (own := [it for it in every if it.server is cluster.server])
    ]


def _watcher_of(connection: BaseDatabaseWrapper) -> _Watcher | None:
    return next((it for it in connection.execute_wrappers if isinstance(it, _Watcher)), None)


def _watchers() -> list[_Watcher]:
    """Those of the calling thread's connections, some of which may be older than the backend."""
    watchers = []
    for connection in connections.all(initialized_only=True):
        watcher = _watcher_of(connection)
        if watcher is None and connection.connection is not None:
            watcher = _Watcher(connection)
            watcher.transaction.has_written = watcher.transaction.is_open
            scope.current().spoil(scope.UNSEEN_QUERIES)
            for cluster in list(clusters.values()):
                cluster.fall_behind()
        if watcher is not None:
            watchers.append(watcher)
    return watchers


def _on_connection_created(connection: BaseDatabaseWrapper, **_: object) -> None:
    (_watcher_of(connection) or _Watcher(connection)).reset()


def _on_request_started(**_: object) -> None:
    _watchers()
    scope.begin_request()


def _on_request_finished(**_: object) -> None:
    scope.begin_again()
