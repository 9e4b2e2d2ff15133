"""`Remaining`: what is left of a budget."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import datetime
from typing import Any, NamedTuple, Self

from . import limits
from .budget import Budget
from .tally import Totals

_FIELDS = ("seconds", "tokens", "cost", "attempts", "tool_calls", "fraction")


class _Pair(NamedTuple):
    seconds: float | None
    tokens: int | None


class Remaining(_Pair):
    """What is left of each limit, or `None` where there is none. It unpacks as `(seconds, tokens)`.

    Attributes:
        seconds: Until the deadline.
        tokens: Less what other workers have reserved. It is no more than the run's quotas had left when last asked.
        cost: In USD. Quotas limit it as they do `tokens`.
        attempts: The rounds left. A round is used up when its router has judged it.
        tool_calls: Those that may still start.
        fraction: The least share, from 0 to 1, that is left of any limit but quotas and `datetime` deadlines.
    """

    cost: float | None = None
    attempts: int | None = None
    tool_calls: int | None = None
    fraction: float | None = None

    def __new__(
        cls,
        seconds: float | None,
        tokens: int | None,
        cost: float | None = None,
        attempts: int | None = None,
        tool_calls: int | None = None,
        fraction: float | None = None,
    ) -> Self:
        self = super().__new__(cls, seconds, tokens)
        self.cost, self.attempts, self.tool_calls, self.fraction = cost, attempts, tool_calls, fraction
        return self

    def _asdict(self) -> dict[str, Any]:
        """All the fields. This is what a checkpoint stores."""
        return {name: getattr(self, name) for name in _FIELDS}

    def _replace(self, **changes: Any) -> Self:
        return type(self)(**self._asdict() | changes)

    __replace__ = _replace

    def __repr__(self) -> str:
        return f"Remaining({', '.join(f'{name}={value}' for name, value in self._asdict().items())})"


def remaining_of(budget: Budget, used: Totals, rounds: int | None) -> Remaining:
    """What `budget` has left. `rounds` are those that were used, or `None` where its `attempts` are not held."""
    shares: list[float] = []

    def unspent(limit: Any, spent: float | None) -> Any:
        """What is left of one limit. Its share is added to `shares`."""
        if limit is None or spent is None:
            return None
        shares.append(max(0.0, 1 - spent / limit) if limit else 0.0)
        return max(type(limit)(0), limit - spent)

    seconds = limits.seconds_left(budget, used.seconds)
    if seconds is not None and not isinstance(budget.deadline, datetime):
        unspent(seconds + used.seconds, used.seconds)
    return Remaining(
        None if seconds is None else max(0.0, seconds),
        unspent(budget.tokens, used.tokens),
        unspent(budget.cost, used.cost),
        unspent(budget.attempts, rounds),
        unspent(budget.tool_calls, used.tool_calls),
        min(shares, default=None),
    )


def least(each: Iterable[Remaining]) -> Remaining:
    """The least of each field, under several budgets at once."""
    found = [remaining._asdict() for remaining in each]
    return Remaining(*(min((f[name] for f in found if f[name] is not None), default=None) for name in _FIELDS))
