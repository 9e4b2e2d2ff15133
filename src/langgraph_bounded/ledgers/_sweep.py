"""When a SQL store deletes expired rows: with a save, now and then, and a bounded number at a time."""

from __future__ import annotations

import time

SWEEP_ROWS = 1000
_SECONDS_BETWEEN = 0.1


class SweepTimer:
    def __init__(self) -> None:
        self._next = 0.0

    def is_due(self) -> bool:
        """True once per interval. Two threads may both hear it, which does no harm."""
        if due := (now := time.monotonic()) >= self._next:
            self._next = now + _SECONDS_BETWEEN
        return due
