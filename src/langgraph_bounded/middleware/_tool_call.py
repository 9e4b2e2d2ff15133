"""One tool call of an agent, with the sub-agents in it and the handoff that it may return."""

from __future__ import annotations

import weakref
from collections import Counter
from typing import Any

from langchain.agents.middleware.types import ToolCallRequest
from langgraph.errors import GraphBubbleUp
from langgraph.types import Command

from .._budget import limits
from .._budget.budget import Budget, BudgetSource, resolved
from .._budget.report import MIXINS
from .._engine import resume
from .._engine.channel import account_of, caller_of, current
from .._engine.enforcer import ToolEnforcer
from .._engine.loops import Round
from .._engine.remaining import agent_rounds
from .._engine.scope import Meter
from .._engine.state import state_for
from .._engine.tool_call import ToolCall
from .._engine.tools import SubAgents
from .._errors import UncaughtUsageError
from .._langgraph.task import Task

# For each invocation of a parent graph that has no tally: the handoffs of each of its nodes.
_uncounted_handoffs: weakref.WeakKeyDictionary[object, Counter[str]] = weakref.WeakKeyDictionary()


class AgentToolCall(ToolCall):
    """Holds the tool to the deadline, and its sub-agents and its handoff to the whole budget."""

    def __init__(self, source: BudgetSource, request: ToolCallRequest) -> None:
        task, account = self._task, self._account = current("BoundedMiddleware")
        budget = resolved(source, lambda: state_for(task, request.state))
        self._enforcer = ToolEnforcer(task, account, budget, is_caught=True)
        self._ends_the_turn = bool(request.tool and request.tool.return_direct)
        sub_agents = SubAgents(request.tool_call["name"], account, self._enforcer)
        # The tool gets a copy of the task's config, and a thread that it hands that to must find this meter.
        tool_task = Task(request.runtime.config)
        meter = Meter(
            tool_task, account, self._enforcer, rounds_used=lambda: agent_rounds(account), sub_agents=sub_agents
        )
        super().__init__(meter, request.tool_call, request.tool)

    def returned(self, result: Any) -> Any:
        parts = result if isinstance(result, list) else [result]
        hands_over = any(isinstance(part, Command) and part.graph == Command.PARENT for part in parts)
        if hands_over and (reason := self._reason_not_to_hand_over()):
            return self.raised(self._enforcer.refuse(reason))
        result = super().returned(result)
        self._record_direct_result(is_error=getattr(result, "status", None) == "error")
        return self._saved(result)

    def raised(self, error: BaseException) -> Any:
        # This comes first, because middleware around ours may turn the error into a result.
        if not isinstance(error, GraphBubbleUp):
            self._record_direct_result(is_error=True)
        return self._saved(super().raised(error))

    def _saved(self, result: Any) -> Any:
        """Return `result`, and store the account with it if this call has stopped the run."""
        if "stop" in self._account.entry:
            resume.save(self._account, self._task)
        return result

    def _record_direct_result(self, *, is_error: bool) -> None:
        """Record whether the run has its answer. A `return_direct` tool's result is one, and its error is not."""
        if self._ends_the_turn and is_error:
            self._account.add({"owed": f"error in {self._call['name']}"})
        elif self._ends_the_turn:
            self._account.discard("owed")

    def _reason_not_to_hand_over(self) -> str | None:
        """Judge a handoff as a round of the parent graph, since the agent's own count restarts at each visit."""
        run, budget = self._account.run, self._enforcer.budget
        if not (parent_task := run.parent_task or caller_of(self._task)):
            return None
        if not (parent := run.parent):
            parent = account_of(parent_task)
            if not (parent and parent.run.wide.is_under_with_budget):
                _limit_uncounted_handoffs(parent_task, budget)
                return None
            budget = limits.for_loops_only(budget)  # What the other agents spend is not this budget's to hold.
        stop = Round(parent_task, parent, budget, (), is_attempt=False).go_round(())
        return stop["reason"] if stop else None


def _limit_uncounted_handoffs(parent_task: Task, budget: Budget) -> None:
    """Raise once handoffs that no tally counts have passed `attempts`. Fewer may be no loop at all."""
    handoffs = _uncounted_handoffs.setdefault(parent_task.invocation_key, Counter())
    handoffs[parent_task.name] += 1
    has_other_limits = budget != Budget(attempts=None, reserve_steps=budget.reserve_steps)
    most = budget.attempts or (Budget.attempts if has_other_limits else None)
    if most and handoffs[parent_task.name] > most:
        raise UncaughtUsageError(
            f"The agent {parent_task.name!r} has handed over more than {most} times, and its budget begins anew each "
            "time, because the parent graph does not share its run. Wrap that graph in with_budget(graph, budget), "
            f"or let its state inherit from {MIXINS}: for create_swarm, pass such a state_schema."
        )
