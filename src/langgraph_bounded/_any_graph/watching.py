"""What `repeats` watches in a round of any graph: its tool calls, results and replies, or else the state."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

from langchain_core.messages import BaseMessage

from .._engine.repeats import CallWatcher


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


def parts_of_round(state: Mapping[str, Any], earlier_ends: str, watcher: CallWatcher) -> list[Any]:
    """What counts of the round that began at `earlier_ends`."""
    new = {key: _new_messages(key, value, earlier_ends) for key, value in state.items() if _is_history(key, value)}
    rest = {key: value for key, value in state.items() if key not in new}
    return watcher.parts_of(list(chain(*new.values())), rest)
