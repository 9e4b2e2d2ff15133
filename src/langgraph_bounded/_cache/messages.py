"""What counts in a message: not its id or metadata, and of a tool call's id only which call it names."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from langchain_core.messages import BaseMessage, RemoveMessage

from .kinds import kind_of

_IGNORED = {"id", "response_metadata", "usage_metadata"}
_CALL_LISTS = ("tool_calls", "invalid_tool_calls", "tool_call_chunks")
_READ_APART = {"content", "additional_kwargs", "tool_call_id", *_CALL_LISTS}
_USUAL_CALL = {"name", "args", "id", "type"}
_REFERENCES = ("tool_call_id", "tool_use_id", "call_id")
_CALL_BLOCK_ENDINGS = ("tool_use", "_call", "_call_chunk")


class _Layout(NamedTuple):
    header: str
    fields: frozenset[str]
    plain: tuple[str, ...]
    call_lists: tuple[str, ...]


@lru_cache(maxsize=256)
def _layout(cls: type) -> _Layout | None:
    if not issubclass(cls, BaseMessage):
        return None
    fields = frozenset(cls.model_fields)
    ignored = _IGNORED - {"id"} if issubclass(cls, RemoveMessage) else _IGNORED  # Its id is all it says.
    plain = sorted(fields - ignored - _READ_APART)
    header = kind_of(cls).name
    # Another process may know a user's class by the same name, with other fields.
    header = cls.__name__ if header.startswith("langchain_core.messages.") else header + repr(plain)
    return _Layout(header, fields, tuple(plain), tuple(name for name in _CALL_LISTS if name in fields))


class MessageEncoder:
    """Encodes messages, and hands the values inside them to `item`."""

    def __init__(
        self, item: Callable[[Any, int], Any], call_numbers: dict[str, int], met: list[BaseMessage] | None
    ) -> None:
        self._met = met
        self._item = item
        self._numbers = call_numbers

    def items(self, messages: Iterable[Any], depth: int) -> list[Any]:
        """One item for each message. Histories are long, so this is one loop that skips what is empty."""
        item, met = self._item, self._met
        items: list[Any] = []
        for message in messages:
            cls: type = type(message)
            if (layout := _layout(cls)) is None:
                items.append(item(message, depth))
                continue
            if met is not None:
                met.append(message)
            header, fields, plain, call_lists = layout
            values = message.__dict__
            if type(content := values["content"]) is list:
                content = [self._block(block, depth) for block in content]
            elif type(content) is not str:
                content = item(content, depth)
            parts = [header, content]
            for name in plain:
                value = values[name]
                parts.append(value if value is None or type(value) is str else item(value, depth))
            for name in call_lists:
                calls = values[name]
                parts.append([self._call(call, depth) for call in calls] if calls else None)
            if "tool_call_id" in values:
                parts.append(self._number(values["tool_call_id"], depth))
            kwargs = values["additional_kwargs"]
            parts.append(self._provider_fields(kwargs, depth) if kwargs else None)
            if message.__pydantic_extra__ or message.__pydantic_private__ or len(values) > len(fields):
                parts += self._undeclared(message, fields, depth)
            items.append(parts)
        return items

    def _number(self, call_id: object, depth: int) -> Any:
        if type(call_id) is str and call_id:
            return self._numbers.setdefault(call_id, len(self._numbers))
        return [self._item(call_id, depth)]

    def _call(self, call: Any, depth: int) -> Any:
        if type(call) is not dict:
            return self._item(call, depth)
        if call.keys() == _USUAL_CALL and call["type"] == "tool_call" and type(name := call["name"]) is str:
            return [self._number(call["id"], depth), self._item(call["args"], depth), name]
        rest = call.copy()
        number = self._number(rest.pop("id", None), depth)
        return [number, self._item(rest.pop("args", None), depth), self._item(rest, depth)]

    def _block(self, block: Any, depth: int) -> Any:
        if type(block) is not dict:
            return self._item(block, depth)
        rest = block.copy()
        parts: list[Any] = ["block"]
        if type(own_id := rest.get("id")) is str:
            kind = str(rest.get("type"))
            if kind.endswith(_CALL_BLOCK_ENDINGS):
                parts += "id", self._number(rest.pop("id"), depth)
            elif kind == "text" or own_id.startswith("lc_"):  # Any other may be content: a file's id is.
                del rest["id"]
        for name in _REFERENCES:
            if name in rest:
                parts += name, self._number(rest.pop(name), depth)
        parts.append(self._item(rest, depth))
        return parts

    def _provider_fields(self, kwargs: dict[str, Any], depth: int) -> Any:
        if type(kwargs.get("tool_calls")) is not list:
            return self._item(kwargs, depth)
        rest = kwargs.copy()
        return [[self._call(call, depth) for call in rest.pop("tool_calls")], self._item(rest, depth)]

    def _undeclared(self, message: BaseMessage, fields: frozenset[str], depth: int) -> list[Any]:
        attributes = kind_of(type(message)).attributes(message)
        added = {name: value for name, value in attributes.items() if name not in fields}
        held = [message.__pydantic_extra__ or {}, message.__pydantic_private__ or {}, added]
        return [self._item(held, depth)] if any(held) else []
