"""One tool call of an agent, with the sub-agents in it."""

from __future__ import annotations

from typing import Any

from langchain.agents.middleware.types import ToolCallRequest
from langgraph.types import Command

from .._budget.budget import BudgetSource, resolved
from .._budget.channel import current
from .._budget.reading import state_for
from .._budget.rounds import Round
from .._budget.sub_agents import ToolMeter
from .._budget.tool_calls import ToolCallGuard


class ToolCall(ToolMeter):
    """Run the tool inside `guard` and inside this meter, and pass what comes of it to `answer`."""

    def __init__(self, source: BudgetSource, request: ToolCallRequest) -> None:
        task, account = current("BoundedMiddleware")
        super().__init__(task, account, resolved(source, lambda: state_for(task, request.state)), is_proof=False)
        self.guard = ToolCallGuard(task, account, request.tool_call, self.refused_with)

    def before(self) -> None:
        """The batch has been admitted already. Only time can have run out since."""
        if (left := self.seconds_left()) is not None and left <= 0:
            super().before()

    def after(self, result: Any) -> Any:
        """A handoff is a round of the parent graph: the agent's own count begins anew whenever it is handed back."""
        run = self.account.run
        if isinstance(result, Command) and result.graph == Command.PARENT and run.parent and run.parent_task:
            assert self.budget
            if stop := Round(run.parent_task, run.parent, self.budget, (), is_attempt=False).go_round(()):
                raise self.refuse(stop["reason"])
        return result

    def answer(self, result: Any) -> Any:
        if "stop" in self.account.entry and self.task:
            self.account.save(self.task)
        return result
