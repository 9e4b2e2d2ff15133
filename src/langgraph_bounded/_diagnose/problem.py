"""`Problem`, and the rules by which a team accepts one."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from .._budget.labels import listed

CODES = (
    "unbounded-loop",
    "bypassed-router",
    "unknown-label",
    "unnamed-exit",
    "missing-state",
    "cached-router",
    "unknown-routes",
    "unknown-tool",
)


@dataclass(frozen=True)
class Problem:
    """A fault in a graph's wiring. `dataclasses.asdict` gives it as plain data.

    Example:
        ```python
        for problem in check_graph(graph):
            print(problem.code, problem.nodes, problem.message)
        ```
    """

    code: str
    """Its kind, such as `"unbounded-loop"`."""
    nodes: tuple[str, ...]
    """The nodes that it concerns. A subgraph's node is `"subgraph/node"`."""
    message: str
    """What is wrong, and the fix."""

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


class Accepted(NamedTuple):
    """One entry of `ignore`."""

    code: str
    node: str

    def covers(self, problem: Problem) -> bool:
        return problem.code == self.code and (
            not self.node or any(f"{name}/".startswith(f"{self.node}/") for name in problem.nodes)
        )


def accepted(ignore: str | Iterable[str]) -> list[Accepted]:
    entries = ignore if isinstance(ignore, Iterable) and not isinstance(ignore, str | bytes) else [ignore]
    return [_accepted(entry) for entry in entries]


def _accepted(entry: object) -> Accepted:
    if not isinstance(entry, str):
        raise TypeError(f'ignore takes "code" or "code:node", as text, not {type(entry).__name__}')
    # LangGraph allows no colon in a node's name.
    typed, colon, node = (part.strip() for part in entry.partition(":"))
    if (code := typed.lower().replace("_", "-")) not in (*CODES, "unmetered"):  # That one is never found now.
        raise ValueError(f"There is no code {typed!r} to ignore. The codes are {listed(CODES)}.")
    if colon and not node:
        raise ValueError(f"To ignore {code}, name a node after the colon, or leave the colon out.")
    return Accepted(code, node)
