"""`@metered`, `@bounded`, and `spend`."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any, Literal, Protocol, TypeVar, overload

from langchain_core.runnables import Runnable
from langgraph.pregel import Pregel

from .._budget.budget import Budget, BudgetSource, checked_source, resolved
from .._budget.limits import limits_spend
from .._engine.channel import has_tally, missing_mixin
from .._engine.enforcer import Enforcer
from .._engine.meter import release_reservations
from .._engine.model_calls import charge_spend
from .._engine.quotas import charge_spend_to_quotas
from .._engine.roles import enforced_budgets, runs_tools, with_roles
from .._engine.scope import Meter, enforcers_of, is_under_a_meter, open_meters, running_account, task_and_account
from .._engine.state import state_for
from .._errors import UsageError
from .._metering import prices
from .._shared.checks import amount, whole_number
from .._shared.wrapping import wrapped
from .node_calls import MeteredCall, SkippableCall

F = TypeVar("F", bound=Callable[..., Any])
In = TypeVar("In")
Out = TypeVar("Out")


class NodeDecorator(Protocol):
    @overload
    def __call__(self, node: Runnable[In, Out], /) -> Runnable[In, Out]: ...
    @overload
    def __call__(self, node: F, /) -> F: ...


@overload
def metered(node: Runnable[In, Out], /) -> Runnable[In, Out]: ...
@overload
def metered(node: F, /) -> F: ...
def metered(node: Any, /) -> Any:
    """Count every model call made inside a node, function or Runnable. It never changes the flow.

    Structured output, failed attempts, nested graphs and sub-agents are counted too, each once.
    A reply without usage is estimated, and the report says so.

    Example:
        ```python
        @metered
        def llm(state: State):
            return {"messages": [model.invoke(state["messages"])]}
        ```
    """
    prices.load_catalogue()

    def maker_for(wrapper: Any, state: Any) -> MeteredCall:
        return MeteredCall(Meter(*task_and_account("@metered")), wrapper)

    return with_roles(wrapped("@metered", node, maker_for), metered=True, runs_tools=runs_tools(node))


def bounded(
    budget: BudgetSource, *, when_spent: Literal["raise", "skip"] = "raise", reserve_tokens: int = 0
) -> NodeDecorator:
    """Meter a node, and hold it to the budget's `tokens`, `cost`, `deadline` and `quotas` from the inside.

    The node does not start, or make another model call, once one of them is spent. An async node is cancelled
    at the deadline. Either marks the run stopped, so its next bounded router takes `on_exhausted`. A quota refuses
    only model calls, so it does not keep the node from starting.

    Args:
        budget: A `Budget`, or a function from the state to one.
        when_spent: `"raise"` raises `BudgetExceeded`. `"skip"` returns no update, but for the error answers
            that a tool node owes its calls.
        reserve_tokens: The most that one call of the node uses. Parallel workers are admitted one by one,
            while their reservations fit.

    Example:
        ```python
        @bounded(Budget(tokens=200_000, deadline=60), when_spent="skip", reserve_tokens=4_000)
        def summarise(page: str):
            return {"summaries": [model.invoke(page).text]}
        ```
    """
    source = checked_source(budget)
    if when_spent not in ("raise", "skip"):
        raise ValueError(f"when_spent must be 'raise' or 'skip', not {when_spent!r}")
    reserve = whole_number("reserve_tokens", reserve_tokens, 0)
    prices.load_catalogue()

    def decorate(node: Any, /) -> Any:
        if isinstance(source, Budget):
            _warn_if_unheld(node, source)

        def maker_for(wrapper: Any, state: Any) -> MeteredCall:
            task, account = task_and_account("@bounded")
            current = resolved(source, lambda: state_for(task, state))
            if current is not source:
                _warn_if_unheld(node, current)
            enforcer = Enforcer(task, account, current, reserve=reserve, is_caught=when_spent == "skip")
            meter = Meter(task, account, enforcer)
            return SkippableCall(meter, wrapper, node, state) if enforcer.is_caught else MeteredCall(meter, wrapper)

        wrapper, budgets = wrapped("@bounded", node, maker_for), (source, *enforced_budgets(node))
        return with_roles(wrapper, metered=True, budgets=budgets, runs_tools=runs_tools(node))

    return decorate


def _warn_if_unheld(node: object, budget: Budget) -> None:
    """Warn if `@bounded` would hold nothing of a graph. A plain node may just be sharing its router's budget."""
    if isinstance(node, Pregel) and not limits_spend(budget) and budget.deadline is None and not budget.quotas:
        warnings.warn(
            "@bounded holds only tokens, cost and deadline, and this budget has none of them, so the graph is not "
            "bounded. To hold attempts, tool_calls and repeats too, use with_budget(graph, budget).",
            stacklevel=3,
        )


def spend(*, tokens: int = 0, cost: float = 0.0) -> None:
    """Add to the run what callbacks cannot see: a raw SDK call, or a paid API.

    Args:
        tokens: Tokens to add.
        cost: USD to add.

    Example:
        ```python
        response = client.embeddings.create(model=name, input=texts)
        spend(tokens=response.usage.total_tokens)
        ```
    """
    tokens, cost = whole_number("tokens", tokens, 0), amount("cost", cost, "USD")
    if meters := open_meters():
        scopes = charge_spend_to_quotas(meters, tokens, cost)
        with meters[0].account.run.wide.lock:
            charge_spend([meter.account for meter in meters], tokens, cost, scopes)
            release_reservations(enforcers_of(meters), tokens)
        return
    task, account = running_account()
    if account:
        charge_spend([account], tokens, cost, charge_spend_to_quotas([Meter(task, account)], tokens, cost))
    elif is_under_a_meter() or (task and has_tally(task)):
        return  # This work has outlived the node that started it, and belongs to no run.
    elif task:
        raise UsageError(missing_mixin("spend()", task.name))
    else:
        raise UsageError(
            "spend() has no run to charge. Call it inside a @metered node. "
            "In a thread of your own, run it with contextvars.copy_context().run."
        )
