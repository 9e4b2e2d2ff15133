"""How a statement reaches Postgres: durably and in bounded time, directly or through a pooler."""

from __future__ import annotations

import os
import selectors
import threading
import time
import weakref
from collections.abc import Sequence
from typing import Any

import psycopg
from psycopg import abc
from psycopg.adapt import PyFormat, Transformer
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import ExecStatus, Format
from psycopg.pq.abc import PGresult
from psycopg_pool import ConnectionPool

from ._threads import CONNECT_SECONDS, REQUEST_SECONDS
from ._urls import ServerUrl

MOST_CONNECTIONS = 10
_DEFAULTS = {
    "connect_timeout": CONNECT_SECONDS,
    "keepalives_idle": REQUEST_SECONDS,
    "fallback_application_name": "langgraph-bounded",
}
# Without an encoding, a SQL_ASCII database would give text as bytes.
_REQUIRED = {"autocommit": True, "client_encoding": "UTF8"}

# Whatever the database's defaults are, a claim must be durable and a race must not be an error.
# Only `remote_apply` waits for more than `on` does.
_SETTINGS = f"""
    SELECT set_config('synchronous_commit',
        CASE current_setting('synchronous_commit') WHEN 'remote_apply' THEN 'remote_apply' ELSE 'on' END, {{local}}),
        CASE WHEN current_setting('statement_timeout') = '0'
            THEN set_config('statement_timeout', '{REQUEST_SECONDS}s', {{local}}) END"""
_SET_UP_SESSION = (
    _SETTINGS.format(local=False) + ", set_config('default_transaction_isolation', 'read committed', false)"
)
_SET_UP_TRANSACTION = _SETTINGS.format(local=True).encode()

# The SQLSTATEs of a broken connection, of a server that is stopping, and of one that is read-only after a failover.
_SERVER_IS_GONE = ("08", "57P", "25006")


def settings_of(url: ServerUrl) -> dict[str, Any]:
    """The arguments of `Connection.connect` for this URL."""
    try:
        given = conninfo_to_dict(url.full)
    except psycopg.ProgrammingError:
        raise url.refused() from None
    # Of several hosts, libpq would take the first that answers, even if it is a standby.
    choice = {"target_session_attrs": "read-write"} if "," in str(given.get("host")) else {}
    return {**_DEFAULTS, **choice, **given, **_REQUIRED}


class Connection(psycopg.Connection[Any]):
    """A connection that gives up at a deadline, and leaves nothing behind in a pooler's sessions.

    It sends statements through libpq's pipeline. psycopg's pipeline waits for ever on a frozen server, and ends with a
    message that makes PgBouncer keep a server connection for this client.
    """

    def configure(self) -> None:
        self._statement_names: dict[str, bytes] = {}
        self._owns_session = False
        # A pooler makes up the process id that it gives to a client, because no one process will serve it.
        if self.run("SELECT pg_backend_pid()") == [(self.info.backend_pid,)]:
            self._owns_session = True
            self.run(_SET_UP_SESSION)

    def run(self, statement: str, values: tuple[object, ...] = (), deadline: float | None = None) -> list[Any]:
        """Run and commit one statement, in one round trip, and return its rows. An error closes the connection."""
        transformer = Transformer(self)
        parameters = transformer.dump_sequence(values, [PyFormat.AUTO] * len(values))
        send = self._send_prepared if self._owns_session else self._send_in_transaction
        try:
            self.pgconn.enter_pipeline_mode()
            send(statement, parameters, transformer)
            self.pgconn.pipeline_sync()
            results = self._receive(deadline or time.monotonic() + REQUEST_SECONDS)
            self.pgconn.exit_pipeline_mode()
        except BaseException:
            self.close()
            raise
        result = results[-1 if self._owns_session else -2]
        transformer.set_pgresult(result)
        return transformer.load_rows(0, result.ntuples, tuple)

    def _send_prepared(self, statement: str, parameters: Sequence[Any], transformer: abc.Transformer) -> None:
        """On a session of its own, this halves the time of a statement."""
        if (name := self._statement_names.get(statement)) is None:
            name = self._statement_names[statement] = b"bounded_%d" % len(self._statement_names)
            self.pgconn.send_prepare(name, statement.encode(), transformer.types)
        self.pgconn.send_query_prepared(name, parameters, transformer.formats, Format.BINARY)

    def _send_in_transaction(self, statement: str, parameters: Sequence[Any], transformer: abc.Transformer) -> None:
        """The next transaction may get another session, so each brings its own settings and prepares nothing."""
        self.pgconn.send_query_params(b"BEGIN ISOLATION LEVEL READ COMMITTED", None)
        self.pgconn.send_query_params(_SET_UP_TRANSACTION, None)
        self.pgconn.send_query_params(
            statement.encode(), parameters, transformer.types, transformer.formats, Format.BINARY
        )
        self.pgconn.send_query_params(b"COMMIT", None)

    def _receive(self, deadline: float) -> list[PGresult]:
        """The result of each statement that was sent."""
        results: list[PGresult] = []
        while self.pgconn.flush():
            self._wait_for(selectors.EVENT_READ | selectors.EVENT_WRITE, deadline)
        while True:
            while self.pgconn.is_busy():
                self._wait_for(selectors.EVENT_READ, deadline)
            if (result := self.pgconn.get_result()) is None:  # This comes between two statements' results.
                if self.closed:
                    raise psycopg.OperationalError("the connection was lost")
            elif result.status == ExecStatus.PIPELINE_SYNC:
                return results
            elif result.status == ExecStatus.FATAL_ERROR:
                error = psycopg.errors.error_from_result(result)
                raise error if error.sqlstate else psycopg.OperationalError(str(error))
            else:
                results.append(result)

    def _wait_for(self, events: int, deadline: float) -> None:
        with selectors.DefaultSelector() as selector:
            selector.register(self.pgconn.socket, events)
            if not selector.select(deadline - time.monotonic()):
                raise TimeoutError(f"the server did not answer within {REQUEST_SECONDS} s")
        self.pgconn.consume_input()


