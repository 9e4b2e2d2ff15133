"""Counts the rounds and tool calls of the sub-agents that run inside one tool call."""

from __future__ import annotations

from contextvars import ContextVar

from langchain_core.messages import AIMessage

from .._budget import limits
from .._langgraph.namespaces import without_task_id
from .enforcer import Enforcer
from .model_calls import OpenCall
from .run import Account, RunWide

_innermost: ContextVar[ToolRun | None] = ContextVar("bounded_tool_run", default=None)


class ToolRun:
    """A tool that has started, as LangChain's callbacks tell of it, among the tools that it was called from."""

    def __init__(self, name: str, namespace: str, call_id: str | None, arguments: object) -> None:
        self.name, self.namespace, self.call_id, self.arguments = name, namespace, call_id, arguments
        self.has_ended = False
        self.counted_in: list[RunWide] = []
        self.is_of_a_batch: bool | None = None
        """Whether `with_budget` had counted it before it started, once that has been asked."""
        self.set_caller(running_tool())

    def set_caller(self, caller: ToolRun | None) -> None:
        same = self.caller = caller
        while same and same.name != self.name:
            same = same.caller
        self.outer_self: ToolRun | None = same and (same.outer_self or same)
        """If the tool was called from inside itself: its outermost call."""
        self.depth: int = same.depth + 1 if same else 1

    def enter(self) -> None:
        """Become the running tool. LangChain copies the tool's context from that of this callback."""
        _innermost.set(self)


def running_tool() -> ToolRun | None:
    run = _innermost.get()
    while run and run.has_ended:
        run = run.caller
    return run


class SubAgents:
    """The sub-agents of one tool call. With an enforcer, each is held to its budget's `attempts` and `tool_calls`."""

    def __init__(self, tool_name: str, account: Account, enforcer: Enforcer | None) -> None:
        self._tool_name, self._account, self._enforcer = tool_name, account, enforcer
        self._tools: list[ToolRun] = []

    def _is_in_sub_agent(self, namespace: str) -> bool:
        return bool(namespace) and not namespace.endswith(self._account.task_id)

    def admit_model_call(self, call: OpenCall) -> None:
        """Count a round for each step in which a node of a sub-agent calls a model."""
        if not (self._enforcer and self._enforcer.budget.attempts and self._is_in_sub_agent(call.namespace)):
            return
        loop, this_round = without_task_id(call.namespace), call.metadata["langgraph_step"]
        if tool := running_tool():
            # A tool that is called from inside itself starts a new sub-agent, whose steps are numbered anew.
            loop = f"{(tool.outer_self or tool).namespace}|{call.metadata['langgraph_node']}"
            this_round = call.namespace if tool.outer_self else this_round
        with self._account.run.wide.lock:
            # The count is in the account, so that an approval inside the sub-agent does not refill it.
            last_round, count = self._account.sub_agent_rounds.get(loop, (None, 0))
            count += last_round != this_round
            self._account.sub_agent_rounds[loop] = [this_round, count]
        if self._holds_rounds(tool):
            self._require_attempts(count, tool.name if tool and tool.outer_self else self._tool_name)

    def _holds_rounds(self, tool: ToolRun | None) -> bool:
        """Whether `attempts` is held here. `with_budget` holds most rounds by other means."""
        return True

    def admit_tool_call(self, tool: ToolRun) -> None:
        is_in_sub_agent = self._is_in_sub_agent(tool.namespace)
        if is_in_sub_agent and tool.caller is None:
            # A thread that was handed only the config has no context, but its namespace shows where it was started.
            around = (each for each in reversed(self._tools) if tool.namespace.startswith(each.namespace))
            tool.set_caller(next((each for each in around if each.namespace != tool.namespace), None))
        self._tools.append(tool)
        self._require_depth(tool)
        if is_in_sub_agent:
            self._count(tool, is_counted=self._account.run.wide.is_under_with_budget)

    def heard_reply(self, reply: AIMessage) -> None:
        """A model has asked for tool calls."""

    def heard_result(self, result: object) -> None:
        """A tool has returned."""

    def _count(self, tool: ToolRun, *, is_counted: bool = False) -> None:
        """Add the call to the run's `tool_calls`, once, if the budget has room for it."""
        wide = self._account.run.wide
        calls = 0 if is_counted or wide in tool.counted_in else 1
        with wide.lock:
            if self._enforcer and (reason := limits.batch_reason(self._enforcer.budget, self._enforcer.used(), calls)):
                raise self._enforcer.refuse(reason)
            if calls:
                tool.counted_in.append(wide)
                self._account.add({"tool_calls": calls})

    def _require_depth(self, tool: ToolRun) -> None:
        if self._enforcer and limits.is_too_deep(self._enforcer.budget, tool.depth):
            raise self._enforcer.refuse("attempts", tool.name)

    def _require_attempts(self, count: int, tool_name: str) -> None:
        if self._enforcer and count > (self._enforcer.budget.attempts or count):
            raise self._enforcer.refuse("attempts", tool_name)
