"""What was stored before still opens: a ledger without quotas, counts of format 1, and threads of version 0.1.0.

The `1.*` files in `formats/` are dumps of counts. Their times were moved into the past, but for the end of the
monthly period, and their expiry was taken away. Each has the hold of a worker that died.
"""

import json
import sqlite3
import threading
from contextlib import closing
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest
import redis
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.types import Command

from langgraph_bounded import Budget, LedgerError, Quota, Report, open_ledger, report
from langgraph_bounded.testing import ScriptedModel

from ..support.loops import runaway
from ..support.pairs import in_pairs
from ..writes.support import DURABLE_STORES, eventually
from ..writes.test_format import execute, restore
from . import parked
from .support import COMPLETED, FORMS, STOPPED, SlowModel, answering, daily, ending, of, one_node, spent, tenant

FORMATS = Path(__file__).parent / "formats"


def restore_counts(url):
    if url.startswith("redis"):
        with redis.Redis.from_url(url) as client:
            for line in (FORMATS / "1.redis.jsonl").read_text().splitlines():
                client.execute_command(*json.loads(line))
    else:
        execute(url, (FORMATS / f"1.{url.partition(':')[0]}.sql").read_text())


@in_pairs(service=FORMS, url=DURABLE_STORES)
def test_an_older_ledger_gains_quotas_which_are_never_among_its_unfinished_rows(service, mode, url):
    """Version 0.1.0 lists its unknown writes from `unfinished` alone."""

    def reply(messages):
        assert {row.id for row in ledger.unfinished()} == before
        return "Sunny."

    restore(url)
    with open_ledger(url) as ledger:
        before, unknown = {row.id for row in ledger.unfinished()}, ledger.unknown()
        graph = service.graph(ScriptedModel(reply), [daily(ledger, calls=1)])
        assert [ending(service.ask(graph)) for _ in range(2)] == [COMPLETED, STOPPED]
        assert (len(unknown), ledger.unknown()) == (2, unknown)


@in_pairs(service=FORMS, url=DURABLE_STORES)
def test_counts_of_format_1_are_read(service, mode, url):
    restore(url)
    restore_counts(url)
    with open_ledger(url) as ledger:
        ever = Quota("ever", ledger=ledger, scope=tenant, tokens=1399)
        monthly = Quota("monthly", ledger=ledger, scope=tenant, per="month", cost=1, timezone=ZoneInfo("Europe/Oslo"))
        status = monthly.status("acme")
        assert (status.tokens, status.cost, status.calls, status.cost_left) == (1000, 0.1, 2, 0.9)
        assert status.resets_at.isoformat() == "2100-01-01T00:00:00+01:00"
        assert spent(daily(ledger, calls=1)) == (0, 0)
        # The smallest call was of 300 tokens, and the dead worker's hold has lapsed.
        graph = service.graph(ScriptedModel(["Sunny."], input_tokens=380), [ever])
        assert [ending(service.ask(graph, of(("acme", "ann"))))[0] for _ in range(2)] == ["completed", "limit_reached"]
        assert spent(ever, ("acme", "ann")) == (1400, 3)


@in_pairs(service=FORMS)
@pytest.mark.parametrize(("body", "complaint"), [('{"format": 2}', "upgrade"), ("[", "damaged"), ("[]", "damaged")])
def test_a_count_that_cannot_be_read_admits_nothing_and_is_left_alone(service, mode, ledger, body, complaint):
    graph = service.graph(model := answering(), [quota := daily(ledger, calls=9)])
    service.ask(graph)
    [row] = ledger._rows.values()
    ledger.replace(row._replace(body=body), row.token)
    for use in (lambda: service.ask(graph), quota.status, quota.reset):
        with pytest.raises(LedgerError, match=complaint):
            use()
    assert (model.calls, ledger.get(row.id).body) == (1, body)


def test_a_row_keeps_every_field_in_the_shape_that_version_0_2_reads(ledger, background):
    """It reads these fields and ignores any other, so workers of both versions can share a count."""
    release, quota = threading.Event(), daily(ledger, tokens=1000)
    model = SlowModel(["Sunny."], gate=release.is_set)
    graph = one_node(lambda state: model.invoke("Hi") and {}, Budget(quotas=[quota]))
    runs = [background(graph.invoke, {}) for _ in range(2)]
    try:
        [row] = eventually(lambda: [row for row in list(ledger._rows.values()) if "waiters" in row.body])
        body = json.loads(row.body)
        [(_, last_change, held)] = body.pop("entries").values()
        del body["waiters"]
        assert (row.done, last_change, held) == (True, 0, [1000, 0, 1])
        assert body == {"format": 1, "quota": "daily", "spent": [0, 0, 0], "smallest_call": [0, 0, 0], "ends_at": None}
    finally:
        release.set()
    assert [ending(run.result()) for run in runs] == [COMPLETED] * 2


@pytest.fixture
def saver():
    with closing(sqlite3.connect(":memory:", check_same_thread=False)) as connection:
        connection.executescript((FORMATS / "parked.sql").read_text())
        yield SqliteSaver(connection)


@pytest.mark.parametrize("form", ["graph", "agent"])
def test_a_thread_that_was_parked_at_continue_reports_and_resumes_under_a_quota(saver, ledger, form):
    quota, config = daily(ledger, calls=1), {"configurable": {"thread_id": form}}
    graph = getattr(parked, form)(runaway(), Budget(attempts=2, quotas=[quota]), saver)
    asked = report(graph.get_state(config))
    assert (asked.outcome, asked.reason, asked.attempts, asked.tokens) == ("limit_reached", "attempts", 2, 200)
    result = graph.invoke(Command(resume=True), config)
    assert (ending(result), report(result).tokens, spent(quota)) == (STOPPED, 300, (100, 1))


def test_a_stored_budget_and_report_load_as_their_classes(saver):
    graph, config = parked.graph(runaway(), Budget(attempts=2), saver), {"configurable": {"thread_id": "graph"}}
    for tokens in (100, 300):
        state = graph.get_state(config).values
        assert (type(state["budget"]), state["budget"].tokens, state["budget"].quotas) == (Budget, 9, ())
        assert (type(state["so_far"]), state["so_far"].tokens) == (Report, tokens)
        graph.invoke(Command(resume=True), config)
