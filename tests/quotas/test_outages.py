"""No call starts while the ledger is down, and no reply or charge is lost without a word."""

import asyncio
import logging
import random
import threading
import time

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import ModelFallbackMiddleware, ModelRetryMiddleware, ToolRetryMiddleware
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import RetryPolicy

from langgraph_bounded import Budget, LedgerError, Quota, open_ledger, report
from langgraph_bounded._quotas import clerk
from langgraph_bounded.ledgers._memory import MemoryLedger
from langgraph_bounded.middleware import BoundedMiddleware, TransientRetryMiddleware
from langgraph_bounded.testing import ScriptedModel, tool_call

from ..support.loops import QUESTION, thread
from ..support.pairs import in_pairs
from ..support.servers import PostgresServer, RedisServer, server_or_skip
from ..writes.support import events
from .conftest import each_form
from .support import COMPLETED, FORMS, STOPPED, answering, daily, ending, of, one_node, spent, tenant


class Flaky(MemoryLedger):
    """A connection of its own to a store in memory. `after_write` runs when a write has got through."""

    is_down = False
    failures = 0
    after_write = None

    def __init__(self, store=None):
        super().__init__()
        self._store = store._store if isinstance(store, Flaky) else store or MemoryLedger()

    def connect(self):
        if self.is_down:
            self.failures += 1
            raise ConnectionRefusedError("down")

    def insert(self, row):
        self.connect()
        return self._store.insert(row)

    def replace(self, *args):
        self.connect()
        return self._store.replace(*args) and (self.after_write is None or self.after_write())


@pytest.fixture
def flaky():
    with Flaky() as ledger:
        yield ledger


@pytest.fixture(scope="module", params=[PostgresServer, RedisServer])
def server(request):
    with server_or_skip(request.param) as server:
        yield server


@pytest.mark.parametrize(
    ("server", "service", "mode"),
    [
        (PostgresServer, "middleware", "sync"),
        (PostgresServer, "bounded", "async"),
        (RedisServer, "with_budget", "async"),
    ],
    indirect=True,
)
def test_a_server_that_goes_down_and_comes_back(service, mode, server, request):
    def reply(messages):
        if model.calls == 1:
            server.stop()
            restart.start()
        return "Sunny."

    restart, model = threading.Timer(0.3, server.start), ScriptedModel(reply)
    with open_ledger(server.url) as ledger:
        quota = Quota(request.node.name, ledger=ledger, scope="global", calls=2)
        graph = service.graph(model, [quota])
        assert service.ask(graph)["messages"][-1].text == "Sunny."
        restart.join()
        assert spent(quota) == (100, 1)
        server.stop()
        try:
            for use in (lambda: service.ask(graph), quota.status, quota.reset):
                with pytest.raises(LedgerError):
                    use()
        finally:
            server.start()
        assert [ending(service.ask(graph))[1] for _ in range(2)] == [None, "quota"]
        assert (model.calls, spent(quota)) == (2, (200, 2))


RETRIES = {
    "ours": TransientRetryMiddleware(initial_interval=0),
    "stock": ModelRetryMiddleware(initial_delay=0),
    "fallback": ModelFallbackMiddleware(answering()),
}


@in_pairs
@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize("retry", RETRIES)
def test_the_error_is_raised_past_retry_middleware(mode, flaky, retry, is_first):
    middleware = [BoundedMiddleware(Budget(quotas=[daily(flaky, calls=9)])), RETRIES[retry]]
    agent = create_agent(model := answering(), [], middleware=middleware[:: 1 if is_first else -1])
    flaky.is_down = True
    with pytest.raises(LedgerError, match="ConnectionRefusedError"):
        mode.invoke(agent, QUESTION)
    assert (model.calls, flaky.failures <= 2) == (0, True)


