"""`Budget`: a set of limits."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from .._errors import UsageError
from .._shared.checks import amount, whole_number
from .._shared.context import call_with_runtime
from .quota import BaseQuota, checked_quotas


class DefaultAttempts(int):
    """A number of `attempts` that the user did not choose."""


FEW_ATTEMPTS, MANY_ATTEMPTS = DefaultAttempts(50), DefaultAttempts(500)


@dataclass(frozen=True, kw_only=True)
class Budget:
    """Limits to hold against what a run has spent. `None` turns a limit off.

    A budget keeps no count of its own, so one can serve any number of graphs, loops and threads.

    Example:
        ```python
        budget = Budget(attempts=20, tokens=200_000, deadline=120, repeats=3)
        ```
    """

    attempts: int | None = FEW_ATTEMPTS
    """Rounds of one loop, the first included. The count restarts once the loop has been left.

    The default is 500 in a budget that has `tokens` or `cost`, and 50 in any other. It is also how deep a graph or a
    tool may call itself, which under either default is 50.
    """

    deadline: float | timedelta | datetime | None = None
    """The run's working time, in seconds or as a `timedelta`, or an instant as an aware `datetime`.

    Working time includes backoff. It excludes time parked at an interrupt, or crashed.
    """

    tokens: int | None = None
    """The run's total. A round starts only if one more like the last would fit."""

    cost: float | None = None
    """The run's total in USD, held as `tokens` is."""

    tool_calls: int | None = None
    """The run's total. A batch that does not fit is not started."""

    repeats: int | None = None
    """Stop once the same tool calls have returned the same results this many times in a row.

    Cycles of up to 5 rounds are seen.
    """

    reserve_steps: int = 1
    """How many nodes run after the loop's exit. A bounded router keeps them free under `recursion_limit`."""

    quotas: Sequence[BaseQuota] = ()
    """Limits that last over many runs, each a `Quota`. `with_budget`, the middleware and `@bounded` hold them."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "quotas", checked_quotas(self.quotas))
        for name, least in (("attempts", 1), ("tokens", 0), ("tool_calls", 0), ("repeats", 1)):
            if (value := getattr(self, name)) is not None and not isinstance(value, DefaultAttempts):
                object.__setattr__(self, name, whole_number(name, value, least))
        if self.attempts is FEW_ATTEMPTS and (self.tokens is not None or self.cost is not None):
            object.__setattr__(self, "attempts", MANY_ATTEMPTS)
        object.__setattr__(self, "reserve_steps", whole_number("reserve_steps", self.reserve_steps, 0))
        if self.cost is not None:
            object.__setattr__(self, "cost", amount("cost", self.cost, "USD"))
        if isinstance(self.deadline, datetime):
            if self.deadline.utcoffset() is None:
                raise ValueError(
                    "deadline is a naive datetime, which names no instant. "
                    "Give it a timezone, as in datetime.now(UTC) + timedelta(minutes=5), or pass seconds."
                )
        elif isinstance(self.deadline, timedelta):
            amount("deadline", self.deadline.total_seconds(), "seconds")
        elif self.deadline is not None:
            object.__setattr__(self, "deadline", amount("deadline", self.deadline, "seconds"))


BudgetSource = Budget | Callable[[Any], Budget] | Callable[[Any, Any], Budget]

# A budget function may call `remaining()`, which must not then ask that function for its budget.
resolving: ContextVar[bool] = ContextVar("bounded_resolving", default=False)


def checked_source(source: BudgetSource) -> BudgetSource:
    if isinstance(source, type) or not (isinstance(source, Budget) or callable(source)):
        raise TypeError(
            f"budget must be a Budget(...) or a function from the state to one, not {type(source).__name__}"
        )
    return source


def resolved(source: BudgetSource, state: Callable[[], Any]) -> Budget:
    """The budget itself, or what the budget function gives for `state()`."""
    if isinstance(source, Budget):
        return source
    token = resolving.set(True)
    try:
        budget = call_with_runtime(source, state())
    finally:
        resolving.reset(token)
    if not isinstance(budget, Budget):
        raise UsageError(
            f"The budget function returned {type(budget).__name__}. It must return a Budget, and not be async."
        )
    return budget
