"""The step in which a stopped graph closes. It takes place, so that nothing stays pending, but without its nodes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any
from uuid import uuid4

from langchain_core.messages import AIMessage, BaseMessage

from .._engine.closing import Closing
from .._engine.stopping import as_last_report
from .._history.calls import batches_backwards
from .._history.in_state import makes_messages, update_for
from .._langgraph.nodes import Write
from .._shared.fields import field_of
from .._shared.reach import reachable
from .graph_run import GraphRun, NextStep
from .net import Net

_NESTED_ENDING = "This part of the work was not finished."


def close(graph: GraphRun, step: NextStep, net: Net, way_out: str | None) -> None:
    """Replace the step's tasks. The first answers the open calls, and adds the notice or leads to `way_out`."""
    steps, tasks, reader = graph.steps, step.to_run(), step.reader
    still_to_run = reachable([way_out], lambda node: graph.invocation.links()[node].always) if way_out else set()
    writes: list[Write] = steps.writes_to_fill_joins(still_to_run)
    histories = graph.histories(reader)
    if shown := reader.read(["messages"]).get("messages"):
        histories = {"messages": shown} | histories  # The notice goes where a user looks for the answer.
    added: list[Any] = []
    for position, (key, messages) in enumerate(histories.items()):
        if not (isinstance(messages, list) and (messages or makes_messages(reader.channels[key]))):
            continue
        closed = _closed_history(graph, step, net, messages, gets_last_message=position == 0 and not way_out)
        known = set(map(id, messages))
        new = [message for message in closed if id(message) not in known]
        for message in new:
            message.id = message.id or str(uuid4())
        if new and (plain := _plain_form(messages, new[-1])) is not None:
            closed = [*messages, *plain]
        if list(map(id, closed)) != list(map(id, messages)):
            writes.append((key, update_for(reader, key, messages, closed)))
        added += new
    if reader.read(["structured_response"]).get("structured_response") is not None:
        writes.append(("structured_response", None))
    if way_out:
        writes.append(steps.write_to_run(way_out))
    else:
        steps.ignore_breakpoints()
    steps.let_run_on()

    def write(_: Any, task_writes: Any = tasks[0].writes) -> list[Any]:
        task_writes.extend(writes)
        return added  # The `messages` stream sends what a node returns.

    steps.replace(tasks[0], write, keeps_edges=False)
    skip(graph, tasks[1:])


def skip(graph: GraphRun, tasks: Sequence[Any]) -> None:
    for task in tasks:
        graph.steps.replace(task, lambda _: None, keeps_edges=False)


def _closed_history(
    graph: GraphRun, step: NextStep, net: Net, messages: list[Any], *, gets_last_message: bool
) -> list[Any]:
    """The history with its calls answered. A run has one notice, at the end of the wrapped graph's history."""
    if batch := next(batches_backwards(messages, across_turns=True), None):
        # A `ToolNode` that is cut short returns nothing, not even for the tools that had finished.
        messages = [*messages, *filter(None, (graph.early_results.get(call["id"]) for call in batch.open))]
    closing = Closing(step.account, messages, net.terms.message, as_last_report(graph.run, step.account.report()))
    if not gets_last_message or _has_last_message(graph, net, messages):
        return closing.answered()
    graph.has_notice = True
    if net in graph.own_nets:
        return closing.history()
    # A tool or a function takes the last message as the answer. It must say that it is none, and be no tool result.
    return closing.answered() if graph.is_node else [*closing.answered(), AIMessage(_NESTED_ENDING)]


def _plain_form(history: list[Any], last: BaseMessage) -> list[Any] | None:
    """The last message for a history that the graph keeps without LangChain's classes, or `None` for any other.

    Such a list may go straight to a provider's own client, or be checked by the state's schema.
    """
    if any(isinstance(message, BaseMessage) for message in history) or not history:
        return None
    if isinstance(history[-1], str):
        return [str(last.text)]
    if any(field_of(message, "role") == "assistant" for message in history if isinstance(message, dict)):
        return [{"role": "assistant", "content": str(last.text)}]
    # Only input has come so far, in one of the forms that LangChain reads.
    is_input = isinstance(history[-1], tuple) or (isinstance(history[-1], dict) and "content" in history[-1])
    return None if is_input else []


def _has_last_message(graph: GraphRun, net: Net, messages: Sequence[Any]) -> bool:
    """A deferred node or a join can bring a second closing step, and a budget inside may have told of the same stop."""
    if graph.has_notice or not messages:
        return graph.has_notice
    mark = getattr(messages[-1], "response_metadata", {}).get("bounded")
    if net not in graph.own_nets:
        return bool(mark) or getattr(messages[-1], "content", None) == _NESTED_ENDING
    return bool(mark and net.stop and mark["reason"] == net.stop["reason"] and net.terms.message is None)
