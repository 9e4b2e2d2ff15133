"""A replay is the first result again: its types, but ids that fit the conversation that it joins."""

import os
import subprocess
import sys
from collections import Counter, OrderedDict, deque
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from enum import IntEnum
from pathlib import Path
from typing import Annotated, Any, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from langchain_core.messages import AIMessage, RemoveMessage, ToolMessage
from langchain_core.tools import InjectedToolCallId, tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.prebuilt import ToolNode
from langgraph.types import Command, Send
from pydantic import BaseModel, Field, PrivateAttr, field_validator

from langgraph_bounded import ResultUnavailable, open_ledger

from .support import events, guard, on_thread, one_node


class Status(IntEnum):
    PAID = 1


class Line(NamedTuple):
    item: str
    sizes: Any


@dataclass(frozen=True)
class Parcel:
    content: Any


class Receipt(BaseModel):
    cents: int = Field(alias="dollars")
    detail: Any = None

    @field_validator("cents")
    @classmethod
    def in_cents(cls, dollars):
        return dollars * 100


class Doubling(BaseModel):
    amount: int

    @field_validator("amount")
    @classmethod
    def doubled(cls, amount):
        return amount * 2


class Session(BaseModel):
    user: str = "ann"
    token: str = Field("", exclude=True)
    _visits: int = PrivateAttr(0)


class Content(BaseModel, extra="allow"):
    meta: Any = Field(None, alias="_meta")


def visited():
    session = Session()
    session._visits = 1
    return session


