"""Takes all the holds of one model call or reservation, and waits while only other holds are in the way."""

from __future__ import annotations

import asyncio
import math
from abc import abstractmethod
from collections.abc import Callable, Collection, Generator, Iterable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import closing, suppress
from typing import Any, NamedTuple, Protocol

from .._budget.holds import Hold, Verdict
from .._budget.quota import Quantity
from .._shared import clock
from .._shared.threads import is_on_event_loop, replace_own_thread, until_done
from .run import Run

# For a quota, and for a stream that is paused.
LONGEST_WAIT_SECONDS = 60.0
# A waiter also looks up from time to time, to follow a clock that a test moves and to see whether it is in the way.
_FIRST_LOOK_SECONDS, _LAST_LOOK_SECONDS = 0.25, 4.0

Waits = Generator[tuple[Future[None], float], None, None]
"""Yields each future to wait for, with the most seconds, so that sync and async callers share the steps."""


class Refusal(NamedTuple):
    """The verdict that work may not start or go on. Nothing has happened until `error` is called."""

    refuse: Callable[[str, Any], BaseException]
    reason: str
    detail: str | None = None

    def error(self) -> BaseException:
        """Stop the run, and return what to raise."""
        return self.refuse(self.reason, self.detail)


class HoldOfWork(Hold):
    """A hold as its work uses it, whether it is on a run or on a quota."""

    loop: asyncio.AbstractEventLoop | None = None
    """The event loop of its work, if that is async."""

    @abstractmethod
    def ask(self) -> None:
        """Join the line. The verdict may come later."""

    @abstractmethod
    def release(self) -> None:
        """Leave the line with nothing to charge. A second call does nothing."""

    @abstractmethod
    def serve_line(self) -> None:
        """Have the line's waiters judged again."""

    @abstractmethod
    def streamed(self, served: Quantity) -> Verdict:
        """Take note of what its stream has come to, and say whether that fits."""

    @abstractmethod
    def refusal(self) -> Refusal:
        """Why it was not granted, or its stream may not go on."""

    def patience(self) -> float:
        """For how many seconds it may be blocked, whatever else ends a wait."""
        return math.inf


class Watcher(Protocol):
    """An enforcer around the work."""

    def objection(self) -> Refusal | None: ...
    def seconds_left(self) -> float | None: ...


