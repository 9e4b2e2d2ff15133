"""What each ending leaves in the record, and what the next call gets, on every store."""

import asyncio
import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import httpx
import pytest

from langgraph_bounded import (
    KeyConflict,
    LedgerError,
    NotApplied,
    OutcomeUnknown,
    UsageError,
    WriteInProgress,
    open_ledger,
    write_key,
)

from ..support.modes import Mode
from ..support.servers import free_port
from .support import Shop, events, eventually, guard


@pytest.fixture(params=["memory sync", "memory async", "sqlite sync", "postgres async", "redis sync"])
def shop(request, new_url):
    """Each store with one mode, since a store's code is the same for both."""
    store, mode = request.param.split()
    with open_ledger(new_url(store)) as ledger:
        yield Shop(ledger, Mode(is_async=mode == "async"))


def leave_unknown(shop, refund, order_id="A1"):
    shop.then.append(TimeoutError("secret"))
    with pytest.raises(TimeoutError):
        refund(order_id)


def nothing_found(order_id):
    raise NotApplied


def test_a_repeat_gets_the_stored_result(shop, caplog):
    caplog.set_level(logging.INFO, "langgraph_bounded")
    refund = shop.refund()
    assert [refund("A1"), refund("A1"), refund("B2")] == ["receipt 1", "receipt 1", "receipt 2"]
    assert shop.paid == ["A1", "B2"]
    [record] = events(caplog, "write_replayed")
    assert record.bounded_name == "refund"
    assert "A1" not in str(vars(record))


def test_other_values_conflict(shop):
    refund = shop.refund()
    refund("A1", 10)
    with pytest.raises(KeyConflict, match="different amount"):
        refund("A1", 11)
    assert refund("A1", amount=10.0) == "receipt 1"


def test_not_applied_releases_the_key(shop):
    refund = shop.refund()
    shop.then += [NotApplied()] * 2  # One instance, as a mock would raise it.
    for _ in range(2):
        with pytest.raises(NotApplied):
            refund("A1", 10)
    assert refund("A1", 99) == "receipt 3"
    assert shop.ledger.unknown() == []


@pytest.mark.parametrize("error", [ValueError(), SystemExit(), ExceptionGroup("", [NotApplied()])], ids=repr)
def test_any_other_error_leaves_it_unknown(shop, error):
    refund = shop.refund(ttl=0.001)
    shop.then.append(error)
    with pytest.raises(type(error)) as first:
        refund("A1")
    assert first.value is error
    time.sleep(0.01)
    with pytest.raises(OutcomeUnknown, match=type(error).__name__):
        refund("A1")
    assert shop.paid == ["A1"]


@pytest.mark.parametrize("single_request", [True, False])
def test_a_refused_connection_releases_only_a_single_request(shop, single_request):
    refund = shop.refund(single_request=single_request)
    shop.then.append(lambda: httpx.post(f"http://127.0.0.1:{free_port()}", trust_env=False))
    with pytest.raises(httpx.ConnectError):
        refund("A1")
    assert len(shop.ledger.unknown()) == (0 if single_request else 1)


def test_a_timeout_of_a_single_request_is_unknown(shop):
    leave_unknown(shop, shop.refund(single_request=True))
    assert len(shop.ledger.unknown()) == 1


def test_a_repeat_waits_for_the_running_call(shop):
    finish = threading.Event()
    shop.then.append(finish.wait)
    with ThreadPoolExecutor() as threads:
        try:
            first = threads.submit(shop.refund(), "A1")
            eventually(lambda: shop.paid)
            second = threads.submit(shop.refund(), "A1")
            with pytest.raises(WriteInProgress):
                shop.refund(wait=0.05)("A1")
            assert shop.ledger.unknown() == []
        finally:
            finish.set()
        assert first.result() == second.result() == "receipt 1"


def test_a_done_record_expires(shop):
    refund = shop.refund(ttl=timedelta(milliseconds=20))
    refund("A1", 10)
    time.sleep(0.05)
    assert refund("A1", 11) == "receipt 2"


def test_a_person_resolves(shop):
    refund = shop.refund()
    before = datetime.now(UTC) - timedelta(seconds=1)
    leave_unknown(shop, refund)
    leave_unknown(shop, refund, "B2")
    record, _ = sorted(shop.ledger.unknown(), key=lambda record: record.key)
    assert (record.name, record.scope, record.key) == ("refund", "global", "A1")
    assert record.error_type == "TimeoutError"
    assert before < record.started_at <= record.last_seen_at < datetime.now(UTC) + timedelta(seconds=1)
    with pytest.raises(TypeError, match="cannot be stored"):
        shop.ledger.resolve(record, object())
    shop.mode.call(shop.ledger.aresolve if shop.mode.is_async else shop.ledger.resolve, record, ("by hand", 1))
    assert refund("A1") == ("by hand", 1)
    with pytest.raises(KeyConflict):
        refund("A1", 11)
    for settle in (shop.ledger.release, lambda record: shop.ledger.resolve(record, "other")):
        with pytest.raises(LedgerError, match="already done"):
            settle(record)
    assert [record.key for record in shop.ledger.unknown()] == ["B2"]


