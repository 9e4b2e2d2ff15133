"""The last steps of a thread's latest run, from its checkpoints."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableConfig
from langgraph.constants import START
from langgraph.pregel import Pregel
from langgraph.types import StateSnapshot

from .transcript import Item, fields_or_none, history_of, last_turn, safe_name, transcript

# A run can have ten thousand checkpoints, each with the whole history.
_ENOUGH_STEPS = 60


class Superstep(NamedTuple):
    """One step of the graph."""

    number: int
    nodes: tuple[str, ...]
    """One name for each task."""
    items: Sequence[Item]
    """The messages that it added."""
    results_in_state: frozenset[Hashable]
    """The ids of the calls whose results were in the state when it began."""


class Trail(NamedTuple):
    """The end of a run, or all of it."""

    earlier: Sequence[Item]
    """The run's messages from before the first of `steps`."""
    steps: Sequence[Superstep]
    last: StateSnapshot
    subgraph: str
    """The path of the subgraph that the run ended in, if it did."""
    is_from_start: bool
    """Whether `steps` goes back to the run's input."""
    order: Sequence[str]
    """The nodes in a fixed order, so that a cycle reads the same wherever the run was cut off."""

    @property
    def items(self) -> list[Item]:
        return [*self.earlier, *(item for step in self.steps for item in step.items)]


def _innermost(graph: Pregel[Any, Any, Any, Any], last: StateSnapshot) -> tuple[StateSnapshot, list[str]]:
    """The last snapshot of the subgraph in which the run ended, if any, and the path to it. The steps are there."""
    for task in last.tasks:
        if isinstance(task.state, dict) and task.result is None:
            inner = graph.get_state(task.state)
            if inner.metadata and (inner.tasks or task.error):
                found, path = _innermost(graph, inner)
                return found, [task.name, *path]
    return last, []


def _snapshots(graph: Pregel[Any, Any, Any, Any], last: StateSnapshot) -> tuple[list[StateSnapshot], bool]:
    """The run's last snapshots, and whether they go back to its input.

    It follows parents, since the thread's history has other branches too.
    """
    snapshots, runs = [last], Counter[str]()
    while not (is_from_start := (snapshots[-1].metadata or {}).get("source") == "input"):
        nodes, parent = {task.name for task in snapshots[-1].tasks}, snapshots[-1].parent_config
        runs.update(nodes)
        shows_cycle = len(snapshots) > _ENOUGH_STEPS and any(runs[node] > 2 for node in nodes)
        if shows_cycle or not parent or not (before := graph.get_state(parent)).metadata:
            break
        snapshots.append(before)
    return snapshots[::-1], is_from_start


def _history(snapshot: StateSnapshot) -> list[BaseMessage]:
    values = snapshot.values
    try:
        return history_of(values) if fields_or_none(values) is not None or isinstance(values, list) else []
    except TypeError:  # The graph keeps something other than messages there. Its steps can still be listed.
        return []


def _identity(message: BaseMessage, position: int) -> Hashable:
    calls = tuple(call["id"] for call in getattr(message, "tool_calls", ()))
    return message.id or position, message.type, calls, getattr(message, "tool_call_id", None)


def _added(before: Sequence[BaseMessage], after: Sequence[BaseMessage]) -> list[BaseMessage]:
    """The messages that are new in `after`, whether the state appends its messages, trims them or overwrites them."""
    known = {_identity(message, at) for at, message in enumerate(before)}
    return [message for at, message in enumerate(after) if _identity(message, at) not in known]


def trail_of(graph: Pregel[Any, Any, Any, Any], config: RunnableConfig) -> Trail:
    last = graph.get_state(config)
    if not last.metadata:
        raise ValueError("This thread has no checkpoint to explain. Check its thread_id.")
    last, path = _innermost(graph, last)
    snapshots, is_from_start = _snapshots(graph, last)
    histories = [_history(snapshot) for snapshot in snapshots]
    added = [_added(before, after) for before, after in pairwise(histories)]
    items = transcript([*histories[0], *(message for messages in added for message in messages)])
    at = len(histories[0])
    earlier, steps = () if is_from_start else last_turn(items[:at]), []
    for before, after, history, messages in zip(snapshots, snapshots[1:], histories, added, strict=False):
        metadata = after.metadata or {}
        ran = tuple(task.name for task in before.tasks) if metadata.get("source") == "loop" else ()
        results_in_state = frozenset(getattr(message, "tool_call_id", None) for message in history)
        steps.append(Superstep(metadata.get("step", 0), ran, items[at : at + len(messages)], results_in_state))
        at += len(messages)
    order = [node for step in steps for node in step.nodes] if path else list(graph.nodes)
    return Trail(earlier, steps, last, "/".join(map(safe_name, path)), is_from_start, order)


def step_name(nodes: Sequence[str]) -> str:
    """The tasks of one step, as in `search x3 + judge`."""
    counts = Counter("input" if node == START else node for node in nodes)
    return " + ".join(safe_name(node) + f" x{count}" * (count > 1) for node, count in counts.items())


def last_cycle(steps: Sequence[Superstep], order: Sequence[str]) -> list[str]:
    """The latest stretch that began and ended with the same node, a name for each step. Empty if there is none."""
    ran = [tuple(dict.fromkeys(step.nodes)) for step in steps if step.nodes]
    cycle, last_ran = [], dict[str, int]()
    for at, nodes in enumerate(ran):
        if earlier := [last_ran[node] for node in nodes if node in last_ran]:
            cycle = ran[max(earlier) + 1 : at + 1]
        last_ran |= dict.fromkeys(nodes, at)
    head = next((at for node in order for at, nodes in enumerate(cycle) if node in nodes), 0)
    return [step_name(nodes) for nodes in (*cycle[head:], *cycle[: head + 1])]
