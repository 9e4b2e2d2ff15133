"""`on_exhausted` of `with_budget`: which nodes it names, in which graphs."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from langgraph.constants import END, START

from .._budget.labels import by_reason, label_for, listed
from .._langgraph.graphs import graphs_in_nodes

OnExhausted = str | Sequence[str] | Mapping[str, str | Sequence[str]]

_UNSEEN = "*/"


class Exits:
    """The checked names. A node is known by its path: the nodes that its graph was called in, and its own name."""

    def __init__(self, graph: Any = None, given: OnExhausted | None = None) -> None:
        choices = given if isinstance(given, Mapping) else {} if given is None else {"default": given}
        if given is not None:
            by_reason(dict.fromkeys(choices, END))
        paths = list(_paths_in(graph)) if choices else []
        self._by_reason = {reason: _checked(choice, paths) for reason, choice in choices.items()}
        self.names_no_answer = "no_answer" in choices
        self.is_empty = not any(self._by_reason.values())

    def nodes(self, outer: str, nodes: Collection[str], reason: str | None = None) -> list[str]:
        """Those of a graph's nodes that are named for `reason`, or for any, in the order of their names.

        Args:
            outer: The graph's path, with a slash after each node. It is empty for the wrapped graph.
        """
        lists: Any = self._by_reason.values() if reason is None else [label_for(self._by_reason, reason) or ()]
        return [node for names in lists for name in names for node in nodes if _matches(name, outer, node)]


def _matches(name: str, outer: str, node: str) -> bool:
    """`name` is as the user wrote it in a list. A plain string has been given a slash before it."""
    path = f"/{outer}{node}"
    if name.startswith(_UNSEEN):
        return path.endswith(name[1:]) and path != name[1:]
    return name == node or path in (name, f"/{name}")


def _checked(choice: object, paths: list[tuple[str, str]]) -> list[str]:
    is_list = isinstance(choice, list | tuple)
    names: list[Any] = list(choice) if isinstance(choice, list | tuple) else [choice]
    if wrong := [name for name in names if not isinstance(name, str)]:
        raise TypeError(f"on_exhausted takes the name of a node, or a list of names, not {type(wrong[0]).__name__}")
    if not names:
        raise ValueError("on_exhausted has an empty list. Name a node, or pass END to go to none.")
    checked = []
    for name in names[: names.index(END)] if END in names else names:
        checked.append(pattern := name if is_list else f"/{name}")
        is_unseen = is_list and name.startswith(_UNSEEN) and name != _UNSEEN
        if not (is_unseen or any(_matches(pattern, outer, node) and (is_list or not outer) for outer, node in paths)):
            raise ValueError(_unknown(name, paths, is_list=is_list))
    return checked


def _unknown(name: str, paths: list[tuple[str, str]], *, is_list: bool) -> str:
    problem = f"on_exhausted names {name!r}, which is not a node of the graph"
    if is_list:
        known = f"Use one of {listed(outer + node for outer, node in paths)}. " if paths else ""
        unseen = _UNSEEN + name.rpartition("/")[2]
        return f"{problem} or of one in sight. {known}For a graph that is inside a tool, write {unseen!r}."
    if any(_matches(name, outer, node) for outer, node in paths) or name.startswith(_UNSEEN):
        return f"{problem}. To name the node of a nested graph, put it in a list: [{name!r}]."
    own = [node for outer, node in paths if not outer]
    return f"{problem}. " + (f"Use one of {listed(own)}." if own else "Leave it out, and catch BudgetExceeded.")


def _paths_in(graph: Any, outer: str = "", above: tuple[Any, ...] = ()) -> Iterator[tuple[str, str]]:
    # An `@entrypoint` has no `START` node, and no other node to go to.
    yield from ((outer, node) for node in graph.nodes if START in graph.nodes and not node.startswith("__"))
    for node, inner in graphs_in_nodes(graph):
        if not any(inner is each for each in (graph, *above)):
            yield from _paths_in(inner, f"{outer}{node}/", (graph, *above))
