"""A ledger in this process's memory, for tests. It follows the clock that `testing` moves."""

from __future__ import annotations

import math
import threading

from cachetools import TLRUCache

from .._shared import clock
from ._ledger import Ledger
from ._process import PerProcess
from ._record import Row


class MemoryLedger(Ledger):
    def __init__(self) -> None:
        self._rows: TLRUCache[str, Row] = TLRUCache(math.inf, _expiry, clock.now)
        self._lock = PerProcess(threading.Lock)

    def __repr__(self) -> str:
        return "<Ledger memory://>"

    def insert(self, row: Row) -> Row:
        with self._lock.get(), self._rows.timer as now:
            return (self._rows.get(row.id) or self._write(row, now, now))._replace(read_at=now)

    def replace(self, row: Row, token: str, updated_at: float | None = None) -> bool:
        with self._lock.get(), self._rows.timer as now:
            if matches := self._matches(row.id, token, updated_at):
                self._write(row, self._rows.pop(row.id).created_at, now)
            return matches

    def delete(self, id: str, token: str, updated_at: float | None = None) -> bool:
        with self._lock.get(), self._rows.timer:
            if matches := self._matches(id, token, updated_at):
                del self._rows[id]
            return matches

    def get(self, id: str) -> Row | None:
        with self._lock.get(), self._rows.timer as now:
            return self._rows[id]._replace(read_at=now) if id in self._rows else None

    def unfinished(self) -> list[Row]:
        with self._lock.get(), self._rows.timer as now:
            return [row._replace(read_at=now) for row in self._rows.values() if not row.done]

    def _matches(self, id: str, token: str, updated_at: float | None) -> bool:
        row = self._rows.get(id)
        return row is not None and row.token == token and updated_at in (None, row.updated_at)

    def _write(self, row: Row, created_at: float, now: float) -> Row:
        self._rows[row.id] = stored = row._replace(created_at=created_at, updated_at=now)
        return stored


def _expiry(id: str, row: Row, now: float) -> float:
    return math.inf if row.ttl is None else now + row.ttl
