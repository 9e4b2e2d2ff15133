"""`Problem`, and the rules by which a team accepts one."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from .._budget.labels import listed

_MOST_NAMES = 8

# A graph's problems are listed in this order.
CODES = (
    "unbounded-loop",
    "bypassed-router",
    "unknown-label",
    "unnamed-exit",
    "cached-router",
    "missing-state",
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


def shortened(names: Sequence[str], separator: str = ", ") -> str:
    """The names in quotes, without the middle of a long list."""
    shown = [repr(name) for name in names]
    return separator.join(shown if len(shown) <= _MOST_NAMES else [*shown[: _MOST_NAMES - 2], "...", *shown[-2:]])


def is_covered(problem: Problem, code: str, node: str) -> bool:
    """Whether one entry of `ignore` accepts `problem`."""
    return problem.code == code and (not node or any(f"{name}/".startswith(f"{node}/") for name in problem.nodes))


def accepted(ignore: str | Iterable[str]) -> list[tuple[str, str]]:
    """Each entry of `ignore` as its code and its node, which may be empty."""
    entries = ignore if isinstance(ignore, Iterable) and not isinstance(ignore, str | bytes) else [ignore]
    return [_accepted(entry) for entry in entries]


def _accepted(entry: object) -> tuple[str, str]:
    if not isinstance(entry, str):
        raise TypeError(f'ignore takes "code" or "code:node", as text, not {type(entry).__name__}')
    # LangGraph allows no colon in a node's name.
    typed, colon, node = (part.strip() for part in entry.partition(":"))
    if (code := typed.lower().replace("_", "-")) not in (*CODES, "unmetered"):  # That one is never found now.
        raise ValueError(f"There is no code {typed!r} to ignore. The codes are {listed(CODES)}.")
    if colon and not node:
        raise ValueError(f"To ignore {code}, name a node after the colon, or leave the colon out.")
    return code, node
