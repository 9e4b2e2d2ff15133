"""A digest of a value that depends on its type and content, and on nothing else.

Each value becomes one msgpack item. A short scalar is its own item. Anything else is packed, type first,
and its item is a tag with those bytes, or with their hash if they are long. So no two shapes can be taken
for each other, and since a long value is visited once, shared parts do not multiply the work.

Only exact built-in scalars reach msgpack: it would write a tuple as a list, and an enum as its value.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from enum import Enum
from hashlib import sha256
from operator import itemgetter
from typing import Any

from langchain_core.messages import BaseMessage
from langchain_core.messages.base import TextAccessor
from ormsgpack import OPT_SORT_KEYS, Ext, MsgpackEncodeError, packb

from .kinds import kind_of
from .messages import MessageEncoder

MAX_DEPTH = 100
_LONG = 1024
# Left out at any depth, for a state inside a payload. Down there, other `bounded_` names are the user's data.
_TALLY = "bounded_tally"

_PACKED, _HASHED, _BIG_INT, _SURROGATES = range(4)
_OPEN = object()
_all_text = frozenset({str}).issuperset
_all_simple = frozenset({str, TextAccessor, int, bool, type(None)}).issuperset


class Unencodable(Exception):
    """The value cannot be part of a key. The text says why, and holds none of its content."""


class Encoder:
    """Encodes the values of one key, numbering their tool calls as it meets them."""

    def __init__(self, *, list_messages: bool = False) -> None:
        self.call_numbers: dict[str, int] = {}
        self.messages: list[BaseMessage] | None = [] if list_messages else None
        self._items: dict[int, Any] = {}
        self._alive: list[object] = []  # An id stands for an object only while that object lives.

    def item(self, value: Any, depth: int = 0) -> Any:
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

        if depth > MAX_DEPTH:
            raise Unencodable(f"it is nested more than {MAX_DEPTH} levels deep")
        if (item := self._items.get(id(value))) is not None:
            if item is _OPEN:
                raise Unencodable("it contains itself, in a cycle")
            return item
        if cls is dict and _TALLY in value:
            return self.item(_without_tally(value), depth)
        if cls is dict and _all_simple(map(type, value.values())) and _all_text(map(type, value)):
            try:  # Most dicts are small and flat, and msgpack does those many times faster.
                if len(packed := packb(value, option=OPT_SORT_KEYS)) < _LONG:
                    return Ext(_PACKED, packed)
            except MsgpackEncodeError:
                pass

        self._items[id(value)] = _OPEN
        self._alive.append(value)
        listed = len(self.messages or ())
        packed = _pack(self._contents(value, cls, depth + 1))
        item = Ext(_PACKED, packed) if len(packed) < _LONG else Ext(_HASHED, sha256(packed).digest())
        # A message's place in the list must not depend on which parts happen to be one object.
        self._items[id(value)] = item if len(self.messages or ()) == listed else None
        return item

    def _contents(self, value: Any, cls: type, depth: int) -> list[Any]:
        """The type of `value`, then the items of what it holds."""
        item = self.item
        if cls is dict:
            return ["dict", *self._pairs(value, depth)]
        if cls is list or cls is tuple:
            if value and BaseMessage in type(value[0]).__mro__:
                return [cls.__name__, *self._message_items(value, depth)]
            return [cls.__name__, *[item(member, depth) for member in value]]
        if cls is set or cls is frozenset:
            return [cls.__name__, *sorted([_pack([item(member, depth)]) for member in value])]
        if cls is str or cls is bytes:
            return [cls.__name__, value]
        if BaseMessage in cls.__mro__:
            return ["message", *self._message_items([value], depth)]
        if isinstance(value, type):
            return ["type", kind_of(value).name]

        kind = kind_of(cls)
        if isinstance(value, Enum):
            # Flags, and members made by `_missing_`, are told apart only by their values.
            return [kind.name, value.name, value.value if _all_simple([type(value.value)]) else None]
        if kind.parts is None:
            raise Unencodable(f"it holds a value of type {cls.__qualname__}, which cannot be encoded")
        parts = [item(part, depth) for part in kind.parts(value)]
        return [kind.name, parts, *self._pairs(_without_tally(kind.attributes(value)), depth)]

    def _message_items(self, messages: Sequence[Any], depth: int) -> list[Any]:
        return MessageEncoder(self.item, self.call_numbers, self.messages).items(messages, depth)

    def _pairs(self, mapping: dict[Any, Any], depth: int) -> list[Any]:
        """The keys in a fixed order, then the values in that order, which is how calls get their numbers."""
        item = self.item
        if _all_text(map(type, mapping)):
            keys = sorted(mapping)
            return [*keys, *[item(mapping[key], depth) for key in keys]]
        labelled = [(_pack([item(key, depth)]), value) for key, value in mapping.items()]
        labelled.sort(key=itemgetter(0))
        return [label for label, _ in labelled] + [item(value, depth) for _, value in labelled]


def _without_tally(fields: dict[Any, Any]) -> dict[Any, Any]:
    return {name: value for name, value in fields.items() if type(name) is not str or name != _TALLY}


def digest(items: list[Any]) -> str:
    return sha256(_pack(items)).hexdigest()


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
