"""From `module:name` or `file.py:name` to a graph."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from langchain_core.runnables.base import RunnableBindingBase
from langgraph.graph import StateGraph
from langgraph.pregel import Pregel

from .factories import made_by
from .output import BadInput


def _is_graph(value: object) -> bool:
    return _is_graph(value.bound) if isinstance(value, RunnableBindingBase) else isinstance(value, StateGraph | Pregel)


class Loader:
    """Runs each file once, however many graphs it has."""

    def __init__(self) -> None:
        self._files: dict[Path, ModuleType] = {}

    def graph(self, source: str, hint: str = "") -> object:
        if "://" in source:
            raise BadInput("check takes module:graph or file.py:graph, not a URL.")
        place, colon, name = (part.strip() for part in source.strip().rpartition(":"))
        if not colon or name.endswith(".py"):  # The only colon may be a drive's.
            place, name = source.strip(), ""
        if not place:
            raise BadInput(f"{source!r} names no module or file. Write module:graph or file.py:graph.")
        with _users_code(f"Cannot import {place}", hint):
            module = self._module(place)
            value = getattr(module, name, None)
        if value is None:
            graphs = [f"{place}:{key}" for key, each in vars(module).items() if _is_graph(each)]
            fault = f"{place} has no graph {name!r}." if name else f"Name the graph in {place} after a colon."
            raise BadInput(fault + (f" Try {' or '.join(graphs)}." if graphs else ""))
        if not _is_graph(value) and callable(value):
            with _users_code(f"The factory {source} failed", hint):
                value = made_by(value, source)
        if not _is_graph(value):
            raise BadInput(f"{source} gives {type(value).__name__}, not a graph. Name a graph, or its factory.")
        return value

    def _module(self, place: str) -> ModuleType:
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())
        if not (place.endswith(".py") or "/" in place or "\\" in place):
            return importlib.import_module(place)
        path = Path(place.replace("\\", "/")).expanduser().resolve()
        if not path.is_file():
            raise BadInput(f"There is no file {place} in {os.getcwd()}.")
        if path not in self._files:
            self._files[path] = _run_file(path, len(self._files))
        return self._files[path]


def _run_file(path: Path, number: int) -> ModuleType:
    """Under a name of its own, inside its package, so that it can import its neighbours in either way."""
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
