"""Makes cache keys: digests that depend on the type and content of values, and on nothing else.

Each value becomes one msgpack item. A short scalar is its own item. Anything else is packed, type first,
and its item is a tag with those bytes, or with their hash if they are long. So no two shapes can be taken
for each other, and since a long value is visited once, shared parts do not multiply the work.

Only exact built-in scalars reach msgpack: it would write a tuple as a list, and an enum as its value.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from enum import Enum
from functools import lru_cache
from hashlib import sha256
from operator import itemgetter
from typing import Any, NamedTuple

from langchain_core.messages import BaseMessage, RemoveMessage
from langchain_core.messages.base import TextAccessor
from ormsgpack import OPT_SORT_KEYS, Ext, MsgpackEncodeError, packb

from .._budget.tally import KEY as TALLY_KEY
from .._errors import UsageError
from .._shared.fields import fields_of
from .kinds import kind_of

_FORMAT = 2
_MAX_DEPTH = 100
_LONG = 1024

_PACKED, _HASHED, _BIG_INT, _SURROGATES = range(4)
_IN_PROGRESS = object()
_all_text = frozenset({str}).issuperset
_all_simple = frozenset({str, TextAccessor, int, bool, type(None)}).issuperset

_IGNORED_MESSAGE_FIELDS = {"id", "response_metadata", "usage_metadata"}
_CALL_HOLDERS = {"tool_calls", "invalid_tool_calls", "tool_call_chunks", "additional_kwargs"}
_USUAL_CALL = {"name", "args", "id", "type"}
_CALL_ID_FIELDS = ("tool_call_id", "tool_use_id", "call_id")
_CALL_BLOCK_ENDINGS = ("tool_use", "_call", "_call_chunk")


class Key(NamedTuple):
    """A digest, with the tool call ids and the messages that were met on the way, whose ids do not count in it.

    Two keys with one digest have the same call, or the same message, at each position of these lists.
    """

    digest: str
    call_ids: list[str]
    messages: list[BaseMessage]


def make_key(context: object, values: Iterable[tuple[str, Any]]) -> Key:
    """The key of `values` within `context`. Each value comes with its name, or `""` for a whole input."""
    encoder = _Encoder()
    items = [_FORMAT, encoder.item(context)]
    for name, value in values:
        try:
            items += name, encoder.item(value)
        except _Unencodable as problem:
            error = Unkeyable(
                f"Cannot make a cache key from {(field := _culprit(name, value))!r}: {problem}. Name only fields "
                "that hold data, or keep an id for this value in a field of its own."
            )
            error.field, error.problem = field, str(problem)
            raise error from None
    return Key(sha256(_pack(items)).hexdigest(), list(encoder.call_numbers), encoder.messages)


def _culprit(name: str, value: object) -> str:
    """The name of the field that cannot be encoded, for the error's message."""
    if name:
        return name
    for field, part in fields_of(value).items():
        try:
            _Encoder().item(part, depth=1)
        except _Unencodable:
            return str(field)
    return "input"


class Unkeyable(UsageError):
    """The value named `field` cannot be part of a key, because of `problem`."""

    field: str
    problem: str


class _Unencodable(Exception):
    """The value cannot be part of a key. The text says why, and holds none of its content."""


