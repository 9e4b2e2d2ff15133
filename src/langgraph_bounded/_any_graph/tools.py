"""Holds what no gate sees, as each tool starts: tools that a node calls by itself, or that call themselves."""

from __future__ import annotations

from collections.abc import Callable

from langchain_core.messages import AIMessage, ToolMessage

from .._engine.run import Account
from .._engine.tools import SubAgents, ToolRun
from .graph_run import Caller
from .net import NetEnforcer


class Tools(SubAgents):
    """The tools that start in one task of a wrapped graph, at any depth.

    Args:
        running_task: Gives the innermost task around the running code.
    """

    def __init__(
        self, node: str, account: Account, enforcer: NetEnforcer, running_task: Callable[[], Caller | None]
    ) -> None:
        super().__init__(node, account, enforcer)
        self._net, self._running_task = enforcer.net, running_task

    def admit_tool_call(self, tool: ToolRun) -> None:
        self._require_depth(tool)
        if not (task := self._running_task()):
            return
        # The gate answers such calls once their reply is in the state. Here there is no history to answer them in.
        if cause := self._net.cut_off_calls.cause_for(tool):
            self._net.fail("no_answer", cause)
            raise self._net.refusal(task.task, task.account)
        # A tool that another one calls in the same task is a part of that call.
        is_part_of_another = tool.caller is not None and tool.caller.namespace == tool.namespace
        if not is_part_of_another and not _is_of_a_batch(tool, task):
            self._count(tool)

    def heard_reply(self, reply: AIMessage) -> None:
        self._net.cut_off_calls.note(reply)

    def heard_result(self, result: object) -> None:
        task = self._running_task()
        if task and task.task.name in task.graph.tool_nodes.plain and isinstance(result, ToolMessage):
            task.graph.early_results[result.tool_call_id] = result

    def _holds_rounds(self, tool: ToolRun | None) -> bool:
        return bool(tool and tool.outer_self)


def _is_of_a_batch(tool: ToolRun, task: Caller) -> bool:
    """Whether the gate has counted this call, from the reply that asked for it."""
    if tool.is_of_a_batch is None:
        graph = task.graph
        ids = [call["id"] for batch in graph.open_batches for call in batch.reply.tool_calls]
        if task.task.name in graph.tool_nodes.names or (tool.call_id and tool.call_id in ids):
            tool.is_of_a_batch = bool(ids)
        else:
            # A node that runs a batch by hand need not pass the ids on. Beside a `ToolNode`, it is doing other work.
            task.tools_started += 1
            tool.is_of_a_batch = task.tools_started <= len(ids) and not any(
                other.name in graph.tool_nodes.names for other in graph.invocation.step().tasks
            )
    return tool.is_of_a_batch
