"""The nearest deadline of the budgets around one invocation, as its tasks meet it."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable
from contextvars import Context

from .._shared import clock
from .net import Net

# A deadline that has moved by less than this keeps its timer.
_SLACK_SECONDS = 0.005


class Deadline:
    """It is worked out before each step, since a budget function or a grant can move it."""

    def __init__(self) -> None:
        self.net: Net | None = None
        """The net whose deadline it is, if any has one."""
        self._moment = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._listeners: set[Callable[[], None]] = set()

    def find(self, nets: Iterable[Net]) -> None:
        self.net = None
        for net in nets:
            left = None if net.budget.deadline is None else net.seconds_left()
            if left is not None and ((moment := clock.monotonic() + left) < self._moment or not self.net):
                self.net, self._moment = net, moment

    def halt_if_past(self) -> Net | None:
        """Stop the net if its time is up, and return it then."""
        if not self.net or clock.monotonic() < self._moment:
            return None
        self.net.halt("deadline")
        return self.net

    def add_listener(self, listener: Callable[[], None]) -> None:
        """Have the event loop call `listener` when the time is up. One timer serves all the tasks."""
        self._listeners.add(listener)
        loop = asyncio.get_running_loop()
        when = loop.time() + self._moment - clock.monotonic()
        if not self._timer or abs(self._timer.when() - when) > _SLACK_SECONDS:
            self.cancel_timer()
            # A copy of the task's context would keep the whole run in memory.
            self._timer = loop.call_at(when, self._expire, context=Context())

    def remove_listener(self, listener: Callable[[], None]) -> None:
        self._listeners.discard(listener)

    def _expire(self) -> None:
        self._timer = None
        while self._listeners:
            self._listeners.pop()()

    def cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
