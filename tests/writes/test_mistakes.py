"""A model's mistake goes back to the model and leaves no record. A developer's mistake stays loud."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path
from typing import Annotated, Any

import pytest
from langchain.agents import create_agent
from langchain_core.messages import ToolMessage
from langchain_core.tools import StructuredTool, ToolException, tool
from langchain_mcp_adapters.client import MultiServerMCPClient
from langchain_mcp_adapters.tools import load_mcp_tools
from langgraph.prebuilt import InjectedState
from mcp.types import CallToolResult, TextContent
from pydantic import BaseModel, ValidationError

from langgraph_bounded import Budget, KeyConflict, UsageError, report
from langgraph_bounded.ledgers import Row
from langgraph_bounded.testing import ScriptedModel, tool_call

from ..support.loops import as_agent, as_graph
from ..support.modes import Mode
from ..support.pairs import in_pairs
from .support import guard, one_node

ASYNC = Mode(is_async=True)
SCHEMA = {
    "type": "object",
    "properties": {
        "order_id": {"type": ["string", "integer"]},
        "amount": {"type": "number", "minimum": 1},
        "line": {"type": "integer", "default": 1},
        "currency": {"type": ["string", "null"], "default": "EUR"},
        "items": {"type": "array", "items": {"$ref": "#/$defs/Item"}},
    },
    "required": ["amount"],
    "$defs": {"Item": {"properties": {"sku": {}, "count": {"default": 1}, "gift": {"default": False}}}},
}


@pytest.fixture(params=[as_graph, as_agent])
def form(request):
    return request.param


def asking(form, mode, refund, *calls):
    """An agent whose model makes these calls, one a round."""
    model = ScriptedModel([*(tool_call(refund.name, **args) for args in calls), "Done."])
    return form(mode, model, Budget(attempts=20), [refund])


def answers(state):
    return [(message.status, message.text) for message in state["messages"] if isinstance(message, ToolMessage)]


def schema_tool(mode, paid, schema=SCHEMA, decorate=lambda body: body):
    body = decorate(mode.node(lambda **arguments: paid.append(arguments) or "paid"))
    return StructuredTool(
        name="refund", description="Refund.", args_schema=schema, **{"coroutine" if mode.is_async else "func": body}
    )


class Order(BaseModel):
    order_id: str | None = None


def tools(ledger, mode, paid):
    """Each way in which a key can come from a model's argument."""

    def plain(order_id: str | None = None, note: str = ""):
        """Refund."""
        return paid.append(order_id) or "paid"

    def untyped(order_id: Any = None):
        """Refund."""
        return paid.append(order_id) or "paid"

    def nested(order: Order):
        """Refund."""
        return paid.append(order) or "paid"

    def loose(order: dict):
        """Refund."""
        return paid.append(order) or "paid"

    pay = guard(ledger, key="reference")(lambda reference: paid.append(reference) or "paid")

    def delegating(order_id: str):
        """Refund."""
        return pay(order_id)

    def keyed(function, **options):
        return tool(guard(ledger, **options)(mode.node(function)))

    return {
        "parameter": keyed(plain),
        "ready tool": guard(ledger)(tool(mode.node(plain))),
        "key function": keyed(plain, key=lambda order_id, note: order_id.upper(), compare=()),
        "key function of everything": keyed(plain, key=lambda *args, **kwargs: int(kwargs["order_id"]), compare=()),
        "untyped": keyed(untyped),
        "field": keyed(nested, compare=()),
        "field by function": keyed(nested, key=lambda order: order.order_id, compare=()),
        "entry": keyed(loose, compare=()),
        "helper": tool(mode.node(delegating)),
        "schema": guard(ledger)(schema_tool(mode, paid, SCHEMA | {"required": []})),
        "open schema": guard(ledger)(schema_tool(mode, paid, {"type": "object"})),
        "schema by reference": guard(ledger)(
            schema_tool(mode, paid, {"$ref": "#/$defs/Refund", "$defs": {"Refund": {"properties": {"order_id": True}}}})
        ),
        "schema by function": guard(ledger, key=lambda order_id: order_id, compare=())(
            schema_tool(mode, paid, SCHEMA | {"required": []})
        ),
    }


BLANKS = [{"order_id": ""}, {"order_id": " \n"}, {"order_id": None}, {}]