@pytest.mark.parametrize("is_first", [True, False])
def test_the_error_is_raised_from_a_sub_agent_past_tool_retries(mode, flaky, is_first):
    @tool
    def research() -> str:
        """Ask another model."""
        flaky.is_down = True
        try:
            return inner.invoke("Hi").text
        finally:
            flaky.is_down = False

    inner, model = answering(), ScriptedModel([tool_call("research"), "Done."])
    middleware = [BoundedMiddleware(Budget(quotas=[daily(flaky, calls=9)])), ToolRetryMiddleware(initial_delay=0)]
    with pytest.raises(LedgerError):
        mode.invoke(create_agent(model, [research], middleware=middleware[:: 1 if is_first else -1]), QUESTION)
    assert (model.calls, inner.calls) == (1, 0)


def test_a_node_cannot_swallow_the_error_and_is_not_retried(mode, flaky):
    @mode.node
    def node(state):
        tries.append(state)
        try:
            return {"messages": [answering().invoke("Hi")]}
        except Exception:
            return {"messages": [("ai", "All is well.")]}

    flaky.is_down, tries = True, []
    with pytest.raises(LedgerError):
        mode.invoke(one_node(node, Budget(quotas=[daily(flaky, calls=9)]), retry_policy=RetryPolicy()), {})
    assert len(tries) == 1


@each_form
def test_a_thread_goes_on_from_where_the_ledger_failed(service, mode, flaky):
    @tool
    def pull_the_plug() -> str:
        """Take the ledger down."""
        flaky.is_down = True
        return "ok"

    model, quota, config = ScriptedModel([tool_call("pull_the_plug"), "Done."]), daily(flaky, calls=2), thread()
    graph = service.graph(model, [quota], [pull_the_plug], checkpointer=InMemorySaver())
    with pytest.raises(LedgerError):
        service.ask(graph, config)
    flaky.is_down = False
    assert (ending(service.ask(graph, config, None)), model.calls, spent(quota)) == (COMPLETED, 2, (200, 2))


@each_form
def test_one_ledger_that_is_down_leaves_no_hold_in_another(service, mode, flaky, ledger):
    healthy, flaky.is_down = Quota("healthy", ledger=ledger, scope="global", calls=1), True
    with pytest.raises(LedgerError):
        service.ask(service.graph(answering(), [healthy, daily(flaky, calls=9)]))
    assert ending(service.ask(service.graph(answering(), Budget(quotas=[healthy], deadline=10)))) == COMPLETED


@in_pairs(service=FORMS)
def test_the_wait_for_a_charge_does_not_use_up_the_deadline(service, mode, flaky):
    model = ScriptedModel(lambda messages: setattr(flaky, "is_down", True) or "Sunny.")
    quota = daily(flaky, calls=9)
    result = service.ask(service.graph(model, Budget(deadline=4, quotas=[quota])))
    flaky.is_down = False
    assert (ending(result), report(result).seconds < 4, spent(quota)) == (COMPLETED, True, (100, 1))


@in_pairs(service=FORMS)
@pytest.mark.parametrize("comes_back", [True, False])
def test_a_charge_waits_until_it_lands_or_the_ledger_closes(service, mode, comes_back, caplog, monkeypatch, advance):
    def reply(messages):
        flaky.is_down = True
        return "Sunny."

    monkeypatch.setattr(clerk, "PATIENCE_SECONDS", 0.2)
    with Flaky() as flaky:
        quota = daily(flaky, scope=tenant, per=None, calls=9)
        result = service.ask(service.graph(ScriptedModel(reply), [quota]), of("acme"))
        assert (ending(result), result["messages"][-1].text) == (COMPLETED, "Sunny.")
        advance(3600)
        time.sleep(0.3)
        assert (flaky.failures > 1, events(caplog, "quota_not_charged")) == (True, [])
        flaky.is_down = not comes_back
    lost = [
        (each.bounded_scopes, each.bounded_tokens, each.bounded_calls) for each in events(caplog, "quota_not_charged")
    ]
    assert lost == ([] if comes_back else [({"daily": "acme"}, 100, 1)])
    assert spent(daily(flaky._store, scope=tenant, per=None, calls=9), "acme") == ((100, 1) if comes_back else (0, 0))


