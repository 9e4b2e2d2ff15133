"""A result as bytes, and back with the types that it had.

LangGraph's serializer turns a tuple into a list, and an object that it cannot rebuild into a dict, without
a word. So it is given a tree of tagged lists that says what each part must come back as.
"""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Mapping, Sequence
from datetime import datetime
from enum import Enum
from functools import reduce
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

from pydantic import BaseModel

from .._langgraph import serializer
from .fields import named_parts, unset_fields, with_parts

_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset, deque)}
_FLATTENED = (str, int, float, bytes, dict, list)


class Stored(NamedTuple):
    """A result, and the ids by which its messages refer to the first call's input."""

    value: Any
    passed_through: Sequence[str] = ()
    """The ids of the messages that the result took from its input."""
    answered: Sequence[str] = ()
    """The id of the message whose tool calls the result answers, and then the ids of those calls."""
    signatures: Sequence[str] = ()
    """A digest of the name and arguments of each of those calls."""


class Unstorable(Exception):
    """The result would not come back as it is. The text names types only."""


def encode(stored: Stored) -> bytes:
    try:
        kind, data = serializer.dumps([_pack(stored.value), *stored[1:]])
    except Unstorable:
        raise
    except Exception as error:
        raise Unstorable(f"a {type(stored.value).__name__} holds what cannot be serialized") from error
    return kind.encode() + b":" + data


def decode(result: bytes) -> Stored:
    kind, _, data = result.partition(b":")
    tree, *ids = serializer.loads(kind.decode(), data)
    return Stored(_unpack(tree), *ids)


def _is_atom(value: Any) -> bool:
    kind = type(value)
    if kind is int:
        return bool(-(2**63) <= value < 2**64)
    if kind is str:
        return bool(value.isascii() or value.encode(errors="replace").decode() == value)
    return value is None or kind in (float, bool, bytes)


def _is_plain(value: Any) -> bool:
    if type(value) is dict:
        return all(map(_is_atom, value)) and all(map(_is_plain, value.values()))
    return all(map(_is_plain, value)) if type(value) is list else _is_atom(value)


def _pack(value: Any) -> Any:
    kind = type(value)
    if _is_atom(value):
        return value
    if kind is dict:
        return ["dict", *([_pack(name), _pack(item)] for name, item in value.items())]
    if _COLLECTIONS.get(kind.__name__) is kind:
        return [kind.__name__, *map(_pack, value)]
    if kind is int:
        return ["int", hex(value)]
    if kind is str:
        return ["str", value.encode(errors="surrogatepass")]
    if kind is bytearray:
        return ["bytearray", bytes(value)]
    if isinstance(value, _FLATTENED) and not isinstance(value, Enum):
        return _pack_subclass(value)
    return _pack_object(value)


def _pack_subclass(value: Any) -> list[Any]:
    """Pack a subclass of a built-in, such as an `OrderedDict`, which the serializer would turn into its base."""
    kind = type(value)
    base = next(base for base in _FLATTENED if isinstance(value, base))
    tree = ["subclass", kind.__module__, kind.__qualname__, _pack(base(value))]
    twin = _unpack(tree)
    if type(twin) is not kind or getattr(twin, "__dict__", None) != getattr(value, "__dict__", None):
        raise Unstorable(f"a {kind.__name__} cannot be rebuilt")
    return tree


def _pack_object(value: Any) -> list[Any]:
    """The serializer rebuilds the object. Fields that it might get wrong are stored beside it."""
    twin = serializer.loads(*serializer.dumps(value))
    if type(twin) is not type(value) or _withheld(twin) != _withheld(value):
        raise Unstorable(f"a {type(value).__name__} cannot be rebuilt")
    rebuilt = _fields(twin)
    doubtful = {
        name: part
        for name, part in _fields(value).items()
        if not (_is_plain(part) and name in rebuilt and repr(rebuilt[name]) == repr(part))
    }
    unset = unset_fields(value) if isinstance(value, BaseModel) else []
    return ["object", type(value).__name__, value, _pack(doubtful), *unset]


def _withheld(value: Any) -> Any:
    """What a model keeps out of its dumps. It may be secret, so it is not stored, and must come back by itself."""
    if not isinstance(value, BaseModel):
        return None
    excluded = [name for name, field in type(value).model_fields.items() if field.exclude]
    return value.__pydantic_private__, {name: part for name, part in vars(value).items() if name in excluded}


def _fields(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, datetime):  # The serializer keeps only the offset.
        return {"fold": value.fold} | ({"tzinfo": value.tzinfo} if isinstance(value.tzinfo, ZoneInfo) else {})
    if isinstance(value, BaseModel):
        kept = {name for name, field in type(value).model_fields.items() if not field.exclude}
        return (value.model_extra or {}) | {name: part for name, part in vars(value).items() if name in kept}
    return dict(enumerate(value)) if isinstance(value, tuple) else named_parts(value)


def _unpack(tree: Any) -> Any:
    if not isinstance(tree, list):
        return tree
    match tree:
        case ["dict", *pairs]:
            return {_unpack(name): _unpack(item) for name, item in pairs}
        case ["int", digits]:
            return int(digits, 16)
        case ["str", data]:
            return data.decode(errors="surrogatepass")
        case ["bytearray", data]:
            return bytearray(data)
        case ["subclass", module, name, content]:
            # A row must not run code, so the class has to be loaded already, and be of one of these kinds.
            kind: Any = reduce(getattr, name.split("."), sys.modules[module])
            if issubclass(kind, type(plain := _unpack(content))) and type(plain) in _FLATTENED:
                return kind(plain)
        case ["object", name, value, fields, *unset]:
            if type(value).__name__ == name:
                return _mended(value, _unpack(fields), unset)
        case [tag, *items]:
            return _COLLECTIONS[tag](map(_unpack, items))
    raise Unstorable(f"a {name} cannot be rebuilt")


def _mended(value: Any, changed: dict[Any, Any], unset: list[str]) -> Any:
    """What the serializer rebuilt, with the fields that were stored beside it."""
    value = with_parts(value, changed) if changed else value
    if isinstance(value, BaseModel):
        value.model_fields_set.difference_update(unset)
        # The serializer dumps by name and rebuilds by alias, so a field may have come back as an extra one too.
        extra = value.model_extra or {}
        for name in extra.keys() & vars(value).keys():
            if name in changed or extra[name] == vars(value)[name]:
                del extra[name]
    return value
