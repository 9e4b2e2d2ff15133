"""What can be guarded, what the guard keeps, and the mistakes that it names."""

import functools
import inspect
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Literal

import httpx
import pytest
from langchain_core.callbacks import CallbackManagerForToolRun
from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableConfig, RunnableLambda
from langchain_core.tools import BaseTool, StructuredTool, Tool, ToolException, tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.prebuilt import InjectedState, InjectedStore, ToolNode, ToolRuntime
from langgraph.runtime import Runtime
from langgraph.store.base import BaseStore
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command, StreamWriter, interrupt
from typing_extensions import TypedDict

from langgraph_bounded import KeyConflict, NotApplied, OutcomeUnknown, UsageError, idempotent, retrying
from langgraph_bounded._shared import context as _run

from ..support.servers import free_port
from .support import Shop, guard, on_thread, one_node


class Order(TypedDict, total=False):
    order_id: str


def test_a_node_keeps_what_langgraph_reads(ledger, mode):
    seen = []

    @guard(ledger, compare=(), scope="thread")
    @mode.node
    def pay(
        state: Order, config: RunnableConfig, runtime: Runtime, store: BaseStore, writer: StreamWriter
    ) -> Command[Literal["ship"]]:
        """Pay."""
        seen.append((config["configurable"]["thread_id"], runtime.store is store))
        writer("paying")
        return Command(goto="ship")

    builder = StateGraph(Order).add_node(pay).add_node("ship", lambda state: seen.append("ship"))
    graph = builder.add_edge(START, "pay").compile(store=InMemoryStore())
    streamed = [mode.stream(graph, {"order_id": 1}, on_thread("t"), stream_mode="custom") for _ in range(2)]
    assert (streamed, seen) == ([["paying"], []], [("t", True), "ship", "ship"])
    assert ("pay", "ship") in [edge[:2] for edge in graph.get_graph().edges]
    assert (pay.__doc__, inspect.iscoroutinefunction(pay)) == ("Pay.", mode.is_async)


def test_a_subgraph_that_a_node_calls_stays_visible(ledger):
    inner = one_node(lambda state: None, Order)

    @guard(ledger, compare=())
    @retrying()
    def node(state):
        return inner.invoke(state)

    assert [name for name, _ in one_node(node, Order).get_subgraphs()] == ["write"]


def test_methods_partials_and_callable_objects(ledger, mode):
    paid = []

    def pay(order_id, amount=1):
        paid.append(order_id)

    class Payments:
        @guard(ledger, key=lambda self, order_id: self.prefix + order_id, compare=())
        @mode.node
        def by_function(self, order_id):
            pay(order_id)

        @guard(ledger)
        @mode.node
        def method(self, order_id):
            pay(order_id)

        @guard(ledger)
        @classmethod
        @mode.node
        def of_class(cls, order_id):
            pay(order_id)

        prefix = "x"
        static = guard(ledger)(staticmethod(mode.node(pay)))
        __call__ = mode.node(lambda self, order_id: pay(order_id))

    for _ in range(2):
        new = Payments()
        partial = guard(ledger)(functools.partial(mode.node(pay), amount=2))
        writes = [new.by_function, new.method, new.of_class, new.static, guard(ledger)(new), partial]
        for number, write in enumerate(writes):
            mode.call(write, str(number))
    assert paid == list("012345")


def ask(mode, guarded, call_id, **args):
    call = {"name": guarded.name, "args": args, "id": call_id}
    graph = one_node(ToolNode([guarded]), store=InMemoryStore())
    return mode.invoke(graph, {"messages": [AIMessage("", tool_calls=[call])]})["messages"][-1]


@pytest.mark.parametrize("ready", [False, True], ids=["function", "ready tool"])
def test_a_tools_injected_arguments_arrive_and_are_not_compared(ledger, mode, ready):
    @mode.node
    def refund(
        order_id: str,
        amount: float,
        runtime: ToolRuntime,
        config: RunnableConfig,
        state: Annotated[dict, InjectedState],
        memory: Annotated[BaseStore, InjectedStore()],
        store: str = "Berlin",
    ):
        """Refund an order."""
        return runtime.tool_call_id, (len(state["messages"]), memory is runtime.store, bool(config))

    as_tool = tool(response_format="content_and_artifact")
    guarded = guard(ledger)(as_tool(refund)) if ready else as_tool(guard(ledger)(refund))
    assert guarded.tool_call_schema.model_json_schema() == as_tool(refund).tool_call_schema.model_json_schema()
    ask(mode, guarded, "c1", order_id="A1", amount=10)
    replay = ask(mode, guarded, "c2", order_id="A1", amount="10")
    assert (replay.content, replay.artifact, replay.tool_call_id) == ("c1", (1, True, True), "c2")
    with pytest.raises(KeyConflict, match="store"):
        ask(mode, guarded, "c3", order_id="A1", amount=10, store="Paris")


