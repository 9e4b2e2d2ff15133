"""`@cached`: a cache inside a node or a tool."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, TypeVar, cast

from langchain_core.runnables import Runnable
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.cache.base import BaseCache

from .._shared.arguments import MISSING, Arguments, Parameters, Scope, check_scope, scope_of
from .._shared.callables import is_async, is_generator, looking_like, name_of
from .._shared.fields import fields_of
from .call import SCALARS, CachedCall
from .callers import Callers, Seen, seen_in_arguments, seen_in_config
from .evicting import EvictingCache
from .lookups import joining
from .policy import field_names, ttl_seconds
from .state import without_library_keys
from .storage import Storage, check_cache

F = TypeVar("F", bound=Callable[..., Any])

_FIX = 'Say who shares results with scope="global", scope="thread" or a function from the config to a tenant.'


def cached(
    field: str,
    *fields: str,
    ttl: float | timedelta | None = None,
    scope: Scope | None = None,
    cache: BaseCache[Any] | None = None,
    name: str | None = None,
) -> Callable[[F], F]:
    """Cache the result of a node or a tool function, sync or async, inside the node.

    The router after the node still runs. A hit is a copy, costs no tokens, and its messages have fresh
    ids. Concurrent misses in one process compute once. An error, an interrupt, the answer to an
    interrupt, an unfinished or cut-off reply and a result that a budget cut short are never stored.

    Args:
        field: What the result depends on: a parameter, else a field of the first argument.
        *fields: More of the same. Values count as in `cache_key`.
        ttl: How long a result lasts, in seconds or as a `timedelta`. `None` is until it is evicted.
        scope: Who shares results. By default, callers that are alike in the function's other parameters, the
            run's `context` and their values under `configurable`. If one of those cannot be keyed, the call is not
            cached, and a warning is logged once. Or everyone (`"global"`), one `"thread"`, or those for whom a
            function of the config returns the same tenant. Only the fields count then.
        cache: Any LangGraph `BaseCache`. By default, each decoration has an `EvictingCache` of its own.
        name: Needed with `cache`. Functions share results if they have the same cache, name and fields.

    Example:
        ```python
        @cached("question", ttl=300)
        def retrieve(state: State):
            return {"documents": retriever.invoke(state["question"])}
        ```
    """
    names = field_names((field, *fields), "@cached")
    seconds = ttl_seconds(ttl)
    if scope is not None:
        check_scope(scope)
    _check_sharing(cache, name)

    def decorate(function: F) -> F:
        _check_function(function)
        label = name or name_of(function)
        reader = _CallReader(function, label, names, scope, is_shared=cache is not None)
        storage = Storage(EvictingCache() if cache is None else cache, label, seconds)
        return cast("F", looking_like(function, _wrapper(function, reader, storage)))

    return decorate


def _check_sharing(cache: object, name: object) -> None:
    if name is not None and not isinstance(name, str):
        raise TypeError(f"name must be a str, not {type(name).__name__}")
    if name is not None and not name.strip():
        raise ValueError("name must not be empty")
    if cache is not None:
        check_cache(cache)
        if name is None:
            raise ValueError('A shared cache needs a name to keep functions apart: @cached(..., name="search")')


def _check_function(function: object) -> None:
    if isinstance(function, Runnable | staticmethod | classmethod) or not callable(function):
        raise TypeError(
            f"@cached takes a function, not a {type(function).__name__}. Put it above the def and "
            "under @tool or @staticmethod, or call the Runnable from a cached function."
        )
    if getattr(getattr(function, "_bounded_roles", None), "routing", None):
        raise TypeError(
            "A hit would replay the route and skip the budget. Put @cached under @bounded_command, or on "
            "the node before the router."
        )
    if is_generator(function):
        raise TypeError("@cached cannot store a generator. Return a list.")


def _wrapper(function: Callable[..., Any], reader: _CallReader, storage: Storage) -> Callable[..., Any]:
    """`function` behind its cache. The two forms are the same but for their awaits."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if (call := reader.read(args, kwargs)) is None:
            return function(*args, **kwargs)
        while True:
            # A sync caller never waits for an async one, whose event loop it might be blocking.
            with joining((storage.identity, call.key.digest, "sync")) as (lookup, is_leader):
                if is_leader:
                    lookup.entry = storage.get(call.key.digest)
                elif not lookup.succeeded.result():
                    continue  # The leader raised. One of those who waited leads next.
                if (result := storage.hit(call, lookup.entry)) is MISSING:
                    with call.watch.attempt():
                        result = function(*args, **kwargs)
                    if entry := storage.entry_for(call, result):
                        lookup.entry = entry
                        storage.set(call.key.digest, entry)
                return result

    async def async_wrapper(*args: Any, **kwargs: Any) -> Any:
        if (call := reader.read(args, kwargs)) is None:
            return await function(*args, **kwargs)
        while True:
            with joining((storage.identity, call.key.digest, "async")) as (lookup, is_leader):
                if is_leader:
                    lookup.entry = await storage.aget(call.key.digest)
                elif not await asyncio.wrap_future(lookup.succeeded):
                    continue
                if (result := storage.hit(call, lookup.entry)) is MISSING:
                    with call.watch.attempt():
                        result = await function(*args, **kwargs)
                    if entry := storage.entry_for(call, result):
                        lookup.entry = entry
                        await storage.aset(call.key.digest, entry)
                return result

    return async_wrapper if is_async(function) else wrapper