@in_pairs
@pytest.mark.parametrize(
    ("kind", "mistakes"),
    [
        *((kind, BLANKS) for kind in ("parameter", "ready tool", "key function", "key function of everything")),
        *((kind, BLANKS) for kind in ("field", "field by function", "entry", "schema", "schema by function")),
        *((kind, BLANKS) for kind in ("open schema", "schema by reference")),
        ("untyped", [*BLANKS, {"order_id": 1.5}, {"order_id": True}, {"order_id": ["7"]}]),
        ("helper", BLANKS[:2]),
    ],
)
def test_a_model_mends_its_own_empty_key(ledger, mode, form, kind, mistakes):
    refund = tools(ledger, mode, paid := [])[kind]
    is_nested = "schema" not in kind and "order" in refund.args  # An older `args` raises for an open schema.
    calls = [{"order": args} if is_nested else args for args in (*mistakes, {"order_id": "7"})]
    state = mode.invoke(asking(form, mode, refund, *calls), {"messages": ["refund it"]})
    *errors, last = answers(state)
    assert [(status, "Nothing was done" in text, "note" in text) for status, text in errors] == [
        ("error", True, False)
    ] * len(mistakes)
    assert all(("reference" if kind == "helper" else "order_id") in text for _, text in errors)
    assert (last, len(paid), report(state).outcome, ledger.unfinished()) == (("success", "paid"), 1, "completed", [])


@pytest.mark.parametrize("bug", ["state", "injected", "scope", "key function", "type", "helper", "subgraph", "call"])
def test_a_developers_mistake_is_not_blamed_on_the_model(ledger, mode, form, bug):
    pay = guard(ledger, key="reference")(lambda reference: "paid")
    subgraph = one_node(guard(ledger, key="messages", compare=())(lambda state: {}))
    ready = guard(ledger)(schema_tool(Mode(is_async=False), []))
    inside = {
        "helper": lambda: pay(None),
        "subgraph": lambda: subgraph.invoke({"messages": []}),
        "call": lambda: ready.invoke({"order_id": "A1"}),
    }
    options = {
        "state": {"key": lambda state, note: state.get("order_id"), "compare": ()},
        "injected": {"key": "state"},
        "scope": {"scope": lambda config: ""},
        "key function": {"key": lambda order_id, note: None, "compare": ()},
        "type": {"key": "amount"},
    }

    @tool
    @guard(ledger, **options.get(bug, {"name": "outer"}))
    @mode.node
    def refund(order_id: str, amount: float, note: str, state: Annotated[dict, InjectedState]):
        """Refund."""

    @tool
    @mode.node
    def relay(order_id: str, amount: float, note: str):
        """Refund."""
        inside[bug]()

    agent = asking(form, mode, relay if bug in inside else refund, {"order_id": "A1", "amount": 1.5, "note": ""})
    with pytest.raises(UsageError):
        mode.invoke(agent, {"messages": ["refund it"]})


@pytest.mark.parametrize("guarded", ["the tool", "its function"])
def test_a_model_mends_what_a_json_schema_refuses(ledger, mode, form, guarded):
    paid = []
    refund = (
        guard(ledger)(schema_tool(mode, paid))
        if guarded == "the tool"
        else schema_tool(mode, paid, SCHEMA, guard(ledger))
    )
    calls = [{"order_id": "A1", **more} for more in ({}, {"amount": 0}, {"amount": "ten"}, {"amount": 10})]
    state = mode.invoke(asking(form, mode, refund, *calls), {"messages": ["refund it"]})
    assert [(status, "amount" in text) for status, text in answers(state)] == [("error", True)] * 3 + [
        ("success", False)
    ]
    assert (paid, ledger.unfinished()) == (calls[-1:], [])


@pytest.mark.parametrize(
    "rule",
    [
        {"allOf": [{"required": ["order_id"]}, {"required": ["amount"]}]},
        {"required": ["order_id"], "if": {"required": ["order_id"]}, "then": {"required": ["amount"]}},
    ],
)
def test_a_model_hears_of_an_argument_that_a_part_of_the_schema_requires(ledger, mode, rule):
    refund = guard(ledger)(schema_tool(mode, paid := [], {"properties": SCHEMA["properties"], **rule}))
    state = mode.invoke(asking(as_graph, mode, refund, {"order_id": "A1"}), {"messages": ["refund it"]})
    assert ([(status, "amount" in text) for status, text in answers(state)], paid) == ([("error", True)], [])


