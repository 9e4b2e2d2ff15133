"""A channel without a value. LangGraph opens it as an invocation begins, so it is a hook that costs no step."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

from langgraph.channels import LastValue

from .._budget.budget import BudgetSource
from .._langgraph.agents import HookSteps, hook_steps
from .._langgraph.invocation import Invocation, invocation_being_opened


class AgentChannel(LastValue[Any]):
    """Carries the budget, for other middleware's calls of `remaining()`.

    Args:
        on_open: Called with each invocation of the agent.
    """

    hook_steps = HookSteps(0, 0)

    def __init__(
        self,
        typ: Any,
        key: str = "",
        budget: BudgetSource | None = None,
        on_open: Callable[[Invocation], None] | None = None,
    ) -> None:
        super().__init__(typ, key)
        self.budget, self._on_open = budget, on_open

    def from_checkpoint(self, checkpoint: Any) -> Self:
        channel = type(self)(self.typ, self.key, self.budget, self._on_open)
        if invocation := invocation_being_opened():
            channel.hook_steps = hook_steps(invocation)
            if self._on_open:
                self._on_open(invocation)
        return channel
