"""A write that is still unknown when its run ends makes the run fail, whatever cut the write short."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from typing import TypedDict

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware
from langchain_core.messages import ToolMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint, task
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.types import Command

from langgraph_bounded import (
    BoundedState,
    Budget,
    BudgetExceeded,
    NotApplied,
    OutcomeUnknown,
    bounded_router,
    with_budget,
)
from langgraph_bounded.middleware import BoundedMiddleware
from langgraph_bounded.testing import ScriptedModel, tool_call

from ..support.loops import is_valid, verdict
from .support import guard, on_thread, one_node

UNKNOWN = ("failed", "write_unknown")


class Timeout(AgentMiddleware):
    """Gives up on a tool once its write has begun, and tells the model so."""

    def __init__(self, begun, threads):
        self.begun, self.threads = begun, threads

    def wrap_tool_call(self, request, handler):
        self.threads.submit(copy_context().run, handler, request)  # A thread cannot be cancelled, so it goes on.
        self.begun.wait(60)
        return ToolMessage("Timed out.", tool_call_id=request.tool_call["id"])

    async def awrap_tool_call(self, request, handler):
        with suppress(TimeoutError):
            async with asyncio.timeout(None) as limit:
                waiting = asyncio.create_task(asyncio.to_thread(self.begun.wait, 60))
                waiting.add_done_callback(lambda _: limit.reschedule(0))
                await handler(request)
        return ToolMessage("Timed out.", tool_call_id=request.tool_call["id"])


@pytest.mark.parametrize("timeout", ["before ours", "after ours"])
def test_a_timeout_middleware_that_cuts_a_write_short(ledger, mode, timeout):
    begun, may_end, paid = threading.Event(), threading.Event(), []

    def pay(order_id: str):
        """Refund."""
        paid.append(order_id)
        begun.set()
        may_end.wait(60)

    async def apay(order_id: str):
        """Refund."""
        paid.append(order_id)
        begun.set()
        await asyncio.sleep(60)

    refund = tool("refund")(guard(ledger)(apay if mode.is_async else pay))
    model = ScriptedModel([tool_call("refund", order_id="A1"), "It is refunded."])
    with ThreadPoolExecutor(1) as threads:
        middleware = [Timeout(begun, threads), BoundedMiddleware(Budget(attempts=5))]
        agent = create_agent(model, [refund], middleware=middleware[:: 1 if timeout == "before ours" else -1])
        try:
            state = mode.invoke(agent, {"messages": ["refund it"]})
        finally:
            may_end.set()
    assert (verdict(state), paid, is_valid(state["messages"])) == (UNKNOWN, ["A1"], True)


class Order(BoundedState, total=False):
    order_id: str
    note: str


def checkout(node, **options):
    """A bounded graph in which `node` is followed by `thank`, also after an error."""
    builder = StateGraph(Order).add_node("pay", node, **options).add_edge(START, "pay").add_edge("pay", "thank")
    builder.add_node("thank", lambda state: {"note": "thanked"})
    router = bounded_router(lambda state: END, Budget(attempts=3), on_exhausted=END)
    return builder.add_conditional_edges("thank", router).compile()


def test_a_nodes_timeout_with_the_users_own_handler(ledger):
    @guard(ledger, compare=())
    async def pay(state):
        await asyncio.sleep(60)

    graph = checkout(pay, timeout=1.5, error_handler=lambda state: Command(goto="thank"))
    state = asyncio.run(graph.ainvoke({"order_id": "A1"}))
    assert (verdict(state), state["note"]) == (UNKNOWN, "thanked")


@pytest.mark.parametrize(
    ("error", "then", "expected"),
    [
        (TimeoutError, "nothing", UNKNOWN),
        (TimeoutError, "reconcile", ("completed", None)),
        (NotApplied, "nothing", ("completed", None)),
    ],
)
def test_an_error_that_the_node_swallows(ledger, mode, error, then, expected):
    def write(order_id):
        raise error

    @mode.node
    def pay(state):
        with suppress(error):
            guard(ledger)(write)("A1")
        if then == "reconcile":
            guard(ledger, reconcile=lambda: "found")(write)("A1")

    state = mode.invoke(checkout(pay), {"order_id": "A1"})
    assert (verdict(state), state["note"]) == (expected, "thanked")


class Plain(TypedDict, total=False):
    order_id: str


def swallowing(ledger, mode):
    """A node that leaves a write unknown, and says nothing."""

    @guard(ledger)
    def refund(order_id):
        raise TimeoutError

    @mode.node
    def pay(state):
        with suppress(TimeoutError, OutcomeUnknown):
            refund("A1")
        return {}

    return pay


GRAPHS = {
    "plain": lambda node: one_node(node, Plain),
    "with a router": checkout,
    "with_budget": lambda node: with_budget(one_node(node, Plain), Budget()),
}


@pytest.mark.parametrize("outer", ["with a router", "with_budget"])
@pytest.mark.parametrize("inner", GRAPHS)
@pytest.mark.parametrize("nesting", ["a node", "called by a node", "two deep"])
def test_an_error_that_a_nested_graph_swallows(ledger, mode, outer, inner, nesting):
    graph = GRAPHS[inner](swallowing(ledger, mode))

    def call(state):
        graph.invoke({"order_id": "A1"})

    async def acall(state):
        await graph.ainvoke({"order_id": "A1"})

    nodes = {"a node": graph, "called by a node": acall if mode.is_async else call, "two deep": one_node(graph, Plain)}
    assert verdict(mode.invoke(GRAPHS[outer](nodes[nesting]), {"order_id": "A1"})) == UNKNOWN


def test_an_error_that_a_subgraph_with_a_memory_of_its_own_swallows(ledger, mode):
    graph = checkout(one_node(swallowing(ledger, mode), Plain, checkpointer=True))
    graph.checkpointer = InMemorySaver()
    assert verdict(mode.invoke(graph, {"order_id": "A1"}, on_thread("1"))) == UNKNOWN


@pytest.mark.parametrize("how", ["resolve", "release"])
def test_a_write_that_a_later_node_settles_is_not_unknown(ledger, mode, how):
    result = ["found"] if how == "resolve" else []

    def settle(state):
        getattr(ledger, how)(*ledger.unknown(), *result)

    async def asettle(state):
        await getattr(ledger, f"a{how}")(*await ledger.aunknown(), *result)

    steps = [("pay", swallowing(ledger, mode)), ("settle", asettle if mode.is_async else settle)]
    graph = with_budget(StateGraph(Plain).add_sequence(steps).add_edge(START, "pay").compile(), Budget())
    assert (verdict(mode.invoke(graph, {"order_id": "A1"})), ledger.unknown()) == (("completed", None), [])


def test_the_notice_of_a_stop_tells_of_an_unknown_write(ledger, mode):
    builder = StateGraph(MessagesState).add_node("pay", swallowing(ledger, mode))
    graph = with_budget(builder.add_edge(START, "pay").add_edge("pay", "pay").compile(), Budget(attempts=2))
    state = mode.invoke(graph, {"messages": ["refund it"]})
    notice = state["messages"][-1]
    assert verdict(state) == tuple(notice.response_metadata["bounded"].values()) == UNKNOWN
    assert "may or may not" in notice.text


def test_a_stopped_entrypoint_tells_of_an_unknown_write(ledger, mode):
    pay = task(swallowing(ledger, mode))

    def flow(order):
        while True:
            pay(order).result()

    async def aflow(order):
        while True:
            await pay(order)

    with pytest.raises(BudgetExceeded, match="write_unknown") as raised:
        mode.invoke(with_budget(entrypoint()(aflow if mode.is_async else flow), Budget(attempts=2)), "A1")
    assert (raised.value.report.outcome, raised.value.report.detail) == ("failed", "refund")


def test_a_write_that_a_stop_refuses_does_not_release_the_one_around_it(ledger, mode):
    paid = []
    notify = guard(ledger, "notify")(lambda order_id: paid.append("notice"))
    loop = StateGraph(Plain).add_node("work", lambda state: {}).add_edge(START, "work").add_edge("work", "work")
    endless = loop.compile()

    @guard(ledger, compare=())
    @mode.node
    def refund(state):
        paid.append("refund")
        endless.invoke(state)
        notify("A1")

    state = mode.invoke(with_budget(one_node(refund, Plain), Budget(attempts=2)), {"order_id": "A1"})
    assert (verdict(state), paid) == (UNKNOWN, ["refund"])
    assert [(record.name, record.error_type) for record in ledger.unknown()] == [("refund", "WriteRefused")]
