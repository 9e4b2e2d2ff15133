"""What `check_graph` finds behind a node's helpers and tools, and what it leaves untouched."""

import functools
from types import SimpleNamespace

import pytest
from langchain.agents import create_agent
from langchain.chat_models import init_chat_model
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import BaseTool, tool
from langgraph.graph import END, START
from langgraph.prebuilt import ToolNode
from langgraph.types import Command

from langgraph_bounded import bounded_command, report, tool_node
from langgraph_bounded.middleware import BoundedMiddleware
from langgraph_bounded.testing import ScriptedModel

from .graphs import BUDGET, both, bounded, build, go_to, idle

ENDLESS = build("x>y>x").compile()
MODEL = ScriptedModel(["Done."])


def go_back(state):
    return Command(goto="a")


class Worker:
    def run(self, state):
        return self.again()

    def again(self):
        return Command(goto="a")


class FunctionWrapper:
    """Behaves as wrapt's does."""

    __class__ = type(go_back)

    def __init__(self, function):
        self.__wrapped__ = function

    def __getattr__(self, name):
        return getattr(self.__wrapped__, name)

    def __call__(self, state):
        return self.__wrapped__(state)


traced = FunctionWrapper(go_back)


class Repeat(BaseTool):
    def _run(self):
        return Command(goto="a")


@tool
def repeat() -> Command:
    """Go round."""
    return Command(goto="a")


@tool
async def hand_over() -> Command:
    """Go to another agent."""
    return Command(goto="a", graph=Command.PARENT)


BOUNDED_AGENT = create_agent(MODEL, [hand_over], middleware=[BoundedMiddleware(BUDGET)])


@tool
def remember() -> Command:
    """Change the state."""
    return Command(update={})


@tool
def delegate() -> str:
    """Ask a graph."""
    return str(ENDLESS.invoke({}))


@pytest.mark.parametrize(
    "node",
    [
        lambda state: go_back(state),
        lambda state: go_to("a"),
        lambda state: traced(state),
        Worker().run,
        ToolNode([Repeat(name="repeat", description="Go round.")]),
        ToolNode([remember, repeat]),
        tool_node([repeat]),
        BOUNDED_AGENT,
        build("tools", nodes={"tools": ToolNode([hand_over])}).compile(),
    ],
)
def test_a_command_from_a_helper_or_a_tool_must_be_declared(node):
    assert both(build("a", nodes={"a": node})) == [("unknown-routes", "a")]
    declared = both(build("a", nodes={"a": {"action": node, "destinations": ("a",)}}))
    assert declared == ([] if node is BOUNDED_AGENT else [("unbounded-loop", "a")])


def only_updates(state) -> Command:
    return Command(update={})


def updates_parent(state):
    return Command(update={}, graph=Command.PARENT)


def make_graph():
    return build("a").add_node("b", go_back, destinations=("a",)).compile()


@pytest.mark.parametrize(
    "node",
    [
        only_updates,
        ToolNode([remember]),
        lambda state: MODEL.bind_tools([repeat, delegate]).invoke(state["messages"]),
        lambda state: make_graph().invoke(state),
        build("x", nodes={"x": updates_parent}).compile(),
    ],
)
def test_a_node_that_does_not_route_declares_nothing(node):
    assert both(build("a", nodes={"a": node})) == []


def test_a_router_after_start_is_in_no_cycle():
    assert both(build("a b").add_conditional_edges(START, lambda state: state["entry"])) == []


def test_a_graph_behind_a_tool_is_checked():
    assert both(build("a", nodes={"a": ToolNode([delegate])})) == [("unbounded-loop", "a/x", "a/y")]


SERVICES = SimpleNamespace(graph=ENDLESS)


def test_a_graph_on_an_object_is_checked():
    builder = build("a", nodes={"a": lambda state: SERVICES.graph.invoke(state)})
    assert both(builder) == [("unbounded-loop", "a/x", "a/y")]


@bounded_command(BUDGET, on_exhausted=END)
def held(state, client=None):
    return Command(goto="a")


class Held:
    @bounded_command(BUDGET, on_exhausted=END)
    def __call__(self, state):
        return Command(goto="a")

    @bounded_command(BUDGET, on_exhausted=END)
    def go_round(self, state):
        return Command(goto="a")

    def only_calls(self, state):
        return self.go_round(state)

    def goes_by_itself(self, state):
        return Command(goto="a")


HELD_ROUTER = bounded("a", END, on_exhausted=END)


def by_command(node):
    return build("a", nodes={"a": {"action": node, "destinations": ("a", END)}})


@pytest.mark.parametrize(
    "builder",
    [
        by_command(functools.partial(held, client=1)),
        by_command(Held()),
        by_command(Held().only_calls),
        by_command(lambda state: held(state, 1)),
        build("a", a=(lambda state: HELD_ROUTER(state), ["a", END])),
    ],
)
def test_a_budget_is_seen_through_a_thin_wrapper(builder):
    assert both(builder) == []
    assert report(builder.compile().invoke({"messages": []})).attempts == 3


def test_a_wrapper_that_can_go_round_the_budget_is_unbounded():
    assert both(by_command(lambda state: held(state) if state["messages"] else go_back(state))) == [
        ("unbounded-loop", "a")
    ]


def test_a_method_is_not_held_by_the_other_methods_of_its_object():
    assert both(by_command(Held().goes_by_itself)) == [("unbounded-loop", "a")]


class Lazy:
    def __getattr__(self, name):
        raise RuntimeError("Not connected")

    def __call__(self, state):
        raise RuntimeError("Not connected")


class Unbound:
    @property
    def __class__(self):
        raise RuntimeError("Not connected")


CONFIGURABLE = init_chat_model("no-such-model", configurable_fields=["model"])


@pytest.mark.parametrize(
    "make", [Lazy, Unbound, lambda: CONFIGURABLE, lambda: RunnableLambda(idle) | CONFIGURABLE.with_retry()]
)
def test_a_lazy_client_is_not_loaded(make):
    client = make()
    for node in (lambda state: client, functools.partial(lambda state, client: {}, client=client)):
        assert both(build("a", nodes={"a": node})) == []
