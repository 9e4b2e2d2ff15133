"""What a budget function, a scope function or `progress` is given of a task: its state and its runtime."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from .._budget.budget import Budget, BudgetSource, for_work, resolved
from .._langgraph.nodes import Write
from .._langgraph.task import Task
from .._shared.context import given_runtime


def state_for(task: Task | None, seen: Any, update: Sequence[Write] = ()) -> Any:
    """What the node or router saw, after `update`, with the keys that its schema or its `Send` left out."""
    if task is None:
        return seen
    changed = task.read({key for key, _ in update}, update)
    if seen is None or isinstance(seen, Mapping):
        given = seen or {}
        return {**task.read(key for key in task.state_keys() if key not in given), **given, **changed}
    if changed:
        seen = copy.copy(seen)
        for key, value in changed.items():
            if hasattr(seen, key):
                object.__setattr__(seen, key, value)
    return seen


@contextmanager
def runtime_of(task: Task | None) -> Iterator[None]:
    """Give budget and scope functions this task's runtime, even from inside a sub-agent that has another."""
    token = given_runtime.set(task.runtime if task else given_runtime.get())
    try:
        yield
    finally:
        given_runtime.reset(token)


def budget_for(source: BudgetSource, task: Task | None, seen: Any = None, update: Sequence[Write] = ()) -> Budget:
    """What ordinary work may use of the budget, or of the one that the budget function gives for the task's state."""
    if isinstance(source, Budget):
        return for_work(source)
    with runtime_of(task):
        return resolved(source, lambda: state_for(task, seen, update))
