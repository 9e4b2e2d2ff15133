"""Fits a stored result into the current conversation.

`add_messages` overwrites a message whose id it has seen, and providers reject a repeated tool call id and
a result that answers no open call. So a replayed result cannot keep its ids.
"""

from __future__ import annotations

import hashlib
import operator
from collections.abc import Callable, Mapping
from pprint import pformat
from typing import Any, TypeVar, cast
from uuid import uuid4

from langchain_core.messages import BaseMessage, RemoveMessage

from .._shared.fields import field_of, named_parts, with_parts

T = TypeVar("T")
Message = BaseMessage | dict[str, Any]

# An id this long can be looked for in other text. A shorter one could be there by chance.
UNMISTAKABLE_ID = 8

_ATOMS = frozenset({str, int, float, bool, bytes, type(None)})
_ROLES = ("human", "user", "ai", "assistant", "system", "developer", "function", "tool")
_CALL_ID_FIELDS = frozenset({"id", "call_id", "tool_call_id", "tool_use_id", "toolUseId"})
_CALL_HOLDERS = ("tool_calls", "invalid_tool_calls", "tool_call_chunks", "content", "additional_kwargs")


def refreshed(result: T, tool_call_id: str | None = None, ids: Mapping[str, str] | None = None) -> T:
    """`result`, with fresh ids on its messages and on the tool calls that they make.

    `result` is not changed. Parts that hold no message are shared with it, not copied.

    Args:
        result: Anything. Messages are found in dicts, lists, tuples, `Command`, `Send`, dataclasses and
            Pydantic models.
        tool_call_id: The current tool call, for tool messages that answer a call made outside `result`.
        ids: What the ids of the first call's input are now, for messages and tool calls alike. A message
            that was only passed through or edited must not come back as a new one.
    """
    known = dict(ids or {})

    def refresh(message: Message) -> Message:
        old_id = field_of(message, "id")
        changes: dict[str, Any] = {}
        if old_id in known:
            changes["id"] = known[old_id]
        elif isinstance(message, RemoveMessage):
            return message
        elif old_id is not None or isinstance(message, BaseMessage):
            changes["id"] = str(uuid4())
        if calls := _call_ids(message):
            for call in calls:
                known.setdefault(call, call if old_id in known else f"call_{uuid4().hex[:24]}")
            renamed = {call: known[call] for call in calls}
            changes |= {f: _rename(held, renamed) for f in _CALL_HOLDERS if (held := field_of(message, f))}
        if answered := field_of(message, "tool_call_id"):
            changes["tool_call_id"] = known.get(answered) or tool_call_id or answered
        return message | changes if isinstance(message, dict) else message.model_copy(update=changes)

    def follow(part: Any) -> Any:
        return known[part] if isinstance(part, str) else part | {"id": known[part["id"]]}

    def quotes_id(part: Any, field: object) -> bool:
        if isinstance(part, str):
            return len(part) >= UNMISTAKABLE_ID and part in known
        return isinstance(part, dict) and part.get("type") == "tool_call" and str(part.get("id")) in known

    result = _map_parts(result, refresh, is_message)
    # A node may hand a call, or its id, to the next one beside the message.
    return cast("T", _map_parts(result, follow, quotes_id)) if known else result


def messages_in(value: object) -> list[Message]:
    """Every message in `value`, in order."""
    found: list[Message] = []

    def collect(message: Message) -> Message:
        found.append(message)
        return message

    _map_parts(value, collect, is_message)
    return found


def message_ids(value: object) -> list[str]:
    """The ids of the messages in `value`, in order."""
    return [id_ for message in messages_in(value) if (id_ := field_of(message, "id"))]


def tool_call_ids(value: object) -> list[str]:
    """The ids of the tool calls that the messages in `value` make, in order."""
    return [call for message in messages_in(value) for call in _call_ids(message)]


def open_calls(value: object) -> dict[str, str]:
    """By id, the latest tool calls in `value` that no message answers, each as `"<name>:<digest of arguments>"`."""
    waiting: list[dict[str, Any]] = []
    for message in messages_in(value):
        waiting = _calls(message) or [call for call in waiting if call["id"] != field_of(message, "tool_call_id")]
    return {call["id"]: _signature(call.get("function", call)) for call in waiting}


def _signature(call: Mapping[str, Any]) -> str:
    arguments = pformat(call.get("args", call.get("arguments")))  # It sorts a dict's keys.
    return f"{call.get('name')}:{hashlib.sha256(arguments.encode()).hexdigest()[:16]}"


def paired_calls(first: Mapping[str, str], current: Mapping[str, str]) -> dict[str, str]:
    """For each first call, the current one that is the same, else one to the same tool, else the next in order."""
    pairs: dict[str, str] = {}
    free = dict(current)
    for is_alike in (operator.eq, _is_same_tool, lambda one, other: True):
        for old in [id_ for id_ in first if id_ not in pairs]:
            if new := next((id_ for id_, signature in free.items() if is_alike(first[old], signature)), None):
                pairs[old] = new
                del free[new]
    return pairs


def _is_same_tool(signature: str, other: str) -> bool:
    return signature.rpartition(":")[0] == other.rpartition(":")[0]


def _call_ids(message: Message) -> list[str]:
    return [call["id"] for call in _calls(message)]


def _calls(message: Message) -> list[dict[str, Any]]:
    calls = [*(field_of(message, "tool_calls") or ()), *(field_of(message, "invalid_tool_calls") or ())]
    return [call for call in calls if isinstance(call, dict) and call.get("id")]


def _rename(value: Any, calls: Mapping[str, str]) -> Any:
    """Replace call ids throughout `value`. Providers repeat them in content blocks, and as keys of their own data."""
    if isinstance(value, list):
        return [_rename(item, calls) for item in value]
    if not isinstance(value, dict):
        return value
    renamed = {}
    for name, item in value.items():
        if name in _CALL_ID_FIELDS and isinstance(item, str):
            renamed[name] = calls.get(item, item)
        else:
            renamed[calls.get(name, name)] = item if name in ("args", "input") else _rename(item, calls)
    return renamed


def is_message(value: Any, field: object) -> bool:
    """Whether `value`, found under the name `field`, is a message or a dict that stands for one."""
    if not isinstance(value, dict):
        return isinstance(value, BaseMessage)
    # Elsewhere, a dict with a role and an id is the user's own data, such as the row that was saved.
    kind = value.get("role", value.get("type"))
    has_role = isinstance(kind, str) and kind in _ROLES
    if not has_role or "content" not in value or not isinstance(value.get("id"), str | None):
        return False
    return (kind == "tool" and "tool_call_id" in value) or str(field).endswith("messages")


def _map_parts(
    value: Any,
    change: Callable[[Any], Any],
    wanted: Callable[[Any, object], bool],
    field: object = None,
    path: tuple[int, ...] = (),
) -> Any:
    """Apply `change` to each wanted part, copying only the containers on the way to one that it replaced."""
    if wanted(value, field):
        return change(value)
    if type(value) in _ATOMS or id(value) in path or is_message(value, field):
        return value
    path = (*path, id(value))
    is_sequence = isinstance(value, list | tuple)
    if type(value) is tuple and len(value) == 2 and type(value[0]) is str and value[0].endswith("messages"):
        field = value[0]  # An update as pairs.
    changed = {
        name: new
        for name, part in (enumerate(value) if is_sequence else named_parts(value).items())
        if (new := _map_parts(part, change, wanted, field if is_sequence else name, path)) is not part
    }
    return with_parts(value, changed) if changed else value
