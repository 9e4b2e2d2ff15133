"""Finds the history in a graph's state, and makes the update that turns it into another one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any
from uuid import uuid4

from langchain_core.messages import AIMessage, BaseMessage, RemoveMessage, ToolMessage
from langgraph.channels import BinaryOperatorAggregate, DeltaChannel, Topic
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.types import Overwrite

from .._langgraph.graphs import root_key
from .._langgraph.nodes import Write
from .._langgraph.task import Task
from .._shared.fields import field_of
from .calls import kind_of


def messages_of(task: Task, state: Any = None, more: Sequence[Write] = ()) -> tuple[str, Sequence[Any]]:
    """The key and the messages of the loop's history.

    Args:
        state: What the caller sees of the state, which is used if it has the key.
        more: Writes that the task is about to make.
    """
    key = _history_key(task, more)
    seen = field_of(state, key)
    if seen is None:
        seen = task.read([key], more).get(key)
    return key, seen if isinstance(seen, list | tuple) else ()


def history_of(task: Task) -> tuple[str | None, Sequence[Any]]:
    """The key and the messages of any graph's history, after the task's writes. The key is `None` without one."""
    if root_key() not in task.channels:
        key, found = messages_of(task)
        return key if key in task.channels else None, found
    state = task.read([root_key()]).get(root_key())
    holds_messages = isinstance(state, list) and state and hasattr(state[-1], "content")
    return (root_key(), state) if holds_messages else (None, ())  # type: ignore[return-value]


def _history_key(task: Task, more: Sequence[Write]) -> str:
    """The history that this task wrote, or else one that waits for a tool, or else any. `messages` wins a tie."""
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


def _holds_messages(value: Any) -> bool:
    return isinstance(value[-1] if isinstance(value, list) and value else value, BaseMessage)


def reply_among(writes: Sequence[Write]) -> AIMessage | None:
    """The model's reply with which one of a task's writes ends, if any. The answers to its calls may follow it."""
    for _, value in writes:
        for message in reversed(value) if type(value) is list else (value,):
            bases = type(message).__mro__  # `isinstance` is slow on a Pydantic class.
            if AIMessage in bases:
                return message  # type: ignore[no-any-return]
            if ToolMessage not in bases:
                break
    return None


def update_for(
    task: Task, key: str, old: Sequence[Any], new: list[Any], *, replaces_all: bool = False
) -> list[Any] | Overwrite:
    """What to write to `key` so that its history `old` becomes `new`, whichever reducer it has.

    A user's reducer may append, merge by id, replace or trim, so each form of update is tried on a copy. `Overwrite`
    always works, but comes last: LangGraph does not stream its messages, and drops the step's other writes to the key.

    Args:
        replaces_all: Whether the update must also undo an earlier write of the same step.
    """
    updates = [[RemoveMessage(id=REMOVE_ALL_MESSAGES), *new]]
    edits = [(field_of(before, "id"), after) for before, after in zip(old, new, strict=False) if before is not after]
    # The edited and the added messages are enough, unless one was inserted, which takes a whole rewrite.
    if not replaces_all and all(old_id and old_id == field_of(after, "id") for old_id, after in edits):
        updates.insert(0, [*(after for _, after in edits), *new[len(old) :]])
    channel = task.channels.get(key)
    if channel is None or isinstance(channel, Topic):
        return updates[0]
    if not isinstance(channel, BinaryOperatorAggregate | DeltaChannel):
        return new
    for update in updates:
        if _outline(_reduced(channel, old, update)) == _outline(new):
            return update
    # No reducer sees these messages, so none gives them ids.
    for message in new:
        if isinstance(message, BaseMessage) and message.id is None:
            message.id = str(uuid4())
    return Overwrite(new)


def makes_messages(channel: Any) -> bool:
    """Whether the channel's reducer turns what it is given into messages, as `add_messages` does."""
    has_reducer = isinstance(channel, BinaryOperatorAggregate | DeltaChannel)
    return has_reducer and _holds_messages(_reduced(channel, [], [("ai", "")]))


def _reduced(channel: Any, old: Sequence[Any], update: list[Any]) -> Any:
    """What the channel's reducer makes of `update`, or `None` if it fails. The channel is left as it is."""
    trial = channel.from_checkpoint(list(old))
    try:
        trial.update([list(update)])
    except Exception:
        return None
    return trial.get()


def _outline(messages: Any) -> list[Any] | None:
    """What must be equal in two histories. A reducer may copy messages, and give them ids."""
    if not isinstance(messages, list | tuple):
        return None
    return [(kind_of(m), m.content) if isinstance(m, BaseMessage) else m for m in messages]
