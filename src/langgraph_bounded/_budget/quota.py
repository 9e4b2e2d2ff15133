"""What a quota limits, and when its period ends."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable
from datetime import datetime, tzinfo
from decimal import Decimal
from typing import Any, Literal, NamedTuple, Self, get_args

from .._errors import UsageError
from .._shared.callables import is_async
from .._shared.checks import amount, whole_number

Period = Literal["hour", "day", "month"]
Limit = float | Decimal | Callable[[Any], float | Decimal | None] | None

_PICODOLLARS = 10**12
_LONGEST_PERIOD_SECONDS = 32 * 86_400


def picodollars(usd: float) -> int:
    """Money is counted in whole numbers, so that it adds up exactly."""
    return round(Decimal(repr(usd)) * _PICODOLLARS)


def dollars(cost: int) -> float:
    return cost / _PICODOLLARS


class Quantity(NamedTuple):
    """What is spent or held. `cost` is in picodollars."""

    tokens: int = 0
    cost: int = 0
    calls: int = 0

    @classmethod
    def of(cls, tokens: int, usd: float, calls: int = 0) -> Quantity:
        return cls(tokens, round(usd * _PICODOLLARS), calls)

    def plus(self, other: Quantity) -> Quantity:
        return Quantity(self.tokens + other.tokens, self.cost + other.cost, self.calls + other.calls)

    def less(self, other: Quantity) -> Quantity:
        return Quantity(self.tokens - other.tokens, self.cost - other.cost, self.calls - other.calls)

    def at_least(self, other: Quantity) -> Quantity:
        return Quantity(*map(max, self, other))

    def or_least(self) -> Quantity:
        """Never nothing, so that no call starts under a limit that is used up."""
        return Quantity(self.tokens or 1, self.cost or 1, self.calls or 1)


NOTHING = Quantity()


def total(amounts: Iterable[Quantity]) -> Quantity:
    return Quantity(*map(sum, zip(*amounts, strict=True)))


class Limits(NamedTuple):
    """The most that a `Quantity` may be. Infinity is no limit."""

    tokens: float = math.inf
    cost: float = math.inf
    calls: float = math.inf

    def allow(self, amount: Quantity) -> bool:
        return amount.tokens <= self.tokens and amount.cost <= self.cost and amount.calls <= self.calls

    def less(self, amount: Quantity) -> Limits:
        """What is left beside `amount`. It is below 0 where that passes a limit."""
        return Limits(self.tokens - amount.tokens, self.cost - amount.cost, self.calls - amount.calls)

    def whole_tokens(self) -> int | None:
        """This and the next two are for users: `None` is no limit, and nothing is below 0."""
        return None if self.tokens == math.inf else max(int(self.tokens), 0)

    def usd(self) -> float | None:
        return None if self.cost == math.inf else dollars(max(int(self.cost), 0))

    def whole_calls(self) -> int | None:
        return None if self.calls == math.inf else max(int(self.calls), 0)

    def tighter(self, other: Limits) -> Limits:
        return Limits(*map(min, self, other))


def period_end(per: Period, timezone: tzinfo, now: float) -> float:
    """The first second of the next calendar period.

    It is searched for, because summer time can skip or repeat a local midnight, and a `tzinfo` is sure to be
    right only on the way from an instant to the local time.
    """

    def period(instant: float) -> object:
        local = datetime.fromtimestamp(instant, timezone)
        if per == "hour":
            return local.date(), local.hour, local.utcoffset()
        return local.date() if per == "day" else (local.year, local.month)

    second = math.floor(now)
    current, seconds = period(second), range(second, second + _LONGEST_PERIOD_SECONDS)
    return seconds[bisect_left(seconds, True, key=lambda instant: period(instant) != current)]


def _in_units(name: str, limit: object) -> float:
    if limit is None:
        return math.inf
    return picodollars(amount(name, limit, "USD")) if name == "cost" else whole_number(name, limit, 0)


class BaseQuota:
    """A quota's name, period and limits. `Quota` adds the ledger that keeps its counts."""

    def __init__(self, name: str, per: Period | None, timezone: tzinfo, **limits: Limit) -> None:
        if not isinstance(name, str):
            raise TypeError(f'A quota\'s name must be a str, such as "daily", not {type(name).__name__}')
        if not name.strip():
            raise ValueError('A quota\'s name must not be empty. Give it one, such as "daily".')
        if per is not None and per not in get_args(Period):
            raise (ValueError if isinstance(per, str) else TypeError)(
                f'per must be "hour", "day", "month", or None for a quota that never resets, not {per!r}'
            )
        if not isinstance(timezone, tzinfo):
            raise TypeError(f'timezone must be a tzinfo, such as ZoneInfo("Europe/Oslo"), not {timezone!r}')
        if all(limit is None for limit in limits.values()):
            raise ValueError(f"The quota {name!r} has no limit. Give it at least one of tokens, cost and calls.")
        self._fixed = Limits(**{kind: _in_units(kind, limit) for kind, limit in limits.items() if not callable(limit)})
        self._plans = {kind: limit for kind, limit in limits.items() if callable(limit)}
        for kind, plan in self._plans.items():
            if is_async(plan):
                raise TypeError(f"{kind} must be a number, or a function to one that is not async")
        self.name, self.per, self.timezone, self._limits = name, per, timezone, limits

    def __repr__(self) -> str:
        limits = (f"{kind}={limit!r}" for kind, limit in self._limits.items() if limit is not None)
        return f"Quota({self.name!r}, per={self.per!r}, {', '.join(limits)})"

    def __deepcopy__(self, memo: object) -> Self:
        """A copy of a budget shares its quotas, since a ledger cannot be copied."""
        return self

    def _limits_for(self, scope: object) -> Limits:
        """The limits of one tenant's plan."""
        given = {kind: plan(scope) for kind, plan in self._plans.items()}
        try:
            return self._fixed._replace(**{kind: _in_units(kind, limit) for kind, limit in given.items()})
        except (TypeError, ValueError) as error:
            raise UsageError(
                f"A limit function of the quota {self.name!r} must return a number, or None for no limit: {error}"
            ) from None


def checked_quotas(quotas: object) -> tuple[BaseQuota, ...]:
    """What `Budget(quotas=...)` was given, as a tuple."""
    if quotas is None:
        return ()
    if not isinstance(quotas, Iterable):
        raise TypeError(f"quotas must be a list, as in quotas=[Quota(...)], not a {type(quotas).__name__}")
    by_name: dict[str, BaseQuota] = {}
    for quota in quotas:
        if not isinstance(quota, BaseQuota):
            raise TypeError(f"quotas must be a list of Quota(...), but it has a {type(quota).__name__}")
        if quota.name in by_name:
            raise ValueError(f"Two quotas of this budget are named {quota.name!r}. Give each a name of its own.")
        by_name[quota.name] = quota
    return tuple(by_name.values())
