"""Pure verdicts on a budget and some figures. Each `*_reason` gives the limit that forbids something, or `None`.

docs/architecture.md has the steps for adding a limit.
"""

from __future__ import annotations

from dataclasses import replace
from datetime import datetime, timedelta

from .budget import FEW_ATTEMPTS, Budget, DefaultAttempts
from .tally import LastCall, Totals

LIMIT_REASONS = ("attempts", "deadline", "tokens", "cost", "tool_calls", "no_progress", "steps", "quota")
FAILURE_REASONS = ("error", "write_unknown", "no_answer")

# The detail of a stop whose prompt alone passes the limit.
PROMPT = "prompt"

# A prompt that grows by fewer tokens than this is left to the forecast from the last round.
LARGE_GROWTH = 1000

# Three rounds at 0.1 must fit in 0.3.
_ROUNDING = 1e-12


def seconds_left(budget: Budget, worked: float, now: float) -> float | None:
    deadline = budget.deadline
    if isinstance(deadline, datetime):
        return deadline.timestamp() - now
    if isinstance(deadline, timedelta):
        return deadline.total_seconds() - worked
    return None if deadline is None else deadline - worked


def time_reason(budget: Budget, used: Totals, now: float) -> str | None:
    return "deadline" if (seconds := seconds_left(budget, used.seconds, now)) is not None and seconds <= 0 else None


def spent_reason(budget: Budget, used: Totals, now: float, tokens: float = 0, cost: float = 0) -> str | None:
    """The limit that is used up, or that `tokens` and `cost` more would pass."""
    if reason := time_reason(budget, used, now):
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
    return replace(budget, deadline=None, tokens=None, cost=None, tool_calls=None)


def large_growth(prompt: int, last: LastCall) -> int:
    """The tokens by which a prompt has grown since its node's last call, or 0 if they are too few to matter."""
    return prompt - last.prompt if prompt - last.prompt > LARGE_GROWTH else 0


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
    return reason not in (*FAILURE_REASONS, "quota") and not (reason in ("tokens", "cost") and detail == PROMPT)


def may_wrap_up(reason: str | None) -> bool:
    """Whether a model may be asked for a last answer. A quota has no room for one, and a refusal would come again."""
    return reason not in ("quota", "no_answer")
