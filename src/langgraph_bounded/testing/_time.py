"""Skipping waits and moving the clock."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from .._errors import UsageError
from .._langgraph.retries import replace_backoff
from .._shared import checks, clock


class Clock:
    """The library's clock inside a `virtual_clock` block.

    Attributes:
        waits: The seconds of each wait that was skipped, in order.

    Example:
        ```python
        with virtual_clock() as clock:
            clock.advance(timedelta(hours=1))
        ```
    """

    def __init__(self) -> None:
        self.waits: list[float] = []
        self._is_open = False

    def advance(self, seconds: float | timedelta) -> None:
        """Move the clock forward. Call it inside a node to stand for slow work."""
        if not self._is_open:
            raise UsageError("A clock moves only inside its block: `with virtual_clock() as clock:`.")
        clock.advance(checks.seconds("seconds", seconds))


@contextmanager
def virtual_clock() -> Iterator[Clock]:
    """Skip every backoff, and move the library's clock by that much instead. The clock is put back afterwards.

    It applies to the whole process, sync and async. Deadlines, the `ttl` of `@cached` and `EvictingCache`, and a
    `memory://` ledger follow this clock. `time.time()`, node timeouts and the other ledgers do not.

    Yields:
        The clock, to move by hand and to read the skipped waits from.

    Example:
        ```python
        with virtual_clock() as clock:
            graph.invoke(question)
        print(clock.waits)
        ```
    """
    virtual = Clock()
    restore_backoff = replace_backoff(clock.sleep, clock.asleep)
    before = clock.offset, clock.skipping_waits, clock.skipped
    clock.skipping_waits, clock.skipped, virtual._is_open = True, virtual.waits, True
    try:
        yield virtual
    finally:
        virtual._is_open = False
        clock.offset, clock.skipping_waits, clock.skipped = before
        restore_backoff()
