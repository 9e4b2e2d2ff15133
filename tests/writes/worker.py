"""Real worker processes. They fork from a server that has the library imported, so they start quickly."""

import logging
import multiprocessing
import os
import signal
import time

from langgraph_bounded import open_ledger

from .support import eventually, guard

processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload([__name__, "tests.budgets.worker", "genai_prices", "psycopg_pool", "redis"])


class Bank:
    """Effects and signals as files, which every process sees and a kill does not undo."""

    def __init__(self, directory):
        self.directory = directory

    def add(self, name, line="x"):
        with (self.directory / name).open("a") as file:
            file.write(f"{line}\n")

    def read(self, name):
        path = self.directory / name
        return path.read_text().splitlines() if path.exists() else []

    def wait_for(self, name, count=1):
        eventually(lambda: len(self.read(name)) >= count)

    def refund(self, ledger, mode, script=("pay",), **options):
        """A guarded refund that follows `script`: "pay", "die", "hold", "outlast" or an error to raise."""

        @guard(ledger, **options)
        @mode.node
        def refund(order_id):
            for action in script:
                if action == "pay":
                    self.add("paid", order_id)
                elif action == "die":
                    die()
                elif action == "hold":
                    self.add("holding")
                    self.wait_for("go on")
                elif action == "outlast":
                    time.sleep(options["lease"] * 1.5)  # In async mode this blocks the loop, too.
                else:
                    raise action
            return f"receipt from {os.getpid()}"

        return lambda order_id="A1": mode.call(refund, order_id)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def work(bank, url, mode, script, *, barrier=None, then_die=False, orders=("A1",), **options):
    logging.basicConfig(filename=bank.directory / "log", format="%(levelname)s %(bounded_event)s")
    if barrier:
        barrier.wait(60)
    with open_ledger(url) as ledger:
        refund = bank.refund(ledger, mode, script, **options)
        for order_id in orders:
            if barrier:
                barrier.wait(60)
            try:
                result = refund(order_id)
            except Exception as error:
                result = type(error).__name__
            if then_die:
                die()
            bank.add("results", f"{order_id}: {result}")
