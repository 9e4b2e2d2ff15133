"""Holds on a run's `tokens` and `cost`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import TYPE_CHECKING

from .._budget import limits
from .._budget.holds import Claim, Verdict
from .._budget.quota import Limits, Quantity
from .._budget.tally import Totals
from .forecasts import LARGE_CHANGE, Forecast
from .waiting import HoldOfWork, Refusal

if TYPE_CHECKING:
    from .enforcer import Enforcer


class RunHold(HoldOfWork):
    """A hold in the line of one run, under the limits of its enforcers there, innermost first."""

    _reservation: RunHold | None = None
    """The one that it is inside, which lends it tokens so that they are not held twice."""
    _lent = 0

    def __init__(self, enforcers: Sequence[Enforcer]) -> None:
        super().__init__()
        self._enforcers, self.run = enforcers, enforcers[0].account.run.root
        self.line = self.run.line

    def left(self) -> Limits:
        return reduce(Limits.tighter, [limits.left_of(each.budget, each.used()) for each in self._enforcers])

    def ask(self) -> None:
        for own in self.own:
            if not isinstance(own, Reservation):
                self.goes_first = True
            elif own.run is self.run and (not self._reservation or self._reservation in own.own):
                self.goes_first, self._reservation = True, own
        self.goes_first = self.goes_first or not self.may_wait
        self.may_wait = self.may_wait or self.is_reservation
        with self.run.lock:
            self.tell(self.line.arrive(self))

    def tell(self, verdict: Verdict) -> None:
        if verdict == "fits" and self._reservation:
            self._lent = min(self.amount.tokens, self._reservation.amount.tokens)
            self._reservation.add_tokens(-self._lent)
        super().tell(verdict)

    def add_tokens(self, tokens: int) -> None:
        """Hold so many more, or fewer. Hold the run's lock."""
        if tokens and self in self.line.granted:
            self.line.resize(self, Quantity(max(self.amount.tokens + tokens, 0)))

    def leave(self) -> None:
        """Hold the run's lock, and then have the line served."""
        if self._reservation:
            self._reservation.add_tokens(min(self._lent, self.amount.tokens))
        self._lent = 0
        self.line.leave(self)

    def release(self) -> None:
        with self.run.lock:
            self.leave()
            self.run.serve_line()

    def serve_line(self) -> None:
        with self.run.lock:
            self.run.serve_line()

    def streamed(self, served: Quantity) -> Verdict:
        with self.run.lock:
            return self.line.judge_stream(self, served)

    def refusal(self) -> Refusal:
        """The innermost enforcer that has no room for what was required."""
        for enforcer in self._enforcers:
            if reason := limits.room_reason(enforcer.budget, enforcer.used(), self.required):
                return Refusal(enforcer.refuse, reason)
        return Refusal(enforcer.refuse, "cost" if enforcer.budget.tokens is None else "tokens")


class CallHold(RunHold):
    """The hold of a model call."""

    def __init__(self, enforcers: Sequence[Enforcer], forecast: Forecast) -> None:
        super().__init__(enforcers)
        self._forecast = forecast

    def claim(self) -> Claim:
        last = self._forecast.last_in(self.run)
        needed, wanted = self._forecast.claim(last) if last else self._forecast.first_claim()
        if last and not self._enforcers[0].used().tokens:  # A budget that was just granted again allows one call.
            needed = Quantity(*map(min, needed, self._forecast.first_claim().needed))
        if self._reservation and (reserved := self._reservation.amount.tokens):
            wanted = Limits(min(wanted.tokens, reserved), *wanted[1:])
        return Claim(needed, wanted)

    def refusal(self) -> Refusal:
        """Its detail says if the prompt would not fit even in a new run, so that nobody is asked to grant one."""
        refusal, estimate = super().refusal(), self._forecast.estimate
        prompt = Totals(estimate, self._forecast.price(estimate, 0))
        is_too_long = estimate > LARGE_CHANGE and any(limits.exceeds_alone(e.budget, prompt) for e in self._enforcers)
        return refusal._replace(detail=limits.PROMPT) if is_too_long and not self.is_streaming else refusal


class Reservation(RunHold):
    """The hold of a task with `reserve_tokens`. It shrinks by what the task spends."""

    is_reservation = True

    def __init__(self, enforcer: Enforcer, tokens: int) -> None:
        super().__init__([enforcer])
        self._tokens = tokens

    def claim(self) -> Claim:
        return Claim(Quantity(self._tokens), Limits(self._tokens, 0, 0))
