"""A tool as it starts: it is counted unless its batch was, and is held with its sub-agents to the budgets."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from langgraph.errors import GraphBubbleUp, ParentCommand
from langgraph.types import Command

from .._errors import BudgetExceeded
from .._history.calls import NOT_RUN, kind_of
from .._langgraph.namespaces import tool_call_in, without_task_id
from .._langgraph.tool_nodes import error_that_tool_nodes_answer
from .._shared.fields import field_of
from .enforcer import Enforcer, enforcers_of
from .run import Account
from .scope import Place, Scope, one_for_each_run, place
from .step_batch import StepBatch, without_room
from .stopping import limit_stop, mark_stopped
from .tool_limits import ToolUse
from .trial import is_too_deep, note_attempts
from .wiring import tool_runners


class ToolRun:
    """A tool that is starting or running, as LangChain's callbacks tell of it.

    Args:
        scopes: Those around it, innermost first.
        details: The keywords that LangChain gives a callback at the start of the tool.
        use: Its place in the counts by tool, if a `ToolLimit` has counted it already.
    """

    has_ended = False

    def __init__(
        self, scopes: list[Scope], name: str, namespace: str, details: Mapping[str, Any], use: ToolUse | None
    ) -> None:
        self.name, self.namespace, self.call_id, self._details = name, namespace, details.get("tool_call_id"), details
        self.use = use or ToolUse(scopes, name, namespace, details)
        self._scopes, self._account = scopes, scopes[0].account
        self.is_in_own_task = namespace.endswith(self._account.task_id)
        self._counted_in: list[Account] = []
        same = self.caller = running_tool() or self._caller_by_namespace()
        while same and same.name != name:
            same = same.caller
        self.outer_self: ToolRun | None = same and (same.outer_self or same)
        """If the tool was called from inside itself: its outermost call."""
        self.depth: int = same.depth + 1 if same else 1
        # LangChain copies the tool's context from that of this callback.
        scope, _, calls = place.get()
        place.set(Place(scope, self, calls))
        scopes[0].calls_under_way.add(self)

    def _caller_by_namespace(self) -> ToolRun | None:
        """A thread that was handed only the config has no context, but its namespace shows where it was started."""
        if self.is_in_own_task and len(self._scopes) == 1:
            return None
        tools = [each for scope in self._scopes for each in list(scope.calls_under_way) if isinstance(each, ToolRun)]
        around = [each for each in tools if self.namespace.startswith(each.namespace + "|")]
        return max(around, key=lambda each: len(each.namespace), default=None)

    def admit(self) -> None:
        """Count the call, or raise if a budget has no room for it."""
        enforcers = enforcers_of(self._scopes)
        for enforcer in reversed(enforcers):  # An inner budget would only end its own level of a recursion.
            if self.depth > 1 and enforcer.holds_tools and is_too_deep(enforcer.budget, enforcer.account, self.depth):
                raise enforcer.refuse("attempts", self.name)
        if self.caller and self.caller.namespace == self.namespace:
            return  # A tool that another one calls in the same task is a part of that call.
        for scope in self._scopes:
            scope.admit_tool(self.name, self.call_id, self._details.get("inputs"))
        batch, reason = self._judge_batch(enforcers)
        for enforcer in enforcers:
            if enforcer.is_past_deadline():
                raise self._refusal(enforcer, "deadline")
        if batch and reason:
            raise self._refusal(batch.refused_by, reason)
        for account in one_for_each_run(self._scopes):
            if not self._is_counted(account, batch):
                self._count(account, enforcers)
        if not self.use.limits:
            self.use.start()

    def _judge_batch(self, enforcers: list[Enforcer]) -> tuple[StepBatch | None, str | None]:
        """The step's batch if this call is one of it, and why it may not start."""
        account, run, task = self._account, self._account.run, self._scopes[0].task
        if not (task and run.is_open) or account.is_closed or (self.caller and not self.is_in_own_task):
            return None, None
        with run.lock:
            batch = run.of_step["batch"] = run.of_step.get("batch") or StepBatch(task, account)
            return (batch, batch.judge(self, account, enforcers)) if batch.has(self, account) else (None, None)

    @property
    def is_of_tool_node(self) -> bool:
        """Whether a `ToolNode` runs it, be that the node itself, or one in a function or a subgraph."""
        if self.is_in_own_task and self._account.node in tool_runners(self._account.run.invocation):
            return True
        return self.call_id is not None and tool_call_in(self._details.get("metadata")) == self.call_id

    def _is_counted(self, account: Account, batch: StepBatch | None) -> bool:
        """Whether the account's run has this call already, from its batch or from an attempt that did not return."""
        is_admitted = batch is not None and account is self._account
        if not is_admitted and self.call_id not in account.entry.get("started", ()):
            # The calls of another history, or those that a subgraph without the tally runs, may have been admitted.
            is_own = self.is_in_own_task and account is self._account  # Another agent's call may have the same id.
            of_step = account.run.of_step.get("admitted", {}) if is_own else {}
            admitted = account.run.tally.get("admitted", {}) | of_step
            is_admitted = any(self.call_id in ids for ids in admitted.values())
        if is_admitted:
            account.add({"started": [self.call_id or ""]})
            return True
        if self._key in account.memory:
            self._counted_in.append(account)
        return account in self._counted_in

    @property
    def _key(self) -> str:
        return f"{self.namespace[-36:]} {self.call_id}"

    def _count(self, account: Account, enforcers: list[Enforcer]) -> None:
        with account.run.lock:
            if not (full := without_room(enforcers, account, 1)):
                account.charge({"tool_calls": 1})
                account.tools_by_hand += self.is_in_own_task
                if self.call_id:
                    account.memory[self._key] = True
                    self._counted_in.append(account)
        if full:
            raise self._refusal(full, "tool_calls")

    def _refusal(self, enforcer: Enforcer | None, reason: str) -> Exception:
        """Stop the run. A `ToolNode` gets an error that it answers, so that the results of other calls are kept."""
        account, task = self._account, self._scopes[0].task
        if enforcer:
            error = enforcer.refuse(reason)
        else:
            mark_stopped(task, account, limit_stop(reason))
            error = BudgetExceeded(account.report())
        if not (self.is_of_tool_node and (self.is_in_own_task or not enforcer)):
            return error
        if enforcer and not (enforcer.is_caught or enforcer.holds_tools):
            enforcer.failure = error
        return error_that_tool_nodes_answer(NOT_RUN)

    def returned(self, output: Any) -> None:
        self.use.end(has_failed=_is_error(output))
        self._end(has_returned=True)

    def raised(self, error: BaseException) -> None:
        """An interrupt, a stop or a cancellation says nothing of the tool."""
        if isinstance(error, ParentCommand):
            self.use.end(has_failed=False)
        elif isinstance(error, Exception) and not isinstance(error, GraphBubbleUp | BudgetExceeded):
            self.use.end(has_failed=True)
        self._end(has_returned=False)

    def _end(self, *, has_returned: bool) -> None:
        self.has_ended = True
        self._scopes[0].calls_under_way.discard(self)
        for account in self._counted_in if has_returned else ():
            account.memory.pop(self._key, None)

    def abandon(self) -> None:
        self.has_ended = True


