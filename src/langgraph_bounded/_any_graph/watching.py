"""What `repeats` watches in a round of any graph: its tool calls, results and replies, or else the state."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

from langchain_core.messages import BaseMessage

from .._engine import repeats
from .._engine.repeats import CallWatcher
from .._history.calls import is_warning


def ends_of(state: Mapping[str, Any]) -> str:
    """Names the last message of each history, so that a later call can tell which ones are new."""
    return "".join([_name(key, value, len(value) - 1) for key, value in state.items() if _is_history(key, value)])


def _is_history(key: str, value: Any) -> bool:
    return isinstance(value, list) and bool(value) and (key == "messages" or BaseMessage in type(value[-1]).__mro__)


def _name(key: str, messages: Sequence[Any], position: int) -> str:
    return f"<{key} {(getattr(messages[position], 'id', None) or str(position))[-16:]}>"


def _new_messages(key: str, messages: Sequence[Any], earlier_ends: str) -> Sequence[Any]:
    backwards = range(len(messages) - 1, -1, -1)
    return messages[next((at + 1 for at in backwards if _name(key, messages, at) in earlier_ends), 0) :]


def digest_of_round(state: Mapping[str, Any], earlier_ends: str, watcher: CallWatcher) -> str | None:
    """The digest of the round that began at `earlier_ends`. It is `None` if that called only ignored tools."""
    new = {key: _new_messages(key, value, earlier_ends) for key, value in state.items() if _is_history(key, value)}
    parts: list[Any] = []
    ignored: set[str] = set()
    has_watched_call = False
    for message in chain(*new.values()):
        if calls := getattr(message, "tool_calls", None):
            ignored.update(call["id"] for call in calls if watcher.ignores(call))
            watched = [[call["name"], watcher.arguments_of(call)] for call in calls if not watcher.ignores(call)]
            parts += watched
            has_watched_call |= bool(watched)
        elif getattr(message, "type", None) == "tool":
            if message.tool_call_id not in ignored:
                parts.append(watcher.masked(repeats.content_of(message)))
        elif not is_warning(message):
            parts.append(watcher.masked(message.text) if watcher.masks and hasattr(message, "text") else message)
    if has_watched_call:
        return repeats.digest(*parts)
    rest = {key: value for key, value in state.items() if key not in new}
    return None if ignored else repeats.digest(*parts, watcher.masked(rest))
