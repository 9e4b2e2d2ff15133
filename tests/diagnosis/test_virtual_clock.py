"""`virtual_clock`. The waits here are hours long, so a wait that is not skipped runs into the test's timeout."""

import asyncio
import time
from datetime import UTC, datetime, timedelta

import pytest
from langgraph.errors import NodeTimeoutError
from langgraph.graph import END

from langgraph_bounded import (
    Budget,
    UsageError,
    cached,
    idempotent,
    open_ledger,
    report,
    retry_policy,
    retrying,
)
from langgraph_bounded.testing import ScriptedModel, virtual_clock

from .graphs import bounded, build

HOUR = 3600
BACKOFF = {"initial_interval": HOUR, "max_interval": 9 * HOUR, "jitter": False}


def flaky(mode):
    model = ScriptedModel([ConnectionResetError(), ConnectionResetError(), "Hello."])
    return model, mode.node(lambda state: {"messages": [model.invoke("Hi")]})


@pytest.mark.parametrize("layer", ["retrying", "retry_policy"])
def test_backoff_is_skipped_and_counts_as_working_time(layer, mode):
    model, node = flaky(mode)
    node = (
        retrying(**BACKOFF)(node) if layer == "retrying" else {"action": node, "retry_policy": retry_policy(**BACKOFF)}
    )
    router = bounded("a", END, budget=Budget(attempts=1), on_exhausted=END)
    with virtual_clock() as clock:
        spent = report(mode.invoke(build("a", nodes={"a": node}, a=router).compile(), {"messages": []}))
    assert (clock.waits, model.calls) == ([HOUR, 2 * HOUR], 3)
    assert (spent.reason, spent.seconds // HOUR) == ("attempts", 3)


def test_a_node_can_stand_for_slow_work(mode):
    with virtual_clock() as clock:
        nodes = {"a": mode.node(lambda state: clock.advance(timedelta(hours=1)))}
        router = bounded("a", END, budget=Budget(deadline=3.5 * HOUR), on_exhausted=END)
        spent = report(mode.invoke(build("a", nodes=nodes, a=router).compile(), {"messages": []}))
    assert (spent.reason, spent.attempts, clock.waits) == ("deadline", 4, [])


@pytest.mark.parametrize("keeper", ["cache", "ledger"])
def test_results_expire(keeper, mode):
    calls = []
    with virtual_clock() as clock, open_ledger("memory://") as ledger:
        guard = idempotent("w", ledger=ledger, key="key", scope="global", ttl=HOUR)
        function = (guard if keeper == "ledger" else cached("key", ttl=HOUR))(mode.node(lambda key: calls.append(key)))
        for expected in (1, 1, 2):
            mode.call(function, "a")
            assert len(calls) == expected
            clock.advance(0.6 * HOUR)


def test_a_nodes_timeout_keeps_real_time():
    async def node(state):
        await asyncio.sleep(0.01 if state["messages"] else HOUR)

    with virtual_clock() as clock:
        asyncio.run(build("a", nodes={"a": {"action": node, "timeout": HOUR}}).compile().ainvoke({"messages": ["a"]}))
        with pytest.raises(NodeTimeoutError):
            asyncio.run(build("a", nodes={"a": {"action": node, "timeout": 0.01}}).compile().ainvoke({"messages": []}))
    assert clock.waits == []


def test_everything_is_put_back_even_after_an_error(monkeypatch):
    with pytest.raises(KeyError), virtual_clock() as outer:
        with virtual_clock() as inner:
            inner.advance(HOUR)
        outer.advance(HOUR)
        raise KeyError
    with pytest.raises(UsageError, match="inside its block"):
        outer.advance(1)

    slept, model = [], ScriptedModel([ConnectionResetError(), "Hello."])
    monkeypatch.setattr(time, "sleep", slept.append)
    nodes = {
        "a": {
            "action": lambda state: {"messages": model.invoke("Hi")},
            "retry_policy": retry_policy(**BACKOFF),
        }
    }
    budget = Budget(attempts=2, deadline=datetime.now(UTC) + timedelta(minutes=30))
    graph = build("a", nodes=nodes, a=bounded("a", END, budget=budget, on_exhausted=END)).compile()
    assert report(graph.invoke({"messages": []})).reason == "attempts"
    assert (slept, outer.waits) == ([HOUR], [])


@pytest.mark.parametrize(("seconds", "error"), [(-1, ValueError), (float("nan"), ValueError), ("5", TypeError)])
def test_it_only_moves_forward(seconds, error):
    with virtual_clock() as clock, pytest.raises(error, match="seconds"):
        clock.advance(seconds)