SECOND_HALF_PAST_TWO = datetime(2030, 10, 27, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Oslo"))

RESULTS = [
    *(None, False, 0, "", b"", [], (), {}, 10**30, 1.5, "\0\ud800💸", bytearray(b"\0")),
    ["tuple", 1],
    {"lc": 1, "type": "constructor", "id": ["os", "system"]},
    {(1, 2): {frozenset([(3,)])}, 4: deque([(5,)])},
    [Decimal("1.10"), UUID(int=1), datetime(2030, 1, 1, tzinfo=UTC), Path("a/b"), Status.PAID],
    [OrderedDict(a=(1,)), Counter("aa"), AIMessage("hi").text],
    Line("shoe", (41, 42)),
    Parcel((Parcel((1,)),)),
    Receipt(dollars=2, detail=(Parcel(1), Receipt(dollars=3))),
    Doubling(amount=1),
    Session(),
    [Content(), Content(_meta={"a": 1}), Content(_meta=(1,), more=2), Content(meta=1)],
    [SECOND_HALF_PAST_TWO, SECOND_HALF_PAST_TWO.replace(tzinfo=None), Parcel(SECOND_HALF_PAST_TWO)],
    Command(update={"pair": (1, 2)}, goto=[Send("pay", (3,))], graph=Command.PARENT),
    {"role": "admin", "content": "a row of the user's own", "id": "7"},
    {"messages": [{"type": "sms", "content": "a provider's receipt", "id": "SM1"}]},
]


def returning(ledger, mode, result):
    ran = []
    write = guard(ledger)(mode.node(lambda order_id: ran.append(1) or result))
    assert mode.call(write, "A1") is result
    return lambda: mode.call(write, "A1"), ran


@pytest.mark.parametrize("result", RESULTS, ids=lambda result: type(result).__name__)
def test_a_replay_has_the_first_results_value_and_types(ledger, mode, result):
    replay, ran = returning(ledger, mode, result)
    assert (replay(), repr(replay()), type(replay()), ran) == (result, repr(result), type(result), [1])


def test_every_store_keeps_them(any_ledger, mode):
    assert returning(any_ledger, mode, RESULTS)[0]() == RESULTS


def test_changing_a_result_does_not_change_the_record(ledger, mode):
    replay, _ = returning(ledger, mode, first := {"items": [1]})
    first["items"].append(2)
    replay()["items"].append(3)
    assert replay() == {"items": [1]}


def unstorable():
    @dataclass
    class Local:
        value: int

    loop = []
    loop.append(loop)
    withholding = [Session(token="secret"), visited(), Receipt(dollars=1, detail=[visited()])]
    return [object(), {"deep": [Local(1)]}, Parcel(print), ValueError("secret"), loop, *withholding]


@pytest.mark.parametrize("result", unstorable(), ids=lambda result: type(result).__name__)
def test_a_result_that_cannot_be_stored_reaches_only_the_first_caller(ledger, mode, result, caplog):
    replay, ran = returning(ledger, mode, result)
    with pytest.raises(ResultUnavailable):
        replay()
    assert (ran, ledger.unknown(), len(events(caplog, "result_not_stored"))) == ([1], [], 1)


@pytest.mark.parametrize("result", [Parcel(1), Doubling(amount=1), Status.PAID], ids=repr)
def test_a_class_that_is_gone_is_not_replayed_as_a_dict(ledger, mode, result, monkeypatch):
    replay, _ = returning(ledger, mode, result)
    monkeypatch.delitem(globals(), type(result).__name__)
    with pytest.raises(ResultUnavailable, match="imported"):
        replay()


def asking(call_id):
    return AIMessage("", tool_calls=[{"name": "refund", "args": {"order_id": "A1"}, "id": call_id}])


def two_turns(mode, node, first, second):
    graph = one_node(node, checkpointer=InMemorySaver())
    mode.invoke(graph, {"messages": [first]}, on_thread("t"))
    return mode.invoke(graph, {"messages": [second]}, on_thread("t"))["messages"]


def guarded_node(ledger, mode, update):
    node = mode.node(lambda state: {"messages": update(state["messages"])})
    return guard(ledger, key=lambda state: "A1", compare=())(node)


@pytest.mark.parametrize("reply", [AIMessage("paid", id="m"), {"role": "ai", "content": "paid", "id": "m"}])
@pytest.mark.parametrize("whole_history", [False, True])
def test_a_replayed_message_is_appended(ledger, mode, reply, whole_history):
    node = guarded_node(ledger, mode, lambda history: [*(history if whole_history else []), reply])
    assert [m.content for m in two_turns(mode, node, "one", "two")] == ["one", "paid", "two", "paid"]


@pytest.mark.parametrize("whole_history", [False, True])
def test_a_replayed_node_answers_the_open_tool_call(ledger, mode, whole_history):
    def answer(history):
        reply = ToolMessage("paid", tool_call_id=history[-1].tool_calls[0]["id"])
        return [*(history if whole_history else []), reply]

    messages = two_turns(mode, guarded_node(ledger, mode, answer), asking("c1"), asking("c2"))
    ids = [message.tool_calls[0]["id"] if message.type == "ai" else message.tool_call_id for message in messages]
    assert ids == ["c1", "c1", "c2", "c2"]


def asking_for(turn, *calls):
    return AIMessage("", tool_calls=[{"name": n, "args": {"order": o}, "id": f"{n}-{o}-{turn}"} for n, o in calls])


@pytest.mark.parametrize(
    ("repeat", "answered"),
    [
        ([("refund", "B"), ("refund", "A")], ["refund-A-2", "refund-B-2"]),
        ([("lookup", "A"), ("refund", "B"), ("refund", "a")], ["refund-a-2", "refund-B-2"]),
    ],
)
def test_each_replayed_result_answers_its_own_call(ledger, mode, repeat, answered):
    node = guarded_node(ledger, mode, lambda h: [ToolMessage("paid", tool_call_id=c["id"]) for c in h[-1].tool_calls])
    messages = two_turns(mode, node, asking_for(1, ("refund", "A"), ("refund", "B")), asking_for(2, *repeat))
    assert [message.tool_call_id for message in messages[-2:]] == answered


def test_a_node_that_appends_to_its_input_is_replayed_as_any_other(ledger, mode):
    def answer(history):
        history.append(ToolMessage("paid", tool_call_id=history[-1].tool_calls[0]["id"], id="m"))
        return history[-1:]

    messages = two_turns(mode, guarded_node(ledger, mode, answer), asking("c1"), asking("c2"))
    assert [message.tool_call_id for message in messages[1::2]] == ["c1", "c2"]


class Order(BaseModel):
    order_id: str | None = None
    note: str | None = None
    receipt: str | None = None


def test_a_replayed_model_does_not_write_its_defaults_over_the_state(ledger, mode):
    node = guard(ledger, compare=())(mode.node(lambda state: Order(receipt="r1")))
    given = {"order_id": "A1", "note": "kept"}
    assert [mode.invoke(one_node(node, Order), given) for _ in range(2)] == [given | {"receipt": "r1"}] * 2


def test_replayed_tool_calls_get_new_ids_with_their_answers(ledger, mode):
    node = guarded_node(ledger, mode, lambda _: [asking("c1"), ToolMessage("paid", tool_call_id="c1")])
    *_, request, answer = two_turns(mode, node, "one", "two")
    assert request.tool_calls[0]["id"] == answer.tool_call_id != "c1"


def test_a_removal_keeps_its_target(ledger, mode):
    assert returning(ledger, mode, [RemoveMessage("m")])[0]()[0].id == "m"


@pytest.mark.parametrize("wrap", [lambda message: message, lambda m: Command(update={"messages": [m]})])
def test_a_replayed_tool_answers_the_current_call(ledger, mode, wrap):
    @tool
    @guard(ledger)
    @mode.node
    def refund(order_id: str, call: Annotated[str, InjectedToolCallId]):
        """Refund an order."""
        return wrap(ToolMessage(f"paid in {call}", tool_call_id=call, id="m", artifact=(1, 2)))

    _, first, _, second = two_turns(mode, ToolNode([refund]), asking("c1"), asking("c2"))
    assert (first.tool_call_id, second.tool_call_id) == ("c1", "c2")
    assert (second.content, second.artifact) == ("paid in c1", (1, 2))


REPLAY_OWN_CLASSES = """
import sys
from langgraph.checkpoint.serde import _msgpack
from langgraph_bounded import ResultUnavailable, open_ledger
from tests.writes.support import guard
from tests.writes.test_results import RESULTS

_msgpack.STRICT_MSGPACK_ENABLED |= sys.argv[2] == "refusing by default"
with open_ledger(sys.argv[1]) as ledger:
    try:
        print(guard(ledger)(lambda order_id: "ran again")("A1") == RESULTS)
    except ResultUnavailable:
        print("unavailable")
"""


@pytest.mark.parametrize("langgraph", ["as it is", "refusing by default", "strict"])
def test_own_classes_replay_without_a_warning_unless_strict_mode_is_on(new_url, langgraph):
    with open_ledger(url := new_url("sqlite")) as ledger:
        guard(ledger)(lambda order_id: RESULTS)("A1")
    ran = subprocess.run(
        [sys.executable, "-c", REPLAY_OWN_CLASSES, url, langgraph],
        env=os.environ | ({"LANGGRAPH_STRICT_MSGPACK": "true"} if langgraph == "strict" else {}),
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    if langgraph == "strict":
        assert (ran.stdout, "Blocked deserialization" in ran.stderr) == ("unavailable\n", True)
    else:
        assert (ran.stdout, ran.stderr) == ("True\n", "")


def test_a_stored_name_that_has_become_a_function_is_not_called(ledger, mode, monkeypatch):
    replay, _ = returning(ledger, mode, Parcel(1))
    called = []
    monkeypatch.setitem(globals(), "Parcel", lambda content: called.append(content))
    with pytest.raises(ResultUnavailable):
        replay()
    assert called == []
