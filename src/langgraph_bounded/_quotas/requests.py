"""What a process can ask of a count, and what a delivery of such requests does to it. No I/O happens here."""

from __future__ import annotations

import operator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from .._budget.quota import NOTHING, Claim, Quantity, total
from .count import LEASE_SECONDS, RECEIPT_SECONDS, Allowance, Count, Entry

RENEWAL_SECONDS = LEASE_SECONDS / 4

Verdict = Literal["fits", "blocked", "refused"]
"""A call is blocked if only holds are in its way."""


@dataclass(eq=False)
class Request:
    allowance: Allowance
    answer: Future[Any] = field(default_factory=Future, kw_only=True)

    def __post_init__(self) -> None:
        # From here on the future cannot be cancelled, so a caller that gives up cannot drop a charge.
        self.answer.set_running_or_notify_cancel()


@dataclass(eq=False)
class Reading(Request):
    """Asks for the `Count`."""


@dataclass(eq=False)
class Hold(Request):
    """Asks for room for one model call. Its answer is a `Verdict`."""

    claim: Claim
    own: tuple[Hold, ...] = ()
    """Holds whose calls cannot end while this one waits. They count only for what they are sure to need."""
    watches: bool = False
    """If set, it takes nothing, and is answered only once it is no longer blocked."""
    need: Quantity = NOTHING
    amount: Quantity = NOTHING
    required: Quantity = NOTHING
    """The limits that it was last judged to require, with what was spent and held then."""


@dataclass(eq=False)
class Change(Request):
    """Adds an amount to what is spent, or forgives the period. It is applied once, however often it is sent."""

    amount: Quantity = NOTHING
    forgives: bool = False
    number: int = 0
    """It rises with each change that the process makes."""
    sent_at: float | None = None
    """When it was first sent, by the ledger's clock."""
    give_up_at: float | None = None
    """Set at its first failure, by `time.monotonic`."""


class Delivery(NamedTuple):
    """All that one process has for one count at one moment."""

    requests: list[Request]
    granted: set[Hold]

    def apply(self, count: Count, process: str) -> tuple[dict[Request, Any], bool]:
        """Change `count`. Return the answers, which stand once it is stored, and whether it has to be stored."""
        before = count.entries.get(process, Entry(0, 0, NOTHING))
        answers: dict[Request, Any] = {request: count for request in self.requests if isinstance(request, Reading)}
        last_change = before.last_change
        for change in self.requests:
            if isinstance(change, Change):
                is_new = change.number > before.last_change and (change.forgives or any(change.amount))
                answers[change] = not is_new or _apply_change(change, count)
                last_change = change.number if is_new else last_change
        held = self._admit(count, count.held_by_others(process), answers)
        count.entries[process] = Entry(count.now, last_change, held)
        is_renewal_due = any(held) and count.now >= before.written_at + RENEWAL_SECONDS / 2
        return answers, is_renewal_due or (last_change, held) != (before.last_change, before.held)

    def _admit(self, count: Count, held_by_others: Quantity, answers: dict[Request, Any]) -> Quantity:
        """Judge each hold in turn, and return the sum of the process's holds."""
        held = total(hold.amount for hold in self.granted)
        taken = held.plus(held_by_others)
        # Watchers come last. The room that they are told of is set aside, so that only as many wake as fit.
        for hold in sorted((hold for hold in self.requests if isinstance(hold, Hold)), key=lambda hold: hold.watches):
            verdict = _judge(hold, count, taken, [own for own in hold.own if own in self.granted])
            if verdict == "fits":
                taken = taken.plus(hold.amount)
                held = held if hold.watches else held.plus(hold.amount)
            if not (hold.watches and verdict == "blocked"):
                answers[hold] = verdict
        return held


def _apply_change(change: Change, count: Count) -> bool:
    """False if it was sent so long ago that the count may have it, and have dropped its receipt."""
    change.sent_at = change.sent_at or count.now
    if count.now >= change.sent_at + RECEIPT_SECONDS:
        return False
    if change.forgives:
        count.forgive()
    count.charge(change.amount)
    return True


def _judge(hold: Hold, count: Count, taken: Quantity, own: list[Hold]) -> Verdict:
    """Set the size of the hold, and say whether it fits beside what is spent and `taken`."""
    left = hold.allowance.limits.less(count.spent)
    hold.need = needed = hold.claim.need(count.smallest_call)
    # A caller that has holds already takes what is free, as waiting with them could block those it waits for.
    hold.amount = hold.claim.hold(hold.need, left.less(taken) if own else left)
    for other in own:
        needed = needed.plus(other.need)
        taken = Quantity(*map(operator.sub, taken.plus(other.need), other.amount))
    is_refused = not left.allow(needed)
    hold.required = count.spent.plus(needed if is_refused else taken.plus(hold.amount))
    return "refused" if is_refused else "fits" if hold.allowance.limits.allow(hold.required) else "blocked"
