"""Call a graph factory as LangGraph's server does when it only reads the graph."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any

from .._langgraph import reading_runtime
from .output import BadInput


def made_by(factory: Callable[..., Any], source: str) -> object:
    """The graph that it returns, is awaited for, or gives as a context manager."""
    positional, keywords = _arguments(factory, source)
    made = factory(*positional, **keywords)
    if inspect.isawaitable(made) or isinstance(made, AbstractAsyncContextManager):
        return asyncio.run(_awaited(made))
    if isinstance(made, AbstractContextManager):
        with made as graph:
            return graph
    return made


async def _awaited(made: Any) -> object:
    if isinstance(made, AbstractAsyncContextManager):
        async with made as graph:
            return graph
    return await made


def _arguments(factory: Callable[..., Any], source: str) -> tuple[list[object], dict[str, object]]:
    """A runtime for the parameter that is annotated as one, and a config for one other."""
    positional, keywords, has_config = [], {}, False
    for name, parameter in inspect.signature(factory).parameters.items():
        # As text, since the annotation may be imported only under TYPE_CHECKING.
        annotation = str(parameter.annotation)
        is_required = parameter.default is parameter.empty
        value: object
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        if any(kind in annotation for kind in ("ServerRuntime", "langgraph_sdk.runtime.")):
            value = reading_runtime()
        elif not has_config and (is_required or name == "config" or "RunnableConfig" in annotation):
            value, has_config = {"configurable": {}}, True
        elif is_required:
            raise BadInput(
                f"The factory {source} needs {name!r}. A factory may take only a config and a ServerRuntime. "
                "Give it a default, or name a function that calls it."
            )
        else:
            continue
        if parameter.kind is parameter.POSITIONAL_ONLY:
            positional.append(value)
        else:
            keywords[name] = value
    return positional, keywords