class SyncTool(BaseTool):
    name: str = "refund"
    description: str = "Refund an order."
    pay: object

    def _run(self, order_id: str, run_manager: CallbackManagerForToolRun | None = None):
        return self.pay(order_id)


class DelegatingTool(SyncTool):
    async def _arun(self, order_id: str):
        return self._run(order_id)


def json_schema_tool(pay):
    schema = {"type": "object", "properties": {"order_id": {"type": "string"}, "note": {"type": "string"}}}
    return StructuredTool(name="refund", args_schema=schema, func=lambda **given: pay(given["order_id"]))


@pytest.mark.parametrize(
    "make",
    [
        lambda pay: SyncTool(pay=pay),
        lambda pay: DelegatingTool(pay=pay),
        lambda pay: Tool("refund", pay, "Refund an order."),
        lambda pay: StructuredTool.from_function(pay, description="Refund an order."),
        json_schema_tool,
    ],
)
def test_every_kind_of_ready_tool(ledger, mode, make):
    paid = []

    def pay(order_id):
        paid.append(order_id)
        if order_id == "bad":
            raise ToolException("lost")
        return len(paid)

    original = make(pay)
    original.handle_tool_error = True
    guarded = guard(ledger)(original)
    assert (type(guarded), guarded.args) == (type(original), original.args)
    assert guarded.invoke({"order_id": "A1"}) == mode.invoke(guarded, {"order_id": "A1"}) == 1
    assert original.invoke({"order_id": "A1"}) == 2
    assert mode.invoke(guarded, {"order_id": "bad"}) == "lost"
    with pytest.raises(OutcomeUnknown):
        mode.invoke(guarded, {"order_id": "bad"})


def test_an_optional_argument_of_a_json_schema_tool_is_compared(ledger):
    guarded = guard(ledger)(json_schema_tool(str))
    guarded.invoke({"order_id": "A1"})
    with pytest.raises(KeyConflict, match="note"):
        guarded.invoke({"order_id": "A1", "note": "twice"})


@pytest.mark.parametrize("in_thread", [False, True])
def test_not_applied_from_a_nested_guard_does_not_release_the_outer_one(ledger, mode, in_thread):
    @guard(ledger, "inner")
    def inner(order_id):
        raise NotApplied

    @guard(ledger, "outer")
    @mode.node
    def outer(order_id):
        with ThreadPoolExecutor() as threads:
            try:
                threads.submit(inner, order_id).result() if in_thread else inner(order_id)
            except NotApplied as error:
                if order_id == "own word":
                    raise NotApplied from error
                raise

    for order_id in ("passed on", "own word"):
        with pytest.raises(NotApplied):
            mode.call(outer, order_id)
    assert [(record.name, record.key) for record in ledger.unknown()] == [("outer", "passed on")]


@pytest.mark.parametrize(("single_request", "attempts"), [(False, 1), (True, 3)])
def test_retrying_inside_a_guard_repeats_only_what_would_release(ledger, mode, single_request, attempts):
    sent = []

    @guard(ledger, single_request=single_request)
    @retrying(initial_interval=0, jitter=False)
    @mode.node
    def refund(order_id):
        sent.append(order_id)
        httpx.post(f"http://127.0.0.1:{free_port()}", trust_env=False)

    with pytest.raises(httpx.ConnectError):
        mode.call(refund, "A1")
    assert (len(sent), _run.open_guard.get()) == (attempts, None)


def test_a_tool_call_is_told_which_writes_are_unknown(ledger, mode):
    shop, noted = Shop(ledger, mode), {}
    token = _run.unknown_writes.set(noted)
    try:
        shop.then.append(TimeoutError())
        for error in (TimeoutError, OutcomeUnknown):
            noted.clear()
            with pytest.raises(error):
                shop.refund()("A1")
            assert list(noted.values()) == ["refund"]
        shop.refund(reconcile=lambda: "found")("A1")
        assert noted == {}
    finally:
        _run.unknown_writes.reset(token)


