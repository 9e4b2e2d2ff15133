"""`Budget`: a set of limits."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any

from .._errors import UsageError


def whole_number(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a whole number, not {type(value).__name__}")
    if not math.isfinite(value) or value < least or value % 1:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value}")
    return int(float(value))


def amount(name: str, value: Any, unit: str) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real | Decimal):
        raise TypeError(f"{name} must be a number of {unit}, not {type(value).__name__}")
    if not math.isfinite(value) or value < 0:
        raise ValueError(f"{name} must be a finite number of {unit}, 0 or more, not {value}")
    return float(value)


@dataclass(frozen=True, kw_only=True)
class Budget:
    """Limits to hold against what a run has spent. `None` turns a limit off.

    A budget keeps no count of its own, so one can serve any number of graphs, loops and threads.
    """

    attempts: int | None = 50
    """Rounds of one loop, the first included. The count restarts once the loop's router has let it out."""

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
    """How many nodes run after the loop's exit. They are kept free under `recursion_limit`."""

    def __post_init__(self) -> None:
        for name, least in (("attempts", 1), ("tokens", 0), ("tool_calls", 0), ("repeats", 1)):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, whole_number(name, value, least))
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


BudgetSource = Budget | Callable[[Any], Budget]


def checked_source(source: BudgetSource) -> BudgetSource:
    if isinstance(source, type) or not (isinstance(source, Budget) or callable(source)):
        raise TypeError(
            f"budget must be a Budget(...) or a function from the state to one, not {type(source).__name__}"
        )
    return source


def resolved(source: BudgetSource, state: Callable[[], Any]) -> Budget:
    budget = source if isinstance(source, Budget) else source(state())
    if not isinstance(budget, Budget):
        raise UsageError(
            f"The budget function returned {type(budget).__name__}. It must return a Budget, and not be async."
        )
    return budget
