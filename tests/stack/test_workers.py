"""Four workers on PostgresSaver and the Postgres ledger, killed at random. `STACK_SEED` picks other kills."""

import multiprocessing
import os
import random
import signal
import time
from collections import Counter
from itertools import cycle

import psycopg
import pytest
from langgraph.checkpoint.postgres import PostgresSaver

from langgraph_bounded import open_ledger, report

from ..support.loops import as_agent, as_graph, is_valid, runaway
from ..support.modes import Mode
from ..support.servers import pgbouncer, postgres_server  # noqa: F401
from . import worker

ORDERS = [f"A-{number:03}" for number in range(80)]
WORKERS = 4
KILLS_AT_EACH_POINT = 4
KILLS_FROM_OUTSIDE = 24


def place_orders(database, chance):
    """Some orders kill their worker at a chosen point, as a kill from outside seldom lands inside the write."""
    points = worker.POINTS * KILLS_AT_EACH_POINT
    dies_at = dict(zip(chance.sample(ORDERS, len(points)), points, strict=True))
    database.execute(worker.TABLES)
    for order in ORDERS:
        row = [order, chance.choice(["graph", "agent"]), chance.choice(["sync", "async"]), dies_at.get(order)]
        database.execute("INSERT INTO orders VALUES (%s, %s, %s, %s)", row)


def run_workers(url, ledger_urls, database, chance):
    """Keep the workers going until every order has a report. Returns how many were killed."""
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload([worker.__name__])

    def started():
        process = processes.Process(target=worker.work, args=[url, next(ledger_urls)])
        process.start()
        return process

    kill_after = sorted(chance.sample(range(1, len(ORDERS)), KILLS_FROM_OUTSIDE))
    workers, killed = [started() for _ in range(WORKERS)], 0
    try:
        while any(process.exitcode != 0 for process in workers):
            (finished,) = database.execute("SELECT count(report) FROM orders").fetchone()
            if kill_after and finished >= kill_after[0]:
                del kill_after[0]
                time.sleep(chance.uniform(0, 0.05))
                chance.choice(workers).kill()
            for index, process in enumerate(workers):
                assert process.exitcode in (None, 0, -signal.SIGKILL), "A worker raised."
                if process.exitcode == -signal.SIGKILL:
                    workers[index], killed = started(), killed + 1
            time.sleep(0.02)
    finally:
        for process in workers:
            process.kill()
            process.join()
    return killed


@pytest.mark.timeout(600)
def test_no_order_is_paid_twice_and_every_run_ends_with_a_report(postgres_server, pgbouncer):  # noqa: F811
    url, chance = postgres_server.new_database(), random.Random(int(os.getenv("STACK_SEED", "1")))
    # LangGraph's saver prepares its statements, so only the ledger goes through the pooler, for every other worker.
    ledger_urls = cycle([url, pgbouncer.in_front_of(url)])
    with psycopg.connect(url, autocommit=True) as database, PostgresSaver.from_conn_string(url) as saver:
        saver.setup()
        place_orders(database, chance)
        killed = run_workers(url, ledger_urls, database, chance)

        paid = Counter(order for (order,) in database.execute("SELECT order_id FROM payments"))
        deaths = dict(database.execute("SELECT order_id, point FROM deaths").fetchall())
        runs = database.execute("SELECT id, form, report, resumed FROM orders ORDER BY id").fetchall()
        with open_ledger(url) as ledger:
            unknown = {record.key for record in ledger.unknown()}

        assert [order for order, times in paid.items() if times > 1] == []
        assert paid.keys() | unknown == set(ORDERS)

        readers = {
            form: build(Mode(is_async=False), runaway(), worker.BUDGET, checkpointer=saver)
            for form, build in (("graph", as_graph), ("agent", as_agent))
        }
        for order, form, found, _ in runs:
            stored = readers[form].get_state({"configurable": {"thread_id": order}})
            assert is_valid(stored.values["messages"]), order
            assert (report(stored).outcome, report(stored).tokens) == (found["outcome"], found["tokens"]), order
            if order in unknown:
                assert (found["outcome"], found["reason"]) == ("failed", "write_unknown"), order
            else:
                spent = found["outcome"], found["attempts"], found["tokens"], found["tool_calls"]
                assert spent == ("completed", 3, 300, 2), order

    # Each point was met, and left what it must: (times paid, listed as unknown).
    assert {(point, paid[order], order in unknown) for order, point in deaths.items()} == {
        ("in the model", 1, False),
        ("before paying", 0, True),
        ("after paying", 1, True),
        ("after the guard", 1, False),
    }
    resumed = sum(was_resumed for *_, was_resumed in runs)
    assert killed > len(deaths)
    assert resumed
    print(
        f"{killed} kills ({len(deaths)} at chosen points), {resumed} threads resumed, {len(paid)} orders paid, "
        f"{len(unknown)} unknown ({len(unknown & paid.keys())} of them paid)"
    )
