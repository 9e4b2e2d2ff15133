"""Which calls are one write: keys, scopes and what is compared."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from typing import Annotated
from uuid import UUID

import numpy as np
import pytest
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.tools import InjectedToolCallId, tool
from langgraph.prebuilt import ToolNode, ToolRuntime
from pydantic import BaseModel, SecretStr
from typing_extensions import TypedDict

from langgraph_bounded import KeyConflict, UsageError, write_key

from .support import Shop, guard, on_thread, one_node

AWKWARD = [
    "'; DROP TABLE bounded_writes; --",
    '"{a}:*\\',
    "a\0b",
    "a\0c",
    "%s $1 ?",
    "💸",
    "\ud800",
    "é" * 10_000,
]


class Plan(Enum):
    PRO = "pro"


class Model(BaseModel):
    order_id: str
    amount: int = 10


@dataclass
class Data:
    order_id: str
    amount: int = 10


class Typed(TypedDict):
    order_id: str
    amount: int


@pytest.fixture
def shop(ledger, mode):
    return Shop(ledger, mode)


def test_awkward_text_is_only_text(any_ledger, mode):
    shop = Shop(any_ledger, mode)
    for text in AWKWARD:
        refund = shop.refund(name=text, scope=lambda config, text=text: text)
        assert refund(text + "x", text) == refund(text + "x", text)
        shop.then.append(TimeoutError())
        with pytest.raises(TimeoutError):
            refund(text, text)
    assert len(shop.paid) == 2 * len(AWKWARD)
    listed = {(record.name, record.scope, record.key) for record in any_ledger.unknown()}
    assert listed == {(text, f"tenant:{text}", text) for text in AWKWARD}


def test_parts_never_run_together(ledger):
    write = guard(ledger, key=("a", "b"))(lambda a, b: write_key())
    pairs = [("a:b", "c"), ("a", "b:c"), ('a", "b', "c"), ("a", 'b", "c'), ("c", "a:b")]
    assert len({write(*pair) for pair in pairs}) == len(pairs)


def test_the_write_key_never_changes(ledger):
    """Receivers and stored records depend on it."""
    key = guard(ledger)(lambda order_id: write_key())("A1")
    assert key == str(UUID(key, version=4)) == "ff55e8a2-9e2d-4e29-8e20-0694373b82b6"
    with pytest.raises(UsageError, match="only inside"):
        write_key()


@pytest.mark.parametrize(
    ("first", "second"),
    [(42, " 42\n"), ("é", "e\u0301"), (UUID(int=7), str(UUID(int=7))), (Plan.PRO, "pro"), (0, "0")],
)
def test_spellings_of_one_key(shop, first, second):
    assert shop.refund()(first) == shop.refund()(second) == "receipt 1"


@pytest.mark.parametrize("part", [None, "", " \t", 1.5, True, b"A1", ["A1"]], ids=repr)
def test_an_unusable_part_is_refused_before_anything_runs(shop, part):
    with pytest.raises(UsageError, match="'order_id'"):
        shop.refund()(part)
    with pytest.raises(UsageError, match="key function"):
        shop.refund(key=lambda order_id: ("a", order_id), compare=())(part)
    assert shop.paid == []


@pytest.mark.parametrize("state", [Typed, Model, Data])
def test_a_node_is_keyed_by_its_state(ledger, mode, state):
    paid = []
    graph = one_node(guard(ledger, compare="amount")(mode.node(lambda state: paid.append(1))), state)
    for order_id in ("A1", "A1", "B2"):
        mode.invoke(graph, {"order_id": order_id, "amount": 10})
    with pytest.raises(KeyConflict):
        mode.invoke(graph, {"order_id": "A1", "amount": 11})
    assert len(paid) == 2


def test_a_field_that_the_state_lacks_is_named(ledger):
    with pytest.raises(UsageError, match="'order_id' is neither"):
        guard(ledger, compare=())(lambda state: None)({})
    with pytest.raises(UsageError, match="'amuont' is neither"):
        guard(ledger, compare="amuont")(lambda state: None)({"order_id": 1})


@pytest.mark.parametrize(
    "key",
    [
        lambda order_id, amount: order_id,
        lambda o, a: o,
        lambda order_id: order_id,
        lambda amount, order_id: order_id,
        lambda order_id, /: order_id,
        lambda **given: given["order_id"],
        lambda *args, **kwargs: args[0] if args else kwargs["order_id"],
    ],
)
def test_a_key_function_gets_the_same_values_however_the_call_is_made(shop, key):
    refund = shop.refund(key=key, compare=())
    assert refund("A1") == refund(amount=3, order_id="A1") == shop.refund()("A1") == "receipt 1"


def test_scopes_keep_users_apart(ledger, mode):
    def runs(scope, *configs):
        ran = []
        graph = one_node(guard(ledger, scope=scope, compare=())(mode.node(lambda s: ran.append(1))), Typed)
        for config in configs:
            mode.invoke(graph, {"order_id": "A1"}, config)
        return len(ran)

    def user(config):
        return config["configurable"]["user"]

    configs = [on_thread(thread, user=name) for thread, name in ("ax", "ax", "bx", "ca")]
    assert [runs(scope, *configs) for scope in ("global", "thread", user)] == [1, 3, 2]
    for scope, fix in (("thread", "thread_id"), (user, "'user'"), (lambda config: None, "tenant")):
        with pytest.raises(UsageError, match=fix):
            runs(scope, {})


def test_the_tool_calls_id_is_no_key(ledger, mode):
    def by_id(order_id: str, call: Annotated[str, InjectedToolCallId]):
        """Refund."""

    def by_runtime(order_id: str, runtime: ToolRuntime):
        """Refund."""
        return "ran"

    def run(node, call_id, order_id="A1"):
        call = {"name": "by_runtime", "args": {"order_id": order_id}, "id": call_id}
        return mode.invoke(one_node(node), {"messages": [AIMessage("", tool_calls=[call])]})["messages"]

    def keyed(key):
        return ToolNode([tool(guard(ledger, key=key, compare=())(mode.node(by_runtime)))])

    for name in ("call", "tool_call_id"):
        with pytest.raises(ValueError, match="new on each request"):
            guard(ledger, key=name)(by_id)
    from_state = guard(ledger, key=lambda state: state["messages"][-1].tool_calls[0]["id"], compare=())
    for node, call_id in [
        (keyed(lambda runtime: runtime.tool_call_id), "1"),
        (keyed(lambda order_id, runtime: f"{order_id}:{runtime.tool_call_id}"), "call_0123456789"),
        (from_state(mode.node(lambda state: None)), "1"),
    ]:
        with pytest.raises(UsageError, match="new on each request"):
            run(node, call_id)
    with pytest.raises(UsageError, match="new on each request"):
        guard(ledger, key="id", compare=())(lambda call: None)({"type": "tool_call", "id": "1"})
    assert run(keyed(lambda order_id: order_id), "1", order_id="1")[-1].content == "ran"


NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)


@pytest.mark.parametrize(
    ("first", "same", "other"),
    [
        (10, Decimal("10.00"), "10"),
        (19.99, Decimal("19.990"), 19.98),
        (0.5, Fraction(1, 2), Decimal("1e999999999")),
        (0, -0.0, False),
        (2**70, float(2**70), 2**70 + 1),
        (float("nan"), Decimal("NaN"), None),
        (np.array([1, 2]), [np.int64(1), np.float32(2)], [2, 1]),
        ({"a": 1, "b": (2,)}, {"b": [2.0], "a": 1}, {"a": 1, "b": 2}),
        (["a", "b"], ("a", "b"), ["ab"]),
        ({1, "x"}, frozenset(["x", 1.0]), {1}),
        (NOON, NOON.astimezone(timezone(timedelta(hours=2))), NOON.replace(tzinfo=None)),
        (Model(order_id="a"), Data("a"), Data("a", 11)),
        (SecretStr("a"), SecretStr("a"), SecretStr("b")),
        (HumanMessage("hi", id="1"), HumanMessage("hi", id="2"), AIMessage("hi", id="1")),
    ],
)
def test_values_compare_by_what_they_mean(shop, first, same, other):
    refund = shop.refund()
    assert refund("A1", first) == refund("A1", same)
    with pytest.raises(KeyConflict):
        refund("A1", other)


def test_compare_can_be_narrowed_later_or_turned_off(ledger):
    def refund(order_id, amount, note="", **more):
        return note

    assert guard(ledger)(refund)("A1", 10, "first") == "first"
    with pytest.raises(KeyConflict, match="different note,"):
        guard(ledger)(refund)("A1", 10, "second")
    with pytest.raises(KeyConflict, match="kwargs"):
        guard(ledger)(refund)("A1", 10, "first", express=True)
    assert guard(ledger, compare=["amount"])(refund)("A1", 10, "second") == "first"
    assert guard(ledger, compare=())(refund)("A1", 11) == "first"


def test_what_cannot_be_compared_is_named_before_anything_runs(shop):
    loop = []
    loop.append(loop)
    for value in (object(), loop):
        with pytest.raises(UsageError, match=r"'amount' cannot be compared.*compare="):
            shop.refund()("A1", value)
    assert shop.paid == []


def test_arguments_are_stored_only_as_digests(ledger):
    write_id = guard(ledger)(lambda order_id, card: write_key())("A1", "4111-secret")
    assert "secret" not in repr(ledger.get(write_id))


@pytest.mark.parametrize("name", ["store", "config", "writer"])
def test_an_own_argument_with_an_injected_name_is_compared_when_unset(ledger, name):
    @guard(ledger)
    def ship(order_id, store=None, config=None, writer=None):
        return "shipped"

    ship("A1")
    with pytest.raises(KeyConflict, match=name):
        ship("A1", **{name: "north"})
