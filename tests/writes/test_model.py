"""Random histories of calls, failures, lapses and settlements, against a model of the contract's table."""

import asyncio
from collections import Counter
from dataclasses import dataclass
from uuid import uuid4

from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from langgraph_bounded import KeyConflict, LedgerError, NotApplied, OutcomeUnknown, WriteInProgress

from ..support.modes import Mode
from .support import guard

LEASE = 600
KEYS = st.sampled_from(["A1", "B2"])
ENDINGS = st.sampled_from([None, NotApplied, ConnectionRefusedError, TimeoutError])


@dataclass
class Expected:
    state: str
    amount: int
    result: object = None
    quiet: bool = False
    """A lease has passed since the last sign of life."""
    in_doubt: bool = False
    """An earlier attempt may have landed."""


class Ageing:
    """Makes a record look older than the store says, so that no lease has to pass in real time."""

    def __init__(self, ledger):
        self.old_tokens = set()
        insert, get, unfinished = ledger.insert, ledger.get, ledger.unfinished
        ledger.insert = lambda row: self.aged(insert(row))
        ledger.get = lambda id: self.aged(get(id))
        ledger.unfinished = lambda: list(map(self.aged, unfinished()))

    def aged(self, row):
        return row._replace(read_at=row.read_at + LEASE) if row and row.token in self.old_tokens else row


class Writes(RuleBasedStateMachine):
    def __init__(self, ledger, ageing, seen):
        super().__init__()
        self.ledger, self.ageing, self.seen = ledger, ageing, seen
        self.name = str(uuid4())
        self.records, self.workers, self.listed = {}, [], []
        self.runner = asyncio.Runner()

    def teardown(self):
        self.runner.close()
        for row in self.ledger.unfinished():
            self.ledger.delete(row.id, row.token)

    def guard(self, **options):
        return guard(self.ledger, self.name, lease=LEASE, wait=0, **options)

    def ended(self, key, record, ending, result, single_request=False):
        if ending is None:
            self.records[key] = Expected("done", record.amount, result)
        elif not record.in_doubt and (ending is NotApplied or (ending is ConnectionRefusedError and single_request)):
            del self.records[key]
        else:
            self.records[key] = Expected("unknown", record.amount)

    def predict(self, key, amount, settle):
        """What a call does: "runs", "replays", or the error that it raises."""
        if (record := self.records.get(key)) is None:
            self.records[key] = Expected("running", amount)
            return "runs"
        if record.amount != amount:
            return KeyConflict
        if record.state != "unknown":
            return "replays" if record.state == "done" else WriteInProgress
        if settle == "found":
            self.records[key] = Expected("done", amount, "found")
            return "replays"
        if settle == "retry" or (settle == "absent" and record.quiet):
            self.records[key] = Expected("running", amount, in_doubt=settle == "retry")
            return "runs"
        return OutcomeUnknown

    @rule(
        key=KEYS,
        amount=st.sampled_from([1, 1, 1, 2]),
        ending=ENDINGS,
        single_request=st.booleans(),
        is_async=st.booleans(),
        settle=st.sampled_from([None, "found", "absent", "broken", "retry"]),
    )
    def call(self, key, amount, ending, single_request, is_async, settle):
        mode, ran, result = Mode(is_async), [], str(uuid4())

        def reconcile():
            if settle == "found":
                return "found"
            raise NotApplied if settle == "absent" else ValueError

        options = {None: {}, "retry": {"on_unknown": "retry"}}.get(settle, {"reconcile": reconcile})

        @self.guard(single_request=single_request, **options)
        @mode.node
        def refund(order_id, amount):
            ran.append(order_id)
            return end(ending, result)

        expected = self.predict(key, amount, settle)
        self.seen[expected] += 1
        got = outcome(mode.call, refund, key, amount)
        if expected == "runs":
            assert (got, ran) == (ending or result, [key])
            self.ended(key, self.records[key], ending, result, single_request)
        else:
            assert (got, ran) == (self.records[key].result if expected == "replays" else expected, [])

    @rule(key=KEYS)
    def start_a_slow_worker(self, key):
        if key in self.records:
            return

        async def start():
            started, ending = asyncio.Event(), asyncio.Future()

            @self.guard()
            async def refund(order_id, amount):
                started.set()
                return end(*await ending)

            task = asyncio.create_task(refund(key, 1))
            await started.wait()
            return task, ending

        self.records[key] = Expected("running", 1)
        self.workers.append((key, self.records[key], *self.runner.run(start())))

    @precondition(lambda self: self.workers)
    @rule(ending=ENDINGS | st.just(asyncio.CancelledError), overtaken_by=st.sampled_from([None, "found", "absent"]))
    def finish_the_oldest_worker(self, ending, overtaken_by):
        key, record, task, told = self.workers.pop(0)
        if overtaken_by:  # The other rules seldom come in this order by chance.
            self.let_a_lease_pass_in_silence()
            self.call(key, 1, NotApplied, False, False, overtaken_by)
        told.set_result((ending, result := str(uuid4())))
        self.runner.run(asyncio.wait([task]))
        assert outcome(task.result) == (ending or result)
        current = self.records.get(key)
        self.seen["in time" if current is record else "late"] += 1
        if current is record or (current is None and ending is not NotApplied):
            self.ended(key, record, ending, result)

    @rule()
    def let_a_lease_pass_in_silence(self):
        self.ageing.old_tokens |= {row.token for row in self.ledger.unfinished()}
        for record in self.records.values():
            if record.state != "done":
                record.state, record.quiet = "unknown", True

    @precondition(lambda self: self.listed)
    @rule(back=st.integers(1, 3), happened=st.booleans())
    def settle_by_hand(self, back, happened):
        listed, then = self.listed[-min(back, len(self.listed))]
        got = outcome(self.ledger.resolve, listed, "by hand") if happened else outcome(self.ledger.release, listed)
        self.seen["refused" if got else "settled"] += 1
        assert got is (None if self.records.get(listed.key) is then else LedgerError)
        if got is None and happened:
            self.records[listed.key] = Expected("done", then.amount, "by hand")
        elif got is None:
            del self.records[listed.key]

    @invariant()
    def the_ledger_lists_exactly_the_unknown(self):
        unknown = sorted(self.ledger.unknown(), key=lambda record: record.key)
        expected = sorted(key for key, record in self.records.items() if record.state == "unknown")
        assert [record.key for record in unknown] == expected
        self.listed += [(record, self.records[record.key]) for record in unknown]


def end(ending, result):
    if ending:
        raise ending
    return result


def outcome(function, *args):
    try:
        return function(*args)
    except (Exception, asyncio.CancelledError) as error:
        return type(error)


def test_random_histories_hold_the_table(any_ledger):
    seen, ageing = Counter(), Ageing(any_ledger)
    quick = settings(
        max_examples=40,
        stateful_step_count=25,
        deadline=None,
        database=None,
        suppress_health_check=HealthCheck,
    )
    run_state_machine_as_test(seed(4)(lambda: Writes(any_ledger, ageing, seen)), settings=quick)
    refusals = {KeyConflict, WriteInProgress, OutcomeUnknown}
    assert set(seen) == {"runs", "replays", "in time", "late", "settled", "refused", *refusals}, seen
