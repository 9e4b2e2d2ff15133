"""Digests of the arguments that must be equal on a repeat. Their encoding is part of the stored format."""

from __future__ import annotations

import dataclasses
import hashlib
import numbers
from collections import deque
from collections.abc import Mapping, Set
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any
from uuid import UUID

from langchain_core.messages import BaseMessage
from pydantic import BaseModel

from .._errors import UsageError
from .._shared.arguments import MISSING, Arguments
from .._shared.fields import named_parts
from ..ledgers._record import Record
from .guard import Guard
from .schema import JsonSchema

OTHER_KEYWORDS = "**kwargs"


def _compared(guard: Guard, arguments: Arguments) -> dict[str, Any]:
    """The values of a call that are compared, by name."""
    parameters, given = guard.parameters, arguments.values
    if guard.options.compare is not None:
        values = {
            name: given.get(name) if parameters.takes(name) else arguments.require(name)
            for name in guard.options.compare
        }
    else:
        values = arguments.own()
        # An unset `store` or `config` may be the user's own, and then differs from one that is set.
        unhinted = (name for name in parameters.names if name not in parameters.always_injected)
        values |= {name: None for name in unhinted if arguments.get(name) is None}
        if parameters.takes_any_keyword:
            declared = (*parameters.names, *guard.key.names)
            others = {name: values.pop(name) for name in list(values) if name not in declared}
            omitted = dict.fromkeys(set(declared) - set(given) - parameters.injected)
            values = omitted | values | {OTHER_KEYWORDS: others}
    # The key's own parts are equal already, in the looser way that keys are.
    return {name: values[name] for name in values if name not in guard.key.names}


class Comparison:
    """What one call must have in common with the first call for its key.

    `digests` are of the arguments as they were given. A tool with a JSON schema also has `with_defaults`, of the
    arguments as the receiver takes them. Early records of format 1 lack those.
    """

    def __init__(self, guard: Guard, arguments: Arguments, schema: JsonSchema | None, salt: str) -> None:
        self._schema, self._salt = schema, salt
        values = _compared(guard, arguments)
        self.digests = {name: self._digest(name, value) for name, value in values.items()}
        self._given: dict[str, Any] = {}
        self.with_defaults: dict[str, str] = {}
        if schema:
            self._given = {name: arguments.values.get(name, MISSING) for name in values if name in schema.properties}
            for name, value in self._given.items():
                self.with_defaults[name] = self._digest(name, schema.with_defaults(name, value))

    def differing(self, first: Record) -> list[str]:
        """The names that differ. Only what both calls compared counts, so records outlive a change to the function."""
        return [name for name in self.digests if name in first.compared and not self._is_same(name, first)]

    def _is_same(self, name: str, first: Record) -> bool:
        if name in self.with_defaults and name in first.with_defaults:
            return self.with_defaults[name] == first.with_defaults[name]
        if self.digests[name] == first.compared[name]:
            return True
        spellings = self._schema.spellings(name, self._given[name]) if self._schema and name in self._given else ()
        return any(self._digest(name, spelling) == first.compared[name] for spelling in spellings)

    def _digest(self, name: str, value: Any) -> str:
        try:
            text = _canonical(None if value is MISSING else value)
        except (TypeError, RecursionError) as error:
            reason = error if isinstance(error, TypeError) else "it contains itself"
            raise UsageError(
                f"The argument {name!r} cannot be compared between calls: {reason}. "
                "Pass compare= with the names of the arguments that define the write."
            ) from None
        return hashlib.sha256(f"{self._salt}{text}".encode(errors="surrogatepass")).hexdigest()[:32]


def _canonical(value: Any) -> str:
    """A text that is equal for values that mean the same, also after a trip through JSON or a checkpoint."""
    if isinstance(value, Enum):
        return _canonical(value.value)
    if isinstance(value, str):
        return f"s{len(value)}:{value}"
    if value is None or isinstance(value, bool):
        return f"{value};"
    if isinstance(value, Decimal | numbers.Real):
        return f"n{_number(value)};"
    if isinstance(value, Mapping):
        return f"{{{''.join(sorted(_canonical(k) + _canonical(v) for k, v in value.items()))}}}"
    if isinstance(value, list | tuple | deque | range):
        return f"[{''.join(map(_canonical, value))}]"
    if isinstance(value, Set):
        return f"<{''.join(sorted(map(_canonical, value)))}>"
    if isinstance(value, bytes | bytearray | memoryview):
        return f"b{value.hex()};"
    return _canonical(_simpler(value))


def _simpler(value: Any) -> Any:
    from pydantic import AnyUrl  # It is slow to import.

    if isinstance(value, BaseMessage):
        calls = [(call["name"], call["args"]) for call in getattr(value, "tool_calls", ())]
        return value.type, value.name, value.content, calls
    if isinstance(value, BaseModel):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return named_parts(value)
    if isinstance(value, datetime) and value.utcoffset() is not None:
        return value.astimezone(UTC).isoformat()
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, timedelta):
        return value.days, value.seconds, value.microseconds
    if isinstance(value, UUID | PurePath | AnyUrl | complex) or type(value).__module__ == "ipaddress":
        return str(value)
    for method in ("get_secret_value", "tolist", "dict"):  # These belong to secrets, NumPy and Pydantic 1.
        if callable(getattr(type(value), method, None)):
            return getattr(value, method)()
    raise TypeError(f"it is or holds a {type(value).__name__}")


def _number(value: Any) -> str:
    """The exact ratio. A float counts as the decimal that it prints as, so 19.99 is Decimal("19.99")."""
    if type(value) is not float and isinstance(value, numbers.Rational):
        return f"{int(value.numerator):x}/{int(value.denominator):x}"
    if not isinstance(value, Decimal):
        value = float(value)
        if value.is_integer():
            return f"{int(value):x}/1"
        value = Decimal(repr(value))
    if not value.is_finite() or (value and abs(value.adjusted()) > 1000):
        return str(value)
    return "{:x}/{:x}".format(*value.as_integer_ratio())
