"""The deadlines of the budgets around a task: whether one has passed, and how it cancels async work."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from contextvars import Context
from typing import Any

from .._budget import limits
from .._budget.budget import whole_of
from .._engine.enforcer import is_result_of
from .._engine.trial import note_would_stop
from .._shared import clock
from .graph_run import Nesting
from .net import Net

# How long a task may go on once a graph that it was waiting for has landed.
_MOMENT_SECONDS = 1.0


def halt_if_late(nets: Iterable[Net]) -> None:
    for net in nets:
        if (left := net.seconds_left()) is not None and left <= 0:
            net.halt("deadline")
        elif net.budget._tried and limits.time_reason(net.budget._tried, net.worked()):
            note_would_stop(net.account, "deadline")


def nearest(nets: Iterable[Net]) -> tuple[Net, float] | None:
    """The net whose deadline comes first, with the seconds until then."""
    found = None
    for net in nets:
        if (left := net.seconds_left()) is not None and (not found or left < found[1]):
            found = net, left
    return found


async def until_deadline(
    work: Callable[[], Awaitable[Any]], net: Net, seconds: float, nesting: Nesting, refusal: Callable[[], Exception]
) -> Any:
    """Await `work`, or stop the net after `seconds` and raise. One that waits for a graph may get its result."""
    loop, timeout = asyncio.get_running_loop(), asyncio.timeout(None)

    def expire() -> None:
        if net.is_open:
            net.halt("deadline")
            if (more := _seconds_to_spare(net, nesting)) > 0:
                timers.append(loop.call_later(more, expire, context=Context()))
            else:
                timeout.reschedule(loop.time())

    # A copy of the task's context would keep the whole run in memory for as long as the timer.
    timers = [loop.call_later(seconds, expire, context=Context())]
    try:
        async with timeout:
            return await work()
    except Exception as error:
        if not is_result_of(timeout, error):
            raise
    finally:
        timers[-1].cancel()
        expire = None  # type: ignore[assignment]  # It refers to itself.
    raise refusal()


def _seconds_to_spare(net: Net, nesting: Nesting) -> float:
    """How long to wait, past the deadline, before asking again whether to cancel."""
    work, whole = net.main.budget, whole_of(net.main.budget)
    left = net.main.seconds_left() or 0.0
    kept = (limits.seconds_left(whole, net.main.worked()) or 0.0) - left if whole is not work else 0.0
    moment = min(_MOMENT_SECONDS, kept / 4) if kept > 0.001 else _MOMENT_SECONDS
    if not nesting.graphs:
        # A graph may also have returned just before the deadline.
        return max(nesting.landed_at + moment, nesting.returned_at + moment / 10) - clock.monotonic()
    # A sync node cannot be cancelled, and must not take the time that is kept for the last word.
    return min(moment, left + kept / 2 + moment) if kept > 0.001 and net.main.has_last_word else moment