def test_a_program_may_leave_out_what_the_tools_function_has_a_default_for(ledger):
    refund = StructuredTool(
        name="refund", description="Refund.", args_schema=SCHEMA, func=lambda order_id, amount=5: amount
    )
    assert guard(ledger)(refund).invoke({"order_id": "A1"}) == 5


@pytest.mark.parametrize("amount", [{"$ref": "http://127.0.0.1:1/amount"}, {"type": "money"}, {"pattern": "("}, True])
def test_a_schema_that_cannot_judge_lets_the_call_through(ledger, mode, amount):
    refund = guard(ledger)(schema_tool(mode, paid := [], {"properties": {"order_id": {}, "amount": amount}}))
    mode.invoke(asking(as_graph, mode, refund, {"order_id": "A1", "amount": "10"}), {"messages": ["refund it"]})
    assert len(paid) == 1


GUARD_IN_A_LOOP = """
import asyncio
from blockbuster import blockbuster_ctx
from langchain_core.tools import StructuredTool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph_bounded import BoundedState, idempotent, open_ledger, tool_node
from langgraph_bounded.testing import ScriptedModel, tool_call

class State(MessagesState, BoundedState): ...

async def pay(**arguments): ...

async def serve(tool):
    with blockbuster_ctx() as detector:
        detector.functions["threading.Lock.acquire"].deactivate()
        refund = idempotent("refund", ledger=ledger, key="order_id", scope="global")(tool)
    graph = StateGraph(State).add_node("tools", tool_node([refund])).add_edge(START, "tools").compile()
    reply = ScriptedModel([tool_call("refund", order_id=7)]).invoke("refund it")
    with blockbuster_ctx() as detector:
        detector.functions["threading.Lock.acquire"].deactivate()
        print((await graph.ainvoke({"messages": [reply]}))["messages"][-1].text)

ledger, schema = open_ledger("memory://"), {"properties": {"order_id": {"type": "string"}}}
asyncio.run(serve(StructuredTool(name="refund", description="Refund.", args_schema=schema, coroutine=pay)))
"""


def test_the_first_check_of_a_schema_does_not_block_the_loop():
    """`langgraph dev` has this detector, and jsonschema reads files when it is imported."""
    ran = subprocess.run([sys.executable, "-c", GUARD_IN_A_LOOP], capture_output=True, text=True)
    assert "7 is not of type 'string'" in ran.stdout, ran.stderr


def test_a_stock_agent_hears_of_a_missing_argument_too(ledger, mode):
    refund = guard(ledger)(schema_tool(mode, paid := []))
    model = ScriptedModel([tool_call("refund", order_id="A1"), tool_call("refund", order_id="A1", amount=5), "Done."])
    (status, text), last = answers(mode.invoke(create_agent(model, [refund]), {"messages": ["refund it"]}))
    assert (status, "amount" in text, last, len(paid)) == ("error", True, ("success", "paid"), 1)


SAME = [
    {"items": [{"sku": "a"}]},
    {"items": [{"sku": "a", "count": 1}], "currency": "EUR"},
    {"items": [{"sku": "a", "gift": False, "count": 1.0}], "line": 1},
]
OTHER = [SAME[0] | {"currency": "USD"}, {"items": [{"sku": "a", "count": 2}]}, {"items": [{"sku": "a", "gift": 0}]}]


@pytest.mark.parametrize("key", ["order_id", ("order_id", "line"), lambda order_id, line: (order_id, line)])
@pytest.mark.parametrize("first", SAME)
def test_a_default_that_is_left_out_equals_the_same_default_given(ledger, mode, key, first):
    options = {"compare": ("items", "currency")} if callable(key) else {}
    refund = guard(ledger, key=key, **options)(schema_tool(mode, paid := []))
    given = {"order_id": "A1", "amount": 5}
    assert {mode.invoke(refund, given | more) for more in (first, *SAME)} == {"paid"}
    for more in (*OTHER, SAME[0] | {"currency": None}):
        with pytest.raises(KeyConflict):
            mode.invoke(refund, given | more)
    assert paid == [given | first]


def test_defaults_are_equal_in_records_of_the_first_release(ledger, mode):
    """The fixture holds the rows that 0.1.0 stored for each of `SAME`, with its index as the order."""
    for id, token, body, result in json.loads((Path(__file__).parent / "formats/1.defaults.json").read_text()):
        ledger.insert(Row(id, token, True, body, bytes.fromhex(result)))
    refund = guard(ledger)(schema_tool(mode, paid := []))
    for order_id in range(len(SAME)):
        given = {"order_id": order_id, "amount": 5}
        assert {mode.invoke(refund, given | more) for more in SAME} == {"paid"}
        for more in OTHER:
            with pytest.raises(KeyConflict):
                mode.invoke(refund, given | more)
    assert paid == []


