"""Reachability in a directed graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable


def reachable(starts: Iterable[str], successors: Callable[[str], Iterable[str]]) -> set[str]:
    """`starts`, and every node that they lead to."""
    found = set(starts)
    waiting = list(found)
    while waiting:
        for successor in successors(waiting.pop()):
            if successor not in found:
                found.add(successor)
                waiting.append(successor)
    return found
