"""Reads a state or an update, be it a mapping, a Pydantic model or a dataclass."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

from langgraph.types import Command
from pydantic import BaseModel

OWN_PREFIX = "bounded_"


def is_own(name: object) -> bool:
    """Whether `name` is one of the library's state keys."""
    return isinstance(name, str) and name.startswith(OWN_PREFIX)


def fields_of(state: object) -> Mapping[Any, Any]:
    """The fields of `state` by name. Empty for a value that has none."""
    if isinstance(state, Mapping):
        return state
    if isinstance(state, BaseModel):
        return vars(state) | (state.model_extra or {})
    if dataclasses.is_dataclass(state) and not isinstance(state, type):
        return {field.name: getattr(state, field.name, None) for field in dataclasses.fields(state)}
    return {}


def without_own_keys(state: Any) -> Any:
    """`state` less the library's keys. A model or a dataclass cannot lose a field, and gets `None`."""
    own = [name for name in fields_of(state) if is_own(name)]
    if not own:
        return state
    twin = copy.copy(state) if isinstance(state, dict) or not isinstance(state, Mapping) else dict(state)
    for name in own:
        if isinstance(twin, dict):
            del twin[name]
        elif isinstance(twin, BaseModel):
            (vars(twin) if name in vars(twin) else twin.model_extra or {})[name] = None
            twin.model_fields_set.discard(name)
        else:
            object.__setattr__(twin, name, None)  # It may be frozen.
    return twin


def updates_in(result: Any) -> list[Mapping[Any, Any]]:
    """The state updates in what a node returned."""
    if _is_commands(result):
        return [update for part in result for update in updates_in(part)]
    if not isinstance(result, Command):
        return [fields_of(result)]
    update: Any = result.update
    return [dict(update) if _is_pairs(update) else fields_of(update)]


def without_own_updates(result: Any) -> Any:
    """What a node returned, less any update to the library's keys."""
    if _is_commands(result):
        return type(result)(map(without_own_updates, result))
    if not isinstance(result, Command):
        return without_own_keys(result)
    update: Any = result.update
    if _is_pairs(update):
        return dataclasses.replace(result, update=[pair for pair in update if not is_own(pair[0])])
    return dataclasses.replace(result, update=without_own_keys(update))


def _is_commands(result: Any) -> bool:
    return type(result) in (list, tuple) and any(isinstance(part, Command) for part in result)


def _is_pairs(update: Any) -> bool:
    return isinstance(update, list | tuple) and all(
        isinstance(pair, tuple) and len(pair) == 2 and isinstance(pair[0], str) for pair in update
    )
