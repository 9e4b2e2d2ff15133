"""`explain`."""

from __future__ import annotations

from asyncio import InvalidStateError
from collections.abc import Iterator, Sequence
from typing import Any

from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableConfig
from langgraph.graph import StateGraph
from langgraph.pregel import Pregel
from langgraph.types import StateSnapshot

from .._budget.report import report
from .._budget.tally import KEY
from .._errors import UsageError
from .._log import printable
from .findings import from_messages, from_trail
from .steps import Trail, named, trail_of
from .transcript import Entry, keys_of, messages_in, transcript

_FIRST_MESSAGES, _LAST_MESSAGES = 10, 90


def explain(messages_or_state: Any, config: RunnableConfig | None = None) -> str:
    """Say why a run went round, in text that is safe to paste into a bug report.

    It works on any graph, with or without this library. The text lists steps, tool names, call ids and whether
    each call was answered, never arguments or content. It ends with a finding, and what to look at next.

    Args:
        messages_or_state: A list of messages, a state or a snapshot. Or, with `config`, a compiled graph that has
            a checkpointer, which also tells which nodes ran.
        config: The run's config, with its `thread_id`. The thread's latest run is explained.
    """
    source = messages_or_state
    if isinstance(source, Pregel | StateGraph) or config is not None:
        trail = _trail(source, config)
        state, lines, finding = trail.last.values, _step_lines(trail), from_trail(trail)
    else:
        state = _state_of(source)
        entries = transcript(messages_in(state))
        lines, finding = _message_lines(entries), from_messages(entries)
    has_tally = (keys_of(state) or {}).get(KEY)
    spent = [f"Report: {printable(report(state))}"] if has_tally else []
    return "\n".join((*lines, "", *spent, f"Finding: {finding.cause} Next: {finding.advice}"))


def _state_of(source: Any) -> Any:
    if isinstance(source, StateSnapshot):
        return source.values
    if isinstance(source, list | tuple):
        return source
    if isinstance(source, BaseMessage):
        return [source]
    if (keys := keys_of(source)) is None:
        raise TypeError(
            f"explain takes a list of messages, a state, or a graph and its config, not {type(source).__name__}."
        )
    # A snapshot as the server sends it, and the result of `invoke(..., version="v2")`.
    for wrapped, beside in (("values", "next"), ("value", "interrupts")):
        if wrapped in keys and beside in keys and "messages" not in keys:
            return keys[wrapped]
    return source


def _trail(graph: Any, config: Any) -> Trail:
    if not isinstance(graph, Pregel):
        raise TypeError(f"explain(graph, config) takes the compiled graph that ran, not {type(graph).__name__}.")
    if not isinstance(config, dict):
        raise TypeError('explain(graph, config) needs the config of the run: {"configurable": {"thread_id": ...}}.')
    if not graph.checkpointer:
        raise ValueError(
            "This graph has no checkpointer, so it kept nothing of the run. Compile it with "
            "checkpointer=InMemorySaver() and run it again with a thread_id, or call explain(messages)."
        )
    if not any("thread_id" in each.get("configurable", ()) for each in (config, graph.config or {})):
        raise ValueError('The config names no thread. Pass {"configurable": {"thread_id": ...}}.')
    try:
        return trail_of(graph, config)  # type: ignore[arg-type]
    except InvalidStateError as error:
        raise UsageError(
            "An async checkpointer cannot be read from its own event loop. "
            "Use `await asyncio.to_thread(explain, graph, config)`."
        ) from error


def _message_lines(entries: Sequence[Entry]) -> Iterator[str]:
    yield "Messages:" if entries else "There are no messages."
    left_out = len(entries) - _FIRST_MESSAGES - _LAST_MESSAGES
    for at, entry in enumerate(entries):
        if not _FIRST_MESSAGES <= at < len(entries) - _LAST_MESSAGES:
            yield f"  {at + 1}. {entry}"
        elif at == _FIRST_MESSAGES:
            yield f"  ... {left_out:,} more"


def _step_lines(trail: Trail) -> Iterator[str]:
    if trail.subgraph:
        yield f"The run ended inside the subgraph {trail.subgraph}."
    if not trail.steps:
        yield from _message_lines(trail.earlier)
    else:
        yield "Steps:" if trail.is_whole else f"The last {len(trail.steps)} steps:"
    for step in trail.steps:
        yield f"  step {step.number}: {named(step.nodes) or 'an edit of the state'}"
        yield from (f"      {entry}" for entry in step.entries)
    for status, names in (
        ("raised an error", [task.name for task in trail.last.tasks if task.error]),
        ("interrupted", [task.name for task in trail.last.tasks if task.interrupts]),
        ("was next", [task.name for task in trail.last.tasks if not (task.error or task.interrupts)]),
    ):
        if names:
            yield f"  {named(names)} {status}"
