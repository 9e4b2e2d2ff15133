"""Finds the updates in what a node returned, and keeps the library's own state keys out of keys and entries."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from langgraph.types import Command, Send
from pydantic import BaseModel

from .._langgraph.caching import returned_by_task
from .._shared.fields import fields_of, with_parts

LIBRARY_PREFIX = "bounded_"


def is_library_key(name: object) -> bool:
    """Whether `name` is one of the library's state keys."""
    return isinstance(name, str) and name.startswith(LIBRARY_PREFIX)


def is_copy(value: object, original: object) -> bool:
    """Whether `value` may be `original`, as it is or after `deepcopy`, `model_dump` or `asdict`."""
    try:
        return value is original or bool(_plain(value) == _plain(original))
    except Exception:  # Arrays cannot be compared this way. Taking it for a copy costs a miss at worst.
        return True


def _plain(value: Any) -> Any:
    if isinstance(value, BaseModel):
        return _plain(value.model_dump(warnings=False))
    if isinstance(value, list | tuple):
        return [_plain(part) for part in value]
    return {name: _plain(part) for name, part in fields_of(value).items()} or value


def without_library_keys(state: Any) -> Any:
    """`state` less the library's keys. A model or a dataclass cannot lose a field, and gets its default."""
    fields = fields_of(state)
    own = [name for name in fields if is_library_key(name)]
    if not own:
        return state
    if isinstance(state, Mapping):
        return {name: value for name, value in fields.items() if name not in own}
    return with_parts(state, {name: _default(state, name) for name in own})


def _default(state: Any, name: str) -> Any:
    is_model = isinstance(state, BaseModel)
    field = (type(state).model_fields if is_model else state.__dataclass_fields__).get(name)
    factory = getattr(field, "default_factory", None)
    return factory() if isinstance(factory, type) else None


def updates_in(result: Any) -> list[Mapping[Any, Any]]:
    """The state updates and `Send` payloads in what a node returned."""
    if not has_commands(result):
        return [fields_of(result)]
    if not isinstance(result, Command):
        return [update for part in result for update in updates_in(part)]
    update: Any = result.update
    targets = result.goto if isinstance(result.goto, list | tuple) else [result.goto]
    payloads = [fields_of(target.arg) for target in targets if isinstance(target, Send)]
    fields = dict(update) if _is_pairs(update) else fields_of(update)
    return [fields, *payloads, fields_of(returned_by_task(fields))]


def with_library_keys_of(state: object, result: Any) -> Any:
    """`result`, whose commands update none of the library's keys, and send their values in `state`, or `None`.

    A `Send` cannot just lose them, because a subgraph that is sent them knows from them that it shares the run.
    """

    def renewed(part: Any) -> Any:
        if type(part) in (list, tuple):
            return type(part)(map(renewed, part))
        if isinstance(part, Send):
            own = {name: fields_of(state).get(name) for name in fields_of(part.arg) if is_library_key(name)}
            return with_parts(part, {"arg": with_parts(part.arg, own)}) if own else part
        if isinstance(part, Command):
            update: Any = part.update
            if _is_pairs(update):
                update = [pair for pair in update if not is_library_key(pair[0])]
            return dataclasses.replace(part, update=without_library_keys(update), goto=renewed(part.goto))
        return without_library_keys(part)

    return renewed(result) if has_commands(result) else result


def has_commands(result: Any) -> bool:
    """Whether `result` is a `Command`, or a list with one."""
    return any(isinstance(part, Command) for part in (result if type(result) in (list, tuple) else [result]))


def _is_pairs(update: Any) -> bool:
    return isinstance(update, list | tuple) and all(
        isinstance(pair, tuple) and len(pair) == 2 and isinstance(pair[0], str) for pair in update
    )
