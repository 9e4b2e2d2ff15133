"""`explain`: lists what a run did, says why it went round, and what to look at next."""

from __future__ import annotations

from asyncio import InvalidStateError
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from langchain_core.messages import BaseMessage, ToolMessage
from langchain_core.runnables import RunnableConfig
from langgraph.graph import StateGraph
from langgraph.pregel import Pregel
from langgraph.types import StateSnapshot

from .._budget.report import report
from .._budget.tally import KEY
from .._errors import UsageError
from .._shared.log import printable
from .trail import Superstep, Trail, last_cycle, step_name, trail_of
from .transcript import Item, RequestedCall, fields_or_none, history_of, last_turn, safe_name, transcript

_FIRST_MESSAGES, _LAST_MESSAGES = 10, 90
_HOLD_IT = "hold the loop with with_budget(graph, Budget(attempts=..., repeats=...)). Then"
_NAME_THE_CYCLE = "explain(graph, config), on a graph with a checkpointer, lists the nodes that ran."


def explain(messages_or_state: Any, config: RunnableConfig | None = None) -> str:
    """Say why a run went round, in text that is safe to paste into a bug report.

    It works on any graph, with or without this library. The text lists steps, tool names, call ids and whether
    each call was answered, never arguments or content. It ends with a finding, and what to look at next.

    Args:
        messages_or_state: A list of messages, a state or a snapshot. Or, with `config`, a compiled graph that has
            a checkpointer, which also tells which nodes ran.
        config: The run's config, with its `thread_id`. The thread's latest run is explained.

    Example:
        ```python
        print(explain(graph, {"configurable": {"thread_id": "1"}}))
        ```
    """
    source = messages_or_state
    if isinstance(source, Pregel | StateGraph) or config is not None:
        trail = _trail(source, config)
        state, lines, finding = trail.last.values, _step_lines(trail), _from_trail(trail)
    else:
        state = _state_of(source)
        items = transcript(history_of(state))
        lines, finding = _message_lines(items), _from_messages(items)
    ended = report(state) if (fields_or_none(state) or {}).get(KEY) else None
    spent = [f"Report: {printable(ended)}"] if ended else []
    if ended and ended.reason in ("quota", "quota_busy"):
        finding = Finding("a quota had no room for the next model call.", "see quota.status(scope) for what is left.")
    return "\n".join((*lines, "", *spent, f"Finding: {finding.cause} Next: {finding.advice}"))


def _state_of(source: Any) -> Any:
    if isinstance(source, StateSnapshot):
        return source.values
    if isinstance(source, list | tuple):
        return source
    if isinstance(source, BaseMessage):
        return [source]
    if (keys := fields_or_none(source)) is None:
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


def _message_lines(items: Sequence[Item]) -> Iterator[str]:
    yield "Messages:" if items else "There are no messages."
    left_out = len(items) - _FIRST_MESSAGES - _LAST_MESSAGES
    for at, item in enumerate(items):
        if not _FIRST_MESSAGES <= at < len(items) - _LAST_MESSAGES:
            yield f"  {at + 1}. {item}"
        elif at == _FIRST_MESSAGES:
            yield f"  ... {left_out:,} more"


def _step_lines(trail: Trail) -> Iterator[str]:
    if trail.subgraph:
        yield f"The run ended inside the subgraph {trail.subgraph}."
    if not trail.steps:
        yield from _message_lines(trail.earlier)
    else:
        yield "Steps:" if trail.is_from_start else f"The last {len(trail.steps)} steps:"
    for step in trail.steps:
        yield f"  step {step.number}: {step_name(step.nodes) or 'an edit of the state'}"
        yield from (f"      {item}" for item in step.items)
    for status, names in (
        ("raised an error", [task.name for task in trail.last.tasks if task.error]),
        ("interrupted", [task.name for task in trail.last.tasks if task.interrupts]),
        ("was next", [task.name for task in trail.last.tasks if not (task.error or task.interrupts)]),
    ):
        if names:
            yield f"  {step_name(names)} {status}"


class Finding(NamedTuple):
    cause: str
    advice: str


def _whether_result_arrived(requests: Sequence[Item], steps: Sequence[Superstep]) -> str:
    """What is known of whether the last result reached the model."""
    before, after = requests[-2:]
    asking = next((step for step in steps if any(item is after for item in step.items)), None)
    known = []
    if asking and asking.nodes:
        was_there = all(call.id in asking.results_in_state for call in before.calls)
        known.append(f"It was {'' if was_there else 'not '}in the state when {step_name(asking.nodes)} ran.")
    sizes = [(getattr(e.message, "usage_metadata", None) or {}).get("input_tokens", 0) for e in (before, after)]
    if all(sizes) and sizes[1] <= sizes[0]:
        known.append(f"The input did not grow between the last two requests ({sizes[0]:,} then {sizes[1]:,} tokens).")
    return " ".join((*known, ""))


