"""Each way in which LangGraph repeats a write. Every test also runs unguarded, to show that it does."""

import asyncio
import signal
import sqlite3
import threading
from contextlib import closing, nullcontext
from dataclasses import dataclass

import pytest
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.errors import NodeTimeoutError
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command, RetryPolicy, interrupt
from typing_extensions import TypedDict

from langgraph_bounded import OutcomeUnknown, open_ledger
from langgraph_bounded.testing import ScriptedModel, tool_call

from .conftest import in_turns
from .support import eventually, guard, on_thread, one_node
from .worker import die

RETRY = RetryPolicy(initial_interval=0, jitter=False)
THREAD = on_thread("t")
# The store matters only where several processes share it.
ON_EACH_STORE = in_turns("setup", "unguarded", "sqlite", "postgres", "redis")


class Order(TypedDict, total=False):
    order_id: str
    receipt: str


@dataclass
class Setup:
    url: str | None
    ledger: object

    def guard(self, **options):
        return guard(self.ledger, **options) if self.ledger else lambda function: function

    @property
    def payments(self):
        return 1 if self.ledger else 2


@pytest.fixture(params=["unguarded", "sqlite"])
def setup(request, new_url):
    if request.param == "unguarded":
        yield Setup(None, None)
    else:
        with open_ledger(url := new_url(request.param)) as ledger:
            yield Setup(url, ledger)


@pytest.fixture
def paid():
    return []


@pytest.fixture
def refund(setup, mode, paid):
    @setup.guard()
    @mode.node
    def refund(order_id: str) -> str:
        """Refund an order."""
        paid.append(order_id)
        return f"receipt {len(paid)}"

    return refund


def refund_then(refund, mode, afterwards):
    def node(state):
        receipt = refund(state["order_id"])
        afterwards()
        return {"receipt": receipt}

    async def async_node(state):
        receipt = await refund(state["order_id"])
        afterwards()
        return {"receipt": receipt}

    return async_node if mode.is_async else node


def failing_once():
    errors = [ConnectionError()]

    def fail():
        if errors:
            raise errors.pop()

    return fail


def test_a_node_retry(setup, mode, refund, paid):
    graph = one_node(refund_then(refund, mode, failing_once()), Order, retry_policy=RETRY)
    assert mode.invoke(graph, {"order_id": "A1"})["receipt"] == f"receipt {setup.payments}"
    assert len(paid) == setup.payments


def test_a_node_retry_after_a_lost_reply(setup, mode, paid):
    lose_reply = failing_once()

    @setup.guard(compare=())
    @mode.node
    def node(state):
        paid.append(state["order_id"])
        lose_reply()

    with pytest.raises(OutcomeUnknown) if setup.ledger else nullcontext():
        mode.invoke(one_node(node, Order, retry_policy=RETRY), {"order_id": "A1"})
    assert len(paid) == setup.payments


@pytest.mark.parametrize("trouble", ["fails", "interrupts"])
def test_a_sibling_tool(setup, mode, refund, paid, trouble):
    stumble = failing_once() if trouble == "fails" else lambda: interrupt("sure?")

    @tool
    def notify() -> str:
        """Tell the customer."""
        eventually(lambda: paid and not (setup.ledger and setup.ledger.unfinished()))
        stumble()
        return "told"

    calls = [
        {"name": "refund", "args": {"order_id": "A1"}, "id": "1"},
        {"name": "notify", "args": {}, "id": "2"},
    ]
    graph = one_node(ToolNode([tool(refund), notify]), checkpointer=InMemorySaver(), retry_policy=RETRY)
    state = mode.invoke(graph, {"messages": [AIMessage("", tool_calls=calls)]}, THREAD)
    if trouble == "interrupts":
        state = mode.invoke(graph, Command(resume=True), THREAD)
    assert [message.content for message in state["messages"][1:]] == [f"receipt {setup.payments}", "told"]


def test_a_resume_after_an_interrupt(setup, mode, refund, paid):
    graph = one_node(refund_then(refund, mode, lambda: interrupt("sure?")), Order, InMemorySaver())
    mode.invoke(graph, {"order_id": "A1"}, THREAD)
    assert mode.invoke(graph, Command(resume=True), THREAD)["receipt"] == f"receipt {setup.payments}"


