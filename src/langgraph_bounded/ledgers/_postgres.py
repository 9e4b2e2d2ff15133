"""A ledger in Postgres. Each operation is one autocommitted statement, so a frozen worker holds no lock."""

from __future__ import annotations

import os
import threading
import weakref
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg_pool import ConnectionPool

from .._errors import LedgerError
from ._ledger import Ledger
from ._process import PerProcess
from ._record import FORMAT, Row, check_format
from ._sweep import SWEEP_ROWS, SweepTimer
from ._threads import WORKERS
from ._urls import ServerUrl

_TIMEOUT_SECONDS = 10
_DEFAULTS = {
    "connect_timeout": 5,
    "tcp_user_timeout": _TIMEOUT_SECONDS * 1000,
    "keepalives_idle": _TIMEOUT_SECONDS,
    "fallback_application_name": "langgraph-bounded",
}
# Whatever the database's defaults are, a claim must be durable and a race must not be an error.
_SESSION = f"""
    SELECT set_config('default_transaction_isolation', 'read committed', false),
        CASE WHEN current_setting('synchronous_commit') = 'off'
            THEN set_config('synchronous_commit', 'on', false) END,
        CASE WHEN current_setting('statement_timeout') = '0'
            THEN set_config('statement_timeout', '{_TIMEOUT_SECONDS}s', false) END"""

_CREATION_LOCK = int.from_bytes(b"bounded")
_SCHEMA = f"""
    SELECT pg_advisory_xact_lock({_CREATION_LOCK});
    CREATE TABLE IF NOT EXISTS bounded_format (version integer NOT NULL);
    INSERT INTO bounded_format SELECT {FORMAT} WHERE NOT EXISTS (SELECT FROM bounded_format);
    CREATE TABLE IF NOT EXISTS bounded_writes (
        id text COLLATE "C" PRIMARY KEY,
        token text NOT NULL,
        done boolean NOT NULL,
        created_at float8 NOT NULL,
        updated_at float8 NOT NULL,
        expires_at float8,
        body text NOT NULL,
        result bytea NOT NULL
    );
    CREATE INDEX IF NOT EXISTS bounded_writes_unfinished ON bounded_writes (created_at) WHERE NOT done;
    CREATE INDEX IF NOT EXISTS bounded_writes_expiry ON bounded_writes (expires_at)
        WHERE expires_at IS NOT NULL"""

_NOW = "date_part('epoch', now())"
_COLUMNS = f"id, token, done, body, result, created_at, updated_at, {_NOW}"
_LIVE = f"(expires_at IS NULL OR expires_at > {_NOW})"
# "None" is sent as -1: psycopg prepares a statement anew for each mix of types.
_EXPIRY = f"{_NOW} + nullif($6, -1)"

_GET = f"SELECT {_COLUMNS} FROM bounded_writes WHERE id = $1 AND {_LIVE}"
_UNFINISHED = f"SELECT {_COLUMNS} FROM bounded_writes WHERE NOT done AND {_LIVE}"
_INSERT = f"""
    WITH found AS ({_GET}), made AS (
        INSERT INTO bounded_writes AS old (id, token, done, body, result, created_at, updated_at, expires_at)
        SELECT $1, $2, $3, $4, $5, {_NOW}, {_NOW}, {_EXPIRY} WHERE NOT EXISTS (SELECT FROM found)
        ON CONFLICT (id) DO UPDATE
        SET token = $2, done = $3, body = $4, result = $5,
            created_at = {_NOW}, updated_at = {_NOW}, expires_at = excluded.expires_at
        WHERE old.expires_at <= {_NOW}
        RETURNING {_COLUMNS}
    )
    SELECT * FROM found UNION ALL SELECT * FROM made"""
_REPLACE = f"""
    UPDATE bounded_writes
    SET token = $2, done = $3, body = $4, result = $5, updated_at = {_NOW}, expires_at = {_EXPIRY}
    WHERE id = $1 AND token = $7 AND $8 IN (-1, updated_at) AND {_LIVE} RETURNING true"""
# One statement, so that sweeping costs no round trip.
_REPLACE_AND_SWEEP = f"""
    WITH swept AS (
        DELETE FROM bounded_writes WHERE id = ANY (ARRAY(
            SELECT id FROM bounded_writes WHERE expires_at <= {_NOW}
            ORDER BY expires_at LIMIT {SWEEP_ROWS} FOR UPDATE SKIP LOCKED
        ))
    ) {_REPLACE}"""
_DELETE = f"""
    DELETE FROM bounded_writes
    WHERE id = $1 AND token = $2 AND $3 IN (-1, updated_at) AND {_LIVE} RETURNING true"""


