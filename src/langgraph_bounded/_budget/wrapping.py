"""Put one piece of logic around a function, an async function or a Runnable, and keep what it looks like."""

from __future__ import annotations

import functools
import inspect
import typing
from collections.abc import Awaitable, Callable
from typing import Any, Protocol

from langchain_core.runnables import Runnable, RunnableConfig

from .._langgraph import as_runnable, is_named
from .._wraps import looking_like


class Around(Protocol):
    """One call's logic. If `__exit__` swallows an exception, the call returns `fallback`."""

    fallback: Any

    def __enter__(self) -> None: ...
    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool: ...
    def before(self) -> bool | None:
        """Return `True` to go straight to `after`."""

    def awaited(self, result: Awaitable[Any]) -> Awaitable[Any]: ...
    def after(self, result: Any) -> Any: ...


def call_within(around: Around, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with around:
        return around.after(None if around.before() else function(*args, **kwargs))
    return around.fallback


async def acall_within(around: Around, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with around:
        return around.after(None if around.before() else await around.awaited(function(*args, **kwargs)))
    return around.fallback


def _body(target: Any) -> Any:
    while isinstance(target, functools.partial):
        target = target.func
    return target if inspect.isroutine(target) else type(target).__call__


def hints_of(target: Any) -> dict[str, Any]:
    """Empty if they cannot be evaluated, which is how LangGraph takes it."""
    try:
        return typing.get_type_hints(_body(target), include_extras=True)
    except (NameError, TypeError):
        return {}


def declare_return(wrapper: Any, hint: Any) -> None:
    """LangGraph reads a router's or a node's destinations from its return type."""
    function = wrapper.func if isinstance(wrapper, Runnable) else wrapper  # type: ignore[attr-defined]
    known = hints_of(function) or {k: v for k, v in function.__annotations__.items() if not isinstance(v, str)}
    function.__annotations__ = known | {"return": hint}


def wrapped(user: str, target: Any, around: Callable[[Any, Any], Around]) -> Any:
    """`target` with `around(wrapper, state)` put around each call. `user` is the public name, for errors."""
    if is_named(target, "BaseTool"):
        raise TypeError(f"{user} would turn a tool into something else. Put it under @tool, next to the function.")
    if isinstance(target, Runnable):
        return _wrapped_runnable(target, around)
    if not callable(target) or isinstance(target, type):
        # Written without its budget, the decorator itself becomes the node, and is called with the state.
        hint = f". Did you write {user}(Budget(...))?" if user.startswith("@bounded") else ""
        raise TypeError(f"{user} takes a function or a Runnable, not {type(target).__name__}{hint}")
    body = _body(target)
    if inspect.isgeneratorfunction(body) or inspect.isasyncgenfunction(body):
        raise TypeError(f"{user} cannot wrap a generator. Return the update, and stream with get_stream_writer().")
    at = int(next(iter(inspect.signature(target).parameters), None) in ("self", "cls"))

    def call(*args: Any, **kwargs: Any) -> Any:
        return call_within(around(wrapper, args[at] if len(args) > at else None), target, *args, **kwargs)

    async def acall(*args: Any, **kwargs: Any) -> Any:
        return await acall_within(around(wrapper, args[at] if len(args) > at else None), target, *args, **kwargs)

    wrapper = looking_like(target, acall if inspect.iscoroutinefunction(body) else call)
    if not inspect.isroutine(target):
        wrapper.__name__ = body.__name__ if isinstance(target, functools.partial) else type(target).__name__
        wrapper.__annotations__ = hints_of(target)
    return wrapper


def _wrapped_runnable(target: Runnable[Any, Any], around: Callable[[Any, Any], Around]) -> Any:
    # In a list, because LangGraph searches these closures for subgraphs, and would never get out of a cycle.
    wrapper: list[Runnable[Any, Any]] = []

    def call(state: Any, config: RunnableConfig, **kwargs: Any) -> Any:
        return call_within(around(wrapper[0], state), target.invoke, state, config, **kwargs)

    async def acall(state: Any, config: RunnableConfig, **kwargs: Any) -> Any:
        return await acall_within(around(wrapper[0], state), target.ainvoke, state, config, **kwargs)

    wrapper.append(as_runnable(call, acall, target.get_name()))
    return wrapper[0]
