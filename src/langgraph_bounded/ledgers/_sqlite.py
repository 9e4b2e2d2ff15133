"""A ledger in a SQLite file. Each operation is one statement, and so one durable commit."""

from __future__ import annotations

import os
import random
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, TypeVar

from .._errors import LedgerError
from .._shared.log import printable
from ._record import FORMAT, Row, check_format
from ._sql import GET, INSERT, REPLACE, SWEEP_ROWS, SqlLedger
from ._threads import REQUEST_SECONDS

T = TypeVar("T")

# SQLite waits for its write lock only this long at a time, so that the threads that share a connection take turns.
_BUSY_SECONDS = 0.1
_NOW = "((julianday('now') - 2440587.5) * 86400)"

_SCHEMA = (
    "CREATE TABLE bounded_format (version INTEGER NOT NULL)",
    f"INSERT INTO bounded_format VALUES ({FORMAT})",
    """CREATE TABLE bounded_writes (
    id TEXT PRIMARY KEY NOT NULL,
    token TEXT NOT NULL,
    done INTEGER NOT NULL,
    created_at REAL NOT NULL,
    updated_at REAL NOT NULL,
    expires_at REAL,
    body TEXT NOT NULL,
    result BLOB NOT NULL
)""",
    "CREATE INDEX bounded_writes_unfinished ON bounded_writes (done) WHERE done = 0",
    "CREATE INDEX bounded_writes_expiry ON bounded_writes (expires_at) WHERE expires_at IS NOT NULL",
)
_SWEEP = f"""
    DELETE FROM bounded_writes
    WHERE rowid IN (SELECT rowid FROM bounded_writes WHERE expires_at <= $now LIMIT {SWEEP_ROWS})"""
_RENEW = """
    UPDATE bounded_writes SET updated_at = $now FROM (VALUES {pairs}) AS held
    WHERE id = held.column1 AND token = held.column2 RETURNING token"""


class SqliteLedger(SqlLedger):
    _leases_per_request = 400  # Each takes two of the 999 parameters that any SQLite allows.

    def __init__(self, path: Path, *, create: bool) -> None:
        self._path, self._address = path, str(path)
        self._lock = threading.Lock()
        self._connection: sqlite3.Connection | None = None
        self._check_path(create)
        with _no_fork:
            _ledgers.add(self)
        self._ask(self._in_turn, lambda: self._prepare(create))

    def __repr__(self) -> str:
        return f"<Ledger sqlite:///{printable(self._path)}>"

    def close(self) -> None:
        super().close()
        with self._lock:
            self._disconnect()

    def _renew_leases(self, rows: Sequence[Row]) -> set[str]:
        statement = _RENEW.format(pairs=", ".join(["(?, ?)"] * len(rows)))
        return {token for (token,) in self._execute(statement, *(part for row in rows for part in row[:2]))}

    def _execute(self, statement: str, *values: object) -> list[Any]:
        return self._in_turn(lambda: self._run(statement, *values))

    def _find_or_insert(self, *values: object) -> list[Any]:
        # Reading first lets a replay go ahead while another process is writing.
        return self._in_turn(lambda: self._run(GET, values[0]) or self._run(INSERT, *values))

    def _sweep_and_replace(self, *values: object) -> list[Any]:
        return self._in_turn(lambda: self._run(_SWEEP) or self._run(REPLACE, *values))  # A sweep returns no rows.

    def _run(self, statement: str, *values: object) -> list[Any]:
        self._connection = self._connection or self._connect("rw")
        # SQLite uses a partial index only if the condition is spelled as it is there.
        statement = statement.replace("$now", _NOW).replace("NOT done", "done = 0")
        # `$1` is bound by its name. As `?1` it would make Python 3.12.0 to 3.12.3 give a DeprecationWarning.
        by_name = {str(number): value for number, value in enumerate(values, 1)}
        return self._connection.execute(statement, by_name if "$1" in statement else values).fetchall()

    def _in_turn(self, use: Callable[[], T]) -> T:
        """Call `use` once no other thread has the connection and no other process has the database.

        All the statements of one operation go in one turn, so that they share a deadline.
        """
        deadline = time.monotonic() + REQUEST_SECONDS
        while (left := deadline - time.monotonic()) > 0 and self._lock.acquire(timeout=left):
            try:
                return use()
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode & 255 != sqlite3.SQLITE_BUSY:
                    raise
            finally:
                self._lock.release()
            time.sleep(random.uniform(0, 0.02))
        raise TimeoutError(f"the database is locked, and has been for {REQUEST_SECONDS} s")

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def _connect(self, mode: str) -> sqlite3.Connection:
        uri = f"{self._path.as_uri()}?mode={mode}"
        connection = sqlite3.connect(
            uri, uri=True, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False
        )
        try:
            connection.executescript("PRAGMA synchronous = FULL; PRAGMA fullfsync = ON")
        except sqlite3.Error as error:
            connection.close()
            if error.sqlite_errorcode == sqlite3.SQLITE_NOTADB:
                raise self._no_ledger("it is not a SQLite database") from None
            raise
        return connection

    def _check_path(self, create: bool) -> None:
        if sqlite3.sqlite_version_info < (3, 35):
            raise LedgerError(f"The ledger needs SQLite 3.35, but this Python has {sqlite3.sqlite_version}.")
        if os.path.isdir(self._path):
            raise self._no_ledger("it is a directory")
        # SQLite takes such a file for an empty database, and would overwrite it.
        if os.path.isfile(self._path) and os.path.getsize(self._path) == 1:
            raise self._no_ledger("it is not a SQLite database")
        if not os.path.exists(needed := self._path.parent if create else self._path):
            raise LedgerError(
                f"{printable(needed)} does not exist. "
                "A relative path is written sqlite:///writes.db, and an absolute one sqlite:////data/writes.db."
            )

    def _prepare(self, create: bool) -> None:
        with closing(self._connect("rwc" if create else "rw")) as connection:
            if self._is_ledger(connection):
                return
            if not create:
                raise self._no_ledger("it is empty")
            connection.execute("PRAGMA journal_mode = WAL")
            connection.execute("BEGIN IMMEDIATE")
            if not self._is_ledger(connection):
                for statement in _SCHEMA:
                    connection.execute(statement)
            connection.execute("COMMIT")

    def _is_ledger(self, connection: sqlite3.Connection) -> bool:
        """False for an empty database. Any other that is no ledger is refused."""
        names = {name for (name,) in connection.execute("SELECT name FROM sqlite_master")}
        if "bounded_format" in names:
            [(version,)] = connection.execute("SELECT max(version) FROM bounded_format")
            check_format(version, repr(self))
        elif names:
            raise self._no_ledger("it is a database with other tables")
        return bool(names)

    def _no_ledger(self, reason: str) -> LedgerError:
        return LedgerError(f"{printable(self._path)} is not a ledger: {reason}. Give the ledger a file of its own.")


# A child that inherits an open connection believes that it holds the parent's file locks, even on
# connections that it opens itself, and can lose commits. So none is open during a fork.
_ledgers: weakref.WeakSet[SqliteLedger] = weakref.WeakSet()
_no_fork = threading.Lock()
_paused: list[SqliteLedger] = []


def _before_fork() -> None:
    _no_fork.acquire()
    for ledger in list(_ledgers):
        ledger._lock.acquire()
        _paused.append(ledger)
        ledger._disconnect()


def _after_fork() -> None:
    while _paused:
        _paused.pop()._lock.release()
    _no_fork.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
