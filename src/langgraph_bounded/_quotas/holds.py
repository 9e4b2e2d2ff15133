"""One model call's holds on all of its quotas: taking them, waiting for room, and the charge that ends them."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from typing import Any

from .._budget.quota import NOTHING, Claim, Quantity
from .._shared import clock
from .._shared.threads import until_done
from .clerk import clerk_of
from .count import Allowance
from .requests import Change, Hold

LONGEST_WAIT_SECONDS = 60.0

# A waiter reads the clock this often, so that it follows one that a test moves.
_TICK_SECONDS = 0.25

Wait = tuple[Future[Any], float | None]
"""A future to wait for, and for how many seconds at most."""


def distinct(allowances: Iterable[Allowance]) -> list[Allowance]:
    """One allowance for each count, with the tightest limits that any of them gives it."""
    by_count: dict[tuple[object, str], Allowance] = {}
    for allowance in allowances:
        first = by_count.setdefault(allowance.count_key, allowance)
        by_count[allowance.count_key] = first._replace(limits=first.limits.tighter(allowance.limits))
    return list(by_count.values())


def charge(allowance: Allowance, amount: Quantity, ending: Hold | None = None) -> Future[Any]:
    """Queue a charge. The future ends once it has landed, or has been given up and logged."""
    change = Change(allowance, amount)
    clerk_of(allowance.ledger).submit(change, ending=ending)
    return change.answer


class Holds:
    """The holds of one model call. It has all of them or none.

    Args:
        allowances: What `distinct` gave.
        claim: What the call asks of each.
        own: The holds of other calls that cannot end while this one waits.
    """

    def __init__(self, allowances: Sequence[Allowance], claim: Claim, own: Iterable[Holds] = ()) -> None:
        self.allowances, self._claim = allowances, claim
        self._own = tuple(hold for holds in own for hold in holds._open)
        self._open: list[Hold] = []
        self.obstacle: Hold | None = None
        """The hold that did not fit, while the call waits for it and once the call is refused."""

    def take(self, seconds: float) -> None:
        """Take the holds or set `obstacle`. If only others' holds are in the way, wait up to `seconds`.

        Raises:
            LedgerError: The ledger failed. Nothing is held.
        """
        with closing(self._taking(seconds)) as waits:
            for future, timeout in waits:
                with suppress(TimeoutError):
                    future.exception(timeout)

    async def atake(self, seconds: float) -> None:
        """`take`, without blocking the event loop. If it is cancelled, nothing is held."""
        with closing(self._taking(seconds)) as waits:
            for future, timeout in waits:
                await until_done(future, timeout)

    def settle(self, amount: Quantity) -> list[Future[Any]]:
        """Give the holds back and charge `amount` in their place. It never waits, and a second call does nothing."""
        ending, self._open = self._open, []
        return [charge(hold.allowance, amount, hold) for hold in ending]

    def _taking(self, seconds: float) -> Generator[Wait, None, None]:
        give_up_at = clock.monotonic() + min(seconds, LONGEST_WAIT_SECONDS)
        try:
            while True:
                for hold in [self._ask(allowance) for allowance in self.allowances]:
                    yield hold.answer, None
                verdicts = {hold.answer.result(): hold for hold in reversed(self._open)}
                self.obstacle = verdicts.get("refused") or verdicts.get("blocked")
                if not self.obstacle:
                    return
                self._open = [hold for hold in self._open if hold.answer.result() == "fits"]
                for released in self.settle(NOTHING):
                    yield released, None
                if "refused" in verdicts or not (yield from self._waiting(self.obstacle.allowance, give_up_at)):
                    return
        except BaseException:
            self.settle(NOTHING)
            raise

    def _waiting(self, allowance: Allowance, give_up_at: float) -> Generator[Wait, None, bool]:
        """Wait, holding nothing, and return whether there is room now."""
        if clock.monotonic() >= give_up_at:
            return False
        watcher = self._ask(allowance, watches=True)
        while not watcher.answer.done():
            if (left := give_up_at - clock.monotonic()) <= 0:
                self.settle(NOTHING)
                return False
            yield watcher.answer, min(left, _TICK_SECONDS)
        self._open = []
        if watcher.answer.result() == "refused":
            self.obstacle = watcher
        return self.obstacle is not watcher

    def _ask(self, allowance: Allowance, *, watches: bool = False) -> Hold:
        hold = Hold(allowance, self._claim, self._own, watches)
        self._open.append(hold)
        clerk_of(allowance.ledger).submit(hold)
        return hold
