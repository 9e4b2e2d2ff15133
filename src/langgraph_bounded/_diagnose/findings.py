"""Why a run went round, and what to look at next."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from .steps import Step, Trail, last_cycle, named
from .transcript import Call, Entry, last_turn, shown

_NAME_THE_CYCLE = "explain(graph, config), on a graph with a checkpointer, lists the nodes that ran."


class Finding(NamedTuple):
    cause: str
    advice: str


def _times(count: int) -> str:
    return "once" if count == 1 else f"{count:,} times"


def _reach(requests: Sequence[Entry], steps: Sequence[Step]) -> str:
    """What is known of whether the last result reached the model."""
    before, after = requests[-2:]
    asking = next((step for step in steps if any(entry is after for entry in step.entries)), None)
    known = []
    if asking and asking.nodes:
        was_there = all(call.id in asking.saw for call in before.calls)
        known.append(f"It was {'' if was_there else 'not '}in the state when {named(asking.nodes)} ran.")
    sizes = [(getattr(e.message, "usage_metadata", None) or {}).get("input_tokens", 0) for e in (before, after)]
    if all(sizes) and sizes[1] <= sizes[0]:
        known.append(f"The input did not grow between the last two requests ({sizes[0]:,} then {sizes[1]:,} tokens).")
    return " ".join((*known, ""))


def _asked_again(requests: Sequence[Entry], steps: Sequence[Step]) -> Finding:
    before, after = ([(call.name, call.arguments) for call in entry.calls] for entry in requests[-2:])
    cause = f"the model asked again after a result, {_times(len(requests) - 1)}."
    if repr(before) == repr(after):
        cause += " Its last two requests were the same."
    if errors := sum(answer.status == "error" for e in requests for c in e.calls for answer in c.answers):
        cause += f" {errors:,} of the results had the status error."
    return Finding(
        cause,
        f"check whether the result reached the model's input at all. {_reach(requests, steps)}"
        "The state must add messages with add_messages, and the model node must send all of them, tool messages "
        "included. If it did reach the model, read the result: it may be empty, an error, or no answer to the "
        "question. Then hold the loop to Budget(attempts=..., repeats=...).",
    )


def _never_came_back(lost: Sequence[Call], entries: Sequence[Entry], context: str = "") -> Finding:
    others = f" and {len(lost) - 1:,} more" if len(lost) > 1 else ""
    if any(entry.is_stray for entry in entries):
        advice = "a result carries an id that no call has. Set each ToolMessage's tool_call_id to its call's id."
    elif not lost[0].is_parsed:
        advice = "the call could not be parsed, and ToolNode passes over such calls. tool_node() answers them."
    else:
        advice = (
            f"check that the router leads to the node that runs {shown(lost[0].name)}, that the tool did not "
            "raise, and that the node returns a ToolMessage for every call, under the key that the model reads."
        )
    return Finding(f"a result never came back, for {lost[0]}{others}.{context}", advice)


def _re_ran(cycle: Sequence[str]) -> Finding:
    advice = (
        "run check_graph(graph). Look for a static edge beside a router, or a router whose exit depends on a key "
        "that no node in the cycle changes."
    )
    if not cycle:
        return Finding("the graph re-ran nodes with no new request.", f"{advice} {_NAME_THE_CYCLE}")
    return Finding(f"the graph re-ran nodes with no new request, in the cycle {' -> '.join(cycle)}.", advice)


def _from_requests(entries: Sequence[Entry], steps: Sequence[Step]) -> Finding | None:
    """The last request may only have been cut off by the limit, so alone it proves nothing."""
    requests = [entry for entry in entries if entry.calls]
    replies = [entry for entry in entries if entry.is_reply]
    if lost := [call for entry in replies[:-1] for call in entry.unanswered]:
        return _never_came_back(lost, entries)
    return _asked_again(requests, steps) if len(requests) > 1 else None


def _open_calls(entries: Sequence[Entry]) -> list[Call]:
    return next((entry.unanswered for entry in reversed(entries) if entry.calls), [])


def _from_turn(entries: Sequence[Entry]) -> Finding | None:
    at = max((at for at, entry in enumerate(entries) if entry.calls), default=-1)
    since = entries[at + 1 :]
    answered_again = any(entry.answered and len(entry.answered.answers) > 1 for entry in since)
    if not _open_calls(entries) and (answered_again or sum(entry.is_reply for entry in since) > 1):
        return _re_ran(())
    finding = _from_requests(entries, ())
    if not finding and (calls := _open_calls(entries)):
        return _never_came_back(calls, entries)
    return finding


def from_messages(entries: Sequence[Entry]) -> Finding:
    turn = last_turn(entries)
    replies = [entry for entry in turn if entry.is_reply]
    if replies and replies[-1].calls and sum(bool(entry.calls) for entry in turn) == 1:
        # Some loops speak to the model as the user. Then the turn reaches back to the model's last answer.
        start = max((at for at, e in enumerate(entries) if e.is_reply and not e.calls), default=-1) + 1
        turn = max(turn, entries[start:], key=len)
    if finding := _from_turn(turn):
        return finding
    if not replies:
        cause = "the model has not replied. If the run went round, the graph re-ran nodes with no new request."
        return Finding(cause, _NAME_THE_CYCLE)
    return Finding("these messages show no loop.", f"if the run did go round, {_NAME_THE_CYCLE}")


def from_trail(trail: Trail) -> Finding:
    steps, entries = trail.steps, trail.entries
    asked_at = max((at for at, step in enumerate(steps) if any(e.calls for e in step.entries)), default=-1)
    cycle, calls = last_cycle(steps[asked_at + 1 :], trail.order), _open_calls(entries)
    # Nodes that repeat between one request and the next are part of the model's loop, not a loop of their own.
    if cycle and _is_longer_than_a_round(steps, asked_at):
        if calls:
            return _never_came_back(calls, entries, f" Meanwhile the graph ran {' -> '.join(cycle)}.")
        return _re_ran(cycle)
    if not steps and trail.earlier:
        return from_messages(entries)
    failed = [task.name for task in trail.last.tasks if task.error]
    if failed and calls:
        return _never_came_back(calls, entries, f" The run ended with an error in {named(failed)}.")
    if finding := _from_requests(entries, steps):
        return finding
    if trail.last.interrupts:
        return Finding("the run is waiting at an interrupt.", "resume it with Command(resume=...).")
    if calls:
        return _never_came_back(calls, entries)
    if trail.last.next and not failed:
        return Finding(
            "the run stopped before its end, and shows no loop.",
            "if it raised GraphRecursionError, recursion_limit is lower than the steps that this graph needs.",
        )
    return Finding("the run shows no loop.", "check that this is the thread and the run that you meant.")


def _is_longer_than_a_round(steps: Sequence[Step], asked_at: int) -> bool:
    earlier = [at for at in range(asked_at) if any(entry.calls for entry in steps[at].entries)]
    return not earlier or len(steps) - 1 - asked_at > asked_at - earlier[-1]
