"""All that one process has for one count, and what a delivery of it does to the count. No I/O happens here."""

from __future__ import annotations

import math
import time
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any

from .._budget.holds import Hold, Line, Verdict
from .._budget.quota import NOTHING, Quantity
from .count import LEASE_SECONDS, WAITER_SECONDS, Allowance, Count, Entry, Waiter

RENEWAL_SECONDS = LEASE_SECONDS / 4
RECENT_SECONDS = 1.0
# A budget that is not enforced must not hold up a run for a ledger that is slow.
_TRIAL_PATIENCE_SECONDS = 0.5


@dataclass(eq=False)
class Request:
    allowance: Allowance
    answer: Future[Any] = field(default_factory=Future, kw_only=True)

    def __post_init__(self) -> None:
        # From here on the future cannot be cancelled, so a caller that gives up cannot drop a charge.
        self.answer.set_running_or_notify_cancel()


class Reading(Request):
    """Asks for the `Count`."""


@dataclass(eq=False)
class Change(Request):
    """Adds an amount to what is spent, or forgives the period. It is applied once, however often it is sent."""

    amount: Quantity = NOTHING
    forgives: bool = False
    room: tuple[str, int] | None = None
    """For a model call: its node and model, and the tokens that it took beyond the estimate of its prompt."""
    number: int = 0
    """It rises with each change that the process makes."""
    sent_at: float | None = None
    """When it was last sent, by the ledger's clock."""
    found: tuple[Quantity, Quantity] | None = None
    """What the count had spent just before it, and its smallest call."""


class CountLine(Line):
    """The holds of one process on one count, and the requests that have yet to reach the ledger."""

    due = math.inf
    """When its next delivery should go, by `time.monotonic`."""
    pause = 0.0
    """The time until it next polls or retries. It grows while nothing comes of that."""
    is_busy = has_failed = False
    written: tuple[Count, float] | None = None
    """The count as this process last wrote it, and the time by `clock.monotonic`."""
    streak = 0
    """How many writes it has made in a row, each soon after the last."""
    is_contended = False
    """Whether another process had just written the count, when it was last seen."""

    def __init__(self, allowance: Allowance, process: str) -> None:
        super().__init__()
        self.allowance, self._process = allowance, process
        self.requests: dict[Request | Hold, float] = {}
        """Each with its time of arrival, by `time.monotonic`. A hold is here until its first verdict."""
        self.looked_for_turn_at = time.monotonic()
        self.spent = NOTHING
        """As last read, with the charges that are on their way."""
        self.smallest_call = self._held_by_others = NOTHING
        self.rooms: dict[str, int] = {}
        """By node and model, the largest `room` that the process has charged in this period."""
        self.unpriced: dict[str, str | None] = {}
        """By the name that a model was asked for, the name in its last reply if that had no price."""
        self._ends_at: float | None = None
        self._since: dict[Hold, float] = {}
        self._other_waiters: list[Waiter] = []

    def held_elsewhere(self, hold: Hold) -> Quantity:
        held = self._held_by_others
        for waiter in () if hold.goes_first or hold.is_streaming else self._other_waiters:
            if waiter.since < self._since.get(hold, math.inf):
                held = held.plus(waiter.amount)
        return held

    def withdraw(self, hold: Hold) -> None:
        self.leave(hold)
        self.requests.pop(hold, None)
        self._since.pop(hold, None)

    def apply(self, count: Count) -> tuple[dict[Any, Any], bool]:
        """Change `count`, and return the answers and whether it has to be stored. Then call `confirm` or `undo`."""
        before = count.entries.get(self._process, Entry(0, 0, NOTHING))
        if not any(count.spent) or count.ends_at != self._ends_at:
            self.rooms.clear()
        answers: dict[Any, Any] = {}
        last_change = before.last_change
        for change in self.requests:
            if isinstance(change, Change):
                is_new = change.number > before.last_change and (change.forgives or any(change.amount))
                answers[change] = not is_new or self._apply_change(change, count)
                last_change = change.number if is_new else last_change
                if change.room:
                    self.rooms[change.room[0]] = max(change.room[1], self.rooms.get(change.room[0], 0))
        self.spent, self.smallest_call, self._ends_at = count.spent, count.smallest_call, count.ends_at
        others = (entry for process, entry in count.entries.items() if process != self._process)
        self.is_contended = any(entry.written_at > count.now - RECENT_SECONDS for entry in others)
        self._held_by_others = count.held_by_others(self._process)
        self._other_waiters = [waiter for process, waiter in count.waiters.items() if process != self._process]
        answers.update(self.serve())
        for request in self.requests:
            if isinstance(request, Hold):
                self._since.setdefault(request, count.now)
                answers[request] = self.arrive(request)
            elif isinstance(request, Reading):
                answers[request] = replace(count, allowance=request.allowance)
        is_renewal_due = any(self.held) and count.now >= before.written_at + RENEWAL_SECONDS / 2
        has_changed = is_renewal_due or (last_change, self.held) != (before.last_change, before.held)
        count.entries[self._process] = Entry(count.now, last_change, self.held)
        return answers, self._keep_place(count) or has_changed

    def _apply_change(self, change: Change, count: Count) -> bool:
        """False if the count may have it already, and have dropped its receipt."""
        if change.sent_at is not None and not count.would_show(self._process, change.sent_at):
            return False
        change.sent_at, change.found = count.now, (count.spent, count.smallest_call)
        if change.forgives:
            count.forgive()
        count.charge(change.amount)
        return True

    def _keep_place(self, count: Count) -> bool:
        """Put the first waiter into the count, and return whether that has to be stored."""
        before, first = count.waiters.pop(self._process, None), self.first_waiter()
        if not first:
            return before is not None
        waiter = count.waiters[self._process] = Waiter(count.now, self._since[first], first.amount)
        return not before or before[1:] != waiter[1:] or count.now >= before.written_at + WAITER_SECONDS / 3

    def confirm(self, answers: dict[Any, Any]) -> None:
        """The count is stored, so the verdicts stand. A hold that was withdrawn meanwhile is told nothing."""
        for request, answer in answers.items():
            self.requests.pop(request, None)
            if request in self._since:
                verdict: Verdict = answer
                if verdict != "blocked":
                    del self._since[request]
                request.tell(verdict)

    def undo(self, answers: dict[Any, Any]) -> None:
        """The count was not stored, so each hold goes back to where it was."""
        for hold in reversed(answers):
            if hold in self._since:
                (self.leave if hold in self.requests else self.put_back)(hold)

    def overdue(self, seconds: float) -> list[Request | Hold]:
        """The requests whose callers have waited for so long."""
        now = time.monotonic()
        return [
            request
            for request, asked_at in self.requests.items()
            if now - asked_at >= (_TRIAL_PATIENCE_SECONDS if is_of_trial(request) else seconds)
        ]

    def is_behind(self) -> bool:
        """Whether the ledger has yet to take a request whose caller has stopped waiting."""
        first = next(iter(self.requests), None)
        return isinstance(first, Request) and first.answer.done()


def is_of_trial(request: Request | Hold) -> bool:
    return isinstance(request, Change) and not request.allowance.is_enforced
