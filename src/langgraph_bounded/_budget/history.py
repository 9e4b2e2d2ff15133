"""Tool calls in a message history: which are open, and how to answer them so that a provider accepts it."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, RemoveMessage, ToolMessage
from langgraph.channels import LastValue
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.types import Overwrite

from .._langgraph import Task, Write

NOT_RUN = "Not run: the run was stopped before this tool call."
UNKNOWN = (
    "Result unknown: the run ended before this tool call's result was recorded. "
    "It may or may not have taken effect. Check before repeating it."
)
CUT_SHORT = "Result unknown: the budget ran out during this tool call. Part of it may have taken effect."
INVALID = "Not run: the arguments of this tool call could not be parsed."

Call = Mapping[str, Any]


class Batch:
    """The tool calls of one reply, with the results that follow it."""

    __slots__ = ("calls", "open", "position", "reply", "results")

    def __init__(self, reply: AIMessage, position: int, results: dict[str, ToolMessage]) -> None:
        self.reply, self.position, self.results = reply, position, results
        # Providers want an answer to a call that could not be parsed, too.
        self.calls: list[Call] = [*reply.tool_calls, *reply.invalid_tool_calls]
        self.open = [*{c["id"]: c for c in self.calls if c["id"] and c["id"] not in results}.values()]

    @property
    def key(self) -> str:
        """The same after an edit of the reply, and short whatever the provider's ids look like."""
        return (self.reply.id or f"#{self.position}")[-16:]

    @property
    def size(self) -> int:
        """The calls that are about to run, or else those that have."""
        calls = self.open or self.reply.tool_calls
        return sum("error" not in call for call in calls) if self.reply.invalid_tool_calls else len(calls)


def batches_backwards(messages: Sequence[Any], *, across_turns: bool, before: Batch | None = None) -> Iterator[Batch]:
    """Each reply from the latest on, with or without tool calls."""
    results: dict[str, ToolMessage] = {}
    for position in range((before.position if before else len(messages)) - 1, -1, -1):
        message = messages[position]
        kind = getattr(message, "type", "human")
        if kind == "tool":
            results[message.tool_call_id] = message
        elif kind in ("ai", "AIMessageChunk"):
            yield Batch(message, position, results)
            results = {}
        elif kind == "human" and not across_turns:
            return


def error_answer(call: Call, text: str) -> ToolMessage:
    return ToolMessage(text, tool_call_id=call["id"], name=call["name"], status="error")


def _value_of(state: Any, key: str) -> Any:
    return state.get(key) if isinstance(state, dict) else getattr(state, key, None)


def answers_to_unparsed(state: Any, key: str) -> list[ToolMessage]:
    """For the last reply's calls that could not be parsed, which `ToolNode` passes over."""
    batch = next(batches_backwards(_value_of(state, key) or (), across_turns=True), None)
    return [error_answer(call, INVALID) for call in batch.open if "error" in call] if batch else []


def repaired(messages: Sequence[Any], text_for_last: str = UNKNOWN) -> list[Any] | None:
    """The history with every call answered right after its reply, or `None` if it is so already."""
    result = list(messages)
    end, changed = len(result), False
    for batch in batches_backwards(messages, across_turns=True):
        if batch.calls:
            text = text_for_last if end == len(messages) else UNKNOWN
            after = result[batch.position + 1 : end]
            answers = [message for message in after if isinstance(message, ToolMessage)]
            if batch.open or not all(isinstance(message, ToolMessage) for message in after[: len(answers)]):
                answers += [error_answer(c, INVALID if "error" in c else text) for c in batch.open]
                others = [message for message in after if not isinstance(message, ToolMessage)]
                result[batch.position + 1 : end] = answers + others
                changed = True
        end = batch.position
    return result if changed else None


def rewrite(messages: Sequence[Any]) -> list[Any]:
    return [RemoveMessage(id=REMOVE_ALL_MESSAGES), *messages]


def update_between(old: Sequence[Any], new: list[Any]) -> list[Any]:
    """What to give `add_messages`. It can only append, so an insertion rewrites the whole history."""
    return new[len(old) :] if all(a is b for a, b in zip(old, new, strict=False)) else rewrite(new)


def update_for(task: Task, key: str, old: Sequence[Any], new: list[Any]) -> Any:
    """As `update_between`, for whichever reducer the key has."""
    channel, update = task.channels.get(key), update_between(old, new)
    if isinstance(channel, LastValue):
        return new
    if getattr(channel, "operator", None) is operator.add and isinstance(update[0], RemoveMessage):
        return Overwrite(new)
    return update


def _holds_messages(value: Any) -> bool:
    return isinstance(value[-1] if isinstance(value, list) and value else value, BaseMessage)


def _history_key(task: Task, more: Sequence[Write]) -> str:
    writes = dict((*task.writes, *more))
    if "messages" in writes:
        return "messages"
    channels = {key: task.channels[key] for key in task.state_keys()}
    values = {key: channel.get() for key, channel in channels.items() if channel.is_available()}
    histories = [key for key, value in values.items() if isinstance(value, list) and _holds_messages(value)]
    waiting = [key for key in histories if getattr(values[key][-1], "tool_calls", None)]
    written = [key for key, value in writes.items() if _holds_messages(value) and isinstance(values.get(key, []), list)]
    candidates = written or waiting or (["messages"] if "messages" in channels else histories)
    return candidates[0] if candidates and "messages" not in candidates else "messages"


def messages_of(task: Task, state: Any = None, more: Sequence[Write] = ()) -> tuple[str, Sequence[Any]]:
    """The loop's history with its key: the one that this task wrote, or one that waits for a tool, or `messages`."""
    key = _history_key(task, more)
    seen = _value_of(state, key)
    if seen is None:
        seen = task.read([key], more).get(key)
    return key, seen if isinstance(seen, list | tuple) else ()
