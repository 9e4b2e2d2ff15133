"""The interceptors of a tool from langchain-mcp-adapters, which may change its arguments before they are sent.

The tool's function keeps them in its closure. Any other function is taken to have none.
"""

from __future__ import annotations

import asyncio
import functools
import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from types import CellType, FunctionType
from typing import Any

_MODULE, _VARIABLE = "langchain_mcp_adapters.tools", "tool_interceptors"

Send = Callable[[Any], Awaitable[Any]]
Check = Callable[[Mapping[str, Any]], Awaitable[None]]


def has_interceptors(function: Any) -> bool:
    """Whether `function` is, or is a decorator around, the function of such a tool."""
    return bool(_interceptors_of(inspect.unwrap(function)))


def with_request_checked(function: Any, check: Check) -> Any:
    """A copy of the tool's function that awaits `check` with the arguments as its interceptors have left them.

    Nothing has been sent by then. A function under a decorator cannot be copied, and is returned as it is.
    """
    if not (interceptors := _interceptors_of(function)):
        return function
    cells = _cells_of(function) | {_VARIABLE: CellType([functools.partial(_intercept, interceptors, check)])}
    twin = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, tuple(cells.values()))
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def _cells_of(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def _interceptors_of(function: Any) -> Sequence[Any]:
    is_adapters = isinstance(function, FunctionType) and function.__globals__.get("__name__") == _MODULE
    cell = _cells_of(function).get(_VARIABLE) if is_adapters else None
    return (cell.cell_contents or ()) if cell else ()


async def _intercept(interceptors: Sequence[Any], check: Check, request: Any, send: Send) -> Any:
    """An interceptor may send several requests, even to other tools. All wait for the check of the first."""
    checking: asyncio.Task[None] | None = None

    async def check_first(final: Any) -> None:
        if final.name == request.name:
            await check(final.args)

    async def checked_send(final: Any) -> Any:
        nonlocal checking
        checking = checking or asyncio.create_task(check_first(final))
        await asyncio.shield(checking)
        return await send(final)

    handler: Send = checked_send
    for interceptor in reversed(interceptors):
        handler = functools.partial(_call, interceptor, handler)
    return await handler(request)


async def _call(interceptor: Any, handler: Send, request: Any) -> Any:
    return await interceptor(request, handler)
