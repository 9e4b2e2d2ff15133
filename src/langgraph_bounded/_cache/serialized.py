"""A result as bytes, for a cache outside this process, but only if it will come back the same."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from langchain_core.load import Serializable
from langgraph.checkpoint.serde.base import SerializerProtocol
from pydantic import BaseModel

from .._replay import named_parts, unset_fields, with_parts
from .keys import make_key

Path = tuple[int | str, ...]


class AlteredBySerializer(Exception):
    """The result would come back as something else, such as a dict in place of a local class."""


def dump(result: object, serde: SerializerProtocol) -> list[Any]:
    expected = _digest(result)  # First, because it refuses cycles and deep nesting.
    dumped = [*serde.dumps_typed(result), list(_losses(result, []))]
    if _digest(load(dumped, serde)) != expected:
        raise AlteredBySerializer
    return dumped


def load(dumped: list[Any], serde: SerializerProtocol) -> Any:
    encoding, data, losses = dumped
    result = serde.loads_typed((encoding, data))
    return _repaired(result, (), {tuple(path): unset for path, unset in losses}) if losses else result


def _digest(result: object) -> str:
    return make_key(None, [("result", result)]).digest


def _parts(value: Any) -> list[tuple[int | str, Any, Any]]:
    """Each part's step in a path, its index, key or attribute name, and the part."""
    named = enumerate(value) if isinstance(value, list | tuple) else named_parts(value).items()
    return [(name if type(name) is str else index, name, part) for index, (name, part) in enumerate(named)]


def _losses(value: Any, path: list[int | str]) -> Iterator[list[Any]]:
    """What LangGraph's serializer forgets, and where.

    A tuple becomes a list, though a tool's `(content, artifact)` must be a tuple. A model's unset fields become set.
    """
    if type(value) is tuple:
        yield [path, []]
    elif isinstance(value, BaseModel) and not isinstance(value, Serializable):
        yield [path, unset_fields(value)]
    for step, _, part in _parts(value):
        if not isinstance(part, str | int | float | None):
            yield from _losses(part, [*path, step])


def _repaired(value: Any, path: Path, losses: dict[Path, list[str]]) -> Any:
    changed = {
        name: repaired
        for step, name, part in _parts(value)
        if (repaired := _repaired(part, (*path, step), losses)) is not part
    }
    value = with_parts(value, changed) if changed else value
    if path in losses and isinstance(value, BaseModel):
        value.model_fields_set.difference_update(losses[path])
    return tuple(value) if path in losses and type(value) is list else value
