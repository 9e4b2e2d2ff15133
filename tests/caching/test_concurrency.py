import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from langgraph.graph import START, StateGraph
from langgraph.types import Send

from langgraph_bounded import EvictingCache, cached

from .graphs import Question, one_node

CALLERS = 16


class Arrivals:
    """A scope that counts its callers, so that the first can be held until all have missed."""

    def __init__(self):
        self.seen = []
        self.all_here = threading.Event()

    def __call__(self, config):
        self.seen.append(1)
        if len(self.seen) >= CALLERS:
            self.all_here.set()
        return "everyone"


def slow_node(is_async, calls, *, failures=0, result=lambda: {"answer": ["yes"]}, **options):
    arrivals = Arrivals()

    def node(state):
        calls.append(1)
        turn = len(calls)
        assert arrivals.all_here.wait(60)
        if turn <= failures:
            raise ConnectionError
        return result()

    async def async_node(state):
        return await asyncio.to_thread(node, state)

    return cached("question", scope=arrivals, **options)(async_node if is_async else node)


def at_once(mode, graph):
    inputs, config = [{"question": "a"}] * CALLERS, {"max_concurrency": CALLERS}
    return mode.call(graph.abatch if mode.is_async else graph.batch, inputs, config, return_exceptions=True)


def test_concurrent_misses_compute_once_and_each_gets_a_copy(mode, cache):
    calls = []
    results = at_once(mode, one_node(slow_node(mode.is_async, calls, cache=cache, name="slow")))
    assert ([result["answer"] for result in results], len(calls)) == ([["yes"]] * CALLERS, 1)
    assert len({id(result["answer"]) for result in results}) == CALLERS


def test_a_fan_out_computes_once(mode):
    calls = []
    builder = StateGraph(Question).add_node("work", slow_node(mode.is_async, calls, result=dict))
    builder.add_conditional_edges(START, lambda state: [Send("work", state)] * CALLERS)
    mode.invoke(builder.compile(), {"question": "a"}, {"max_concurrency": CALLERS})
    assert len(calls) == 1


def test_callers_on_several_event_loops_compute_once():
    calls = []
    graph = one_node(slow_node(True, calls))
    with ThreadPoolExecutor(CALLERS) as pool:
        results = list(pool.map(lambda _: asyncio.run(graph.ainvoke({"question": "a"})), range(CALLERS)))
    assert ([result["answer"] for result in results], len(calls)) == ([["yes"]] * CALLERS, 1)


def test_a_failure_reaches_only_its_own_caller(mode):
    calls = []
    results = at_once(mode, one_node(slow_node(mode.is_async, calls, failures=1)))
    assert (sum(isinstance(result, ConnectionError) for result in results), len(calls)) == (1, 2)
    assert results.count({"question": "a", "answer": ["yes"]}) == CALLERS - 1


def test_waiters_compute_their_own_if_the_result_cannot_be_stored(mode):
    calls = []
    results = at_once(mode, one_node(slow_node(mode.is_async, calls, result=lambda: {"answer": threading.Lock()})))
    assert len({id(result["answer"]) for result in results}) == len(calls) == CALLERS


def test_other_keys_do_not_wait():
    together = threading.Barrier(4, timeout=60)
    function = cached("x")(lambda x: together.wait())
    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(function, range(4))) == [0, 1, 2, 3]


@pytest.mark.parametrize(("cancelled", "expected_calls"), [(0, 2), (1, 1)], ids=["leader", "waiter"])
def test_a_cancelled_caller_does_not_take_the_others_with_it(cancelled, expected_calls):
    calls = []

    async def scenario():
        go = asyncio.Event()

        @cached("x")
        async def function(x):
            calls.append(x)
            await go.wait()
            return "yes"

        tasks = [asyncio.create_task(function(1)) for _ in range(4)]
        await asyncio.sleep(0)
        victim = tasks.pop(cancelled)
        victim.cancel()
        await asyncio.wait([victim])
        go.set()
        return victim.cancelled(), await asyncio.gather(*tasks)

    assert (asyncio.run(scenario()), len(calls)) == ((True, ["yes"] * 3), expected_calls)


def test_a_call_that_re_enters_its_own_key_does_not_wait_for_itself():
    @cached("x")
    def function(x, again):
        return function(x, False) + 1 if again else 0

    assert function(1, True) == 1


def test_a_sync_call_on_the_event_loop_does_not_wait_for_a_coroutine():
    shared = cached("x", cache=EvictingCache(), name="shared")

    async def scenario():
        go = asyncio.Event()

        @shared
        async def slow(x):
            return await go.wait()

        task = asyncio.create_task(slow(1))
        await asyncio.sleep(0)
        result = shared(lambda x: "sync")(1)
        go.set()
        return result, await task

    assert asyncio.run(scenario()) == ("sync", True)