_Pool = ConnectionPool[Connection]


class Connections:
    """One process's pool, which is replaced when the server goes away.

    A pool that is kept hands out its other dead connections, hides why it cannot connect, and backs off
    for minutes.
    """

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        self._pool: _Pool | None = None
        self._lock = threading.Lock()

    def open(self) -> None:
        # Without its first connection, the pool would open a second one for the first caller.
        self._current_pool().wait(REQUEST_SECONDS)

    def execute(self, statement: str, values: tuple[object, ...]) -> list[Any]:
        deadline = time.monotonic() + REQUEST_SECONDS
        pool = self._current_pool()
        try:
            return self._execute_in(pool, statement, values, deadline)
        except psycopg.Error as error:
            if not _server_is_gone(error) or time.monotonic() + CONNECT_SECONDS > deadline:
                raise
        # Every statement is conditional on a token, so it is safe to send twice.
        return self._execute_in(self._current_pool(), statement, values, deadline)

    def close(self) -> None:
        if self._pool:
            self._discard(self._pool, patience=CONNECT_SECONDS)

    def _execute_in(self, pool: _Pool, statement: str, values: tuple[object, ...], deadline: float) -> list[Any]:
        try:
            connection = pool.getconn(deadline - time.monotonic())
            try:
                return connection.run(statement, values, deadline)
            finally:
                pool.putconn(connection)
        except (psycopg.Error, TimeoutError) as error:
            if isinstance(error, TimeoutError) or _server_is_gone(error):
                self._discard(pool, patience=0.1)
            raise

    def _current_pool(self) -> _Pool:
        if pool := self._pool:
            return pool
        psycopg.connect(**self._settings).close()  # Unlike the pool, this fails at once and with the reason.
        with self._lock:
            if self._pool is None:
                self._pool = ConnectionPool(
                    connection_class=Connection,
                    kwargs=self._settings,
                    configure=Connection.configure,
                    min_size=1,
                    max_size=MOST_CONNECTIONS,
                    num_workers=1,
                    open=True,
                )
                self._finalizer = weakref.finalize(self, _close_own, self._pool, os.getpid())
            return self._pool

    def _discard(self, pool: _Pool, patience: float) -> None:
        """Close the pool, and wait for each of its threads for up to `patience` seconds."""
        with self._lock:
            if self._pool is not pool:
                return
            self._pool = None
            self._finalizer.detach()
        pool.close(patience)


def _server_is_gone(error: psycopg.Error) -> bool:
    if error.sqlstate:
        return error.sqlstate.startswith(_SERVER_IS_GONE)
    return isinstance(error, psycopg.OperationalError)


def _close_own(pool: _Pool, pid: int) -> None:
    """A pool left open delays the interpreter's exit. But a child must not hang up on its parent's server."""
    if pid == os.getpid():
        pool.close()
