"""From named values to a key."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from langchain_core.messages import BaseMessage

from .._errors import UsageError
from .encoder import Encoder, Unencodable, digest
from .state import fields_of

_FORMAT = 1


class Key(NamedTuple):
    """A digest and what it leaves out. Under equal digests, a position holds the same call or message."""

    digest: str
    call_ids: list[str]
    messages: list[BaseMessage]


def make_key(context: object, values: Iterable[tuple[str, Any]], *, list_messages: bool = False) -> Key:
    """The key of `values` within `context`. Each value comes with its name, or `""` for a whole input."""
    encoder = Encoder(list_messages=list_messages)
    items = [_FORMAT, encoder.item(context)]
    for name, value in values:
        try:
            items += name, encoder.item(value)
        except Unencodable as problem:
            raise UsageError(
                f"Cannot make a cache key from {_culprit(name, value)}: {problem}. Name only fields that "
                "hold data, or keep an id for this value in a field of its own."
            ) from None
    return Key(digest(items), list(encoder.call_numbers), encoder.messages or [])


def _culprit(name: str, value: object) -> str:
    if name:
        return repr(name)
    for field, part in fields_of(value).items():
        try:
            Encoder().item(part, depth=1)
        except Unencodable:
            return repr(field)
    return "the input"
