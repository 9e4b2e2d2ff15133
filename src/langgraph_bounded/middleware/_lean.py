"""Spare a wrapper most of what LangChain's tracing costs on every call, also when tracing is off."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from langchain.agents.middleware import AgentMiddleware

_HOOKS = ("wrap_model_call", "awrap_model_call", "wrap_tool_call", "awrap_tool_call")


def _plain(method: Callable[..., Any]) -> Callable[..., Any]:
    """`traceable` gives each call of an `async def` a task of its own, and reads the signature of any other anew."""

    def hook(request: Any, handler: Any) -> Any:
        return method(request, handler)

    hook.__signature__ = _SIGNATURE  # type: ignore[attr-defined]
    return hook


_SIGNATURE = inspect.signature(lambda request, handler: None)


def make_lean(middleware: AgentMiddleware[Any, Any, Any]) -> None:
    for name in _HOOKS:
        setattr(middleware, name, _plain(getattr(middleware, name)))
