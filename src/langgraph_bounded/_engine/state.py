"""The state as a budget function or `progress` gets it."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from .._langgraph.nodes import Write
from .._langgraph.task import Task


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
