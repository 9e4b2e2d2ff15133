"""Real worker processes that share a quota. What their model served is kept in files, which a kill does not undo."""

import os
import time

from langgraph_bounded import Budget, open_ledger
from langgraph_bounded._quotas import clerk, count, line
from langgraph_bounded.testing import ScriptedModel, tool_call

from ..support.crowds import Slow, Talker, asking, crowd, reply_of
from ..support.loops import QUESTION
from ..writes.worker import die, processes
from .support import daily, ending

processes.set_forkserver_preload([__name__, "psycopg_pool", "redis"])

LEASE_SECONDS = 1.0


def shorten_leases(assign=setattr):
    assign(count, "LEASE_SECONDS", LEASE_SECONDS)
    for module in (line, clerk):
        assign(module, "RENEWAL_SECONDS", LEASE_SECONDS / 4)


def serve(bank, url, service, barrier, runs, limit):
    """Each run calls a tool and then answers: two calls of 100 tokens."""

    def reply(messages):
        bank.add("served")
        return tool_call("weather", city="Oslo") if len(messages) == 1 else "Sunny."

    with open_ledger(url) as ledger:
        graph = service.graph(ScriptedModel(reply), [daily(ledger, per=None, tokens=limit)])
        barrier.wait(120)
        for result in service.ask_at_once(graph, runs):
            bank.add("endings", ending(result)[1])


def crowd_or_stream(url, form, mode, barrier, job, limit):
    """Fifty workers of 1,900 tokens, or one stream of 25,000."""
    if job == "fan_out":
        jobs = [asking(Slow([reply_of(100, 1800)], seconds=0.01))] * 50
    else:
        jobs = [asking(Talker(25_000, pause=0.0005), stream=True, max_tokens=100)]
    with open_ledger(url) as ledger:
        graph = crowd(form, mode, Budget(quotas=[daily(ledger, per=None, tokens=limit)]), jobs)
        barrier.wait(120)
        assert ending(mode.invoke(graph, QUESTION, {"max_concurrency": 50}))[1] == "quota"


def delayed(operation, seconds):
    """The operation of a store that is so many seconds away, in each direction."""

    def from_afar(*args):
        time.sleep(seconds)
        answer = operation(*args)
        time.sleep(seconds)
        return answer

    return from_afar


def serve_until_killed(bank, url, service, runs):
    def reply(messages):
        bank.add("served", os.getpid())
        return "Sunny."

    shorten_leases()
    with open_ledger(url) as ledger:
        graph = service.graph(ScriptedModel(reply), [daily(ledger, per=None, tokens=10**9)])
        while True:
            for _ in service.ask_at_once(graph, runs):
                bank.add("finished")


def hold(bank, url, service, *, short_lease):
    """Holds the last call of the quota, and dies when it is told to."""

    def reply(messages):
        bank.add("holding")
        while not bank.read("die"):
            time.sleep(0.01)
        die()

    if short_lease:
        shorten_leases()
    with open_ledger(url) as ledger:
        service.ask(service.graph(ScriptedModel(reply), [daily(ledger, per=None, calls=1)]))