def _is_error(output: Any) -> bool:
    if type(output) is not Command:
        return kind_of(output) == "tool" and field_of(output, "status") == "error"
    messages = field_of(output.update, "messages")
    return isinstance(messages, list) and any(map(_is_error, messages))


def running_tool() -> ToolRun | None:
    tool: ToolRun | None = place.get().tool
    while tool and tool.has_ended:
        tool = tool.caller
    return tool


def is_sub_agent_of_timed_out_tool(namespace: str) -> bool:
    """A sync tool is left to finish after its timeout, but a sub-agent in it could go on calling its model for ever."""
    tool: ToolRun | None = place.get().tool
    while tool and not (tool.use.has_timed_out and tool.namespace != namespace):
        tool = tool.caller
    return tool is not None


def admit_sub_agent_round(enforcers: list[Enforcer], namespace: str, details: Mapping[str, Any]) -> None:
    """Count a round for each step in which a node of a sub-agent calls a model, and hold those to `attempts`."""
    for enforcer in enforcers:
        if enforcer.holds_tools and not namespace.endswith(enforcer.account.task_id):
            _count_round(enforcer, namespace, details["metadata"])


def _count_round(enforcer: Enforcer, namespace: str, metadata: Mapping[str, Any]) -> None:
    account, tool = enforcer.account, running_tool()
    loop, this_round = without_task_id(namespace), metadata["langgraph_step"]
    if tool:
        # A tool that is called from inside itself starts a new sub-agent, whose steps are numbered anew.
        loop = f"{(tool.outer_self or tool).namespace}|{metadata['langgraph_node']}"
        this_round = namespace if tool.outer_self else this_round
    with account.run.lock:
        # The count is in the account, so that an approval inside the sub-agent does not refill it.
        last_round, count = account.memory.get(loop, (None, 0))
        count += last_round != this_round
        account.memory[loop] = [this_round, count]
    # `with_budget` sees the other rounds of a sub-agent by itself.
    if not (tool and (tool.outer_self or enforcer.judges_sub_agents)):
        return
    if enforcer.held_to(lambda budget: "attempts" if count > (budget.attempts or count) else None):
        while not tool.outer_self and tool.caller and not tool.namespace.endswith(account.task_id):
            tool = tool.caller
        raise enforcer.refuse("attempts", tool.name)
    note_attempts(account, count)
