"""Which parameters the default `compare` leaves out."""

from dataclasses import dataclass
from enum import Enum
from typing import Any, TypedDict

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


@pytest.mark.parametrize("other", [{"runtime": Runtime.NODE}, {"previous": "v2"}, {"config": {"tags": ["eu"]}}])
def test_a_parameter_that_only_has_an_injected_name_is_compared(ledger, mode, other):
    @guard(ledger)
    @mode.node
    def deploy(order_id: str, runtime: Runtime = Runtime.PYTHON, previous: str = "v1", config=None):
        return "deployed"

    mode.call(deploy, "A1")
    with pytest.raises(KeyConflict):
        mode.call(deploy, "A1", **other)


def test_a_text_hint_that_names_a_local_class_is_compared(ledger, mode):
    @dataclass
    class ToolRuntime:
        version: int

    class BaseStore(TypedDict):
        city: str

    for name, first, second in [
        ("runtime", ToolRuntime(1), ToolRuntime(2)),
        ("runtime", None, ToolRuntime(2)),
        ("shop", BaseStore(city="Oslo"), BaseStore(city="Rome")),
        ("many", [ToolRuntime(1)], [ToolRuntime(2)]),
    ]:

        @guard(ledger, f"{name} {first}")
        @mode.node
        def deploy(
            order_id, runtime: "ToolRuntime | None" = None, shop: "BaseStore" = None, many: "list[ToolRuntime]" = ()
        ):
            return "deployed"

        assert [mode.call(deploy, "A1", **{name: first}) for _ in range(2)] == ["deployed"] * 2
        with pytest.raises(KeyConflict, match=name):
            mode.call(deploy, "A1", **{name: second})


def test_a_text_hint_that_names_langgraphs_class_is_still_injected(ledger, mode):
    from langgraph.prebuilt import ToolRuntime
    from langgraph.runtime import Runtime as Theirs

    @guard(ledger)
    @mode.node
    def deploy(order_id, given: "ToolRuntime"):
        return "deployed"

    stand_ins = [Theirs(context=1), object(), None, ToolRuntime({}, None, {}, print, "call", None)]
    assert {mode.call(deploy, "A1", runtime) for runtime in stand_ins} == {"deployed"}
