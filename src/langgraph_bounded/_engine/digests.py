"""Short digests of values, which are the same in every process, whatever the order of keys or the ids of calls.

The tally stores them, so a digest must stay the same for the values that it tells apart already.
"""

from __future__ import annotations

import dataclasses
import hashlib
import operator
import re
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from enum import Enum
from types import ModuleType
from typing import Any
from uuid import uuid4

from langchain_core.messages import LC_AUTO_PREFIX, AIMessage, BaseMessage
from pydantic import BaseModel

from .._shared.callables import is_named

# What a block may hold beside its media that differs between equal replies.
_NOT_CONTENT = ("id", "index", "extras", "cache_control")
_MEDIA_TYPES = ("image", "audio", "video", "file", "document", "media", "text-plain")

# A value whose text is longer than this is remembered, so that it is not read again while it stays the same object.
_LARGE = 20_000

Known = dict[int, tuple[Any, str]]
"""By `id`, values with their text. The value is kept so that its id is not used again."""


class Digest:
    """Digests one round's values.

    Args:
        known: The `large` values of the round before.
        mask: The text that does not count.
    """

    def __init__(self, known: Known, mask: re.Pattern[str] | None = None) -> None:
        self._known, self._mask = known, mask
        self._known_lists = {len(each[0]): each for each in known.values() if type(each[0]) is list}
        self._seen: Known = {}
        self.large: Known = {}
        self.has_trusted = False
        """Whether a known value was taken to be unchanged, though it may have been changed in place."""

    def of(self, values: list[Any]) -> str:
        """The digest of the values, in any order."""
        try:
            return _hash("\n".join(sorted(map(self._text, values))), 5)
        except Exception:  # What is nested too deeply, or raises as it is read, cannot be shown to repeat.
            return uuid4().hex[:10]

    def _text(self, value: Any) -> str:
        if value is None or isinstance(value, int | float):
            return repr(value)
        if isinstance(value, str) and len(value) < _LARGE:
            return repr(self._mask.sub("", value) if self._mask else value)
        if found := self._seen.get(key := id(value)):
            return found[1]
        if self._known and (found := self._known.get(key) or self._original_of(value)):
            self.large[key], self.has_trusted = (value, found[1]), True
            return found[1]
        self._seen[key] = value, "..."  # It may contain itself.
        # A large value may have a large part that outlasts it, as a state does. Both are remembered.
        if len(text := self._text_of_parts(value)) > _LARGE:
            self.large[key] = value, (text := _hash(text, 16))
        self._seen[key] = value, text
        return text

    def _original_of(self, value: Any) -> tuple[Any, str] | None:
        """The known list that has the same objects as `value`. A reducer or Pydantic copies one in each round."""
        found = self._known_lists.get(len(value)) if type(value) is list else None
        return found if found and all(map(operator.is_, value, found[0])) else None

    def _text_of_parts(self, value: Any) -> str:
        if isinstance(value, list | tuple | deque):
            return f"[{','.join(map(self._text, value))}]"
        if isinstance(value, dict | Mapping):
            pairs = [
                f"{repr(key) if type(key) is str else self._text(key)}:{self._text(part)}"
                for key, part in list(value.items())
                if key != "id" or not _has_new_id(value)
            ]
            return f"{{{','.join(sorted(pairs))}}}"
        if isinstance(value, str):
            return repr(self._mask.sub("", value) if self._mask else value)
        if isinstance(value, set | frozenset):
            return f"{{{','.join(sorted(map(self._text, value)))}}}"
        if isinstance(value, BaseMessage):
            calls = value.tool_calls if isinstance(value, AIMessage) else ()
            return self._text([value.type, value.text, calls, *_media_of(value)])
        if isinstance(value, BaseModel):
            return self._text(dict(iter(value)) | (value.__pydantic_private__ or {}))
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            declared = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
            return self._text(declared | getattr(value, "__dict__", {}))
        text = repr(value)
        if hasattr(type(value), "__array__"):
            # The text of a large array, tensor or table leaves out its middle, and that of any array rounds.
            is_exact = not getattr(value, "ndim", 0) or ("..." not in text and not _is_rounded(value, text))
            return (
                text if is_exact else text + repr((value if hasattr(value, "tolist") else value.__array__()).tolist())
            )
        if not (fields := _fields_of(value)):
            return text
        # The default text is an address, which stays the same when the object changes, and differs for an equal one.
        return (type(value).__qualname__ if _has_default_text(value) else text) + self._text(fields)


def _hash(text: str, size: int) -> str:
    return hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=size).hexdigest()


def _has_default_text(value: object) -> bool:
    return type(value).__repr__ is object.__repr__


def _fields_of(value: Any) -> Any:
    """The attributes of a plain object. The slots of Python's own classes do not count, since they may be caches."""
    if isinstance(value, type | ModuleType | Enum) or is_named(value, "Logger"):
        return None
    fields = dict(getattr(value, "__dict__", ()))
    for kind in type(value).__mro__:
        if kind.__module__.partition(".")[0] in sys.stdlib_module_names:
            continue
        slots = {name: slot for name, slot in vars(kind).items() if type(slot).__name__ == "member_descriptor"}
        fields |= {name: getattr(value, name, None) for name in slots}
    return fields


def _has_new_id(part: Mapping[Any, Any]) -> bool:
    """Whether `part` is a tool call, or a content block whose id LangChain made up."""
    return part.get("type") == "tool_call" or ("type" in part and str(part["id"]).startswith(LC_AUTO_PREFIX))


def _media_of(message: BaseMessage) -> Iterator[Mapping[str, Any]]:
    for block in () if isinstance(message.content, str) else message.content:
        if isinstance(block, dict) and any(kind in str(block.get("type", [*block])) for kind in _MEDIA_TYPES):
            yield {name: value for name, value in block.items() if name not in _NOT_CONTENT}


def _is_rounded(array: Any, text: str) -> bool:
    """Whether `text` may show one of the array's numbers inexactly."""
    if is_named(array, "ndarray") and array.dtype.kind == "f":
        shown = set(map(float, re.findall(r"\d+\.\d*(?:e[-+]\d+)?|inf", text)))
        return any(number == number and abs(float(str(number))) not in shown for number in array.__array__().flat)
    # Otherwise the sign is a number with as many decimals as there is room for: 4 for a tensor, 6 or 8 for others.
    return bool(re.search(r"\.\d{8}" if is_named(array, "ndarray") else r"\.\d{4}", text))