def test_an_interrupt_inside_a_guard_is_an_error(ledger, mode):
    node = guard(ledger, compare=())(mode.node(lambda state: interrupt("sure?")))
    with pytest.raises(UsageError, match="Ask first"):
        mode.invoke(one_node(node, Order, InMemorySaver()), {"order_id": "A1"}, on_thread("t"))
    assert len(ledger.unknown()) == 1


def test_reconcile_may_ask_a_person(ledger, mode):
    reconcile = mode.node(lambda state: interrupt("what happened?"))
    node = guard(ledger, compare=(), reconcile=reconcile)(mode.node(lambda state: 1 / 0))
    graph = one_node(node, Order, InMemorySaver())
    with pytest.raises(ZeroDivisionError):
        mode.invoke(graph, {"order_id": "A1"}, on_thread("t"))
    assert "__interrupt__" in mode.invoke(graph, None, on_thread("t"))
    assert mode.invoke(graph, Command(resume={"order_id": "paid"}), on_thread("t")) == {"order_id": "paid"}


def test_a_call_may_not_enter_its_own_key(ledger, mode):
    @guard(ledger, compare=())
    def inner(order_id):
        return "inner"

    outer = guard(ledger, compare=())(mode.node(lambda order_id, then: inner(then)))
    assert mode.call(outer, "A1", "B2") == "inner"
    with pytest.raises(UsageError, match="its own key"):
        mode.call(outer, "C3", "C3")


async def later(order_id):
    return order_id


def stream(order_id):
    yield order_id


async def async_stream(order_id):
    yield order_id


@pytest.mark.parametrize("lazy", [later, stream, async_stream])
def test_work_that_would_happen_after_the_return_is_refused(ledger, mode, lazy):
    with pytest.raises(UsageError, match="outside @idempotent"):
        mode.call(guard(ledger)(mode.node(lambda order_id: lazy(order_id))), "A1")


def refund(order_id: str, amount: float): ...


@pytest.mark.parametrize(
    ("options", "target", "message"),
    [
        ({"name": " "}, refund, "name"),
        ({"name": refund}, refund, "name"),
        ({"ledger": "postgresql://u:secret@db"}, refund, "open_ledger"),
        ({"key": ()}, refund, "key is empty"),
        ({"key": 1}, refund, "key must be"),
        ({"key": "order"}, refund, "order_id, amount"),
        ({"key": later}, refund, "async"),
        ({"key": lambda order_id: order_id}, refund, "compare must be given"),
        ({}, lambda state: None, "compare must be given"),
        ({"compare": "amuont"}, refund, "order_id, amount"),
        ({"compare": None}, refund, r"\(\) to compare nothing"),
        ({"scope": "user"}, refund, "scope must be"),
        ({"scope": None}, refund, "scope must be"),
        ({"single_request": "no"}, refund, "True or False"),
        ({"ttl": 0}, refund, "ttl"),
        ({"ttl": "60"}, refund, "timedelta"),
        ({"lease": float("inf")}, refund, "lease"),
        ({"wait": float("nan")}, refund, "wait"),
        ({"wait": True}, refund, "wait"),
        ({"on_unknown": "ignore"}, refund, '"retry"'),
        ({"reconcile": "lookup"}, refund, "reconcile"),
        ({"reconcile": later}, refund, "async"),
        ({"reconcile": lambda order_id, amount, client: None}, refund, "'client'"),
        ({}, stream, "generator"),
        ({}, async_stream, "generator"),
        ({}, Order, "guards a function"),
        ({}, RunnableLambda(refund), "invokes it"),
    ],
)
def test_a_mistake_is_refused_at_decoration(ledger, options, target, message):
    with pytest.raises((TypeError, ValueError), match=message) as refusal:
        idempotent(**{"name": "refund", "ledger": ledger, "key": "order_id", "scope": "global", **options})(target)
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize("option", ["key", "reconcile"])
def test_a_methods_companion_is_never_handed_self_for_an_argument(ledger, option):
    def refund(self, order_id, amount): ...

    def guarded(companion):
        return guard(ledger, compare=(), **{option: companion})(refund)

    for unclear in (lambda order: order, lambda order, amount: order):
        with pytest.raises(TypeError, match="could mean self or order_id"):
            guarded(unclear)
    for clear in (lambda order_id: 1, lambda _, order: 1, lambda shop, order_id: 1, lambda shop, order, total: 1):
        guarded(clear)
