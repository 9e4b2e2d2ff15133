"""A graph's state: the mixins that add the tally to it, and how a budget function or `progress` gets it."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, NotRequired

from pydantic import BaseModel, Field
from typing_extensions import TypedDict

from .._langgraph.nodes import Write
from .._langgraph.task import Task
from .channel import TallyChannel


class BoundedState(TypedDict):
    """Inherit from this to give a `TypedDict` state the key `bounded_tally`. Read it with `report`.

    Example:
        ```python
        class State(MessagesState, BoundedState):
            topic: str
        ```
    """

    bounded_tally: NotRequired[Annotated[dict[str, Any], TallyChannel]]


class BoundedPydanticState(BaseModel):
    """`BoundedState` for a Pydantic state.

    Example:
        ```python
        class State(BoundedPydanticState):
            topic: str = ""
        ```
    """

    bounded_tally: Annotated[dict[str, Any], TallyChannel] = Field(default_factory=dict, repr=False)


@dataclass
class BoundedDataclassState:
    """`BoundedState` for a dataclass state.

    Example:
        ```python
        @dataclass
        class State(BoundedDataclassState):
            topic: str = ""
        ```
    """

    bounded_tally: Annotated[dict[str, Any], TallyChannel] = field(default_factory=dict, kw_only=True, repr=False)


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