class _Encoder:
    """Encodes the values of one key, numbering their tool calls as it meets them."""

    def __init__(self) -> None:
        self.call_numbers: dict[str, int] = {}
        self.messages: list[BaseMessage] = []
        self._items: dict[int, Any] = {}
        self._alive: list[object] = []  # Keeps the objects in `_items` alive, so that no `id` is reused.

    def item(self, value: Any, depth: int = 0) -> Any:
        """The msgpack item that stands for `value`."""
        cls = type(value)
        if cls is str or cls is bytes:
            if len(value) < _LONG:
                return value
        elif value is None or cls is int or cls is bool:
            return value
        elif cls is float:
            return value if value == value else math.nan  # A NaN's sign and payload vary by platform.
        elif cls is TextAccessor:  # What `message.text` gives: a str that can also be called.
            return self.item(str(value))

        if depth > _MAX_DEPTH:
            raise _Unencodable(f"it is nested more than {_MAX_DEPTH} levels deep")
        if (item := self._items.get(id(value))) is not None:
            if item is _IN_PROGRESS:
                raise _Unencodable("it contains itself, in a cycle")
            return item
        if cls is dict and TALLY_KEY in value:
            return self.item(_without_tally(value), depth)
        if cls is dict and _all_simple(map(type, value.values())) and _all_text(map(type, value)):
            try:  # Most dicts are small and flat, and msgpack does those many times faster.
                if len(packed := packb(value, option=OPT_SORT_KEYS)) < _LONG:
                    return Ext(_PACKED, packed)
            except MsgpackEncodeError:
                pass

        self._items[id(value)] = _IN_PROGRESS
        self._alive.append(value)
        listed = len(self.messages)
        packed = _pack(self._contents(value, cls, depth + 1))
        item = Ext(_PACKED, packed) if len(packed) < _LONG else Ext(_HASHED, sha256(packed).digest())
        # A part that holds messages is encoded each time it is met, so that `self.messages` lists them each time.
        self._items[id(value)] = item if len(self.messages) == listed else None
        return item

    def _contents(self, value: Any, cls: type, depth: int) -> list[Any]:
        """The type of `value`, then the items of what it holds."""
        item = self.item
        if cls is dict:
            return ["dict", *self._pairs(value, depth)]
        if cls is list or cls is tuple:
            if value and BaseMessage in type(value[0]).__mro__:
                return [cls.__name__, *[self._message(member, depth) for member in value]]
            return [cls.__name__, *[item(member, depth) for member in value]]
        if cls is set or cls is frozenset:
            return [cls.__name__, *sorted([_pack([item(member, depth)]) for member in value])]
        if cls is str or cls is bytes:
            return [cls.__name__, value]
        if BaseMessage in cls.__mro__:
            return ["message", self._message(value, depth)]
        if isinstance(value, type):
            return ["type", kind_of(value).name]

        kind = kind_of(cls)
        if isinstance(value, Enum):
            # Flags, and members made by `_missing_`, are told apart only by their values.
            return [kind.name, value.name, value.value if _all_simple([type(value.value)]) else None]
        if kind.parts is None:
            raise _Unencodable(f"it holds a value of type {cls.__qualname__}, which cannot be encoded")
        parts = [item(part, depth) for part in kind.parts(value)]
        return [kind.name, parts, *self._pairs(_without_tally(kind.attributes(value)), depth)]

    def _pairs(self, mapping: dict[Any, Any], depth: int) -> list[Any]:
        """The sorted keys, then their values. Tool calls are numbered as they are met, so the order is fixed."""
        item = self.item
        if _all_text(map(type, mapping)):
            keys = sorted(mapping)
            return [*keys, *[item(mapping[key], depth) for key in keys]]
        labelled = [(_pack([item(key, depth)]), value) for key, value in mapping.items()]
        labelled.sort(key=itemgetter(0))
        return [label for label, _ in labelled] + [item(value, depth) for _, value in labelled]

    def _message(self, message: Any, depth: int) -> Any:
        """The item of a message, in which its id and metadata do not count, or of what stands among messages."""
        cls: type = type(message)
        if (layout := _layout(cls)) is None:
            return self.item(message, depth)
        self.messages.append(message)
        header, plain, call_holders, declared = layout
        values = message.__dict__
        items: list[Any] = [header]
        for name in plain:
            value = values[name]
            items.append(value if type(value) is str or value is None else self._field(name, value, depth))
        for name in call_holders:
            items.append(self._field(name, values[name], depth) if values[name] else None)
        if "tool_call_id" in values:
            items.append(self._number(values["tool_call_id"], depth))
        if message.__pydantic_extra__ or message.__pydantic_private__ or len(values) > len(declared):
            added = {name: value for name, value in kind_of(cls).attributes(message).items() if name not in declared}
            if any(undeclared := [message.__pydantic_extra__ or {}, message.__pydantic_private__ or {}, added]):
                items.append(self.item(undeclared, depth))
        return items

    def _field(self, name: str, value: Any, depth: int) -> Any:
        """The item of a message's field. The ids of tool calls are in its calls, its blocks and its provider's data."""
        if type(value) is list and (name in _CALL_HOLDERS or name == "content"):
            return [self._block(block, depth, name != "content") for block in value]
        if name == "additional_kwargs" and "tool_calls" in value:
            rest = dict(value)
            return [self._field("tool_calls", rest.pop("tool_calls"), depth), self.item(rest, depth)]
        return self.item(value, depth)

    def _block(self, block: Any, depth: int, is_call: bool) -> Any:
        """The item of a content block or a tool call."""
        if type(block) is not dict:
            return self.item(block, depth)
        if block.keys() == _USUAL_CALL and block["type"] == "tool_call" and type(name := block["name"]) is str:
            return [self._number(block["id"], depth), self.item(block["args"], depth), name]
        rest, kind = block.copy(), str(block.get("type"))
        numbers = {name: self._number(rest.pop(name), depth) for name in _CALL_ID_FIELDS if name in rest}
        if type(own_id := rest.get("id")) is str:
            if is_call or kind.endswith(_CALL_BLOCK_ENDINGS):
                numbers["id"] = self._number(rest.pop("id"), depth)
            elif kind == "text" or own_id.startswith("lc_"):  # Other ids, such as a file's, are content.
                del rest["id"]
        return [*numbers, *numbers.values(), self.item(rest, depth)]

    def _number(self, call_id: object, depth: int) -> Any:
        """A number in place of a tool call's id, so that all that counts is which result answers which call."""
        if type(call_id) is str and call_id:
            return self.call_numbers.setdefault(call_id, len(self.call_numbers))
        return [self.item(call_id, depth)]


