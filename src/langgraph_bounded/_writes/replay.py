"""What is kept of a result, and how it is fitted to the call that replays it."""

from __future__ import annotations

from typing import Any

from .._arguments import Arguments
from .._replay import message_ids, messages_in, open_call_ids, refreshed, tool_call_ids
from ..ledgers._results import Stored


def to_store(result: Any, arguments: Arguments) -> Stored:
    if not messages_in(result):
        return Stored(result)
    given = set(message_ids(arguments.values))
    return Stored(result, [id_ for id_ in message_ids(result) if id_ in given], _open_request(arguments))


def replayed(stored: Stored, arguments: Arguments) -> Any:
    if not messages_in(stored.value):
        return stored.value
    request = _open_request(arguments)
    ids = {id_: id_ for id_ in stored.passed_through}
    ids |= {old: new for old, new in zip(stored.answered, request, strict=False) if old and new}
    only_call = request[1] if len(request) == 2 else None
    return refreshed(stored.value, arguments.tool_call_id() or only_call, ids)


def _open_request(arguments: Arguments) -> list[str]:
    """The id of the message whose tool calls are being answered, and then the ids of those calls."""
    asking = [message for message in messages_in(arguments.values) if tool_call_ids({"messages": message})]
    message_id = next(iter(message_ids({"messages": asking[-1:]})), "")
    if call_id := arguments.tool_call_id() or arguments.sent_tool_call_id():
        return [message_id, call_id]
    return [message_id, *calls] if (calls := open_call_ids(arguments.values)) else []
