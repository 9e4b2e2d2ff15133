"""`langgraph.json`, read as `langgraph dev` reads it."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import chdir, contextmanager
from pathlib import Path
from typing import Any

from .._budget.labels import listed
from .output import BadInput, warn

_JAVASCRIPT = (".ts", ".mts", ".cts", ".js", ".mjs", ".cjs")
_EXAMPLE = '{"graphs": {"agent": "./agent.py:graph"}}'


class Project:
    """The graphs, dependencies and environment that one `langgraph.json` names."""

    def __init__(self, path: Path) -> None:
        self._path = path = Path(os.path.expanduser(path))  # Path.expanduser raises for an unknown user.
        self.hint = ""
        """Something that was left undone, to add to the message if a graph then fails to load."""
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
        if not (isinstance(config, dict) and isinstance(config.get("graphs"), dict) and config["graphs"]):
            raise BadInput(f'{path} has no "graphs". Write them as in {_EXAMPLE}.')
        self._config: dict[str, Any] = config

    def sources(self, names: Sequence[str] | None) -> dict[str, str]:
        """Where each of these graphs is. By default, each one that is written in Python."""
        graphs, sources, skipped = self._config["graphs"], {}, []
        for name in graphs if names is None else names:
            if name not in graphs:
                raise BadInput(f"{self._path} has no graph {name!r}. It has {listed(graphs)}.")
            source = graphs[name].get("path") if isinstance(graphs[name], dict) else graphs[name]
            if not isinstance(source, str):
                raise BadInput(f"The graph {name!r} in {self._path} has no path. Write it as in {_EXAMPLE}.")
            if source.partition(":")[0].endswith(_JAVASCRIPT):
                skipped.append(name)
            else:
                sources[name] = source
        if not sources and names != []:
            raise BadInput(f"There is no Python graph to check in {self._path}.")
        for name in skipped:
            warn(f"{name} is not checked: it is not written in Python.")
        return sources

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Change to the project's directory, make its local dependencies importable, and set its environment."""
        with chdir(self._path.parent):
            dependencies = self._config.get("dependencies") or []
            if not (isinstance(dependencies, list) and all(isinstance(each, str) for each in dependencies)):
                raise BadInput(f'"dependencies" in {self._path} must be a list of texts, such as ["."].')
            # `src` is where an installed project would be found.
            folders = [Path(each, inner) for each in (".", *dependencies) for inner in ("", "src")]
            sys.path += [str(folder.resolve()) for folder in folders if os.path.isdir(folder)]
            self._set_environment(self._config.get("env") or {})
            yield

    def _set_environment(self, env: object) -> None:
        try:
            values = self._read_dotenv(env) if isinstance(env, str) else env
            if not isinstance(values, dict):
                raise BadInput(f'"env" in {self._path} must be the path of a file, or an object.')
            os.environ.update({name: str(value) for name, value in values.items() if value is not None})
        except (OSError, ValueError) as error:
            raise BadInput(
                f'Cannot use the "env" of {self._path} ({type(error).__name__}). It must be NAME=value in UTF-8.'
            ) from None

    def _read_dotenv(self, path: str) -> object:
        if not os.path.isfile(path):  # It is rarely in the repository, and so rarely in CI.
            self.hint = f" ({path}, which {self._path.name} names, does not exist.)"
            return {}
        try:
            from dotenv import dotenv_values
        except ImportError:
            self.hint = f" ({path} was not loaded. For that, pip install python-dotenv.)"
            return {}
        return dotenv_values(path, encoding="utf-8-sig")
