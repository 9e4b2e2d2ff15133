"""`@metered`, `@bounded`, and `spend`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, Protocol, TypeVar, overload

from langchain_core.runnables import Runnable

from .._budget.budget import BudgetSource, checked_source
from .._budget.tally import Totals
from .._engine.channel import current_or_unstored, has_tally, missing_mixin
from .._engine.charging import charge_spend
from .._engine.enforcer import Enforcer
from .._engine.preparing import prepare
from .._engine.roles import roles_of, with_roles
from .._engine.scope import Scope, place, scopes_around
from .._engine.state import budget_for
from .._errors import UsageError
from .._langgraph.task import current_task
from .._shared.checks import amount, whole_number
from .._shared.wrapping import CallMaker, wrapped
from .graphs import held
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
    """Mark a node, function or Runnable as one that spends. It never changes the flow.

    A graph with the tally counts every model call without it. With it, what a finished node has spent also outlives
    a crash in the rest of its step, and the node ends only once its charges have reached their quotas.

    Example:
        ```python
        @metered
        def llm(state: State):
            return {"messages": [model.invoke(state["messages"])]}
        ```
    """
    prepare()

    def maker_for(wrapper: Any, state: Any) -> MeteredCall:
        return MeteredCall(Scope(*current_or_unstored("@metered")), wrapper)

    return with_roles(wrapped("@metered", node, maker_for), runs_tools=roles_of(node).runs_tools)


def bounded(
    budget: BudgetSource, *, when_spent: Literal["raise", "skip"] = "raise", reserve_tokens: int = 0
) -> NodeDecorator:
    """Apply the budget's `tokens`, `cost`, `deadline` and `quotas` inside a node.

    The node does not start, or make another model call, once one of them is spent. An async node is cancelled
    at the deadline. Either marks the run stopped, so its next bounded router takes `on_exhausted`. A quota refuses
    only model calls, so it does not keep the node from starting. Around a compiled graph, or a Runnable that
    is made of one, it also applies `attempts`, `tool_calls` and `repeats` to the loops of that graph.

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
    prepare()

    def decorate(node: Any, /) -> Any:
        target = held(node, mark := object())

        def maker_for(wrapper: Any, state: Any) -> CallMaker:
            task, account = current_or_unstored("@bounded")
            current = budget_for(source, task, state)
            enforcer = Enforcer(task, account, current, reserve=reserve, is_caught=when_spent == "skip")
            enforcer.mark = mark
            return (
                SkippableCall(enforcer, wrapper, node, state) if enforcer.is_caught else MeteredCall(enforcer, wrapper)
            )

        wrapper, budgets = wrapped("@bounded", target, maker_for), (source, *roles_of(node).budgets)
        return with_roles(wrapper, budgets=budgets, runs_tools=roles_of(node).runs_tools)

    return decorate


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
    task = current_task()
    if scopes := scopes_around():
        charge_spend(scopes, Totals(tokens, cost))
    elif place.get().scope or (task and has_tally(task)):
        return  # This work has outlived the run that started it.
    elif task:
        raise UsageError(missing_mixin("spend()", task.name))
    else:
        raise UsageError(
            "spend() has no run to charge. Call it in a graph that has a budget, or under @metered. "
            "In a thread of your own, run it with contextvars.copy_context().run."
        )