def test_time_travel(setup, mode, refund, paid):
    graph = one_node(refund_then(refund, mode, lambda: None), Order, InMemorySaver())
    mode.invoke(graph, {"order_id": "A1"}, THREAD)
    before = next(state for state in graph.get_state_history(THREAD) if state.next == ("write",))
    assert mode.invoke(graph, None, before.config)["receipt"] == f"receipt {setup.payments}"


def test_the_model_asks_twice(setup, mode, refund, paid):
    model = ScriptedModel([tool_call("refund", order_id="A1"), tool_call("refund", order_id=" A1"), "Done."])
    builder = StateGraph(MessagesState)
    builder.add_node("llm", lambda state: {"messages": [model.invoke(state["messages"])]})
    builder.add_node("tools", ToolNode([tool(refund)]))
    builder.add_edge(START, "llm").add_conditional_edges("llm", tools_condition).add_edge("tools", "llm")
    *_, request, answer, _ = mode.invoke(builder.compile(), {"messages": ["Refund A1"]})["messages"]
    assert (answer.content, answer.tool_call_id) == (f"receipt {setup.payments}", request.tool_calls[0]["id"])


def run_thread(bank, url, mode, given, script, then=None):
    """One worker of a deployment that shares a checkpoint file and a ledger."""
    setup = Setup(url, url and open_ledger(url))

    @setup.guard(scope="thread", lease=60)
    @mode.node
    def refund(order_id):
        bank.add("paid")
        for name in script:
            bank.wait_for(name)
        return "receipt"

    def node(state):
        bank.add("entered")
        receipt = mode.call(refund, state["order_id"])
        return then() if then else {"receipt": receipt}

    with closing(sqlite3.connect(bank.directory / "checkpoints.db", check_same_thread=False)) as connection:
        graph = one_node(node, Order, SqliteSaver(connection))
        bank.add("results", graph.invoke(given, THREAD, durability="sync")["receipt"])


@ON_EACH_STORE
def test_a_crash_before_the_checkpoint(setup, mode, bank, spawn):
    worker = spawn(run_thread, bank, setup.url, mode, {"order_id": "A1"}, [], die)
    worker.join(60)
    assert worker.exitcode == -signal.SIGKILL
    spawn(run_thread, bank, setup.url, mode, None, []).join(60)
    assert (len(bank.read("paid")), bank.read("results")) == (setup.payments, ["receipt"])


@ON_EACH_STORE
def test_a_second_worker_takes_the_thread(setup, mode, bank, spawn):
    first = spawn(run_thread, bank, setup.url, mode, {"order_id": "A1"}, ["go on"])
    bank.wait_for("paid")
    second = spawn(run_thread, bank, setup.url, mode, None, [])
    bank.wait_for("entered", 2)
    bank.add("go on")
    first.join(60)
    second.join(60)
    assert (len(bank.read("paid")), bank.read("results")) == (setup.payments, ["receipt"] * 2)


@pytest.mark.parametrize("guarded", ["the thread", "the node"])
def test_a_timed_out_thread_goes_on_and_its_write_lands(setup, paid, guarded):
    started, land = threading.Event(), threading.Event()

    def pay(order_id):
        started.set()
        land.wait(60)
        paid.append(order_id)
        return "receipt"

    inner = setup.guard()(pay) if guarded == "the thread" else pay

    async def node(state):
        return {"receipt": await asyncio.to_thread(inner, state["order_id"])}

    outer = setup.guard(compare=())(node) if guarded == "the node" else node

    async def time_out_then_run_again():
        while not started.is_set():  # On a busy machine, the time can run out before the write has begun.
            with pytest.raises(NodeTimeoutError):
                await one_node(outer, Order, timeout=1).ainvoke({"order_id": "A1"})
        land.set()
        with pytest.raises(OutcomeUnknown) if setup.ledger and guarded == "the node" else nullcontext():
            await one_node(outer, Order).ainvoke({"order_id": "A1"})

    asyncio.run(time_out_then_run_again())
    assert len(paid) == setup.payments
