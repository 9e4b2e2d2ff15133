"""Which record a call belongs to."""

from __future__ import annotations

import hashlib
import json
import unicodedata
from collections.abc import Callable, Mapping
from typing import Any

from .._errors import UsageError
from .._history.fresh_ids import UNMISTAKABLE_ID, tool_call_ids
from .._shared.arguments import MISSING, Arguments, Parameters, identifier_text
from .._shared.fields import named_parts
from .forwarding import Forwarder
from .schema import JsonSchema

_NOT_A_KEY = (
    "is new on each request, so a repeat would never be recognised. "
    "Use what identifies the write itself, such as an order id."
)


def record_id(name: str, scope: str, key: tuple[str, ...]) -> str:
    """A digest, written as a version 4 UUID because that is the one form that every receiver accepts."""
    text = hashlib.sha256(json.dumps([name, scope, *key]).encode()).hexdigest()
    return f"{text[:8]}-{text[8:12]}-4{text[13:16]}-8{text[17:20]}-{text[20:32]}"


def check_name(name: str, what: str, parameters: Parameters) -> None:
    if name == "tool_call_id" or name in parameters.call_id_names:
        raise ValueError(f"{what} names the tool call's id, which {_NOT_A_KEY}")
    parameters.check(name, what)


class KeyReader:
    """Takes the business key from a call, as text."""

    def __init__(self, key: tuple[str, ...] | Callable[..., Any], parameters: Parameters) -> None:
        self._function = Forwarder("key", key, parameters) if callable(key) else None
        self.names = () if callable(key) else key
        for name in self.names:
            check_name(name, "key", parameters)
        self.is_parameters = bool(self.names) and all(map(parameters.takes, self.names))

    def read(self, arguments: Arguments, schema: JsonSchema | None) -> tuple[str, ...]:
        if self._function:
            made = self._function(arguments, schema)
            parts = made if isinstance(made, tuple | list) and made else (made,)
            key = tuple(_text(part, "A part of what the key function returned") for part in parts)
        else:
            key = tuple([_text(_part(name, arguments, schema), f"The key part {name!r}") for name in self.names])
        if not self.is_parameters and self._holds_call_id(key, arguments):
            raise UsageError(f"The key holds the tool call's id, which {_NOT_A_KEY}")
        return key

    def _holds_call_id(self, key: tuple[str, ...], arguments: Arguments) -> bool:
        own = arguments.own().values()
        in_messages = tool_call_ids(arguments.values) if self._function else []
        for call_id in filter(None, [arguments.tool_call_id(), arguments.sent_tool_call_id(), *in_messages]):
            if len(call_id) >= UNMISTAKABLE_ID:
                if any(call_id in part for part in key):
                    return True
            elif call_id in key and not any(_offers(value, call_id) for value in own):
                return True
        return False


def _part(name: str, arguments: Arguments, schema: JsonSchema | None) -> Any:
    if schema and name in schema.properties and name not in arguments.values:
        return None if (default := schema.default(name)) is MISSING else default
    return arguments.require(name)


def _offers(value: object, text: str) -> bool:
    """Whether an argument, or one of its fields, could have given this part of the key instead."""
    fields: Mapping[Any, Any] = named_parts(value)
    others = (part for name, part in fields.items() if name != "id" or fields.get("type") != "tool_call")
    return text in map(identifier_text, (value, *others))


def _text(part: object, subject: str) -> str:
    text = "" if part is None else identifier_text(part)
    if text is None:
        raise UsageError(
            f"{subject} is a {type(part).__name__}, but must be a str, int or UUID. Convert it in a key "
            "function, or use another value as the key."
        )
    if not (text := unicodedata.normalize("NFC", text).strip()):
        raise UsageError(f"{subject} is empty, so the write did not run. Set it before the write is called.")
    return text
