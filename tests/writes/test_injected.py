"""Which parameters the default `compare` leaves out."""

from enum import Enum
from typing import Any

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint

from langgraph_bounded import KeyConflict

from .support import guard, on_thread


def test_an_entrypoints_previous_is_not_compared(ledger, mode):
    paid = []

    @entrypoint(checkpointer=InMemorySaver())
    @guard(ledger)
    @mode.node
    def refund(order_id: str, *, previous: Any = None):
        paid.append(order_id)
        return "paid"

    assert ([mode.invoke(refund, "A1", on_thread("t")) for _ in range(3)], paid) == (["paid"] * 3, ["A1"])


class Runtime(Enum):
    PYTHON = 1
    NODE = 2


@pytest.mark.parametrize("other", [{"runtime": Runtime.NODE}, {"previous": "v2"}])
def test_a_parameter_that_only_has_an_injected_name_is_compared(ledger, mode, other):
    @guard(ledger)
    @mode.node
    def deploy(order_id: str, runtime: Runtime = Runtime.PYTHON, previous: str = "v1"):
        return "deployed"

    mode.call(deploy, "A1")
    with pytest.raises(KeyConflict):
        mode.call(deploy, "A1", **other)