def _asked_again(requests: Sequence[Item], steps: Sequence[Superstep]) -> Finding:
    before, after = ([(call.name, call.arguments) for call in item.calls] for item in requests[-2:])
    times = "once" if len(requests) == 2 else f"{len(requests) - 1:,} times"
    cause = f"the model asked again after a result, {times}."
    if repr(before) == repr(after):
        cause += " Its last two requests were the same."
    if errors := sum(answer.status == "error" for e in requests for c in e.calls for answer in c.answers):
        cause += f" {errors:,} of the results had the status error."
    return Finding(
        cause,
        f"{_HOLD_IT} check whether the result reached the model's input at all. "
        f"{_whether_result_arrived(requests, steps)}"
        "The state must add messages with add_messages, and the model node must send all of them, tool messages "
        "included. If it did reach the model, read the result: it may be empty, an error, or no answer to the "
        "question.",
    )


def _never_came_back(lost: Sequence[RequestedCall], items: Sequence[Item], context: str = "") -> Finding:
    others = f" and {len(lost) - 1:,} more" if len(lost) > 1 else ""
    if any(isinstance(item.message, ToolMessage) and not item.answered for item in items):
        advice = "a result carries an id that no call has. Set each ToolMessage's tool_call_id to its call's id."
    elif not lost[0].is_parsed:
        advice = "the call could not be parsed, and ToolNode passes over such calls. tool_node() answers them."
    else:
        advice = (
            f"check that the router leads to the node that runs {safe_name(lost[0].name)}, that the tool did not "
            "raise, and that the node returns a ToolMessage for every call, under the key that the model reads."
        )
    return Finding(f"a result never came back, for {lost[0]}{others}.{context}", advice)


def _re_ran(cycle: Sequence[str]) -> Finding:
    advice = (
        f"{_HOLD_IT} run check_graph(graph). Look for a static edge beside a router, or a router whose exit depends "
        "on a key that no node in the cycle changes."
    )
    if not cycle:
        return Finding("the graph re-ran nodes with no new request.", f"{advice} {_NAME_THE_CYCLE}")
    return Finding(f"the graph re-ran nodes with no new request, in the cycle {' -> '.join(cycle)}.", advice)


def _from_requests(items: Sequence[Item], steps: Sequence[Superstep]) -> Finding | None:
    """A finding from the model's requests. An unanswered last one is passed over: the limit may have cut it off."""
    requests = [item for item in items if item.calls]
    replies = [item for item in items if item.is_reply]
    if lost := [call for item in replies[:-1] for call in item.unanswered]:
        return _never_came_back(lost, items)
    return _asked_again(requests, steps) if len(requests) > 1 else None


def _open_calls(items: Sequence[Item]) -> list[RequestedCall]:
    return next((item.unanswered for item in reversed(items) if item.calls), [])


def _from_messages(items: Sequence[Item]) -> Finding:
    turn = last_turn(items)
    replies = [item for item in turn if item.is_reply]
    if replies and replies[-1].calls and sum(bool(item.calls) for item in turn) == 1:
        # Some loops speak to the model as the user. Then the turn reaches back to the model's last answer.
        start = max((at for at, e in enumerate(items) if e.is_reply and not e.calls), default=-1) + 1
        turn = max(turn, items[start:], key=len)
    calls, since = _open_calls(turn), list(takewhile(lambda item: not item.calls, reversed(turn)))
    answered_again = any(item.answered and len(item.answered.answers) > 1 for item in since)
    if not calls and (answered_again or sum(item.is_reply for item in since) > 1):
        return _re_ran(())
    if finding := _from_requests(turn, ()):
        return finding
    if calls:
        return _never_came_back(calls, turn)
    if not replies:
        cause = "the model has not replied. If the run went round, the graph re-ran nodes with no new request."
        return Finding(cause, _NAME_THE_CYCLE)
    return Finding("these messages show no loop.", f"if the run did go round, {_NAME_THE_CYCLE}")


def _from_trail(trail: Trail) -> Finding:
    steps, items = trail.steps, trail.items
    # The steps in which the last two requests were made, with -1 for one that is missing.
    *_, asked_before, asked_at = [-1, -1, *(at for at, step in enumerate(steps) if any(e.calls for e in step.items))]
    since = steps[asked_at + 1 :]
    cycle, calls = last_cycle(since, trail.order), _open_calls(items)
    # Nodes that repeat for no longer than a round took are part of the model's loop, not a loop of their own.
    if cycle and (asked_before < 0 or len(since) > asked_at - asked_before):
        if calls:
            return _never_came_back(calls, items, f" Meanwhile the graph ran {' -> '.join(cycle)}.")
        return _re_ran(cycle)
    if not steps and trail.earlier:
        return _from_messages(items)
    failed = [task.name for task in trail.last.tasks if task.error]
    if failed and calls:
        return _never_came_back(calls, items, f" The run ended with an error in {step_name(failed)}.")
    if finding := _from_requests(items, steps):
        return finding
    if trail.last.interrupts:
        return Finding("the run is waiting at an interrupt.", "resume it with Command(resume=...).")
    if calls:
        return _never_came_back(calls, items)
    if trail.last.next and not failed:
        return Finding(
            "the run stopped before its end, and shows no loop.",
            "if it raised GraphRecursionError, recursion_limit is lower than the steps that this graph needs.",
        )
    return Finding("the run shows no loop.", "check that this is the thread and the run that you meant.")