class _CallReader:
    """Reads, from a call of one decorated function, what its result depends on and who may share it."""

    def __init__(
        self, function: Callable[..., Any], name: str, fields: tuple[str, ...], scope: Scope | None, *, is_shared: bool
    ) -> None:
        self._parameters = Parameters(function)
        for field in fields:
            self._parameters.check(field, "@cached")
        self._name, self._fields, self._scope, self._is_shared = name, fields, scope, is_shared
        self._callers = Callers(name, _FIX)
        defaults = {name: each.default for name, each in inspect.signature(function).parameters.items()}
        self._default_objects = {name: value for name, value in defaults.items() if not isinstance(value, SCALARS)}
        """What came with the function, as a default or in a `partial`, such as a client. Every caller has the same."""

    def read(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> CachedCall | None:
        """The call, or `None` if it cannot be told from another caller's."""
        parameters = self._parameters
        arguments = parameters.bind(args, kwargs)
        first = arguments.first
        # LangGraph gives a node its state by position. A tool gets its arguments by keyword, or one text.
        may_be_state = parameters.first not in kwargs and (isinstance(first, dict) or bool(fields_of(first)))
        values = {name: arguments.require(name) for name in self._fields}
        for name in values:
            if name in parameters.injected or (name == "state" and name not in kwargs):
                values[name] = without_library_keys(values[name])
        if self._scope is not None:
            audience = scope_of(self._scope, arguments)
        elif digest := self._callers.digest(self._seen(arguments)):
            audience = f"alike:{digest}"
        else:
            return None
        return CachedCall(
            self._name,
            values,
            state=None if parameters.first in self._fields else first,
            context=[audience],
            is_node=may_be_state and "langgraph_node" in arguments.config().get("metadata", ()),
            arguments=arguments,
            instance=None if self._is_shared else arguments.instance,
        )

    def _seen(self, arguments: Arguments) -> Iterator[Seen]:
        """All that the function can see, but for its state and the fields."""
        parameters, given = self._parameters, arguments.values
        config = var_child_runnable_config.get() or {}
        yield from seen_in_config(config)
        if parameters.receiver and self._is_shared:
            yield parameters.receiver, arguments.instance
        left_out = {*self._fields, *parameters.call_id_names}
        # If a field is read from the first argument, that is the state, unless it came by keyword as a tool's does.
        is_by_keyword = parameters.first in arguments.kwargs and parameters.first != "state"
        if not (given.keys() >= set(self._fields) or is_by_keyword):
            left_out.add(parameters.first or "")
        # In a shared cache, another function of this name may have come with other objects.
        if not self._is_shared:
            left_out.update(name for name, default in self._default_objects.items() if given.get(name) is default)
        yield from seen_in_arguments(arguments, left_out, config)
