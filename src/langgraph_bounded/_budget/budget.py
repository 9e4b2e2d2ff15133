"""`Budget`: a set of limits."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from fractions import Fraction
from typing import Any, ClassVar

from .._errors import UsageError
from .._shared.checks import amount, whole_number
from .._shared.context import call_with_runtime
from .quota import BaseQuota, checked_quotas
from .tool_limit import ToolLimit, checked_tools


class DefaultAttempts(int):
    """A number of `attempts` that the user did not choose."""


FEW_ATTEMPTS, MANY_ATTEMPTS = DefaultAttempts(50), DefaultAttempts(500)


@dataclass(frozen=True, kw_only=True)
class Budget:
    """Limits on what one run may spend. `None` turns a limit off.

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
    """The run's total. A model call starts only if it is forecast to fit, and a stream is cut at the limit.

    A router alone sees no call start, so it allows a round only if one more like the last would fit.
    """

    cost: float | None = None
    """The run's total in USD, applied as `tokens` is."""

    tool_calls: int | None = None
    """The run's total. A batch that does not fit is not started."""

    repeats: int | None = None
    """Stop a loop, or a sub-agent in it, that is stuck. For a value of `n`, it is so in four cases:

    - The same tool calls have returned the same results `n` times in a row, in a cycle of up to 5 rounds.
    - `"nothing new"`: for `2n` rounds in a row, every call with its result was among the last 100 distinct ones.
    - `"the same error"`: for `2n` rounds in a row, every call failed with the same text, whatever its arguments.
    - `"chanting"`: a streamed reply says one passage of up to 2,000 characters over and over, at least `3n` times and
      for 4,000 characters. The stream is cut there.

    The words in quotes are the report's `detail`.
    """

    tools: Mapping[str, ToolLimit] = field(default_factory=dict, hash=False)
    """By name, the limits of single tools, at any depth. `"*"` is for each tool that is not named."""

    reserve: float = 0.0
    """The share of `tokens`, `cost` and a relative `deadline` that is kept for the end, from 0 to below 1.

    Ordinary work stops at the rest. The nodes named in `on_exhausted`, and a wrap-up, may use the reserve, up to
    the full limit. Landings in nested graphs may together use half of it, if the outermost graph has a last word to
    come.
    """

    reserve_steps: int = 1
    """How many nodes run after the loop's exit. A bounded router keeps them free under `recursion_limit`."""

    quotas: Sequence[BaseQuota] = ()
    """Limits that last over many runs, each a `Quota`. `with_budget`, the middleware and `@bounded` apply them."""

    enforce: bool = True
    """`False` tries the budget on live traffic: all is counted, and `Report.would_stop` says what it would have done.

    No call is refused, delayed or cut, and the model gets no warning. Quotas are charged. The stop before
    `recursion_limit`, the rule for tool calls that were cut off, and other budgets still apply.
    """

    _tried: ClassVar[Budget | None] = None
    """On the stand-in for a budget that is not enforced: its limits."""

    def __post_init__(self) -> None:
        if not isinstance(self.enforce, bool):
            raise TypeError(f"enforce must be True or False, not {type(self.enforce).__name__}")
        object.__setattr__(self, "quotas", checked_quotas(self.quotas))
        object.__setattr__(self, "tools", checked_tools(self.tools))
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
        object.__setattr__(self, "reserve", amount("reserve", self.reserve))
        if self.reserve >= 1:
            raise ValueError(f"reserve is a share from 0 to below 1, such as 0.15 for 15%, not {self.reserve:g}")
        if self.reserve and self.tokens is None and self.cost is None and isinstance(self.deadline, datetime | None):
            raise ValueError(
                "reserve keeps a share of tokens, cost or a deadline in seconds, and this budget has none of them. "
                "Set one, as in Budget(cost=2, reserve=0.15), or leave reserve out."
            )


def share(budget: Budget, fraction: float) -> Budget:
    """A copy with that fraction of the whole budget's `tokens`, `cost` and relative `deadline`, and no reserve."""
    whole = whole_of(budget)
    # In binary, 1 - 0.07 is a little under 0.93, which would round a limit of 1,000 tokens down to 929.
    exact = Fraction(f"{fraction:.12f}")
    deadline = whole.deadline.total_seconds() if isinstance(whole.deadline, timedelta) else whole.deadline
    part = replace(
        whole,
        tokens=None if whole.tokens is None else int(whole.tokens * exact),
        cost=None if whole.cost is None else float(Fraction(str(whole.cost)) * exact),
        deadline=deadline if isinstance(deadline, datetime | None) else float(Fraction(str(deadline)) * exact),
        reserve=0.0,
    )
    vars(part)["_whole"] = whole
    return part


def whole_of(budget: Budget) -> Budget:
    """The budget that this one is a `share` of, or else itself."""
    whole: Budget = vars(budget).get("_whole", budget)
    return whole


def for_work(budget: Budget) -> Budget:
    """What ordinary work may use: all but the reserve. It is worked out once for each budget."""
    if (budget.enforce and not budget.reserve) or budget._tried:
        return budget
    if "_work" not in vars(budget):
        is_held = budget.enforce
        work = share(budget, 1 - budget.reserve) if is_held else _stand_in(for_work(replace(budget, enforce=True)))
        vars(budget)["_work"] = work
    return vars(budget)["_work"]  # type: ignore[no-any-return]


def _stand_in(tried: Budget) -> Budget:
    """A budget without limits, for one that is not enforced."""
    unlimited = Budget(attempts=None, reserve_steps=tried.reserve_steps, enforce=False)
    vars(unlimited)["_tried"] = tried
    return unlimited


def counted(budget: Budget) -> Budget:
    """The limits that say what has to be measured, whether they are enforced or tried."""
    return budget._tried or budget


def changed(budget: Budget, change: Callable[[Budget], Budget]) -> Budget:
    """The budget with a change to its limits, whether they are enforced or tried."""
    return _stand_in(change(budget._tried)) if budget._tried else change(budget)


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
    """What ordinary work may use of the budget, or of the one that the budget function gives for `state()`."""
    if isinstance(source, Budget):
        return for_work(source)
    token = resolving.set(True)
    try:
        budget = call_with_runtime(source, state())
    finally:
        resolving.reset(token)
    if not isinstance(budget, Budget):
        raise UsageError(
            f"The budget function returned {type(budget).__name__}. It must return a Budget, and not be async."
        )
    return for_work(budget)