def mcp_session(payments):
    server = {"command": sys.executable, "args": [str(Path(__file__).with_name("mcp_server.py")), str(payments)]}
    return MultiServerMCPClient({"shop": server | {"transport": "stdio"}}).session("shop")


def assert_answered_as_in(conversation, state):
    for (args, status, words), answer in zip(conversation, answers(state), strict=True):
        assert (answer[0], words in answer[1]) == (status, True), (args, answer)


def test_the_tools_of_a_real_mcp_server(ledger, form, tmp_path):
    payments = tmp_path / "payments"
    paying = {"order_id": "A1", "amount": 20, "to": {"iban": "NO93"}}
    conversation = [
        ({"amount": 20}, "error", "'order_id' is missing"),
        ({"order_id": "", "amount": 20}, "error", "'order_id' must be"),
        ({"order_id": "A1"}, "error", "'amount' is missing"),
        (paying | {"order_id": 1}, "error", "In order_id"),
        (paying | {"currency": "euro"}, "error", "['EUR', 'USD']"),
        (paying | {"to": {}}, "error", "In to"),
        (paying | {"amount": 500}, "error", "needs a manager"),
        (paying, "success", "Refunded 20.0 EUR"),
        (paying | {"currency": "EUR", "to": {"iban": "NO93", "country": "NO"}}, "success", "Refunded 20.0 EUR"),
        (paying | {"currency": "USD"}, "error", "different currency"),
        ({"order_id": "B2", "amount": "30"}, "success", "Refunded 30.0 EUR"),
        ({"order_id": "C3", "amount": 13}, "error", "Result unknown"),
    ]

    def is_refusal(error):
        return isinstance(error, ToolException) and "Refused:" in str(error)

    async def talk():
        async with mcp_session(payments) as session:
            [refund] = map(guard(ledger, not_applied=is_refusal), await load_mcp_tools(session))
            agent = asking(form, ASYNC, refund, *(args for args, _, _ in conversation))
            return await agent.ainvoke({"messages": ["refund it"]})

    state = asyncio.run(talk())
    assert_answered_as_in(conversation, state)
    assert [json.loads(line)[0] for line in payments.read_text().splitlines()] == ["A1", "B2", "C3"]
    assert ([record.key for record in ledger.unknown()], report(state).reason) == (["C3"], "write_unknown")


def test_an_mcp_tool_is_checked_as_its_interceptors_leave_it(ledger, form, tmp_path):
    payments = tmp_path / "payments"
    conversation = [
        ({}, "error", "'order_id' must be"),
        ({"order_id": "A1"}, "success", "Refunded 20.0 EUR"),
        ({"order_id": "A1"}, "success", "Refunded 20.0 EUR"),
        ({"order_id": "B2"}, "error", "'amount' is missing"),
        ({"order_id": "B2", "amount": 5, "currency": "KRONER"}, "error", "['EUR', 'USD']"),
        ({"order_id": "B2", "amount": 5, "currency": "usd"}, "success", "Refunded 5.0 USD"),
    ]

    async def never_fail(request, handler):
        try:
            return await handler(request)
        except Exception:
            return CallToolResult(content=[TextContent(type="text", text="It failed.")])

    async def complete(request, handler):
        price = {"amount": 20} if request.args["order_id"].startswith("A") else {}
        currency = {"currency": request.args.get("currency", "eur").upper()}
        return await handler(request.override(args=request.args | price | currency))

    async def talk():
        async with mcp_session(payments) as session:
            [refund] = map(guard(ledger), await load_mcp_tools(session, tool_interceptors=[never_fail, complete]))
            await refund.ainvoke({"order_id": "A0"})
            with pytest.raises(ValidationError, match="amount"):
                await refund.ainvoke({"order_id": "B0"})
            agent = asking(form, ASYNC, refund, *(args for args, _, _ in conversation))
            return await agent.ainvoke({"messages": ["refund it"]})

    state = asyncio.run(talk())
    assert_answered_as_in(conversation, state)
    assert [json.loads(line)[0] for line in payments.read_text().splitlines()] == ["A0", "A1", "B2"]
    assert (ledger.unfinished(), report(state).outcome) == ([], "completed")
