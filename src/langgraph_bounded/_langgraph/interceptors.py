"""The interceptors of a tool from langchain-mcp-adapters, which may change its arguments before they are sent.

The tool's function keeps them in its closure. Any other function is taken to have none.
"""

from __future__ import annotations

import asyncio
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
    first, last = _checking(check)
    cells = _cells_of(function) | {_VARIABLE: CellType([first, *interceptors, last])}
    twin = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, tuple(cells.values()))
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def _cells_of(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def _interceptors_of(function: Any) -> Sequence[Any]:
    is_adapters = isinstance(function, FunctionType) and function.__globals__.get("__name__") == _MODULE
    cell = _cells_of(function).get(_VARIABLE) if is_adapters else None
    return (cell.cell_contents or ()) if cell else ()


def _checking(check: Check) -> tuple[Any, Any]:
    """The interceptors for both ends of one call's chain.

    Those in between may send several requests, even to other tools. All wait for the check of the first.
    """
    name: str | None = None
    checking: asyncio.Future[None] | None = None

    async def note_name(request: Any, handler: Send) -> Any:
        nonlocal name
        name = request.name
        return await handler(request)

    async def send_checked(request: Any, send: Send) -> Any:
        nonlocal checking
        checking = checking or asyncio.ensure_future(check(request.args) if request.name == name else asyncio.sleep(0))
        await asyncio.shield(checking)
        return await send(request)

    return note_name, send_checked
