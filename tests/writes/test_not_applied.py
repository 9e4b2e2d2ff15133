"""`not_applied=`, for tools whose code the user cannot change."""

import asyncio
import ssl
from contextlib import suppress
from urllib.error import HTTPError

import pytest
import requests
from langchain.agents import create_agent
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.tools import ToolException, tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import GraphInterrupt
from langgraph.prebuilt import ToolRuntime
from langgraph.types import Command, interrupt
from mcp.types import CallToolResult, TextContent

from langgraph_bounded import Budget, NotApplied, OutcomeUnknown, UsageError, classify, report, retrying
from langgraph_bounded.testing import ScriptedModel, tool_call

from ..retries.server import Server, hang_up, refusing, reply
from ..support.loops import as_agent, as_graph
from .support import Shop, events, guard, on_thread, one_node


class Declined(Exception):
    pass


def is_declined(error):
    return isinstance(error, Declined)


@pytest.mark.parametrize("predicate", [is_declined, Declined, (KeyError, Declined)])
def test_only_an_accepted_error_releases_the_key_and_it_goes_on_unchanged(ledger, mode, predicate):
    shop = Shop(ledger, mode)
    refund = shop.refund(not_applied=predicate)
    shop.then += [declined := Declined(), declined, TimeoutError()]
    for _ in range(2):
        with pytest.raises(Declined) as raised:
            refund("A1")
        assert (raised.value, shop.ledger.unfinished()) == (declined, [])
    for expected in (TimeoutError, OutcomeUnknown):
        with pytest.raises(expected):
            refund("A1")
    assert shop.paid == ["A1"] * 3


def test_a_tools_own_error_handling_still_applies(ledger, mode):
    @tool
    @mode.node
    def refund(order_id: str, amount: int):
        """Refund."""
        if amount > 100:
            raise ToolException("Too much.")
        return "paid"

    refund.handle_tool_error = True
    guarded = guard(ledger, not_applied=ToolException)(refund)
    assert [mode.invoke(guarded, {"order_id": "A1", "amount": n}) for n in (500, 50)] == ["Too much.", "paid"]


async def later(error):
    return True


@pytest.mark.parametrize(
    "predicate",
    [
        lambda error: error.status == 402,
        lambda error: later(error),
        lambda error: is_declined,
        lambda error: (word in str(error) for word in ("declined", "refused")),
    ],
)
def test_a_predicate_that_fails_proves_nothing_and_hides_nothing(ledger, mode, predicate, caplog):
    shop = Shop(ledger, mode)
    shop.then.append(Declined())
    with pytest.raises(Declined):
        shop.refund(not_applied=predicate)("A1")
    assert (len(ledger.unknown()), len(events(caplog, "rule_failed"))) == (1, 1)


@pytest.mark.parametrize(("error", "unknown"), [(TimeoutError, 1), (ConnectionRefusedError, 0)])
def test_classify_as_the_predicate_accepts_only_what_it_calls_not_applied(ledger, mode, error, unknown):
    shop = Shop(ledger, mode)
    shop.then.append(error())
    with pytest.raises(error):
        shop.refund(not_applied=classify)("A1")
    assert len(ledger.unknown()) == unknown


def test_a_cancellation_is_never_offered(ledger):
    @guard(ledger, not_applied=lambda error: True)
    async def refund(order_id):
        asyncio.current_task().cancel()
        await asyncio.sleep(60)

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(refund("A1"))
    assert len(ledger.unknown()) == 1


@pytest.mark.parametrize("inner_accepts", [is_declined, None])
@pytest.mark.parametrize("kind", [Declined, NotApplied])
def test_an_error_from_a_nested_guard_says_nothing_of_the_outer_write(ledger, mode, inner_accepts, kind):
    @guard(ledger, "inner", not_applied=inner_accepts)
    def inner(order_id):
        raise kind

    with pytest.raises(kind):
        mode.call(guard(ledger, "outer", not_applied=lambda error: True)(mode.node(lambda order_id: inner("B"))), "A")
    assert "outer" in [record.name for record in ledger.unknown()]


