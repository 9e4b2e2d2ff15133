"""One tool call of an agent, with the sub-agents in it and the handoff that it may return."""

from __future__ import annotations

import weakref
from collections import Counter
from typing import Any

from langchain.agents.middleware.types import ToolCallRequest
from langgraph.types import Command

from .._any_graph.sub_agents import SubAgentEnforcer
from .._budget import limits
from .._budget.budget import Budget, BudgetSource
from .._budget.labels import Progress
from .._budget.report import MIXINS
from .._engine import resume
from .._engine.channel import account_of, caller_of, current
from .._engine.remaining import agent_rounds
from .._engine.rounds import Round
from .._engine.state import budget_for
from .._engine.tool_call import ToolCall
from .._engine.tool_limits import require_held
from .._errors import UncaughtUsageError
from .._langgraph.task import Task

# For each invocation of a parent graph that has no tally: the handoffs of each of its nodes.
_uncounted_handoffs: weakref.WeakKeyDictionary[object, Counter[str]] = weakref.WeakKeyDictionary()


class AgentToolCall(ToolCall):
    """Holds the tool to the deadline, and its sub-agents and its handoff to the whole budget."""

    def __init__(self, source: BudgetSource, request: ToolCallRequest, progress: Progress | None = None) -> None:
        task, account = current("BoundedMiddleware")
        self._running, budget = task, budget_for(source, task, request.state)
        self._holder = SubAgentEnforcer(task, account, budget, lambda: agent_rounds(account), is_caught=True)
        self._holder.progress = progress
        super().__init__(task, account, request, self._holder)

    def returned(self, result: Any) -> Any:
        if (budget := self._holder.budget).tools:
            require_held([(budget, self._account.run)], self._account.run, self._call["name"], result)
        parts = result if isinstance(result, list) else [result]
        hands_over = any(isinstance(part, Command) and part.graph == Command.PARENT for part in parts)
        if hands_over and (reason := self._reason_not_to_hand_over()):
            return self.raised(self._holder.refuse(reason))
        return self._saved(super().returned(result))

    def raised(self, error: BaseException) -> Any:
        return self._saved(super().raised(error))

    def _saved(self, result: Any) -> Any:
        """Return `result`, and store the account with it if this call has stopped the run."""
        if "stop" in self._account.entry:
            resume.save(self._account, self._task)
        return result

    def _reason_not_to_hand_over(self) -> str | None:
        """Judge a handoff as a round of the parent graph, since the agent's own count restarts at each visit."""
        run, budget = self._account.run, self._holder.budget
        if not (parent_task := run.parent_task or caller_of(self._running)):
            return None
        if not (parent := run.parent):
            parent = account_of(parent_task)
            if not (parent and parent.run.root.is_under_with_budget):
                _limit_uncounted_handoffs(parent_task, budget)
                return None
            budget = limits.for_loops_only(budget)  # What the other agents spend is not this budget's to hold.
        stop = Round(parent_task, parent, budget, (), is_attempt=False).go_round(())
        return stop["reason"] if stop else None


def _limit_uncounted_handoffs(parent_task: Task, budget: Budget) -> None:
    """Raise once handoffs that no tally counts have passed `attempts`. Fewer may be no loop at all."""
    handoffs = _uncounted_handoffs.setdefault(parent_task.invocation_key, Counter())
    handoffs[parent_task.name] += 1
    has_other_limits = budget.enforce and budget != Budget(attempts=None, reserve_steps=budget.reserve_steps)
    most = budget.attempts or (Budget.attempts if has_other_limits else None)
    if most and handoffs[parent_task.name] > most:
        raise UncaughtUsageError(
            f"The agent {parent_task.name!r} has handed over more than {most} times, and its budget begins anew each "
            "time, because the parent graph does not share its run. Wrap that graph in with_budget(graph, budget), "
            f"or let its state inherit from {MIXINS}: for create_swarm, pass such a state_schema."
        )
