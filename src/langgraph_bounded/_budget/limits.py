"""Verdicts on a budget and some figures. Each `*_reason` gives the limit that forbids something, or `None`.

docs/architecture.md has the steps for adding a limit.
"""

from __future__ import annotations

import math
from dataclasses import replace
from datetime import datetime, timedelta

from .._shared import clock
from .budget import FEW_ATTEMPTS, Budget, DefaultAttempts, changed
from .quota import Limits, Quantity
from .tally import Totals

QUOTA_REASONS = ("quota", "quota_busy")
LIMIT_REASONS = ("attempts", "deadline", "tokens", "cost", "tool_calls", "no_progress", "steps", *QUOTA_REASONS)
FAILURE_REASONS = ("error", "write_unknown", "no_answer")

# The detail of a stop whose prompt alone passes the limit.
PROMPT = "prompt"

# Three rounds at 0.1 must fit in 0.3.
_ROUNDING = 1e-12


def seconds_left(budget: Budget, worked: float) -> float | None:
    deadline = budget.deadline
    if isinstance(deadline, float):
        return deadline - worked
    if isinstance(deadline, timedelta):
        return deadline.total_seconds() - worked
    return deadline.timestamp() - clock.now() if isinstance(deadline, datetime) else None


def time_reason(budget: Budget, worked: float) -> str | None:
    return "deadline" if (seconds := seconds_left(budget, worked)) is not None and seconds <= 0 else None


def spent_reason(budget: Budget, used: Totals, tokens: float = 0, cost: float = 0) -> str | None:
    """The limit that is used up, or that `tokens` and `cost` more would pass."""
    if reason := time_reason(budget, used.seconds):
        return reason
    if budget.tokens is not None and used.tokens + max(tokens, 1) > budget.tokens:
        return "tokens"
    if budget.cost is not None and used.cost + max(cost, 2 * _ROUNDING) > budget.cost + _ROUNDING:
        return "cost"
    return None


def limits_spend(budget: Budget) -> bool:
    return budget.tokens is not None or budget.cost is not None


def for_loops_only(budget: Budget) -> Budget:
    """The budget without its limits on what a run spends, but with those that end a loop, and its quotas."""
    return changed(budget, lambda each: replace(each, deadline=None, tokens=None, cost=None, tool_calls=None))


def left_of(budget: Budget, used: Totals) -> Limits:
    """The tokens and the cost that are left, in the units of a hold."""
    tokens = math.inf if budget.tokens is None else budget.tokens - used.tokens
    return Limits(tokens, math.inf if budget.cost is None else Quantity.of(0, budget.cost - used.cost).cost)


def room_reason(budget: Budget, used: Totals, required: Quantity) -> str | None:
    """The limit that has no room for a hold."""
    left = left_of(budget, used)
    return None if left.allow(required) else "tokens" if required.tokens > left.tokens else "cost"


def exceeds_alone(budget: Budget, spend: Totals) -> bool:
    """Whether `spend` would not fit even if nothing had been spent."""
    too_many_tokens = budget.tokens is not None and spend.tokens > budget.tokens
    return too_many_tokens or (budget.cost is not None and spend.cost > budget.cost)


def is_too_deep(budget: Budget, depth: int) -> bool:
    """Whether a graph or tool may not be inside itself so many times. Python's stack would not last for 500."""
    return depth > (FEW_ATTEMPTS if isinstance(budget.attempts, DefaultAttempts) else budget.attempts or depth)


def batch_reason(budget: Budget, used: Totals, tool_calls: int) -> str | None:
    """The limit that forbids so many more tool calls."""
    fits = budget.tool_calls is None or used.tool_calls + tool_calls <= budget.tool_calls
    return None if fits else "tool_calls"


def may_ask_to_continue(reason: str | None, detail: str | None) -> bool:
    """Whether granting the budget again could help a run that was stopped for this reason."""
    return reason not in (*FAILURE_REASONS, *QUOTA_REASONS) and not (reason in ("tokens", "cost") and detail == PROMPT)


def may_wrap_up(reason: str | None) -> bool:
    """Whether a model may be asked for a last answer. A quota has no room for one, and a refusal would come again."""
    return reason not in (*QUOTA_REASONS, "no_answer")