def test_it_does_not_speak_for_reconcile(ledger, mode):
    def look_up():
        raise Declined

    shop = Shop(ledger, mode)
    shop.then.append(TimeoutError())
    refund = shop.refund(not_applied=is_declined, reconcile=look_up, on_unknown="retry")
    for expected in (TimeoutError, OutcomeUnknown):
        with pytest.raises(expected):
            refund("A1")
    assert shop.paid == ["A1"]


def test_retrying_inside_the_guard_repeats_what_it_accepts(ledger, mode):
    errors = [TimeoutError("in the queue"), TimeoutError("after sending"), None]

    @guard(ledger, not_applied=lambda error: "queue" in str(error))
    @retrying(initial_interval=0, jitter=False)
    @mode.node
    def refund(order_id):
        raise errors.pop(0)

    with pytest.raises(TimeoutError, match="after sending"):
        mode.call(refund, "A1")
    assert (errors, len(ledger.unknown())) == ([None], 1)


@pytest.mark.parametrize("predicate", [True, "Declined", later, str, (), [Declined], lambda: True, KeyboardInterrupt])
def test_what_is_no_predicate_is_refused_at_once(ledger, predicate):
    with pytest.raises(TypeError, match="not_applied must be"):
        guard(ledger, not_applied=predicate)


def post_with_from(url):
    try:
        requests.post(url, timeout=0.2).raise_for_status()
    except requests.RequestException as error:
        raise Declined from error


def post_without_from(url):
    try:
        requests.post(url, timeout=0.2).raise_for_status()
    except requests.RequestException:
        raise Declined from None


def post_in_a_group(url):
    try:
        requests.post(url, timeout=0.2).raise_for_status()
    except requests.RequestException as error:
        group = ExceptionGroup("tasks", [KeyError(), error])
    raise Declined from group


@pytest.mark.parametrize("post", [post_with_from, post_without_from, post_in_a_group])
def test_a_class_does_not_accept_what_a_timeout_or_a_broken_connection_caused(ledger, mode, post):
    def is_released(url, accepts=Declined):
        with pytest.raises(Declined):
            mode.call(guard(ledger, key="url", not_applied=accepts)(mode.node(post)), url)
        return not [ledger.release(record) for record in ledger.unknown()]

    with Server(hang_up, reply(504), reply(402), hang_up) as server, refusing() as nobody:
        assert [is_released(server.url) for _ in range(3)] == [False, False, True]
        assert is_released(nobody)
        assert is_released(server.url, is_declined)  # A function has seen the error, so its word counts.


def from_mcp(code, message, name="MCPError"):
    """As version 2 of the MCP client raises it. That cannot be installed beside langchain-mcp-adapters."""
    base = type("MCPError", (Exception,), {"__module__": "mcp.shared.exceptions", "error": {"code": code}})
    return type(name, (base,), {"__module__": base.__module__})(message)


@pytest.mark.parametrize(
    ("cause", "is_released"),
    [
        (from_mcp(-32000, "SSE stream ended without a response"), False),
        (from_mcp(-32000, "HTTP request failed", "ConnectionClosedError"), False),
        (from_mcp(-32700, "Failed to parse JSON response: EOF while parsing"), False),
        (from_mcp(-32603, "Server returned an error response"), False),
        (from_mcp(-32602, "Unknown tool"), True),
        (HTTPError("", 502, "", {}, None), False),
        (HTTPError("", 524, "", {}, None), False),
        (ssl.SSLError("The read operation timed out"), False),
        (ssl.SSLCertVerificationError(), True),
        (EOFError(), False),
        (asyncio.CancelledError(), False),
    ],
)
def test_nor_what_is_left_to_see_of_one(ledger, mode, cause, is_released):
    def pay(order_id):
        raise Declined from cause

    with pytest.raises(Declined):
        mode.call(guard(ledger, not_applied=Declined)(mode.node(pay)), "A1")
    assert (ledger.unknown() == []) is is_released


def test_a_class_does_not_accept_a_timeout_of_that_class(ledger, mode):
    shop = Shop(ledger, mode)
    shop.then += [PermissionError(), TimeoutError()]
    for expected in (PermissionError, TimeoutError, OutcomeUnknown):
        with pytest.raises(expected):
            shop.refund(not_applied=OSError)("A1")


