"""Who is calling: all that a function can see beside its state. By default, only callers alike in it share results."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from langchain_core.runnables.config import CONFIG_KEYS
from langgraph.runtime import Runtime
from langgraph.store.base import BaseStore

from .._langgraph.caching import is_bookkeeping, runtime_in
from .._shared.arguments import Arguments
from .._shared.callables import is_named
from .._shared.fields import field_of, fields_of, with_parts
from .._shared.log import log_event, printable
from .keys import Unkeyable, make_key

Seen = tuple[str, Any]
"""A value, after the name by which a warning refers to it."""

_INJECTED_BY_NAME = frozenset({"writer", "previous", "error", "callbacks", "run_manager"})


def seen_in_config(config: Mapping[str, Any]) -> Iterator[Seen]:
    """The run's context, and what the caller put under `configurable`."""
    # LangChain moves a key that it does not know to `configurable`, but a config that is passed by hand still has it.
    loose = {name: value for name, value in config.items() if name not in CONFIG_KEYS}
    yield "config", None  # Marks where one config ends and the next begins.
    yield from _seen_in_mapping("configurable", {**(config.get("configurable") or {}), **loose})
    yield from _seen_in_runtime(runtime_in(config))


def seen_in_arguments(arguments: Arguments, left_out: set[str], config: Mapping[str, Any]) -> Iterator[Seen]:
    """The arguments, of which those that LangGraph injected count only by their context and `configurable`.

    A config, a runtime or a store may have been made by hand, and so differ from that of the run in `config`.
    `InjectedToolArg` only hides a parameter from the model: its value is the caller's.
    """
    own, states = arguments.own(), arguments.injected_states()
    for name in sorted(arguments.values.keys() - left_out):
        value = arguments.values[name]
        is_config = isinstance(value, Mapping) and isinstance(value.get("configurable"), Mapping)
        if isinstance(value, Runtime) or is_named(value, "ToolRuntime"):
            yield from _seen_in_runtime(value)
            yield from seen_in_config(getattr(value, "config", None) or {})
        elif is_config and (name not in own or runtime_in(value)):
            yield from seen_in_config(value)
        elif isinstance(value, BaseStore) and value is getattr(runtime_in(config), "store", None):
            continue
        elif name in own or not (name in states or name in _INJECTED_BY_NAME - arguments.parameters.hidden_from_model):
            yield name, value


def _seen_in_runtime(runtime: object) -> Iterator[Seen]:
    context = getattr(runtime, "context", None)
    if type(context) is dict:  # The server makes it a copy of `configurable`, if the client sends none.
        yield from _seen_in_mapping("context", context)
    elif context is not None:
        ids = {name: None for name in fields_of(context) if is_bookkeeping(name)}
        yield "context", with_parts(context, ids) if ids and not isinstance(context, Mapping) else context


def _seen_in_mapping(label: str, values: Mapping[Any, Any]) -> Iterator[Seen]:
    for name in sorted((name for name in values if not is_bookkeeping(name)), key=repr):
        value = values[name]
        if name == "langgraph_auth_user" and (identity := field_of(value, "identity")) is not None:
            value = identity, _unordered(field_of(value, "permissions"))
        yield f"{label}[{name!r}]", _unordered(value) if name == "langgraph_auth_permissions" else value


def _unordered(permissions: Any) -> Any:
    return sorted(permissions, key=repr) if isinstance(permissions, list | tuple) else permissions


class Callers:
    """Tells the callers of one function apart.

    Args:
        name: Labels the warning about a value that cannot be keyed, which is logged once.
        fix: What that warning tells the user to do.
    """

    def __init__(self, name: str, fix: str) -> None:
        self._name = name
        self._fix = fix
        self._warned: dict[str, object] = {}

    def digest(self, seen: Iterable[Seen]) -> str | None:
        """A digest of `seen`, or `None` if it cannot be keyed and so the call must not use the cache."""
        try:
            return make_key("caller", seen).digest
        except Unkeyable as error:
            mark = object()
            if self._warned.setdefault(error.field, mark) is mark:  # Atomic, so concurrent calls warn once.
                message = f"Not cached: {error.field} may differ between callers, and {error.problem}. {self._fix}"
                fields = {"name": self._name, "action": "key", "error": "UsageError"}
                log_event(logging.WARNING, "cache_error", printable(message), **fields)
            return None
