"""What the ledgers in SQLite and Postgres share: one table, and most statements on it.

In a statement, `$1` is its first value, and `$now` is the store's time in seconds since the epoch.
"""

from __future__ import annotations

import time
from abc import abstractmethod
from typing import Any

from ._ledger import Ledger
from ._record import Row

SWEEP_ROWS = 1000
_SECONDS_BETWEEN_SWEEPS = 0.1

_EXPIRY = "$now + nullif($6, -1)"
_LIVE = "(expires_at IS NULL OR expires_at > $now)"
_COLUMNS = "id, token, done, body, result, created_at, updated_at, $now"

GET = f"SELECT {_COLUMNS} FROM bounded_writes WHERE id = $1 AND {_LIVE}"
_UNFINISHED = f"SELECT {_COLUMNS} FROM bounded_writes WHERE NOT done AND {_LIVE}"
# It takes the place of an expired row, and returns nothing if there is a live one.
INSERT = f"""
    INSERT INTO bounded_writes AS stored (id, token, done, body, result, created_at, updated_at, expires_at)
    SELECT $1, $2, $3, $4, $5, $now, $now, {_EXPIRY} WHERE NOT EXISTS ({GET})
    ON CONFLICT (id) DO UPDATE
    SET token = $2, done = $3, body = $4, result = $5, created_at = $now, updated_at = $now, expires_at = {_EXPIRY}
    WHERE stored.expires_at <= $now RETURNING {_COLUMNS}"""
REPLACE = f"""
    UPDATE bounded_writes SET token = $2, done = $3, body = $4, result = $5, updated_at = $now, expires_at = {_EXPIRY}
    WHERE id = $1 AND token = $7 AND $8 IN (-1, updated_at) AND {_LIVE} RETURNING true"""
_DELETE = f"""
    DELETE FROM bounded_writes WHERE id = $1 AND token = $2 AND $3 IN (-1, updated_at) AND {_LIVE} RETURNING true"""


class SqlLedger(Ledger):
    _next_sweep_at = 0.0

    @abstractmethod
    def _execute(self, statement: str, *values: object) -> list[Any]:
        """Run and commit one statement, and return its rows."""

    @abstractmethod
    def _find_or_insert(self, *values: object) -> list[Any]:
        """The rows of `GET`, or else of `INSERT`."""

    @abstractmethod
    def _sweep_and_replace(self, *values: object) -> list[Any]:
        """Delete up to `SWEEP_ROWS` expired rows, and run `REPLACE`."""

    def insert(self, row: Row) -> Row:
        # A rival's row that was committed meanwhile shows only to the next try.
        while not (found := self._find_or_insert(*row[:5], _number(row.ttl))):
            pass
        return _row(found[0])

    def replace(self, row: Row, token: str, updated_at: float | None = None) -> bool:
        values = (*row[:5], _number(row.ttl), token, _number(updated_at))
        if row.done and (now := time.monotonic()) >= self._next_sweep_at:
            self._next_sweep_at = now + _SECONDS_BETWEEN_SWEEPS
            return bool(self._sweep_and_replace(*values))
        return bool(self._execute(REPLACE, *values))

    def delete(self, id: str, token: str, updated_at: float | None = None) -> bool:
        return bool(self._execute(_DELETE, id, token, _number(updated_at)))

    def get(self, id: str) -> Row | None:
        return next(map(_row, self._execute(GET, id)), None)

    def unfinished(self) -> list[Row]:
        return list(map(_row, self._execute(_UNFINISHED)))


def _number(value: float | None) -> float:
    """`None` is sent as -1, so that a prepared statement always gets the same types."""
    return -1.0 if value is None else float(value)


def _row(values: Any) -> Row:
    return Row(values[0], values[1], bool(values[2]), *values[3:])