def test_a_timeout_that_the_caller_was_handling_is_no_cause(ledger, mode):
    shop = Shop(ledger, mode)
    shop.then.append(Declined())
    try:
        raise TimeoutError
    except TimeoutError:
        with pytest.raises(Declined):
            shop.refund(not_applied=Declined)("A1")
    assert ledger.unfinished() == []


DECLINED = ToolMessage([{"type": "text", "text": "card declined"}], tool_call_id="1", status="error")
PAID = ToolMessage("paid", tool_call_id="2")
EARLIER = [AIMessage("Hello.", id="a"), ToolMessage("no", tool_call_id="0", status="error")]


def is_card_declined(error):
    return type(error) is ToolException and str(error) == "card declined"


@pytest.mark.parametrize(
    "result",
    [
        DECLINED,
        (DECLINED, None),
        Command(update={"messages": [DECLINED]}),
        {"messages": [*EARLIER, DECLINED]},
        {"messages": [{"role": "tool", "content": "card declined", "tool_call_id": "1", "status": "error"}]},
        CallToolResult(content=[TextContent(type="text", text="card declined")], isError=True),
    ],
)
def test_an_error_message_is_not_a_result(ledger, mode, result):
    calls = []
    body = mode.node(lambda order_id, history: calls.append(order_id) or result)
    for _ in range(2):
        assert mode.call(guard(ledger, not_applied=is_card_declined)(body), "A1", EARLIER) is result
    assert mode.call(guard(ledger)(body), "A1", EARLIER) is result
    with pytest.raises(OutcomeUnknown, match="ToolException"):
        mode.call(guard(ledger)(body), "A1", EARLIER)
    assert len(calls) == 3


@pytest.mark.parametrize(("call_id", "unknown"), [("1", 1), ("2", 0)])
def test_the_answer_to_a_tools_own_call_decides(ledger, mode, call_id, unknown):
    result = Command(update={"messages": [PAID, DECLINED, AIMessage("Anything else?")]})
    mode.call(guard(ledger)(mode.node(lambda order_id, tool_call_id: result)), "A1", call_id)
    assert len(ledger.unknown()) == unknown


@pytest.mark.parametrize(
    ("text", "unknown"),
    [
        ("MCP tool 'pay' timed out.", 1),
        ("MCP tool 'pay' failed with ConnectionClosedError.", 1),
        ("Error: ReadTimeout('')", 1),
        ("The timeout must be positive.", 0),
    ],
)
def test_a_class_does_not_accept_a_message_that_tells_of_a_lost_answer(ledger, mode, text, unknown):
    pay = mode.node(lambda order_id: ToolMessage(text, tool_call_id="1", status="error"))
    mode.call(guard(ledger, not_applied=ToolException)(pay), "A1")
    assert len(ledger.unknown()) == unknown


def test_a_result_that_is_too_deep_to_search_reaches_its_caller(ledger, mode):
    result = []
    for _ in range(5_000):
        result = [result]
    assert mode.call(guard(ledger)(mode.node(lambda order_id: result)), "A1") is result
    assert ledger.unfinished() == []


@pytest.mark.parametrize("messages", [[PAID, DECLINED], [DECLINED, AIMessage("Paid in cash.")], EARLIER])
def test_a_result_that_holds_more_than_a_new_error_is_stored(ledger, messages):
    calls = []
    refund = guard(ledger, not_applied=ToolException)(lambda order_id, history: calls.append(1) or messages)
    assert [len(refund("A1", EARLIER)), len(refund("A1", EARLIER)), len(calls)] == [2, 2, 1]


@pytest.mark.parametrize(
    ("form", "accepts", "said", "reason"),
    [
        (as_agent, None, ["Result unknown"], "write_unknown"),
        (as_graph, None, ["Result unknown"], "write_unknown"),
        (as_agent, ToolException, ["card declined", "paid"], None),
    ],
)
def test_what_the_model_hears_of_an_error_message(ledger, mode, form, accepts, said, reason):
    @tool
    @guard(ledger, not_applied=accepts)
    @mode.node
    def refund(order_id: str, card: str, runtime: ToolRuntime):
        """Refund."""
        return "paid" if card == "new" else DECLINED.model_copy(update={"tool_call_id": runtime.tool_call_id})

    model = ScriptedModel([*(tool_call("refund", order_id="A1", card=card) for card in ("old", "new")), "Done."])
    state = mode.invoke(form(mode, model, Budget(), [refund]), {"messages": ["refund it"]})
    answers = [message.text.partition(":")[0] for message in state["messages"] if message.type == "tool"]
    assert (answers[: len(said)], report(state).reason) == (said, reason)


