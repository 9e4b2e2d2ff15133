"""A channel without a value. LangGraph opens it as an invocation begins, so it is a hook that costs no step."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

from langgraph.channels import LastValue

from .._budget.budget import BudgetSource
from .._engine.channel import account_of
from .._engine.meter import BoundedListener
from .._engine.scope import Meter, open_meters
from .._langgraph.agents import HookSteps, has_one_middleware, hook_steps
from .._langgraph.invocation import Invocation, invocation_being_opened
from .._langgraph.namespaces import task_ids_in
from .._langgraph.task import Task


class AgentChannel(LastValue[Any]):
    """Meters the model calls of other middleware, and carries the budget for their calls of `remaining()`.

    Args:
        is_subclass: Whether the middleware is of the user's own class, which may call a model outside our meters.
        with_others: Called with each invocation in which other middleware may call a model.
    """

    hook_steps = HookSteps(0, 0)

    def __init__(
        self,
        typ: Any,
        key: str = "",
        budget: BudgetSource | None = None,
        *,
        is_subclass: bool = True,
        with_others: Callable[[Invocation], None] | None = None,
    ) -> None:
        super().__init__(typ, key)
        self.budget, self._is_subclass, self._with_others = budget, is_subclass, with_others

    def from_checkpoint(self, checkpoint: Any) -> Self:
        channel = type(self)(
            self.typ, self.key, self.budget, is_subclass=self._is_subclass, with_others=self._with_others
        )
        if invocation := invocation_being_opened():
            channel.hook_steps = hook_steps(invocation)
            # A handler that hears the whole run slows every step, so it is left out where there is nothing to hear.
            if self._is_subclass or not has_one_middleware(invocation):
                invocation.add_listener(_listener_for(invocation))
                if self._with_others:
                    self._with_others(invocation)
        return channel


def _listener_for(agent: Invocation) -> BoundedListener:
    """A listener for the model calls that other middleware makes outside ours: a summary, or a choice of tools."""

    def find_meters(namespace: str) -> list[Meter]:
        meters = open_meters()
        if not agent.is_open:
            return meters
        for task_id in agent.tasks().keys() & task_ids_in(namespace):
            task = Task(agent.tasks()[task_id].config)
            if (account := account_of(task)) and not any(meter.account is account for meter in meters):
                return [Meter(task, account), *meters]
        return meters

    return BoundedListener(find_meters)
