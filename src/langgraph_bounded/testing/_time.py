"""Skipping waits and moving the clock."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from .. import _clock
from .._budget.budget import amount
from .._errors import UsageError
from .._langgraph import replace_backoff


class Clock:
    """The library's clock inside a `virtual_clock` block.

    Attributes:
        waits: The seconds of each wait that was skipped, in order.
    """

    def __init__(self) -> None:
        self.waits: list[float] = []
        self._is_open = False

    def advance(self, seconds: float | timedelta) -> None:
        """Move the clock forward. Call it inside a node to stand for slow work."""
        if not self._is_open:
            raise UsageError("A clock moves only inside its block: `with virtual_clock() as clock:`.")
        if isinstance(seconds, timedelta):
            seconds = seconds.total_seconds()
        _clock.advance(amount("seconds", seconds, "seconds"))


@contextmanager
def virtual_clock() -> Iterator[Clock]:
    """Skip every backoff, and move the library's clock by that much instead. The clock is put back afterwards.

    It holds for the whole process, sync and async. Deadlines, the `ttl` of `@cached` and `EvictingCache`, and a
    `memory://` ledger follow this clock. `time.time()`, node timeouts and the other ledgers do not.

    Yields:
        The clock, to move by hand and to read the skipped waits from.
    """
    clock = Clock()
    restore_backoff = replace_backoff(_clock.sleep, _clock.asleep)
    before = _clock.offset, _clock.skipping_waits, _clock.skipped
    _clock.skipping_waits, _clock.skipped, clock._is_open = True, clock.waits, True
    try:
        yield clock
    finally:
        clock._is_open = False
        _clock.offset, _clock.skipping_waits, _clock.skipped = before
        restore_backoff()
