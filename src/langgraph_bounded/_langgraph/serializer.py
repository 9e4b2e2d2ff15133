"""LangGraph's serializer, told beforehand which of the user's classes some stored bytes need.

Left to itself it warns of each such class, and a later version will refuse them. It has no public way to ask which
classes the bytes name, so its msgpack extensions are read here.
"""

from __future__ import annotations

import dataclasses
import functools
import importlib
import ipaddress
import os
from collections import deque
from datetime import date, time, timedelta, tzinfo
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import TYPE_CHECKING, Any
from uuid import UUID

import ormsgpack
from langgraph.store.base import Item

if TYPE_CHECKING:
    from langgraph.checkpoint.serde.base import SerializerProtocol

# The serializer writes dataclasses, subclasses of these types, and classes that have one of these methods.
_VALUE_TYPES = (
    *(Enum, PurePath, UUID, Decimal, set, frozenset, deque, date, time, timedelta, tzinfo, Item),
    *(ipaddress.IPv4Address, ipaddress.IPv4Network, ipaddress.IPv6Address, ipaddress.IPv6Network),
)
_VALUE_METHODS = ("model_dump", "dict", "_asdict", "get_secret_value")


def dumps(value: Any) -> tuple[str, bytes]:
    return _serializer(frozenset()).dumps_typed(value)


def loads(kind: str, data: bytes) -> Any:
    """In strict mode, as in LangGraph, an object of the user's own class comes back as plain data."""
    names = _names_in(data) if kind == "msgpack" else set()
    allowed = [name for name in names if _is_value_class(*name)] if names and not _is_strict() else ()
    return _serializer(frozenset(allowed)).loads_typed((kind, data))


def _is_strict() -> bool:
    """Whether the user has asked for strict mode. LangGraph's own flag will one day be set by default."""
    return os.environ.get("LANGGRAPH_STRICT_MSGPACK", "").lower() in ("1", "true", "yes")


@functools.lru_cache(maxsize=256)
def _serializer(allowed: frozenset[tuple[str, str]]) -> SerializerProtocol:
    from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

    return JsonPlusSerializer(pickle_fallback=False, allowed_msgpack_modules=allowed or None)


def _names_in(data: bytes) -> set[tuple[str, str]]:
    """The module and name of each object. An object is an extension that holds a list which begins with these two."""
    names = set()

    def read(code: int, content: bytes) -> None:
        match ormsgpack.unpackb(content, ext_hook=read, option=ormsgpack.OPT_NON_STR_KEYS):
            case [str(module), str(name), *_]:
                names.add((module, name))

    ormsgpack.unpackb(data, ext_hook=read, option=ormsgpack.OPT_NON_STR_KEYS)
    return names


def _is_value_class(module: str, name: str) -> bool:
    """The serializer would call whatever is named, so a function or any other class is not allowed."""
    try:
        found = getattr(importlib.import_module(module), name)
    except Exception:  # The object then comes back as plain data, which the codec notices.
        return False
    return isinstance(found, type) and (
        issubclass(found, _VALUE_TYPES)
        or dataclasses.is_dataclass(found)
        or any(callable(getattr(found, method, None)) for method in _VALUE_METHODS)
    )