class PostgresLedger(Ledger):
    def __init__(self, url: ServerUrl, *, create: bool) -> None:
        self._url = url
        self._sweep = SweepTimer()
        try:
            settings = {**_DEFAULTS, **conninfo_to_dict(url.full), "autocommit": True}
        except psycopg.ProgrammingError:
            raise url.refused() from None
        self._connections = PerProcess(lambda: _Connections(settings))
        self._ask(self._prepare, settings, create)
        self._ask(self._connections.get().pool)

    def __repr__(self) -> str:
        return f"<Ledger {self._url.shown}>"

    def insert(self, row: Row) -> Row:
        # A rival's row that was committed during the statement shows only to the next one.
        while not (found := self._execute(_INSERT, *row[:5], _number(row.ttl))):
            pass
        return Row(*found[0])

    def replace(self, row: Row, token: str, updated_at: float | None = None) -> bool:
        statement = _REPLACE_AND_SWEEP if row.done and self._sweep.is_due() else _REPLACE
        return bool(self._execute(statement, *row[:5], _number(row.ttl), token, _number(updated_at)))

    def delete(self, id: str, token: str, updated_at: float | None = None) -> bool:
        return bool(self._execute(_DELETE, id, token, _number(updated_at)))

    def get(self, id: str) -> Row | None:
        return next((Row(*found) for found in self._execute(_GET, id)), None)

    def unfinished(self) -> list[Row]:
        return [Row(*found) for found in self._execute(_UNFINISHED)]

    def close(self) -> None:
        super().close()
        self._connections.get().close()

    def _execute(self, statement: str, *values: object) -> list[Any]:
        return self._connections.get().execute(statement, values)

    def _prepare(self, settings: dict[str, Any], create: bool) -> None:
        with psycopg.connect(**settings) as connection:
            _configure(connection)
            # Looking first lets a role without CREATE use a ledger that is there.
            if connection.execute("SELECT to_regclass('bounded_format')").fetchone() == (None,):
                if not create:
                    raise LedgerError(f"There is no ledger in {self._url.shown}. Check the database's name.")
                connection.execute(_SCHEMA)
            [(version,)] = connection.execute("SELECT max(version) FROM bounded_format")
            check_format(version, repr(self))


def _number(value: float | None) -> float:
    return -1.0 if value is None else float(value)


def _configure(connection: psycopg.Connection[Any]) -> None:
    connection.execute(_SESSION)


class _Connection(psycopg.Connection[Any]):
    @cached_property
    def _cursors(self) -> dict[str, psycopg.RawCursor[Any]]:
        """One per statement, because a cursor keeps its adapters only while its statement is the same."""
        return {}

    def run(self, statement: str, values: tuple[object, ...]) -> list[Any]:
        if (cursor := self._cursors.get(statement)) is not None:
            return cursor.execute(statement, values, prepare=True, binary=True).fetchall()
        cursor = psycopg.RawCursor(self)
        # In a pipeline, preparing the statement takes no round trip of its own.
        with self.pipeline() if psycopg.Pipeline.is_supported() else nullcontext():
            cursor.execute(statement, values, prepare=True, binary=True)
        self._cursors[statement] = cursor
        return cursor.fetchall()


_Pool = ConnectionPool[_Connection]


class _Connections:
    """One process's pool, replaced whole when the server goes away.

    A pool that is kept hands out its other dead connections, hides why it cannot connect, and backs off
    for minutes.
    """

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        self._pool: _Pool | None = None
        self._lock = threading.Lock()

    def execute(self, statement: str, values: tuple[object, ...]) -> list[Any]:
        pool = self.pool()
        try:
            return _execute(pool, statement, values)
        except psycopg.OperationalError as error:
            if error.sqlstate and not error.sqlstate.startswith(("08", "57P")):
                raise
        # Every statement is conditional on a token, so it is safe to send twice.
        self._discard(pool)
        return _execute(self.pool(), statement, values)

    def close(self) -> None:
        if self._pool:
            self._discard(self._pool)

    def pool(self) -> _Pool:
        if pool := self._pool:
            return pool
        psycopg.connect(**self._settings).close()  # Fails at once, and with the reason.
        with self._lock:
            if self._pool is None:
                pool = ConnectionPool(
                    connection_class=_Connection,
                    kwargs=self._settings,
                    configure=_configure,
                    min_size=1,
                    max_size=WORKERS + 2,
                    num_workers=1,
                    timeout=_TIMEOUT_SECONDS,
                    open=True,
                )
                pool.wait(_TIMEOUT_SECONDS)  # Or the first caller makes it open a second connection.
                self._finalizer = weakref.finalize(self, _close_own, pool, os.getpid())
                self._pool = pool
            return self._pool

    def _discard(self, pool: _Pool) -> None:
        with self._lock:
            if self._pool is not pool:
                return
            self._pool = None
            self._finalizer.detach()
        pool.close()


def _close_own(pool: _Pool, pid: int) -> None:
    """A pool left open delays the interpreter's exit. But a child must not hang up on its parent's server."""
    if pid == os.getpid():
        pool.close()


def _execute(pool: _Pool, statement: str, values: tuple[object, ...]) -> list[Any]:
    connection = pool.getconn()
    try:
        return connection.run(statement, values)
    finally:
        pool.putconn(connection)
