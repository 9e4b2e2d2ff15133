"""Lets one caller work on a key while the others wait, in any thread or event loop of this process."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Hashable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any


class Flight:
    """One caller's work on a key, and what it leaves for those who wait."""

    def __init__(self) -> None:
        self.finished = False
        """Whether the work came to its end, and did not raise."""
        self.entry: Any = None
        self._over: Future[None] = Future()
        self._over.set_running_or_notify_cancel()  # So that a cancelled waiter cannot cancel it for all.

    def wait(self) -> None:
        self._over.result()

    async def await_end(self) -> None:
        await asyncio.wrap_future(self._over)


_flights: dict[Hashable, Flight] = {}
_leading: ContextVar[tuple[Flight, ...]] = ContextVar("bounded_cache_flights", default=())

if hasattr(os, "register_at_fork"):  # A child has none of the threads that it would wait for.
    os.register_at_fork(after_in_child=_flights.clear)


@contextmanager
def join(key: Hashable) -> Iterator[tuple[Flight, bool]]:
    """The flight for `key`, and whether this caller leads it. It ends when its leader leaves the block."""
    mine = Flight()
    flight = _flights.setdefault(key, mine)  # Atomic, for keys of built-in types.
    if flight is not mine:
        # A call that re-enters its own key would wait for itself.
        yield (mine, True) if flight in _leading.get() else (flight, False)
        return
    token = _leading.set((*_leading.get(), mine))
    try:
        yield mine, True
    finally:
        _flights.pop(key, None)
        mine._over.set_result(None)
        _leading.reset(token)
