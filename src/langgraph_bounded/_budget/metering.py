"""`@metered`, `@bounded`, and `spend`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, Protocol, TypeVar, overload

from langchain_core.runnables import Runnable

from .._errors import UsageError
from .._langgraph import current_task
from . import prices
from .budget import BudgetSource, amount, checked_source, resolved, whole_number
from .channel import current
from .marks import marked
from .meter import Meter, current_meter, task_and_account
from .reading import state_for
from .skipping import SkippingMeter
from .wrapping import wrapped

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
    """
    prices.load_catalogue()

    def around(wrapper: Any, state: Any) -> Meter:
        return Meter(*task_and_account("@metered"), node=wrapper)

    return marked(wrapped("@metered", node, around), metered=True)


def bounded(
    budget: BudgetSource, *, when_spent: Literal["raise", "skip"] = "raise", reserve_tokens: int = 0
) -> NodeDecorator:
    """Meter a node, and hold it to the budget's `tokens`, `cost` and `deadline` from the inside.

    The node does not start, or make another model call, once one of them is spent. An async node is cancelled
    at the deadline. Either marks the run stopped, so its next bounded router takes `on_exhausted`.

    Args:
        budget: A `Budget`, or a function from the state to one.
        when_spent: `"raise"` raises `BudgetExceeded`. `"skip"` returns no update, but for the error answers
            that a tool node owes its calls.
        reserve_tokens: The most that one call of the node uses. Parallel workers are admitted one by one,
            while their reservations fit.
    """
    source = checked_source(budget)
    if when_spent not in ("raise", "skip"):
        raise ValueError(f"when_spent must be 'raise' or 'skip', not {when_spent!r}")
    reserve = whole_number("reserve_tokens", reserve_tokens, 0)
    prices.load_catalogue()

    def decorate(node: Any, /) -> Any:
        def around(wrapper: Any, state: Any) -> Meter:
            task, account = task_and_account("@bounded")
            limits = resolved(source, lambda: state_for(task, state))
            if when_spent == "skip":
                return SkippingMeter(task, account, limits, node, state, node=wrapper, reserve=reserve)
            return Meter(task, account, limits, node=wrapper, reserve=reserve)

        return marked(wrapped("@bounded", node, around), metered=True)

    return decorate


def spend(*, tokens: int = 0, cost: float = 0.0) -> None:
    """Add to the run what callbacks cannot see: a raw SDK call, or a paid API.

    Args:
        tokens: Tokens to add.
        cost: USD to add.
    """
    tokens, cost = whole_number("tokens", tokens, 0), amount("cost", cost, "USD")
    meter = current_meter.get()
    if meter is None and current_task() is None:
        raise UsageError(
            "spend() has no run to charge. Call it inside a @metered node. "
            "In a thread of your own, run it with contextvars.copy_context().run."
        )
    (meter or Meter(*current("spend()"))).charge(tokens, cost, {})
