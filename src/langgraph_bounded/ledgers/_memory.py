"""A ledger in this process's memory, for tests. It follows the clock that `testing` moves."""

from __future__ import annotations

import heapq
import math
import threading

from .._shared import clock
from ._ledger import Ledger
from ._process import PerProcess
from ._record import Row


class MemoryLedger(Ledger):
    def __init__(self) -> None:
        self._rows: dict[str, Row] = {}
        # When to look whether a row has expired, as a heap and by id. A row that is replaced often keeps one entry.
        self._checks: list[tuple[float, str]] = []
        self._check_at: dict[str, float] = {}
        self._lock = PerProcess(threading.Lock)

    def __repr__(self) -> str:
        return "<Ledger memory://>"

    def insert(self, row: Row) -> Row:
        with self._lock.get():
            now = self._sweep()
            return (self._rows.get(row.id) or self._write(row, now, now))._replace(read_at=now)

    def replace(self, row: Row, token: str, updated_at: float | None = None) -> bool:
        with self._lock.get():
            now = self._sweep()
            if matches := self._matches(row.id, token, updated_at):
                self._write(row, self._rows[row.id].created_at, now)
            return matches

    def delete(self, id: str, token: str, updated_at: float | None = None) -> bool:
        with self._lock.get():
            self._sweep()
            if matches := self._matches(id, token, updated_at):
                del self._rows[id]
            return matches

    def get(self, id: str) -> Row | None:
        with self._lock.get():
            now = self._sweep()
            return self._rows[id]._replace(read_at=now) if id in self._rows else None

    def unfinished(self) -> list[Row]:
        with self._lock.get():
            now = self._sweep()
            return [row._replace(read_at=now) for row in self._rows.values() if not row.done]

    def _matches(self, id: str, token: str, updated_at: float | None) -> bool:
        row = self._rows.get(id)
        return row is not None and row.token == token and updated_at in (None, row.updated_at)

    def _write(self, row: Row, created_at: float, now: float) -> Row:
        self._rows[row.id] = row._replace(created_at=created_at, updated_at=now)
        if row.ttl is not None:
            self._check_by(now + row.ttl, row.id)
        return self._rows[row.id]

    def _check_by(self, moment: float, id: str) -> None:
        if moment < self._check_at.get(id, math.inf):
            self._check_at[id] = moment
            heapq.heappush(self._checks, (moment, id))

    def _sweep(self) -> float:
        """Remove what has expired, and return the time."""
        now = clock.now()
        while self._checks and self._checks[0][0] <= now:
            _, id = heapq.heappop(self._checks)
            self._check_at.pop(id, None)
            if (row := self._rows.get(id)) and row.ttl is not None:
                if row.updated_at + row.ttl <= now:
                    del self._rows[id]
                else:
                    self._check_by(row.updated_at + row.ttl, id)
        return now
