"""Puts one piece of logic around a function, an async function or a Runnable, and keeps what it looks like."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable
from typing import Any, Protocol

from langchain_core.runnables import Runnable, RunnableConfig, RunnableSerializable

from .._langgraph.nodes import InstantNode, as_runnable
from .callables import hints_of, is_async, is_generator, is_named, looking_like
from .context import given_config


class CallMaker(Protocol):
    """Makes one call of a function, in its own way. A `Meter` is one."""

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any: ...
    async def acall(self, function: Callable[..., Awaitable[Any]], /, *args: Any, **kwargs: Any) -> Any: ...


class Around:
    """Makes a call, by way of `inner` if given. A subclass says, once for sync and async, what comes of it."""

    def __init__(self, inner: CallMaker | None) -> None:
        self._inner = inner

    def returned(self, result: Any) -> Any:
        return result

    def raised(self, error: BaseException) -> Any:
        """Return a result in place of the error, or raise."""
        raise error

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            result = self._inner.call(function, *args, **kwargs) if self._inner else function(*args, **kwargs)
        except BaseException as error:
            return self.raised(error)
        return self.returned(result)

    async def acall(self, function: Callable[..., Awaitable[Any]], /, *args: Any, **kwargs: Any) -> Any:
        try:
            result = await (self._inner.acall(function, *args, **kwargs) if self._inner else function(*args, **kwargs))
        except BaseException as error:
            return self.raised(error)
        return self.returned(result)


def declare_return(wrapper: Any, hint: Any) -> None:
    """Set the return type, from which LangGraph reads a router's or a node's destinations."""
    function = wrapper.func if isinstance(wrapper, Runnable) else wrapper  # type: ignore[attr-defined]
    known = hints_of(function) or {k: v for k, v in function.__annotations__.items() if not isinstance(v, str)}
    function.__annotations__ = known | {"return": hint}


def wrapped(feature: str, target: Any, maker_for: Callable[[Any, Any], CallMaker], *, is_router: bool = False) -> Any:
    """`target`, with each call made by `maker_for(wrapper, state)`. `feature` is the public name, for errors."""
    if is_named(target, "BaseTool"):
        raise TypeError(f"{feature} would turn a tool into something else. Put it under @tool, next to the function.")
    if isinstance(target, InstantNode):
        target = target.function
    if isinstance(target, Runnable):
        return _wrapped_runnable(target, maker_for, is_router)
    if not callable(target) or isinstance(target, type):
        # Written without its budget, the decorator itself becomes the node, and is called with the state.
        hint = f". Did you write {feature}(Budget(...))?" if feature.startswith("@bounded") else ""
        raise TypeError(f"{feature} takes a function or a Runnable, not {type(target).__name__}{hint}")
    if is_generator(target):
        raise TypeError(f"{feature} cannot wrap a generator. Return the update, and stream with get_stream_writer().")
    state_at = int(next(iter(inspect.signature(target).parameters), None) in ("self", "cls"))

    def call(*args: Any, **kwargs: Any) -> Any:
        state = args[state_at] if len(args) > state_at else None
        return maker_for(wrapper, state).call(target, *args, **kwargs)

    async def acall(*args: Any, **kwargs: Any) -> Any:
        state = args[state_at] if len(args) > state_at else None
        return await maker_for(wrapper, state).acall(target, *args, **kwargs)

    wrapper = looking_like(target, acall if is_async(target) else call)
    return wrapper


def _wrapped_runnable(target: Runnable[Any, Any], maker_for: Callable[[Any, Any], CallMaker], is_router: bool) -> Any:
    # It is in a list, because LangGraph searches these closures for subgraphs, and would never get out of a cycle.
    wrapper: list[Runnable[Any, Any]] = []

    def maker(state: Any, config: RunnableConfig) -> CallMaker:
        token = given_config.set(config)
        try:
            return maker_for(wrapper[0], state)
        finally:
            given_config.reset(token)

    def call(state: Any, config: RunnableConfig, **kwargs: Any) -> Any:
        return maker(state, config).call(target.invoke, state, config, **kwargs)

    async def acall(state: Any, config: RunnableConfig, **kwargs: Any) -> Any:
        return await maker(state, config).acall(target.ainvoke, state, config, **kwargs)

    wrapper.append(as_runnable(call, acall, target.get_name(), is_router=is_router))
    vars(wrapper[0]).update(_bounded_around=target, _bounded_maker=maker_for)
    return wrapper[0]


def with_parts_changed(node: Any, change: Callable[[Any], Any]) -> Any:
    """A binding, a chain or a wrapper of ours, with `change(part)` for each part. If none changes, it is `node`."""
    fields = vars(node) if isinstance(node, Runnable) else {}
    if inner := fields.get("_bounded_around"):
        return node if (new := change(inner)) is inner else _wrapped_runnable(new, fields["_bounded_maker"], False)
    # A class of the user's may call more of a part than `invoke`.
    if isinstance(node, RunnableSerializable) and type(node).__module__.startswith("langchain_core."):
        update = {name: new for name, old in fields.items() if (new := change(old)) is not old}
        return node.model_copy(update=update) if update else node
    if type(node) not in (list, tuple, dict):
        return node
    parts = node if isinstance(node, dict) else dict(enumerate(node))
    inside = {key: old for key, old in parts.items() if isinstance(old, Runnable | tuple)}
    if not (changed := {key: new for key, old in inside.items() if (new := change(old)) is not old}):
        return node
    return parts | changed if parts is node else type(node)((parts | changed).values())
