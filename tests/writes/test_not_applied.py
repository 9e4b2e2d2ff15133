"""`not_applied=`, for tools whose code the user cannot change."""

import asyncio

import pytest
from langchain_core.tools import ToolException, tool

from langgraph_bounded import NotApplied, OutcomeUnknown, classify, retrying

from .support import Shop, events, guard


class Declined(Exception):
    pass


def is_declined(error):
    return isinstance(error, Declined)


@pytest.mark.parametrize("predicate", [is_declined, Declined, (KeyError, Declined)])
def test_only_an_accepted_error_releases_the_key_and_it_goes_on_unchanged(shop, predicate):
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