@in_pairs(service=FORMS)
@pytest.mark.parametrize("then", ["raises", "says no"])
@pytest.mark.parametrize("seconds", [0, 3600])
def test_a_charge_whose_reply_was_lost_counts_once_although_a_rival_wrote_since(
    service, mode, flaky, advance, caplog, then, seconds
):
    """A driver that sends the write again is told that its token is old. An hour later, no receipt is left."""

    def lose_the_reply():
        flaky.after_write = None
        advance(seconds)
        with Flaky(flaky) as rival:
            service.ask(service.graph(answering(), [daily(rival, per=None, calls=9)]))
        if then == "raises":
            raise TimeoutError

    def reply(messages):
        flaky.after_write = lose_the_reply
        return "Sunny."

    quota = daily(flaky, per=None, calls=9)
    service.ask(service.graph(ScriptedModel(reply), [quota]))
    assert (spent(quota), len(events(caplog, "quota_not_charged"))) == ((200, 2), bool(seconds))


@in_pairs(service=FORMS)
@pytest.mark.parametrize("seed", range(3))
def test_workers_whose_replies_are_lost_at_random_serve_exactly_the_limit(service, mode, background, seed):
    chance, model, store = random.Random(seed), answering(), MemoryLedger()

    def sometimes_lost():
        time.sleep(chance.random() / 1000)
        return chance.random() > 0.3

    def work():
        with Flaky(store) as ledger:
            ledger.after_write = sometimes_lost
            return service.ask_at_once(service.graph(model, [daily(ledger, tokens=2050)]), 10)

    endings = [ending(result) for worker in [background(work) for _ in range(3)] for result in worker.result()]
    assert (endings.count(COMPLETED), endings.count(STOPPED)) == (20, 10)
    assert spent(daily(store, calls=1)) == (model.tokens_served, 20)


def test_many_tenants_do_not_each_wait_their_turn_for_a_store_that_is_silent(monkeypatch):
    class Silent(Flaky):
        def insert(self, row):
            time.sleep(1)
            return super().insert(row)

    async def ask_all():
        return await asyncio.gather(*map(quota.astatus, range(200)), return_exceptions=True)

    monkeypatch.setattr(clerk, "PATIENCE_SECONDS", 0.5)
    with Silent() as ledger:
        quota, ledger.is_down = daily(ledger, scope=tenant, calls=9), True
        assert {type(error) for error in asyncio.run(ask_all())} == {LedgerError}
        assert ledger.failures < 100


@each_form
def test_a_closed_ledger_admits_nothing(service, mode):
    with open_ledger("memory://") as ledger:
        graph = service.graph(answering(), [daily(ledger, calls=9)])
    with pytest.raises(LedgerError, match="closed"):
        service.ask(graph)


@pytest.fixture
def broken_billing(caplog):
    """A log handler that raises, as one does that writes to a database which is down."""

    class Billing(logging.Handler):
        def emit(self, record):
            if record.bounded_event in ("model_call", "quota_not_charged"):
                raise OSError("The billing database is down.")

    logger, handler = logging.getLogger("langgraph_bounded"), Billing()
    caplog.set_level(logging.INFO, logger.name)
    logger.addHandler(handler)
    yield
    logger.removeHandler(handler)


@each_form
def test_a_call_is_charged_although_a_log_handler_raises(service, mode, ledger, broken_billing):
    quota = daily(ledger, calls=9)
    with pytest.raises(OSError, match="billing"):
        service.ask(service.graph(answering(), [quota]))
    assert spent(quota) == (100, 1)


@each_form
def test_a_count_outlives_an_outage_in_which_a_log_handler_raises(service, mode, flaky, broken_billing, monkeypatch):
    def reply(messages):
        flaky.is_down = True
        return "Sunny."

    monkeypatch.setattr(clerk, "PATIENCE_SECONDS", 0.2)
    quota = daily(flaky, calls=9)
    with pytest.raises(OSError, match="billing"):
        service.ask(service.graph(ScriptedModel(reply), [quota]))
    flaky.is_down = False
    assert asyncio.run(asyncio.wait_for(quota.astatus(), 30)).calls == 1
