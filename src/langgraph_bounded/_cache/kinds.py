"""Says, for each class, which parts of its instances count in a cache key."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable
from datetime import datetime, time, tzinfo
from types import MemberDescriptorType
from typing import Any, NamedTuple
from uuid import uuid4
from weakref import WeakKeyDictionary, ref

Parts = Callable[[Any], Iterable[Any]]


class Kind(NamedTuple):
    """How to take apart the instances of one class."""

    name: str
    parts: Parts | None
    """The content, in order. `None` for a class that cannot be part of a key."""
    slots: tuple[str, ...]
    derived: frozenset[str]
    """Attributes that do not count because they are computed on first use, such as a `cached_property`."""

    def attributes(self, value: object) -> dict[str, Any]:
        found = {name: getattr(value, name) for name in self.slots if hasattr(value, name)}
        found.update(getattr(value, "__dict__", ()))
        for name in self.derived:
            found.pop(name, None)
        return found


def _zone(zone: tzinfo | None) -> tuple[Any, ...]:
    if zone is None:
        return ()
    if (offset := zone.utcoffset(None)) is None:  # A zone with daylight saving time counts by its name.
        has_repr = type(zone).__repr__ is not object.__repr__
        return type(zone), repr(zone) if has_repr else None
    # Pydantic, zoneinfo and datetime each have a class and a default name for one fixed offset.
    name = zone.tzname(None) or ""
    return offset, "" if name.startswith(("UTC", "+", "-")) else name


def _moment(value: datetime | time) -> tuple[Any, ...]:
    return value.isoformat(), value.fold, *_zone(value.tzinfo)


def _array(value: Any) -> tuple[Any, ...]:
    array = value.__array__()
    # The bytes of an object array are addresses.
    content = array.tolist() if array.dtype.hasobject else array.tobytes(order="C")
    return repr(array.dtype), dict(array.dtype.metadata or ()), array.shape, content


def _text(value: object) -> tuple[str]:
    return (str(value),)


def _attributes_only(_value: object) -> tuple[()]:
    return ()


# By package and name, so that none of them has to be imported. A subclass is taken apart like its nearest
# base here, and its own attributes count too. Built-in methods are called unbound, past any override.
_PARTS: dict[str, Parts] = {
    "builtins.bytearray": lambda value: (memoryview(value).tobytes(),),
    "builtins.bytes": lambda value: (memoryview(value).tobytes(),),
    "builtins.complex": lambda value: (value.real, value.imag),
    "builtins.dict": lambda value: (dict(dict.items(value)),),
    "builtins.float": lambda value: (float.__float__(value),),
    "builtins.frozenset": lambda value: (frozenset(value),),
    "builtins.int": lambda value: (int.__int__(value),),
    "builtins.list": list.__iter__,
    "builtins.mappingproxy": lambda value: (dict(value),),
    "builtins.memoryview": lambda value: (value.format, value.shape, value.tobytes()),
    "builtins.range": lambda value: (value.start, value.stop, value.step),
    "builtins.set": lambda value: (set(value),),
    "builtins.str": lambda value: (str.__str__(value),),
    "builtins.tuple": tuple.__iter__,
    "collections.Mapping": lambda value: (dict(value),),
    "collections.OrderedDict": lambda value: value.items(),  # Its own equality counts the order.
    "collections.UserList": _attributes_only,
    "collections.UserString": _attributes_only,
    "collections.deque": lambda value: (value.maxlen, *value),
    "datetime.date": lambda value: (value.isoformat(),),
    "datetime.datetime": _moment,
    "datetime.time": _moment,
    "datetime.timedelta": _text,
    "datetime.timezone": _zone,
    "decimal.Decimal": lambda value: value.as_tuple(),
    "fractions.Fraction": _attributes_only,
    "ipaddress._IPAddressBase": _text,
    "langgraph.Item": _attributes_only,
    "langgraph.Send": _attributes_only,
    "numpy.generic": _array,
    "numpy.ndarray": _array,
    "pathlib.PurePath": _text,
    "pydantic.BaseModel": lambda value: (
        getattr(value, "__pydantic_extra__", None) or None,
        getattr(value, "__pydantic_private__", None),
    ),
    "pydantic._BaseMultiHostUrl": _attributes_only,
    "pydantic._BaseUrl": _attributes_only,
    "pydantic._SecretBase": _attributes_only,
    "pydantic_core.MultiHostUrl": _text,
    "pydantic_core.Url": _text,
    "re.Pattern": lambda value: (value.pattern, value.flags),
    "types.SimpleNamespace": _attributes_only,
    "uuid.UUID": lambda value: (value.bytes,),
    "zoneinfo.ZoneInfo": _zone,
}

# The slots of these packages' classes hold caches and bookkeeping, so only what `_PARTS` reads counts.
_PACKAGES_WITH_DERIVED_SLOTS = {"pathlib", "uuid", "pydantic"}

_kinds: WeakKeyDictionary[type, Kind] = WeakKeyDictionary()
_first_with_name: dict[str, ref[type]] = {}


def kind_of(cls: type) -> Kind:
    return _kinds.get(cls) or _kinds.setdefault(cls, _describe(cls))


def _describe(cls: type) -> Kind:
    members = [(base, *member) for base in cls.__mro__ for member in vars(base).items()]
    slots = {
        attribute
        for base, attribute, member in members
        if isinstance(member, MemberDescriptorType)
        and "__slots__" in vars(base)
        and _package(base) not in _PACKAGES_WITH_DERIVED_SLOTS
    }
    derived = {attribute for _, attribute, member in members if isinstance(member, functools.cached_property)}
    return Kind(_claim_name(cls), _parts(cls), tuple(slots), frozenset({*derived, "__orig_class__"}))


def _parts(cls: type) -> Parts | None:
    for base in cls.__mro__:
        if parts := _PARTS.get(f"{_package(base)}.{base.__qualname__}"):
            return parts
    return _attributes_only if dataclasses.is_dataclass(cls) or hasattr(cls, "__attrs_attrs__") else None


def _package(cls: type) -> str:
    return str(cls.__module__).partition(".")[0]


def _claim_name(cls: type) -> str:
    """The full name of `cls`, which is the same in other processes. A second class of that name gets a unique one."""
    module = "__main__" if cls.__module__ == "__mp_main__" else cls.__module__
    name = f"{module}:{cls.__qualname__}"
    return name if _first_with_name.setdefault(name, ref(cls))() is cls else f"{name}:{uuid4().hex}"
