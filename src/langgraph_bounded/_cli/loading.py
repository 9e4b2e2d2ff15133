"""Loads the graph that `module:name` or `file.py:name` names, and calls it if it is a factory."""

from __future__ import annotations

import asyncio
import importlib
import importlib.util
import inspect
import os
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from langchain_core.runnables.base import RunnableBindingBase
from langgraph.graph import StateGraph
from langgraph.pregel import Pregel

from .._langgraph.server import reading_runtime
from .output import BadInput


def _is_graph(value: object) -> bool:
    return _is_graph(value.bound) if isinstance(value, RunnableBindingBase) else isinstance(value, StateGraph | Pregel)


def split_source(source: str) -> tuple[str, str]:
    """The module or file, and the name in it, which is empty if it was left out."""
    if "://" in source:
        raise BadInput("check takes module:graph or file.py:graph, not a URL.")
    place, colon, name = (part.strip() for part in source.rpartition(":"))
    if not colon or name.endswith(".py"):  # The only colon may be a drive's.
        place, name = source.strip(), ""
    if not place:
        raise BadInput(f"{source!r} names no module or file. Write module:graph or file.py:graph.")
    return place.replace("\\", "/"), name


class Loader:
    """Loads graphs. It runs each file once, however many graphs it has."""

    def __init__(self) -> None:
        self._files: dict[Path, ModuleType] = {}

    def graph(self, source: str, hint: str) -> object:
        """`hint` is added to the message if the user's code fails."""
        place, name = split_source(source)
        with _users_code(f"Cannot import {place}", hint):
            module = self._module(place)
            value = getattr(module, name, None)
        if value is None:
            graphs = [f"{place}:{key}" for key, each in vars(module).items() if _is_graph(each)]
            fault = f"{place} has no graph {name!r}." if name else f"Name the graph in {place} after a colon."
            raise BadInput(fault + (f" Try {' or '.join(graphs)}." if graphs else ""))
        if not _is_graph(value) and callable(value):
            with _users_code(f"The factory {source} failed", hint):
                value = _made_by(value, source)
        if not _is_graph(value):
            raise BadInput(f"{source} gives {type(value).__name__}, not a graph. Name a graph, or its factory.")
        return value

    def _module(self, place: str) -> ModuleType:
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())
        if not (place.endswith(".py") or "/" in place):
            return importlib.import_module(place)
        path = Path(place).expanduser().resolve()
        if not path.is_file():
            raise BadInput(f"There is no file {place} in {os.getcwd()}.")
        if path not in self._files:
            self._files[path] = _run_file(path, len(self._files))
        return self._files[path]


def _run_file(path: Path, number: int) -> ModuleType:
    """Import a file as a new module of its package, so that both relative and absolute imports work in it."""
    root, packages = path.parent, list[str]()
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root, packages = root.parent, [root.name, *packages]
    sys.path.append(str(root))
    name = ".".join((*packages, f"_checked_{number}"))
    spec = importlib.util.spec_from_file_location(name, path, submodule_search_locations=None)
    if not (spec and spec.loader):
        raise BadInput(f"{path} is not a Python file.")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextmanager
def _users_code(subject: str, hint: str) -> Iterator[None]:
    """Turn any error of the user's code into a one-line `BadInput`."""
    try:
        yield
    except (BadInput, KeyboardInterrupt):
        raise
    except BaseException as error:
        # Later lines can quote values, as Pydantic's do.
        cause = str(error).strip().partition("\n")[0]
        raise BadInput(f"{subject}: {type(error).__name__}: {cause}{_place_of(error)}{hint}") from None


def _place_of(error: BaseException) -> str:
    """The last line of the user's own code that ran."""
    foreign = ("<", str(Path(__file__).parent), *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
    own = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(foreign)]
    return f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""


def _made_by(factory: Callable[..., Any], source: str) -> object:
    """Call `factory` as LangGraph's server does. It may be async, or give its graph as a context manager."""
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
    """What to call `factory` with: a runtime for the parameter that is annotated as one, and a config for one other."""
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
