"""`@cached`: a cache inside the node."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Generator
from datetime import timedelta
from typing import Any, TypeVar, cast

from langchain_core.runnables import Runnable
from langgraph.cache.base import BaseCache

from .._arguments import Scope, check_scope
from .._wraps import looking_like
from .evicting import EvictingCache
from .memo import Memo, Step
from .settings import field_names, ttl_seconds
from .shelf import Shelf, check_cache

F = TypeVar("F", bound=Callable[..., Any])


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
    interrupt and a result that a budget cut short are never stored.

    Args:
        field: What the result depends on: a parameter, else a field of the first argument.
        *fields: More of the same. Values count as in `cache_key`.
        ttl: How long a result lasts, in seconds or as a `timedelta`. `None` is until it is evicted.
        scope: Who shares results: everyone (`None` or `"global"`), one `"thread"`, or those for whom a
            function of the config returns the same tenant.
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
    audience = "global" if scope is None else scope
    check_scope(audience)
    _check_sharing(cache, name)

    def decorate(function: F) -> F:
        is_async = _is_async(function)
        label = name or _name_of(function)
        memo = Memo(
            function,
            names,
            shelf=Shelf(EvictingCache() if cache is None else cache, label, seconds),
            name=label,
            scope=audience,
            ttl=seconds,
            is_async=is_async,
            is_shared=cache is not None,
        )

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return _take(memo.steps(args, kwargs))

        async def async_wrapper(*args: Any, **kwargs: Any) -> Any:
            return await _atake(memo.steps(args, kwargs))

        shell = async_wrapper if is_async else wrapper
        shell.__name__ = _name_of(function)  # For a partial or an object, which have none to copy.
        return cast("F", looking_like(function, shell))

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


def _name_of(function: object) -> str:
    named = function.func if isinstance(function, functools.partial) else function
    return getattr(named, "__name__", type(named).__name__)


def _is_async(function: object) -> bool:
    """Also refuses what cannot be cached."""
    if isinstance(function, Runnable | staticmethod | classmethod) or not callable(function):
        raise TypeError(
            f"@cached takes a function, not a {type(function).__name__}. Put it above the def and "
            "under @tool or @staticmethod, or call the Runnable from a cached function."
        )
    if getattr(function, "_bounded_routing", None):
        raise TypeError(
            "A hit would replay the route and skip the budget. Put @cached under @bounded_command, or on "
            "the node before the router."
        )
    forms = (function, type(function).__call__)
    if any(inspect.isgeneratorfunction(form) or inspect.isasyncgenfunction(form) for form in forms):
        raise TypeError("@cached cannot store a generator. Return a list.")
    return any(map(inspect.iscoroutinefunction, forms))


def _take(steps: Generator[Step, Any, Any]) -> Any:
    advance: Callable[[], Step] = steps.__next__
    while True:
        try:
            step = advance()
        except StopIteration as end:
            return end.value
        try:
            advance = functools.partial(steps.send, step.take())
        except StopIteration:  # Thrown into a generator, it would become a RuntimeError.
            steps.close()
            raise
        except BaseException as error:
            advance = functools.partial(steps.throw, error)


async def _atake(steps: Generator[Step, Any, Any]) -> Any:
    advance: Callable[[], Step] = steps.__next__
    while True:
        try:
            step = advance()
        except StopIteration as end:
            return end.value
        try:
            advance = functools.partial(steps.send, await step.atake())
        except BaseException as error:
            advance = functools.partial(steps.throw, error)
