"""A loop's labels: which are exits, where each leads, and what a forced stop takes."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from langchain_core.runnables import Runnable
from langgraph.constants import END
from langgraph.types import Send

from .._shared.callables import is_async, takes_one_argument
from .budget import BudgetSource, checked_source
from .limits import FAILURE_REASONS, LIMIT_REASONS

T = TypeVar("T")
Labels = Hashable | Iterable[Hashable]
OnExhausted = Hashable | Mapping[str, Hashable]
Progress = Callable[[Any], Any]


def listed(labels: Iterable[object]) -> str:
    return ", ".join(map(repr, labels))


def label_of(choice: Any) -> Any:
    return choice.node if isinstance(choice, Send) else choice


def unknown_label(node: str, label: object, ends: Mapping[Hashable, str] | None) -> str:
    if ends is not None and label not in ends:
        return f"After {node!r}, {label!r} is not among the labels {listed(ends)}. Correct it, or add it to path_map."
    name = label if ends is None else ends[label]
    return f"After {node!r}, {name!r} names no node. Correct the label, add the node, or map it with path_map=."


def checked_progress(progress: Progress | None) -> Progress | None:
    if progress is not None and (not callable(progress) or is_async(progress)):
        raise TypeError("progress must be a plain function from the state to what should keep changing")
    if progress is not None and not takes_one_argument(progress):
        raise TypeError("progress is called with the state alone. Pass such a function, or watch_calls(...).")
    return progress


def _checked_label(argument: str, label: Any) -> Hashable:
    if (
        label is None
        or not isinstance(label, Hashable)
        or callable(label)
        or isinstance(label, Send | tuple | Runnable)
    ):
        raise TypeError(f"{argument} takes labels, such as the name of a node, not {type(label).__name__}")
    return label


def _labels(argument: str, given: Labels) -> tuple[Hashable, ...]:
    several = isinstance(given, Iterable) and not isinstance(given, str | bytes)
    return tuple(_checked_label(argument, label) for label in (given if several else [given]))  # type: ignore[union-attr]


def by_reason(given: OnExhausted | None) -> dict[str, Hashable]:
    """`on_exhausted` as a checked mapping from reason to label."""
    if given is None:
        return {}
    labels = dict(given) if isinstance(given, Mapping) else {"default": given}
    known = (*LIMIT_REASONS, *FAILURE_REASONS, "default")
    if unknown := [reason for reason in labels if reason not in known]:
        raise ValueError(f"on_exhausted has the unknown reason {listed(unknown)}. The reasons are {listed(known)}.")
    if "default" not in labels:
        raise ValueError('on_exhausted needs a "default" entry, for the reasons that it does not name')
    return {reason: _checked_label("on_exhausted", label) for reason, label in labels.items()}


def label_for(on_exhausted: Mapping[str, T], reason: str) -> T | None:
    """The entry of `on_exhausted` for a stop. That for `"quota"` also serves for `"quota_busy"`."""
    keys = (reason, "quota", "default") if reason == "quota_busy" else (reason, "default")
    return next((on_exhausted[key] for key in keys if key in on_exhausted), None)


class Routing:
    """The checked arguments of `bounded_router` or `@bounded_command`."""

    def __init__(
        self,
        budget: BudgetSource,
        done: Labels,
        failed: Labels,
        on_exhausted: OnExhausted | None,
        progress: Progress | None,
    ) -> None:
        self.budget = checked_source(budget)
        self.done, self.failed = _labels("done", done), _labels("failed", failed)
        if both := [label for label in self.done if label in self.failed]:
            raise ValueError(f"{listed(both)} is in both done and failed. Name the label of success with done=.")
        self.on_exhausted = by_reason(on_exhausted)
        self.progress = checked_progress(progress)
        # The labels that the user's function may give, and the router's own map, where they are declared.
        self.labels: tuple[Hashable, ...] | None = None
        self.path_map: dict[Hashable, str] | None = None

    def declare(self, labels: Sequence[Hashable] | None, path_map: Mapping[Any, str] | Sequence[str] | None) -> None:
        """Check the exits against the labels of a return type and of a path map."""
        if path_map is not None:
            self.path_map = _checked_path_map(path_map)
            wanted = [*(labels or ()), *self.on_exhausted.values()]
            if END in wanted:
                self.path_map.setdefault(END, END)
            if missing := [label for label in dict.fromkeys(wanted) if label not in self.path_map]:
                raise ValueError(
                    f"The label {listed(missing)} is missing from path_map, which has {listed(self.path_map)}. "
                    "Add it, or correct its spelling."
                )
        self.labels = tuple(labels) if labels else tuple(self.path_map) if self.path_map else None
        if self.labels is None:
            return
        known = (*self.labels, *(self.path_map or ()), *self.on_exhausted.values(), END)
        for argument, exits in (("done", self.done), ("failed", self.failed)):
            if unknown := [label for label in exits if label not in known]:
                raise ValueError(
                    f"{argument} names {listed(unknown)}, which is not one of the labels {listed(self.labels)}. "
                    "Correct its spelling, or declare it."
                )

    def is_exit(self, label: Any) -> bool:
        return label in self.done or label in self.failed

    def declared_returns(self) -> tuple[Any, ...]:
        """Everything that the wrapper may return, for LangGraph to check and draw. Empty if unknown."""
        if self.path_map:
            return tuple(dict.fromkeys(self.path_map.values()))
        return tuple(dict.fromkeys((*self.labels, *self.on_exhausted.values()))) if self.labels else ()


def _checked_path_map(given: Mapping[Any, str] | Sequence[str]) -> dict[Hashable, str]:
    if isinstance(given, str) or not isinstance(given, Mapping | Sequence):
        raise TypeError(f"path_map must map labels to nodes, or list nodes, not be a {type(given).__name__}")
    path_map: dict[Hashable, str] = dict(given) if isinstance(given, Mapping) else {name: name for name in given}
    if not path_map:
        raise ValueError("path_map is empty. Map each label to its node.")
    if not all(isinstance(node, str) for node in path_map.values()):
        raise TypeError("path_map must lead to the names of nodes, or to END")
    return path_map