def test_a_stale_record_settles_nothing(shop):
    refund, ledger = shop.refund(), shop.ledger
    leave_unknown(shop, refund)
    [record] = ledger.unknown()
    ledger.release(record)
    with pytest.raises(LedgerError, match="no write"):
        ledger.release(record)

    def meanwhile():
        for settle in (ledger.release, lambda record: ledger.resolve(record, "other")):
            with pytest.raises(LedgerError, match="still running"):
                settle(record)
        raise TimeoutError

    shop.then.append(meanwhile)
    with pytest.raises(TimeoutError):
        refund("A1")
    with pytest.raises(LedgerError, match="attempted again"):
        ledger.release(record)
    assert len(ledger.unknown()) == 1


def test_reconcile_finds_the_result(shop):
    keys = []
    shop.then.append(lambda: (keys.append(write_key()), 1 / 0))

    @shop.mode.node
    def find(order_id, amount):
        keys.append(write_key())
        return f"found {order_id} {amount}"

    refund = shop.refund(reconcile=find)
    with pytest.raises(ZeroDivisionError):
        refund("A1")
    [record] = shop.ledger.unknown()
    with pytest.raises(KeyConflict):
        refund("A1", 11)
    assert refund("A1") == refund("A1") == "found A1 10"
    assert keys == [record.id] * 2
    assert (shop.paid, shop.ledger.unknown()) == (["A1"], [])


def test_not_applied_from_reconcile_is_believed_only_after_a_lease(shop):
    patient, brief = (shop.refund(reconcile=nothing_found, lease=lease) for lease in (600, 0.05))
    leave_unknown(shop, patient)
    leave_unknown(shop, brief, "B2")
    time.sleep(0.1)
    with pytest.raises(OutcomeUnknown, match="may yet land"):
        brief("A1")
    assert patient("B2") == "receipt 3"


def test_a_lease_that_passes_while_reconcile_looks_does_not_count(ledger, mode, move_clock):
    def slow_search(order_id):
        move_clock(601)
        raise NotApplied

    shop = Shop(ledger, mode)
    refund = shop.refund(reconcile=slow_search, lease=600)
    leave_unknown(shop, refund)
    with pytest.raises(OutcomeUnknown):
        refund("A1")
    assert refund("A1") == "receipt 2"


@pytest.mark.parametrize(
    ("reconcile", "error"), [(lambda order_id: None, UsageError), (lambda order_id: 1 / 0, OutcomeUnknown)]
)
def test_a_reconcile_without_an_answer_leaves_it_unknown(shop, reconcile, error):
    refund = shop.refund(reconcile=reconcile)
    leave_unknown(shop, refund)
    with pytest.raises(error, match="reconcile"):
        refund("A1")
    assert len(shop.ledger.unknown()) == len(shop.paid) == 1


def test_callers_that_all_reconcile_cause_one_run(shop):
    leave_unknown(shop, shop.refund(lease=0.01))
    time.sleep(0.05)
    together = threading.Barrier(4)
    refund = shop.refund(reconcile=lambda order_id: (together.wait(60), nothing_found(order_id)))
    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(refund, ["A1"] * 4)) == {"receipt 2"}


def test_retry_sends_the_same_write_key(shop):
    refund, keys = shop.refund(on_unknown="retry"), []
    shop.then += [lambda: (keys.append(write_key()), 1 / 0), *[lambda: keys.append(write_key())] * 2]
    with pytest.raises(ZeroDivisionError):
        refund("A1")
    assert refund("A1") == refund("A1") == "receipt 2"
    refund("B2")
    assert keys[0] == keys[1] != keys[2]


def test_a_retry_that_is_not_applied_does_not_clear_the_first_attempt(shop):
    refund = shop.refund(on_unknown="retry")
    leave_unknown(shop, refund)
    shop.then.append(NotApplied())
    with pytest.raises(NotApplied):
        refund("A1")
    assert [record.error_type for record in shop.ledger.unknown()] == ["TimeoutError"]
    assert refund("A1") == "receipt 3"


def test_cancellation_leaves_it_unknown(any_ledger):
    paid = []

    @guard(any_ledger)
    async def refund(order_id):
        paid.append(order_id)
        task.cancel()
        await asyncio.sleep(60)

    async def cancelled():
        nonlocal task
        task = asyncio.create_task(refund("A1"))
        await task

    task = None
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(cancelled())
    with pytest.raises(OutcomeUnknown, match="CancelledError"):
        asyncio.run(refund("A1"))
    assert paid == ["A1"]


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("inner_is_single", [False, True])
@pytest.mark.parametrize("kind", [NotApplied, ConnectionRefusedError])
def test_a_nested_guards_error_does_not_release_a_single_request(ledger, mode, kind, inner_is_single, wrapped):
    paid = []

    @guard(ledger, "inner", single_request=inner_is_single)
    def inner(order_id):
        raise kind from ConnectionRefusedError()

    @guard(ledger, "outer", single_request=True)
    @mode.node
    def outer(order_id):
        paid.append(order_id)
        try:
            inner(order_id)
        except kind as error:
            if wrapped:
                raise LookupError from error
            raise

    with pytest.raises(LookupError if wrapped else kind):
        mode.call(outer, "A1")
    with pytest.raises(OutcomeUnknown):
        mode.call(outer, "A1")
    assert paid == ["A1"]
