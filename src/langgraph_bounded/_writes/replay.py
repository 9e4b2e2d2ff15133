"""What is kept of a result, and how it is fitted to the call that replays it."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable
from itertools import zip_longest
from typing import Any

from langchain_core.messages import ToolMessage

from .._history.fresh_ids import (
    is_message,
    message_ids,
    messages_in,
    open_calls,
    paired_calls,
    refreshed,
    tool_call_ids,
)
from .._retry.facts import is_mcp_error
from .._shared.arguments import Arguments
from .._shared.codec import Stored, decode, encode
from .._shared.fields import field_of, named_parts

# An error that a tool or a `ToolNode` has turned into a message has lost its cause. Only these words are left of it.
_LOST_ANSWER = re.compile(
    r"timed out|timeout(error|exception|\()|connection ?(closed|reset|lost|aborted|error)|broken ?pipe|disconnected",
    re.IGNORECASE,
)


class Results:
    """Reads, stores and replays results for one call. Make it before the function runs."""

    def __init__(self, arguments: Arguments, log: Callable[..., None]) -> None:
        self._arguments, self._log = arguments, log
        # The function may append to a history that it was given.
        self._given = {name: _with_lists_copied(value) for name, value in arguments.values.items()}

    def error_in(self, result: Any) -> Exception | None:
        """The error that `result` stands for, if it is a tool's error."""
        try:
            if (text := self._error_text(result)) is None:
                return None
        except Exception:  # The write has happened, so a result that cannot be read must still reach its caller.
            return None
        from langchain_core.tools import ToolException  # It is slow to import.

        error = ToolException(text)
        if _LOST_ANSWER.search(text):
            error.__cause__ = ConnectionError()
        return error

    def encoded(self, result: Any) -> bytes:
        """`result` as a record keeps it. It is empty if it cannot be stored."""
        try:
            if not messages_in(result):
                return encode(Stored(result))
            given_ids = set(message_ids(self._given))
            request, calls = self._open_request(self._given)
            passed_through = [id_ for id_ in message_ids(result) if id_ in given_ids]
            return encode(Stored(result, passed_through, [request, *calls] if calls else [], list(calls.values())))
        except Exception:  # The write has happened, so nothing may keep its result from the caller.
            message = "A write's result cannot be stored, so a repeat will raise ResultUnavailable"
            self._log(logging.WARNING, "result_not_stored", message, result_type=type(result).__name__)
            return b""

    def replayed(self, encoded: bytes) -> Any:
        """An earlier call's result, with its messages made to answer this call."""
        if not messages_in((stored := decode(encoded)).value):
            return stored.value
        request, calls = self._open_request(self._arguments.values)
        ids = {id_: id_ for id_ in stored.passed_through}
        if stored.answered and calls:
            first_request, *first_calls = stored.answered
            ids |= paired_calls(dict(zip_longest(first_calls, stored.signatures, fillvalue="")), calls)
            if first_request and request:
                ids[first_request] = request
        only_call = next(iter(calls)) if len(calls) == 1 else None
        return refreshed(stored.value, self._arguments.tool_call_id() or only_call, ids)

    def _error_text(self, result: Any) -> str | None:
        """The answer to a tool's own call decides. Without one, all the messages that `result` adds must be errors."""
        if is_mcp_error(result):
            return "\n".join(block.text for block in result.content if block.type == "text")
        messages = messages_in(result)
        earlier = {field_of(message, "id") or id(message) for message in (messages and messages_in(self._given))}
        added = [message for message in messages if (field_of(message, "id") or id(message)) not in earlier]
        if added and (call_id := self._arguments.tool_call_id() or self._arguments.sent_tool_call_id()):
            added = [message for message in added if field_of(message, "tool_call_id") == call_id] or added
        if not added or not all(field_of(message, "status") == "error" for message in added):
            return None
        return "\n".join(ToolMessage(field_of(message, "content"), tool_call_id="").text for message in added)

    def _open_request(self, values: dict[str, Any]) -> tuple[str, dict[str, str]]:
        """The id of the message whose tool calls are being answered, and those calls, as `open_calls` gives them."""
        asking = [message for message in messages_in(values) if tool_call_ids({"messages": message})]
        message_id = next(iter(message_ids({"messages": asking[-1:]})), "")
        call_id = self._arguments.tool_call_id() or self._arguments.sent_tool_call_id()
        return message_id, {call_id: ""} if call_id else open_calls(values)


def _with_lists_copied(value: Any) -> Any:
    if isinstance(value, list):
        return list(value)
    parts = named_parts(value)
    lists = {name: list(part) for name, part in parts.items() if isinstance(part, list)}
    return {**parts, **lists} if lists and not is_message(value, None) else value
