"""Is the budget spent? Pure functions of a budget and of figures."""

from __future__ import annotations

from datetime import datetime, timedelta
from typing import NamedTuple

from .budget import Budget
from .run import Totals

LIMIT_REASONS = ("attempts", "deadline", "tokens", "cost", "tool_calls", "no_progress", "steps")
FAILURE_REASONS = ("error", "write_unknown")

# Three rounds at 0.1 must fit in 0.3.
_ROUNDING = 1e-12


class Forecast(NamedTuple):
    """A loop at its router, and what one more round would take."""

    rounds: int
    tokens: float
    cost: float
    tool_calls: int
    stuck: bool
    spare_steps: int | None
    """What would be left under `recursion_limit` after another round. `None` if the run is paused."""


def seconds_left(budget: Budget, worked: float, now: float) -> float | None:
    deadline = budget.deadline
    if isinstance(deadline, datetime):
        return deadline.timestamp() - now
    if isinstance(deadline, timedelta):
        return deadline.total_seconds() - worked
    return None if deadline is None else deadline - worked


def spent_reason(budget: Budget, used: Totals, now: float, tokens: float = 0, cost: float = 0) -> str | None:
    """The limit that is used up, or that `tokens` and `cost` more would pass."""
    if (left := seconds_left(budget, used.seconds, now)) is not None and left <= 0:
        return "deadline"
    if budget.tokens is not None and used.tokens + max(tokens, 1) > budget.tokens:
        return "tokens"
    if budget.cost is not None and used.cost + max(cost, 2 * _ROUNDING) > budget.cost + _ROUNDING:
        return "cost"
    return None


def batch_reason(budget: Budget, used: Totals, tool_calls: int) -> str | None:
    fits = budget.tool_calls is None or used.tool_calls + tool_calls <= budget.tool_calls
    return None if fits else "tool_calls"


def round_reason(budget: Budget, used: Totals, now: float, next_round: Forecast) -> str | None:
    """The limit that forbids another round."""
    if budget.attempts is not None and next_round.rounds >= budget.attempts:
        return "attempts"
    if reason := spent_reason(budget, used, now, next_round.tokens, next_round.cost):
        return reason
    if reason := batch_reason(budget, used, next_round.tool_calls):
        return reason
    if next_round.stuck:
        return "no_progress"
    # Reaching END takes one more than the nodes do.
    if next_round.spare_steps is not None and next_round.spare_steps < budget.reserve_steps + 1:
        return "steps"
    return None