def test_the_error_message_of_a_nested_guard_says_nothing_of_the_outer_write(ledger, mode):
    inner = guard(ledger, "inner", not_applied=ToolException)(lambda order_id: DECLINED)
    mode.call(guard(ledger, "outer", not_applied=ToolException)(mode.node(lambda order_id: inner(order_id))), "A1")
    assert [record.name for record in ledger.unknown()] == ["outer"]


def test_an_error_message_from_reconcile_settles_nothing(ledger, mode):
    shop = Shop(ledger, mode)
    shop.then.append(TimeoutError())
    for expected in (TimeoutError, OutcomeUnknown):
        with pytest.raises(expected):
            shop.refund(reconcile=lambda: DECLINED, not_applied=ToolException)("A1")
    assert (len(ledger.unknown()), shop.paid) == (1, ["A1"])


def asking_tool(ledger, mode, paid, **options):
    @tool
    @guard(ledger, **options)
    @mode.node
    def refund(order_id: str):
        """Refund."""
        paid.append((order_id, interrupt(f"Refund {order_id}?")))
        return "paid"

    return refund


@pytest.mark.parametrize("accepts", [(Declined, GraphInterrupt), lambda error: isinstance(error, GraphInterrupt)])
def test_an_accepted_interrupt_releases_the_key_and_pauses_the_run(ledger, mode, accepts):
    model = ScriptedModel([*[tool_call("refund", order_id="A1")] * 2, "Done."])
    refund = asking_tool(ledger, mode, paid := [], not_applied=accepts)
    agent = create_agent(model, [refund], checkpointer=InMemorySaver())
    [question] = mode.invoke(agent, {"messages": ["refund it"]}, on_thread("t"))["__interrupt__"]
    assert (question.value, ledger.unfinished()) == ("Refund A1?", [])
    assert mode.invoke(agent, Command(resume="yes"), on_thread("t"))["messages"][-1].text == "Done."
    assert paid == [("A1", "yes")]


@pytest.mark.parametrize(("form", "accepts"), [(as_agent, None), (as_graph, Declined)])
def test_any_other_interrupt_raises_an_error_that_names_the_fix(ledger, mode, form, accepts):
    refund = asking_tool(ledger, mode, [], not_applied=accepts)
    agent = form(mode, ScriptedModel([tool_call("refund", order_id="A1")]), Budget(), [refund])
    with pytest.raises(UsageError, match="not_applied=GraphInterrupt"):
        mode.invoke(agent, {"messages": ["refund it"]})
    assert len(ledger.unknown()) == 1


class KilledSaver(InMemorySaver):
    """Saves nothing of a task that fails, as if its process had been killed."""

    def put_writes(self, config, writes, *args, **kwargs):
        if "__error__" not in dict(writes):
            super().put_writes(config, writes, *args, **kwargs)


@pytest.mark.parametrize("crashes", [False, True])
def test_a_replayed_write_does_not_leave_its_answer_to_the_next_question(ledger, mode, crashes):
    paid, errors = [], [KeyError()] * crashes

    @guard(ledger, not_applied=GraphInterrupt)
    @mode.node
    def refund(order_id):
        paid.append((order_id, interrupt(order_id)))

    def crash():
        if errors:
            raise errors.pop()

    async def async_node(state):
        for order_id in "ABC":
            await refund(order_id)
            crash()

    def node(state):
        for order_id in "ABC":
            refund(order_id)
            crash()

    graph = one_node(async_node if mode.is_async else node, checkpointer=KilledSaver())
    state = mode.invoke(graph, {"messages": []}, on_thread("t"))
    for order_id in "ABC":
        assert state["__interrupt__"][0].value == order_id
        state = None
        with suppress(KeyError):
            state = mode.invoke(graph, Command(resume=f"yes to {order_id}"), on_thread("t"))
        state = state or mode.invoke(graph, None, on_thread("t"))
    assert paid == [(order_id, f"yes to {order_id}") for order_id in "ABC"]
