"""The mixins that add the tally to a state."""

from dataclasses import dataclass, field
from typing import Annotated, Any, NotRequired

from pydantic import BaseModel, Field
from typing_extensions import TypedDict

from .channel import TallyChannel


class BoundedState(TypedDict):
    """Inherit from this to give a `TypedDict` state the key `bounded_tally`. Read it with `report`."""

    bounded_tally: NotRequired[Annotated[dict[str, Any], TallyChannel]]


class BoundedPydanticState(BaseModel):
    """`BoundedState` for a Pydantic state."""

    bounded_tally: Annotated[dict[str, Any], TallyChannel] = Field(default_factory=dict, repr=False)


@dataclass
class BoundedDataclassState:
    """`BoundedState` for a dataclass state."""

    bounded_tally: Annotated[dict[str, Any], TallyChannel] = field(default_factory=dict, kw_only=True, repr=False)
