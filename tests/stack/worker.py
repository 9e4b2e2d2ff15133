"""A worker that takes refund orders from Postgres until none is left, and resumes those of dead workers."""

import os
import signal
import time
from dataclasses import asdict

import psycopg
from langchain_core.messages import ToolMessage
from langchain_core.tools import tool
from langgraph.checkpoint.postgres import PostgresSaver
from psycopg.types.json import Jsonb

from langgraph_bounded import Budget, idempotent, open_ledger, report
from langgraph_bounded.testing import ScriptedModel, tool_call

from ..support.loops import as_agent, as_graph
from ..support.modes import Mode

TABLES = """
CREATE TABLE orders (id text PRIMARY KEY, form text, durability text, dies_at text, report jsonb, resumed boolean);
CREATE TABLE payments (order_id text);  -- Like a bank, it takes the same payment twice.
CREATE TABLE deaths (order_id text PRIMARY KEY, point text);
"""
BUDGET = Budget(attempts=8, tokens=20_000, repeats=3)
POINTS = ("in the model", "before paying", "after paying", "after the guard")
# The row stays locked until its worker commits or dies.
NEXT_ORDER = """
SELECT id, form, durability, dies_at FROM orders WHERE report IS NULL ORDER BY id LIMIT 1 FOR UPDATE SKIP LOCKED
"""


class Worker:
    def __init__(self, bank, ledger, saver):
        self.bank = bank
        self.order_id = self.dies_at = None

        @idempotent("refund", ledger=ledger, key="order_id", scope="global", lease=2)
        def pay(order_id: str) -> str:
            self.passing("before paying")
            bank.execute("INSERT INTO payments VALUES (%s)", [order_id])
            self.passing("after paying")
            return f"Refunded {order_id}."

        @tool
        def refund(order_id: str) -> str:
            """Refund an order."""
            receipt = pay(order_id)
            self.passing("after the guard")
            return receipt

        model = ScriptedModel(self.reply)
        self.graphs = {
            form: build(Mode(is_async=False), model, BUDGET, [refund], checkpointer=saver)
            for form, build in (("graph", as_graph), ("agent", as_agent))
        }

    def reply(self, messages):
        """Asks for the refund twice, as a confused model does."""
        results = sum(isinstance(message, ToolMessage) for message in messages)
        if results == 1 and messages[-1].status == "success":
            self.passing("in the model")
        return tool_call("refund", order_id=messages[0].text) if results < 2 else "Done."

    def passing(self, point):
        if point == self.dies_at:
            first_time = "INSERT INTO deaths VALUES (%s, %s) ON CONFLICT DO NOTHING"
            if self.bank.execute(first_time, [self.order_id, point]).rowcount:
                os.kill(os.getpid(), signal.SIGKILL)

    def handle(self, order_id, form, durability, dies_at):
        self.order_id, self.dies_at = order_id, dies_at
        graph, config = self.graphs[form], {"configurable": {"thread_id": order_id}}
        resumed = graph.get_state(config).created_at is not None
        result = graph.invoke(None if resumed else {"messages": [order_id]}, config, durability=durability)
        return asdict(report(result)), resumed


def work(url, ledger_url):
    with (
        psycopg.connect(url, autocommit=True) as queue,
        psycopg.connect(url, autocommit=True) as bank,
        open_ledger(ledger_url) as ledger,
        PostgresSaver.from_conn_string(url) as saver,
    ):
        worker = Worker(bank, ledger, saver)
        while queue.execute("SELECT FROM orders WHERE report IS NULL LIMIT 1").rowcount:
            with queue.transaction():
                if order := queue.execute(NEXT_ORDER).fetchone():
                    found, resumed = worker.handle(*order)
                    finish = "UPDATE orders SET report = %s, resumed = %s WHERE id = %s"
                    queue.execute(finish, [Jsonb(found), resumed, order[0]])
            if not order:
                time.sleep(0.05)
