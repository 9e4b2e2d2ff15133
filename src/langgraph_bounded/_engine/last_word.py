"""What a stopped run may still spend on its last word, and the model that writes one."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime
from typing import Any

from langchain_core.runnables import Runnable, RunnableBinding

from .._budget import limits
from .._budget.budget import FEW_ATTEMPTS, Budget, DefaultAttempts, changed, counted, share, whole_of
from .._budget.tally import Totals
from .._errors import BudgetExceeded
from .._langgraph.task import Task
from .._shared.callables import is_named
from .enforcer import Enforcer
from .forecasts import LARGE_CHANGE, Forecast, LastCall
from .run import Account
from .waiting import Refusal


def with_reserve(budget: Budget, left_over: float = 0.0) -> Budget:
    """The budget with its reserve, but for the share `left_over` of that."""
    reserve = whole_of(counted(budget)).reserve
    return changed(budget, lambda each: share(each, 1 - reserve * left_over)) if reserve else budget


def for_landing(budget: Budget, left_over: float = 0.0) -> Budget:
    """What holds a last word after a stop: the limits that have a reserve, quotas, and those that end a loop."""
    if not whole_of(budget).reserve:
        budget = limits.for_loops_only(budget)
        # Many attempts, or no limit on them, were safe only beside the limits that have just been lifted.
        is_open = budget.enforce and isinstance(budget.attempts, DefaultAttempts | None)
        return replace(budget, attempts=FEW_ATTEMPTS) if is_open else budget
    budget = with_reserve(budget, left_over)
    return replace(budget, tool_calls=None, deadline=None if isinstance(budget.deadline, datetime) else budget.deadline)


class HeldWrapUp(Enforcer):
    """Holds the call for a stopped run's last message. A refusal leaves the run the reason that it has."""

    def refuse(self, reason: str, detail: str | None = None) -> BudgetExceeded:
        return self._error()


class _FreeWrapUp(HeldWrapUp):
    """Without a reserve, lets the call pass the budget, unless the prompt has grown too much."""

    holds_calls = False

    def _reason_not_to_start(self, tokens: int) -> None:
        return None

    def seconds_left(self) -> None:
        return None

    def require_prices(self) -> None:
        pass

    def objection_to(self, call: Forecast | None) -> Refusal | None:
        """A stop node has made no call of its own, so it goes by the one with the longest prompt in its graph."""
        if not call:
            return None
        depth, calls = call.node_path.count("/"), list(self.account.run.root.last_calls.items())
        in_graph = (LastCall(*last) for key, last in calls if last[0] and key.partition("|")[0].count("/") == depth)
        last = max(in_graph, default=LastCall())
        growth = call.estimate - last.estimate
        needed = Totals(last.tokens + growth, last.cost + call.price(growth, 0)).plus(self.used())
        is_too_long = growth > LARGE_CHANGE and limits.exceeds_alone(self.budget, needed)
        return Refusal(self.refuse, "tokens") if is_too_long else None


def wrap_up_enforcer(task: Task, account: Account, budget: Budget) -> Enforcer:
    """For the wrap-up of a `stop_node` or an agent."""
    if whole_of(budget).reserve:
        return HeldWrapUp(task, account, for_landing(budget))
    return _FreeWrapUp(task, account, budget)


def settings_without_tools(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A model's settings without `tools`, `tool_choice`, `parallel_tool_calls` and the like."""
    return {name: value for name, value in settings.items() if "tool" not in name}


def checked_wrap_up(argument: str, model: Any) -> Any:
    """The user's model for a last message, without the tools that were bound to it."""
    if model is not None and not isinstance(model, Runnable):
        raise TypeError(f"{argument} must be a chat model, not {type(model).__name__}")
    return without_tools(model)


def without_tools(model: Any) -> Any:
    """The model without the tools that were bound to it."""
    if is_named(model, "RunnableWithFallbacks"):
        fallbacks = list(map(without_tools, model.fallbacks))
        return model.model_copy(update={"runnable": without_tools(model.runnable), "fallbacks": fallbacks})
    if not isinstance(model, RunnableBinding):
        return model
    return model.model_copy(update={"kwargs": settings_without_tools(model.kwargs)})