class Holds:
    """The holds of one piece of work, of which it gets all or none.

    Args:
        makers: Each makes a hold in one line. All work has its lines in the same order, so that none waits in a circle.
        own: The holds that cannot end before this work does.
        runs: Those whose stop wakes it.
        is_cancelled: Whether the code that a thread is waiting for has been given up.
        idle_streams: Gives the holds of streams nearby that have not moved since it was last called.
    """

    granted: Sequence[HoldOfWork] = ()
    refusal: Refusal | None = None
    _woken: Future[None] | None = None
    _obstacle: HoldOfWork | None = None
    _loop: asyncio.AbstractEventLoop | None = None

    def __init__(
        self,
        makers: Sequence[Callable[[], HoldOfWork]],
        own: Collection[HoldOfWork],
        watchers: Sequence[Watcher],
        runs: Sequence[Run],
        is_cancelled: Callable[[], bool],
        idle_streams: Callable[[], Iterable[HoldOfWork]] = tuple,
    ) -> None:
        self._makers, self._own, self._watchers, self._runs = makers, frozenset(own), watchers, runs
        self._is_cancelled, self._idle_streams = is_cancelled, idle_streams
        self._open: dict[int, HoldOfWork] = {}

    def take(self) -> None:
        """Set `granted` or `refusal`. On an event loop it does not wait for room, which would block the holders."""
        if not self._ask(may_wait := not is_on_event_loop()):
            self._sleep_through(self._taking(may_wait))

    async def atake(self) -> None:
        self._loop = asyncio.get_running_loop()
        if not self._ask(may_wait=True):
            await self._await(self._taking(may_wait=True))

    def pause(self, hold: HoldOfWork) -> None:
        """Wait until the hold of a stream is no longer blocked, or set `refusal`."""
        self._sleep_through(self._pausing(hold, may_wait=not is_on_event_loop()))

    async def apause(self, hold: HoldOfWork) -> None:
        await self._await(self._pausing(hold, may_wait=True))

    def _sleep_through(self, waits: Waits) -> None:
        with closing(waits):
            for woken, seconds in waits:
                try:
                    woken.result(seconds)
                except TimeoutError:
                    self._replace_own_thread()

    async def _await(self, waits: Waits) -> None:
        with closing(waits):
            for woken, seconds in waits:
                await until_done(woken, seconds)

    def _pausing(self, hold: HoldOfWork, may_wait: bool) -> Waits:
        self._obstacle, hold.wake = hold, self.wake
        give_up_at = clock.monotonic() + min(hold.patience(), LONGEST_WAIT_SECONDS if may_wait else 0)
        try:
            yield from self._until(lambda: hold.verdict != "blocked", give_up_at)
        finally:
            self._obstacle = hold.wake = None

    def wake(self) -> None:
        if woken := self._woken:
            with suppress(InvalidStateError):
                woken.set_result(None)

    def _ask(self, may_wait: bool) -> bool:
        """Join the lines that it is not in, up to one that has no room. Return whether it has all its holds now."""
        has_all = True
        for index, make in enumerate(self._makers):
            if not (hold := self._open.get(index)):
                hold = self._open[index] = make()
                hold.wake, hold.own, hold.loop, hold.may_wait = self.wake, self._own, self._loop, may_wait
                hold.ask()
            if (verdict := hold.verdict) in ("blocked", "refused"):
                return False
            has_all = has_all and verdict is not None
        if has_all:
            self.granted = [self._open.pop(index) for index in range(len(self._makers))]
            for hold in self.granted:
                hold.wake = None
        return has_all

    def _taking(self, may_wait: bool) -> Waits:
        waited_for: set[int] = set()
        try:
            while True:
                if not self.refusal and any(hold.verdict is None for hold in self._open.values()):
                    yield from self._until(lambda: all(hold.verdict or hold.error for hold in self._open.values()))
                if not self.refusal and (index := self._find_obstacle()) is not None:
                    # It keeps a hold meanwhile only where it has had its turn, and would have to queue again.
                    self._release(keep={index, *(earlier for earlier in waited_for if earlier < index)})
                    waited_for.add(index)
                    yield from self._wait_for_turn(self._open[index], may_wait)
                elif self.refusal or self._ask(may_wait):
                    return
        finally:
            self._release(keep=())

    def _find_obstacle(self) -> int | None:
        """Set `refusal` or raise if a line turns it away. Otherwise return the first in which it is blocked."""
        holds = sorted(self._open.items())
        for _, hold in holds:
            if hold.error:
                raise hold.error
            if hold.verdict == "refused":
                self.refusal = hold.refusal()
                return None
        return next((index for index, hold in holds if hold.verdict == "blocked"), None)

    def _release(self, keep: Collection[int]) -> None:
        for index in [index for index in self._open if index not in keep]:
            self._open.pop(index).release()

    def _wait_for_turn(self, hold: HoldOfWork, may_wait: bool) -> Waits:
        stalled = [*self._own, *(other for other in self._open.values() if other is not hold)] if may_wait else []
        for other in stalled:
            other.stalled_by.append(self)
            other.serve_line()
        self._obstacle, known = hold, len(self._own)
        try:
            give_up_at = clock.monotonic() + (hold.patience() if may_wait else 0)
            yield from self._until(
                lambda: hold.verdict != "blocked" or hold.error or len(self._own) > known, give_up_at
            )
        finally:
            for other in stalled:
                other.stalled_by.remove(self)
            # A deadline ends an async wait by cancelling it, and a busy quota is the reason all the same.
            if hold.verdict == "blocked" and not self.refusal and self._seconds_left() <= 0:
                self.refusal = self._objection()
            self._obstacle = None
        if len(self._own) > known:
            self._release(keep=())

    def _until(self, is_over: Callable[[], object], give_up_at: float = math.inf) -> Waits:
        """Wait, but set `refusal` at a stop, at a deadline or at `give_up_at`, and raise at a cancellation."""
        pause = _FIRST_LOOK_SECONDS
        try:
            while True:
                woken = self._woken = Future()
                for run in self._runs:
                    run.waiters.add(self)
                if self._is_cancelled():
                    raise asyncio.CancelledError
                self.refusal = self._objection()
                if self.refusal or is_over():
                    return
                if self._obstacle and clock.monotonic() >= give_up_at:
                    self.refusal = self._obstacle.refusal()
                    return
                yield woken, max(min(pause, self._seconds_left(), give_up_at - clock.monotonic()), 0)
                if not woken.done():
                    pause = min(pause * 2, _LAST_LOOK_SECONDS)
                    self._own = self._own.union(self._idle_streams() if self._obstacle else ())
        finally:
            for run in self._runs:
                run.waiters.discard(self)

    def _objection(self) -> Refusal | None:
        objection = next(filter(None, (watcher.objection() for watcher in self._watchers)), None)
        if objection and objection.reason == "deadline" and (hold := self._obstacle) and hold.verdict == "blocked":
            return hold.refusal() if hold.patience() < math.inf else objection
        return objection

    def _seconds_left(self) -> float:
        lefts = (watcher.seconds_left() for watcher in self._watchers)
        return min((left for left in lefts if left is not None), default=math.inf)

    def _replace_own_thread(self) -> None:
        """A sync node of an async run waits on a thread of its loop's executor, which an async holder may need."""
        holders: Any = self._obstacle.line.granted.copy() if self._obstacle else ()
        for loop in filter(None, {holder.loop for holder in holders}):
            replace_own_thread(loop)
