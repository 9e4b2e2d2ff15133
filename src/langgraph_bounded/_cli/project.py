"""What a graph needs of its project: `langgraph.json`, read as `langgraph dev` reads it, and `.env`."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dotenv import dotenv_values

from .._budget.labels import listed
from .output import BadInput, warn

CONFIG = Path("langgraph.json")
_DOTENV = ".env"
_JAVASCRIPT = (".ts", ".mts", ".cts", ".js", ".mjs", ".cjs")
_EXAMPLE = '{"graphs": {"agent": "./agent.py:graph"}}'


def prepare_around(place: str) -> str:
    """`Project.prepare` for a file or module that was named directly. Without a project, load the nearest `.env`."""
    folders = [*Path(os.path.expanduser(place)).resolve().parents, Path.cwd()]
    for folder in folders:
        if os.path.isfile(folder / CONFIG):
            return Project(folder / CONFIG).prepare()
    for folder in folders:
        if os.path.isfile(folder / _DOTENV):
            _set_environment(folder / _DOTENV, override=False)
            break
    return ""


class Project:
    """The graphs, dependencies and environment that one `langgraph.json` names."""

    def __init__(self, path: Path) -> None:
        self._path = path = Path(os.path.expanduser(path))  # Path.expanduser raises for an unknown user.
        self.folder = path.parent
        try:
            config = json.loads(path.read_bytes())
        except FileNotFoundError:
            raise BadInput(
                f"There is no {path} here. Name a graph, as in `check agent.py:graph`, or a file with --config."
            ) from None
        except OSError as error:
            raise BadInput(f"Cannot read {path}: {error.strerror}.") from None
        except (ValueError, RecursionError) as error:
            raise BadInput(f"{path} is not valid JSON: {error}.") from None
        self._config: dict[str, Any] = config if isinstance(config, dict) else {}

    def sources(self, names: Sequence[str]) -> dict[str, str]:
        """Where each of these graphs is. With no names, each one that is written in Python."""
        graphs, sources, skipped = self._config.get("graphs"), {}, []
        if not (isinstance(graphs, dict) and graphs):
            raise BadInput(f'{self._path} has no "graphs". Write them as in {_EXAMPLE}.')
        for name in names or graphs:
            if name not in graphs:
                raise BadInput(f"{self._path} has no graph {name!r}. It has {listed(graphs)}.")
            source = graphs[name].get("path") if isinstance(graphs[name], dict) else graphs[name]
            if not isinstance(source, str):
                raise BadInput(f"The graph {name!r} in {self._path} has no path. Write it as in {_EXAMPLE}.")
            if source.partition(":")[0].endswith(_JAVASCRIPT):
                skipped.append(name)
            else:
                sources[name] = source
        if not sources:
            raise BadInput(f"There is no Python graph to check in {self._path}.")
        for name in skipped:
            warn(f"{name} is not checked: it is not written in Python.")
        return sources

    def prepare(self) -> str:
        """Make the local dependencies importable, and set the environment. Return a hint if its file is missing."""
        dependencies, env = self._config.get("dependencies") or [], self._config.get("env")
        if not (isinstance(dependencies, list) and all(isinstance(each, str) for each in dependencies)):
            raise BadInput(f'"dependencies" in {self._path} must be a list of texts, such as ["."].')
        if not isinstance(env, str | dict | None):
            raise BadInput(f'"env" in {self._path} must be the path of a file, or an object.')
        # `src` is where an installed project would be found.
        folders = [self.folder / each / inner for each in (".", *dependencies) for inner in ("", "src")]
        sys.path += [str(folder.resolve()) for folder in folders if os.path.isdir(folder)]
        _set_environment(env if isinstance(env, dict) else self.folder / (env or _DOTENV), override=bool(env))
        # The file is rarely in the repository, and so rarely in CI.
        is_missing = env and isinstance(env, str) and not os.path.isfile(self.folder / env)
        return f" ({env}, which {self._path.name} names, does not exist.)" if is_missing else ""


def _set_environment(env: Path | dict[str, Any], *, override: bool) -> None:
    try:
        values = env if isinstance(env, dict) else dotenv_values(env, encoding="utf-8-sig")
        for name, value in values.items():
            if value is not None and (override or name not in os.environ):
                os.environ[name] = str(value)
    except (OSError, ValueError) as error:
        source = 'the "env" object' if isinstance(env, dict) else env
        needs = "It must be NAME=value in UTF-8, with characters that the locale has"
        raise BadInput(f"Cannot use {source} ({type(error).__name__}). {needs}.") from None
