"""Holds: the room that is set aside for work under way, and the line in which other work waits for it.

A run has one line, and a process has one for each count of a quota. Their owners guard them with a lock.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator
from typing import Literal, NamedTuple

from .quota import NOTHING, Limits, Quantity, total

Verdict = Literal["fits", "blocked", "refused"]
"""Work is blocked if only holds are in its way."""

# A stream's hold grows a little ahead of it, since other processes have to be told of each change.
_GROWTH = 1.05


class Claim(NamedTuple):
    """What work asks for before it starts."""

    needed: Quantity
    """It is refused if this does not fit beside what is spent."""
    wanted: Limits
    """It holds this much, but at most all that is left."""


class Hold(ABC):
    """The room of one model call, or of one task with `reserve_tokens`, in one line."""

    line: Line
    verdict: Verdict | None = None
    error: Exception | None = None
    """Why there will be no verdict."""
    wake: Callable[[], None] | None = None
    own: Collection[Hold] = ()
    """The holds whose work cannot end while this one waits, such as that of a stream which its caller is reading."""
    goes_first = False
    """Whether it passes those that wait, since they may be waiting for its caller."""
    may_wait = True
    is_reservation = is_streaming = False
    amount = NOTHING
    sure = NOTHING
    """The part of `amount` that its work cannot do without."""
    required = NOTHING
    """What would have had to be left, at its last verdict."""

    def __init__(self) -> None:
        self.stalled_by: list[object] = []
        """The waiters that keep its work from ending."""

    @abstractmethod
    def left(self) -> Limits:
        """What its limits leave beside what is spent."""

    @abstractmethod
    def claim(self) -> Claim:
        """What it asks for, by the latest forecast."""

    def tell(self, verdict: Verdict) -> None:
        self.verdict = verdict
        if wake := self.wake:
            wake()

    def fail(self, error: Exception) -> None:
        self.error = error
        if wake := self.wake:
            wake()


class Line:
    """The holds on one thing that has limits, and those that wait for it in their order of arrival."""

    def __init__(self) -> None:
        self.granted: set[Hold] = set()
        self.held = NOTHING
        self._ahead: OrderedDict[Hold, None] = OrderedDict()
        self._behind: OrderedDict[Hold, None] = OrderedDict()
        self._paused: list[Hold] = []

    def held_elsewhere(self, hold: Hold) -> Quantity:
        """What other processes keep from this hold."""
        return NOTHING

    def first_waiter(self) -> Hold | None:
        return next(iter(self._ahead or self._behind), None)

    def waiters(self) -> list[Hold]:
        return [*self._ahead, *self._behind]

    def arrive(self, hold: Hold) -> Verdict:
        """Grant the hold, refuse it, or put it at the end of the line."""
        verdict = self._judge(hold)
        if verdict == "fits" and (hold.goes_first or not (self._ahead or self._behind)):
            self._grant(hold)
        elif verdict != "refused":
            self._lane(hold)[hold], verdict = None, "blocked"
        return verdict

    def serve(self) -> Iterator[tuple[Hold, Verdict]]:
        """Grant or refuse those that wait, up to the first that is still blocked."""
        if self._paused and any(hold.stalled_by for hold in self.granted):
            self._wake_paused()  # The hold that a stream waits for may now be waiting for that stream.
        while (hold := self.first_waiter()) and (verdict := self._judge(hold)) != "blocked":
            del self._lane(hold)[hold]
            if verdict == "fits":
                self._grant(hold)
            yield hold, verdict

    def leave(self, hold: Hold) -> None:
        """Give back a hold, or its place in the line."""
        if hold in self.granted:
            self.granted.remove(hold)
            self.resize(hold, NOTHING)
            self._wake_paused()
        else:
            self._lane(hold).pop(hold, None)

    def put_back(self, hold: Hold) -> None:
        """Undo what `serve` did for a hold."""
        self.leave(hold)
        self._lane(hold)[hold] = None
        self._lane(hold).move_to_end(hold, last=False)

    def resize(self, hold: Hold, amount: Quantity) -> None:
        self.held, hold.amount = self.held.plus(amount).less(hold.amount), amount

    def judge_stream(self, hold: Hold, served: Quantity) -> Verdict:
        """Take note of what a stream has come to, and say whether that fits. A stream may outgrow its hold.

        One that is blocked is paused, until a hold that is in its way ends or turns out to be a stream's too.
        """
        left, elsewhere = hold.left(), self.held_elsewhere(hold)
        if not hold.is_streaming:
            self._wake_paused()
        hold.sure, hold.is_streaming = served, True
        if hold in self.granted:
            if not Limits(*hold.amount).allow(served):
                ahead = Quantity(int(served.tokens * _GROWTH), int(served.cost * _GROWTH), served.calls)
                self.resize(hold, hold.amount.at_least(ahead))
            if left.allow(self.held.plus(elsewhere)):
                return "fits"
        # Other streams count for what they have come to, as they can be cut too. Holds that overlap count once.
        others, left = self.granted - {hold}, left._replace(calls=math.inf)
        overlapping = {*hold.own, *(own for other in others for own in other.own)}
        overlapping.update(other for other in others if hold in other.own)
        whole = [other for other in others if not (other.is_streaming or other in overlapping)]
        least = total(other.sure for other in others).plus(served).plus(elsewhere)._replace(calls=0)
        hold.required = least.plus(total(other.amount.less(other.sure) for other in whole))._replace(calls=0)
        if left.allow(hold.required):
            return "fits"
        if not left.allow(least) or any(other.stalled_by for other in whole):
            return "refused"
        hold.verdict = "blocked"
        self._paused.append(hold)
        return "blocked"

    def _wake_paused(self) -> None:
        while self._paused:
            hold = self._paused.pop()
            hold.verdict = "fits"
            if wake := hold.wake:
                wake()

    def _lane(self, hold: Hold) -> OrderedDict[Hold, None]:
        return self._ahead if hold.goes_first else self._behind

    def _grant(self, hold: Hold) -> None:
        self.granted.add(hold)
        self.held = self.held.plus(hold.amount)

    def _judge(self, hold: Hold) -> Verdict:
        """Size the hold, and say whether it fits. It does not wait for holds that can end only after it."""
        own, elsewhere = self.granted.intersection(hold.own), self.held_elsewhere(hold)
        verdict = self._fit(hold, own, elsewhere)
        if verdict != "blocked" or not hold.goes_first:
            return verdict
        if not hold.may_wait:
            return self._fit(hold, own.union(other for other in self.granted if not other.is_reservation), elsewhere)
        if all(other in own or other.stalled_by for other in self.granted):
            # Other processes may be waiting in the same way, so it takes only what they have left free.
            return self._fit(hold, self.granted, elsewhere, takes_what_is_free=True)
        return verdict

    def _fit(self, hold: Hold, passed: set[Hold], elsewhere: Quantity, *, takes_what_is_free: bool = False) -> Verdict:
        """The `passed` holds count only for what they cannot do without."""
        needed, wanted = hold.claim()
        left, sure, taken = hold.left(), NOTHING, self.held if elsewhere is NOTHING else self.held.plus(elsewhere)
        for other in passed:
            sure, taken = sure.plus(other.sure), taken.less(other.amount).plus(other.sure)
        room = left.less(sure) if passed else left
        if not room.allow(needed.or_least()):
            hold.required = sure.plus(needed.or_least())
            return "refused"
        hold.amount = Quantity(*map(_size, needed, wanted, left.less(taken) if takes_what_is_free else room))
        hold.sure, hold.required = NOTHING if hold.is_reservation else needed, taken.plus(hold.amount)
        return "fits" if left.allow(hold.required) else "blocked"


def _size(needed: int, wanted: float, left: float) -> int:
    most = wanted if wanted < left else left
    return int(most) if needed < most < math.inf else needed
