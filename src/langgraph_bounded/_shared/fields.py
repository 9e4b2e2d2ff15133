"""Reads and changes the fields of a value, be it a mapping, a Pydantic model or a dataclass."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from langgraph.types import Send
from pydantic import BaseModel

_MAPPINGS = (dict, Mapping)


def field_of(holder: Any, name: str, default: Any = None) -> Any:
    """The entry `name` of a mapping, or that attribute of anything else."""
    if holder is None:  # The usual holder of an optional part, which is slow to rule out as a `Mapping`.
        return default
    return holder.get(name, default) if isinstance(holder, _MAPPINGS) else getattr(holder, name, default)


def fields_of(state: object) -> Mapping[Any, Any]:
    """All the fields of a state or an update, by name. It is empty for a value that has none."""
    if isinstance(state, Mapping):
        return state
    if isinstance(state, BaseModel):
        return vars(state) | state.model_extra if state.model_extra else vars(state)
    if dataclasses.is_dataclass(state) and not isinstance(state, type):
        return {field.name: getattr(state, field.name, None) for field in dataclasses.fields(state)}
    return {}


def named_parts(value: Any) -> Mapping[Any, Any]:
    """The parts of `value` that `with_parts` can replace: its fields, or the payload of a `Send`."""
    if isinstance(value, dict):
        return value
    if isinstance(value, BaseModel):
        return vars(value)  # Stored digests are made of these, so a model's extra fields cannot be added.
    if isinstance(value, Send):
        return {"arg": value.arg}
    return fields_of(value) if dataclasses.is_dataclass(value) and not isinstance(value, Mapping) else {}


def unset_fields(model: BaseModel) -> list[str]:
    """The fields that were never given a value.

    LangGraph's serializer marks them as set. As an update, the model would then write their defaults over the state.
    """
    return sorted(vars(model).keys() - model.model_fields_set)


def with_parts(value: Any, changed: dict[Any, Any]) -> Any:
    """A shallow copy of `value`, with the parts in `changed` replaced. A sequence's parts go by index."""
    if isinstance(value, tuple):
        items = [changed.get(index, item) for index, item in enumerate(value)]
        return getattr(value, "_make", type(value))(items)
    if isinstance(value, BaseModel):
        return value.model_copy(update=changed)
    if isinstance(value, datetime):
        return value.replace(**changed)
    twin = copy.copy(value)
    for name, part in changed.items():
        if isinstance(twin, dict | list):
            twin[name] = part
        else:
            object.__setattr__(twin, name, part)  # It may be frozen, as a `Command` is.
    return twin