def _without_tally(fields: dict[Any, Any]) -> dict[Any, Any]:
    """Leave out the tally, at any depth: a payload may hold a state. Other `bounded_` names there are user data."""
    return {name: value for name, value in fields.items() if type(name) is not str or name != TALLY_KEY}


def _pack(items: list[Any]) -> bytes:
    try:
        return packb(items)
    except MsgpackEncodeError:
        return packb(_escaped(items))


def _escaped(item: Any) -> Any:
    """Stand in for what msgpack has no form for: integers past 64 bits, and text with lone surrogates."""
    if type(item) is list:
        return [_escaped(member) for member in item]
    if type(item) is int:
        return Ext(_BIG_INT, b"%x" % item)
    if type(item) is str:
        return Ext(_SURROGATES, item.encode(errors="surrogatepass"))
    return item


@lru_cache(maxsize=256)
def _layout(cls: type) -> tuple[str, list[str], list[str], set[str]] | None:
    """For a class of message: its name in a key, its plain fields, those that may hold calls, and all of them."""
    if not issubclass(cls, BaseMessage):
        return None
    fields = set(cls.model_fields)
    # The id of a RemoveMessage is its content.
    ignored = _IGNORED_MESSAGE_FIELDS - {"id"} if issubclass(cls, RemoveMessage) else _IGNORED_MESSAGE_FIELDS
    plain = sorted(fields - ignored - _CALL_HOLDERS - {"tool_call_id"})
    header = kind_of(cls).name
    # Another process may know a user's class by the same name, with other fields.
    header = cls.__name__ if header.startswith("langchain_core.messages.") else header + repr(plain)
    return header, plain, sorted(fields & _CALL_HOLDERS), fields
