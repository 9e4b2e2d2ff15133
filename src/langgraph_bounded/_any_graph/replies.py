"""Unfinished replies and open tool calls in a graph that has none of the library's own nodes to look after them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from .._engine.replies import missing_at_the_end
from .._history import calls as history
from .._history.in_state import reply_among, update_for
from .._history.repair import repaired
from .._history.unfinished import answer_to_unfinished, why_unfinished
from .._langgraph.graphs import is_out_of_steps_reply, root_key
from .._langgraph.task import Task
from .._langgraph.tool_nodes import tool_calls_given
from .graph_run import GraphRun


def _set_history(task: Task, key: str, new: Sequence[Any]) -> None:
    """Make the task's writes to the history one write, which leaves it as `new`."""
    channel = task.channels[key]
    stored = channel.get() if channel.is_available() else []
    for write in [write for write in task.writes if write[0] == key]:
        task.writes.remove(write)
    if new != stored:
        task.writes.append((key, update_for(task, key, stored, list(new))))


def abandoned_histories(graph: GraphRun, start: Task) -> list[str]:
    """The keys of the stored histories in which an earlier turn has left calls open."""
    stored = graph.histories(Task(start.config, sees_own_writes=False))
    return [key for key, messages in stored.items() if repaired(messages, ends_turn=True) is not None]


def answer_abandoned_calls(graph: GraphRun, start: Task) -> None:
    """After the input's writes: answer the calls that an earlier turn left open, as `start_node` does."""
    for key in abandoned_histories(graph, start):
        if mended := repaired(start.read([key])[key]):
            _set_history(start, key, mended)


def block_calls_if_cut_off(graph: GraphRun, tasks: Sequence[Any], key: str, batch: history.Batch) -> None:
    """Answer the calls of a reply that was cut off, in place of the tasks that would run them. Their edges still run.

    Those are the `ToolNode`s, and any node that leads to none, since that may run the calls by hand.
    """
    if not ((why := why_unfinished(batch.reply)) and why.blocks_calls):
        return
    unanswered = {call["id"]: call for call in batch.open}
    for task in tasks:
        given = tool_calls_given(graph.invocation.node(task.name), task.input)
        would_run_them = key in (given[0], root_key()) if given else not graph.leads_to_tools(task.name)
        if not would_run_them:
            continue
        ids = [call["id"] for call in given[1]] if given else list(unanswered)
        answers = [answer_to_unfinished(unanswered.pop(id_), why, batch.reply) for id_ in ids if id_ in unanswered]
        state = Task(task.config)
        messages = state.read([key])[key]
        update = update_for(state, key, messages, [*messages, *answers]) if answers else None
        result = update if key == root_key() or update is None else {key: update}
        graph.steps.replace(task, lambda _, result=result: result, keeps_edges=True)  # type: ignore[misc]


def after_task(graph: GraphRun, task: Task) -> None:
    """Look at what a node has written, while its writes can still be changed."""
    reply = reply_among(task.writes)
    if (
        reply
        and graph.invocation.remaining_steps() < 2
        and is_out_of_steps_reply(reply)
        and (net := graph.innermost_net())
    ):
        net.halt("steps", graph.path_of(task.name))
        key, messages = graph.history(task)
        _set_history(task, key or "messages", messages[:-1])
    elif "unfinished_at" in graph.run.tally and task.name in graph.tool_nodes.names:
        _answer_unfinished(graph, task, history.is_unparsed)  # A `ToolNode` passes over those.
    elif reply and why_unfinished(reply) and not any(graph.steps.nodes_triggered(task.writes)):
        _answer_unfinished(graph, task, lambda call: True)  # Nothing more runs that could answer them.


def _answer_unfinished(graph: GraphRun, task: Task, is_wanted: Callable[[history.Call], bool]) -> None:
    key, messages = graph.history(task)
    batch = history.latest_batch(messages)
    if not (key and batch and (why := why_unfinished(batch.reply))):
        return
    # Of parallel tool tasks, each sees only its own result. The one that has the reply's first call answers.
    if batch.results and any(call["id"] not in batch.results for call in batch.reply.tool_calls[:1]):
        return
    if answers := [answer_to_unfinished(call, why, batch.reply) for call in batch.open if is_wanted(call)]:
        _set_history(task, key, [*messages, *answers])


def fail_if_no_answer(graph: GraphRun, task: Task) -> None:
    """Stop a run that is about to end without an answer, so that it can take the way out that is named for that."""
    nets = [net for net in graph.own_nets if net.exits.names_no_answer and net.budget.enforce and not net.stop]
    if not nets:
        return
    with graph.run.lock:
        graph.tasks_to_end -= 1
        is_last = graph.tasks_to_end == 0
    tasks = list(graph.invocation.tasks().values())
    if is_last and not any(node for each in tasks for node in graph.steps.nodes_triggered(each.writes)):
        # A router or the middleware inside has judged its own loop.
        own = (
            loop.get("detail")
            for loop in graph.run.current_tally().get("loops", {}).values()
            if loop["reason"] == "no_answer"
        )
        if cause := next(own, None) or missing_at_the_end(graph.run, task, judges_reply=True):
            nets[-1].fail("no_answer", cause)
