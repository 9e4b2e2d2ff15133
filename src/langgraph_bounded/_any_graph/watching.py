"""What `repeats` watches in a round of any graph: its tool calls, results and replies, or else the state."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from langchain_core.messages import BaseMessage

from .._engine.repeats import CallWatcher
from .._history.calls import kind_of, latest_batch


def ends_of(state: Mapping[str, Any]) -> str:
    """Names the last message of each history, so that a later call can tell which ones are new."""
    return "".join([_name(key, value, len(value) - 1) for key, value in state.items() if _is_history(key, value)])


def _is_history(key: str, value: Any) -> bool:
    return isinstance(value, list) and bool(value) and (key == "messages" or BaseMessage in type(value[-1]).__mro__)


def _name(key: str, messages: Sequence[Any], position: int) -> str:
    return f"<{key} {(getattr(messages[position], 'id', None) or str(position))[-16:]}>{position};"


def _new_messages(key: str, messages: Sequence[Any], earlier_ends: str) -> Sequence[Any]:
    """The position tells messages apart that have one id. Without a match there, the history has been trimmed."""
    moved = None
    for at in range(len(messages) - 1, -1, -1):
        if (name := _name(key, messages, at)) in earlier_ends:
            return messages[at + 1 :]
        if moved is None and name.rpartition(">")[0] + ">" in earlier_ends:
            moved = at + 1
    return messages[moved or 0 :]


def parts_of_round(state: Mapping[str, Any], earlier_ends: str, watcher: CallWatcher) -> list[Any]:
    """What counts of the round that began at `earlier_ends`."""
    messages: list[Any] = []
    rest = dict(state)
    for key, value in state.items():
        if _is_history(key, value):
            new = _new_messages(key, rest.pop(key), earlier_ends)
            # `add_messages` puts a reply that has an earlier one's id in that one's place, so it is not among these.
            if "ai" not in map(kind_of, new) and (batch := latest_batch(value, across_turns=True)):
                if any(batch.results.get(call["id"]) is message for call in batch.calls for message in new):
                    new = [batch.reply, *new]
                else:
                    rest[key] = batch.reply
            messages += new
    return watcher.parts_of(messages, rest)
