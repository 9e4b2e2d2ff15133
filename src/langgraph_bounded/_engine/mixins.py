"""The mixins that add the tally to a graph's state."""

from dataclasses import dataclass, field
from typing import Annotated, Any, NotRequired

from pydantic import BaseModel, Field
from typing_extensions import TypedDict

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
