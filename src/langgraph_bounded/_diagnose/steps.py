"""The last steps of a thread's latest run, from its checkpoints."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableConfig
from langgraph.constants import START
from langgraph.pregel import Pregel
from langgraph.types import StateSnapshot

from .transcript import Entry, keys_of, last_turn, messages_in, shown, transcript

# A run can have ten thousand checkpoints, each with the whole history.
_ENOUGH_STEPS = 60


class Step(NamedTuple):
    number: int
    nodes: tuple[str, ...]
    """One name for each task."""
    entries: Sequence[Entry]
    """The messages that it added."""
    saw: frozenset[Hashable]
    """The ids of the calls whose results were in the state when it began."""


class Trail(NamedTuple):
    earlier: Sequence[Entry]
    """The run's messages from before the first of `steps`."""
    steps: Sequence[Step]
    last: StateSnapshot
    subgraph: str
    """The path of the subgraph that the run ended in, if it did."""
    is_whole: bool
    order: Mapping[str, int]
    """Of the graph's nodes, so that a cycle reads the same wherever the run was cut off."""

    @property
    def entries(self) -> list[Entry]:
        return [*self.earlier, *(entry for step in self.steps for entry in step.entries)]


def _innermost(graph: Pregel[Any, Any, Any, Any], last: StateSnapshot) -> tuple[StateSnapshot, list[str]]:
    """A run that ended inside a subgraph left its steps there."""
    for task in last.tasks:
        if isinstance(task.state, dict) and task.result is None:
            inner = graph.get_state(task.state)
            if inner.metadata and (inner.tasks or task.error):
                found, path = _innermost(graph, inner)
                return found, [task.name, *path]
    return last, []


def _begins_run(snapshot: StateSnapshot) -> bool:
    return (snapshot.metadata or {}).get("source") == "input"


def _backwards(graph: Pregel[Any, Any, Any, Any], last: StateSnapshot) -> Iterator[StateSnapshot]:
    """By parent, since the thread's history has the branches of any time travel too."""
    snapshot, runs, count = last, Counter[str](), 0
    while snapshot.metadata:
        yield snapshot
        runs.update({task.name for task in snapshot.tasks})
        count += 1
        shows_cycle = count > _ENOUGH_STEPS and any(runs[task.name] > 2 for task in snapshot.tasks)
        if shows_cycle or _begins_run(snapshot) or not snapshot.parent_config:
            return
        snapshot = graph.get_state(snapshot.parent_config)


def _history(snapshot: StateSnapshot) -> list[BaseMessage]:
    values = snapshot.values
    try:
        return messages_in(values) if keys_of(values) is not None or isinstance(values, list) else []
    except TypeError:  # The graph keeps something else there. Its steps still tell.
        return []


def _identity(message: BaseMessage, position: int) -> Hashable:
    calls = tuple(call["id"] for call in getattr(message, "tool_calls", ()))
    return message.id or position, message.type, calls, getattr(message, "tool_call_id", None)


def _added(before: Sequence[BaseMessage], after: Sequence[BaseMessage]) -> list[BaseMessage]:
    """Whether the state appends its messages, trims them or overwrites them."""
    known = {_identity(message, at) for at, message in enumerate(before)}
    return [message for at, message in enumerate(after) if _identity(message, at) not in known]


def trail_of(graph: Pregel[Any, Any, Any, Any], config: RunnableConfig) -> Trail:
    last = graph.get_state(config)
    if not last.metadata:
        raise ValueError("This thread has no checkpoint to explain. Check its thread_id.")
    last, path = _innermost(graph, last)
    snapshots = list(_backwards(graph, last))[::-1]
    histories = [_history(snapshot) for snapshot in snapshots]
    is_whole = _begins_run(snapshots[0])
    added = [_added(before, after) for before, after in pairwise(histories)]
    entries = transcript([*histories[0], *(message for messages in added for message in messages)])
    at = len(histories[0])
    earlier, steps = () if is_whole else last_turn(entries[:at]), []
    for before, after, history, messages in zip(snapshots, snapshots[1:], histories, added, strict=False):
        metadata = after.metadata or {}
        ran = tuple(task.name for task in before.tasks) if metadata.get("source") == "loop" else ()
        saw = frozenset(getattr(message, "tool_call_id", None) for message in history)
        steps.append(Step(metadata.get("step", 0), ran, entries[at : at + len(messages)], saw))
        at += len(messages)
    order = {} if path else {name: at for at, name in enumerate(graph.nodes)}
    return Trail(earlier, steps, last, "/".join(map(shown, path)), is_whole, order)


def named(nodes: Sequence[str]) -> str:
    """The tasks of one step."""
    counts = Counter("input" if node == START else node for node in nodes)
    return " + ".join(shown(node) + f" x{count}" * (count > 1) for node, count in counts.items())


def last_cycle(steps: Sequence[Step], order: Mapping[str, int]) -> list[str]:
    """The latest stretch that began and ended with the same node, a name for each step. Empty if there is none."""
    ran = [tuple(dict.fromkeys(step.nodes)) for step in steps if step.nodes]
    first: dict[str, int] = {}
    for at, nodes in enumerate(ran):
        for node in nodes:
            first.setdefault(node, at)
    for end in range(len(ran) - 1, 0, -1):
        if again := {node for node in ran[end] if first[node] < end}:
            start = max(at for at in range(end) if again.intersection(ran[at]))
            cycle = ran[start + 1 : end + 1]
            head = min(range(len(cycle)), key=lambda at: min((order or first).get(n, 0) for n in cycle[at]))
            return [named(nodes) for nodes in (*cycle[head:], *cycle[: head + 1])]
    return []
