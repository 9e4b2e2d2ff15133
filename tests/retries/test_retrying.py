import asyncio
import functools
import inspect
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Literal

import numpy as np
import openai
import pytest
import requests
from langchain_core.runnables import RunnableConfig, RunnableLambda
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.runtime import Runtime
from langgraph.store.base import BaseStore
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command, StreamWriter, interrupt

from langgraph_bounded import Failure, NotApplied, classify, retrying

from .corpus.case import error_from
from .helpers import Failing, State, asks_to_wait, caused, http_error, one_node, post
from .server import Server, refusing, reply
from .test_classify import NEVER_RETRIED, retry_everything


def test_it_waits_as_long_as_the_server_asks(mode, waits):
    with Server(asks_to_wait(7), asks_to_wait(30), reply(200)) as server:
        graph = one_node(retrying(jitter=False)(mode.node(lambda state: post(server.url))))
        assert mode.invoke(graph, {}) == {"answer": "ok"}
    assert (waits, server.requests) == ([7, 30], 3)


@pytest.mark.parametrize(("asked", "settings"), [(121, {}), ("9" * 400, {}), (6, {"max_retry_after": 5})])
def test_it_gives_up_at_once_on_a_wait_past_the_cap(mode, waits, logged, asked, settings):
    with Server(asks_to_wait(asked), reply(200)) as server, pytest.raises(requests.HTTPError, match="429"):
        mode.call(retrying(**settings)(mode.node(post)), server.url)
    assert (waits, server.requests) == ([], 1)
    assert [r.bounded_limit for r in logged("retry_gave_up")] == ["max_retry_after"]


@pytest.mark.parametrize(("cap", "longest"), [(120, 60), (52, 52), (50, 50)])
def test_jitter_lengthens_the_servers_wait_by_up_to_a_fifth_within_the_cap(mode, waits, cap, longest):
    failing = Failing(*[http_error(429, {"Retry-After": "50"})] * 200)
    mode.call(retrying(max_attempts=201, max_retry_after=cap)(mode.node(failing.run)))
    assert 50 <= min(waits) <= max(waits) <= longest
    assert max(waits) - min(waits) >= (longest - 50) / 2


def test_settings_may_be_any_kind_of_number(waits):
    retry = retrying(max_attempts=np.int64(3), initial_interval=timedelta(minutes=1), max_interval=np.inf, jitter=False)
    retry(Failing(TimeoutError(), TimeoutError()).run)()
    assert waits == [60, 120]


def test_the_backoff_grows_to_its_cap(mode, waits):
    retry = retrying(max_attempts=5, initial_interval=1, backoff_factor=3, max_interval=10, jitter=False)
    mode.call(retry(mode.node(Failing(*[TimeoutError()] * 4).run)))
    assert waits == [1, 3, 9, 10]


def test_jitter_spreads_waits_even_after_the_interval_would_overflow(waits):
    retrying(max_attempts=1200, initial_interval=4, max_interval=4)(Failing(*[TimeoutError()] * 1100).run)()
    assert 2 <= min(waits) < max(waits) <= 4


def test_it_raises_the_last_error_itself_without_a_last_wait(mode, waits):
    failing = Failing(TimeoutError(), TimeoutError(), ConnectionResetError())
    with pytest.raises(ConnectionResetError) as raised:
        mode.call(retrying(mode.node(failing.run)))
    assert raised.value is failing.errors[-1]
    assert len(waits) == 2


class Falsy(Exception):
    def __len__(self):
        return 0


@pytest.mark.parametrize("error", [KeyError(), NotApplied(), Falsy(), StopAsyncIteration()])
def test_a_systemic_error_is_raised_at_once(mode, waits, error):
    failing = Failing(error)

    async def caught():
        return await asyncio.gather(retrying(mode.node(failing.run))(), return_exceptions=True)

    raised = asyncio.run(caught())[0] if mode.is_async else error_from(retrying(failing.run))
    assert (raised is error, failing.calls, waits) == (True, 1, [])


def test_rules_and_not_applied_with_a_transient_cause(mode, waits):
    def rule(error):
        return Failure(transient=True, retry_after=11) if isinstance(error, KeyError) else None

    failing = Failing(KeyError(), caused(NotApplied(), TimeoutError()))
    mode.call(retrying(rules=[rule], jitter=False)(mode.node(failing.run)))
    assert waits == [11, 1]


@pytest.mark.parametrize(
    "error",
    [e for e in NEVER_RETRIED if not isinstance(e, KeyboardInterrupt)],
    ids=lambda e: type(e).__name__,
)
def test_control_flow_and_refusals_pass_whatever_the_rules(mode, waits, error):
    failing = Failing(error)
    with pytest.raises(type(error)):
        mode.call(retrying(rules=[retry_everything])(mode.node(failing.run)))
    assert failing.calls == 1


def test_an_interrupt_parks_the_graph(mode, waits):
    runs = []

    def ask(state):
        runs.append(state)
        return {"answer": interrupt("Go on?")}

    graph = one_node(retrying(rules=[retry_everything])(mode.node(ask)), checkpointer=InMemorySaver())
    thread = {"configurable": {"thread_id": "1"}}

    assert mode.invoke(graph, {}, thread)["__interrupt__"][0].value == "Go on?"
    assert len(runs) == 1
    assert mode.invoke(graph, Command(resume="yes"), thread) == {"answer": "yes"}


@pytest.mark.parametrize("during", ["the call", "the wait"])
def test_a_cancelled_task_ends(during):
    calls = []

    async def scenario():
        started = asyncio.Event()

        @retrying(rules=[retry_everything], initial_interval=100)
        async def work():
            calls.append(during)
            started.set()
            if during == "the wait":
                raise TimeoutError
            await asyncio.Event().wait()

        task = asyncio.create_task(work())
        await started.wait()
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled()

    assert asyncio.run(scenario())
    assert len(calls) == 1


def test_concurrent_calls_count_their_own_attempts(mode, waits):
    callers = [Failing(*[TimeoutError()] * 9) for _ in range(8)]
    call = retrying(mode.node(lambda failing: failing.run()))

    async def together():
        await asyncio.gather(*map(call, callers), return_exceptions=True)

    if mode.is_async:
        asyncio.run(together())
    else:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(functools.partial(error_from, call), callers))
    assert [failing.calls for failing in callers] == [3] * 8


def test_a_last_refusal_proves_nothing_after_an_attempt_that_may_have_landed(mode, waits):
    call = retrying(mode.node(post))
    with refusing() as url:
        assert classify(error_from(call, url)).not_applied
    with Server(reply(500), then_refuse=True) as server:
        failure = classify(error_from(call, server.url))
    assert (failure.reason, failure.not_applied) == ("connect_failed", False)


def test_each_retry_is_logged_without_content(mode, waits, logged):
    with Server(asks_to_wait(7), reply(200)) as server:
        mode.call(retrying(jitter=False)(mode.node(post)), f"{server.url}/secret")

    [record] = logged("retry")
    assert {name: value for name, value in vars(record).items() if name.startswith("bounded_")} == {
        "bounded_event": "retry",
        "bounded_name": "post",
        "bounded_attempt": 1,
        "bounded_error": "HTTPError",
        "bounded_reason": "rate_limit",
        "bounded_retry_after": 7,
        "bounded_wait": 7,
    }
    assert "secret" not in str(vars(record))


def test_a_node_keeps_what_langgraph_reads_from_it(mode, waits):
    failing = Failing(TimeoutError())

    def look_up(
        state: State, config: RunnableConfig, runtime: Runtime, store: BaseStore, writer: StreamWriter
    ) -> Command[Literal["next"]]:
        """Look it up."""
        failing.run()
        writer([config["configurable"]["user"], runtime.context, type(store)])
        return Command(goto="next")

    node = retrying(mode.node(look_up))
    builder = StateGraph(State).add_node(node).add_node("next", lambda state: {}).add_edge(START, "look_up")
    graph = builder.compile(store=InMemoryStore())

    chunks = mode.stream(graph, {}, {"configurable": {"user": "ann"}}, context="c", stream_mode="custom")
    assert chunks == [["ann", "c", InMemoryStore]]
    assert ("look_up", "next") in [(edge.source, edge.target) for edge in graph.get_graph().edges]
    assert (node.__doc__, inspect.iscoroutinefunction(node)) == ("Look it up.", mode.is_async)


def test_a_tool_keeps_its_schema(mode, waits):
    failing = Failing(TimeoutError())

    def weather(city: str) -> str:
        """Say the weather."""
        return f"{city}: {failing.run()['answer']}"

    wrapped = tool(retrying(mode.node(weather)))
    assert wrapped.tool_call_schema.model_json_schema() == tool(weather).tool_call_schema.model_json_schema()
    assert mode.invoke(wrapped, {"city": "Oslo"}) == "Oslo: ok"


def test_methods_partials_and_callable_objects(waits):
    class Client(Failing):
        run = retrying(Failing.run)

        async def __call__(self):
            return Failing.run(self)

    assert Client(TimeoutError()).run() == {"answer": "ok"}
    for function in (Client(TimeoutError()), functools.partial(Client.__call__, Client(TimeoutError()))):
        assert inspect.iscoroutinefunction(retrying(function))
        assert asyncio.run(retrying(function)()) == {"answer": "ok"}


def test_an_async_sdk_method_that_looks_sync(waits):
    async def ask(url):
        async with openai.AsyncOpenAI(base_url=url, api_key="dummy", max_retries=0) as client:
            return await retrying(jitter=False)(client.chat.completions.create)(model="m", messages=[])

    with Server(asks_to_wait(3), reply(200, {"id": "done"})) as server:
        assert asyncio.run(ask(server.url)).id == "done"
    assert (waits, server.requests) == ([3], 2)


def generator():
    yield


async def async_generator():
    yield


@pytest.mark.parametrize(
    ("target", "fix"),
    [
        (generator, "consumes the generator"),
        (async_generator, "consumes the generator"),
        (RunnableLambda(post), "wrap its `invoke`"),
        (staticmethod(post), "under @tool or @staticmethod"),
        (5, "by keyword"),
    ],
)
def test_what_cannot_be_wrapped(target, fix):
    with pytest.raises(TypeError, match=fix):
        retrying(target)


@pytest.mark.parametrize(
    ("name", "value", "kind"),
    [
        ("max_attempts", 0, ValueError),
        ("max_attempts", 2.5, TypeError),
        ("max_attempts", True, TypeError),
        ("initial_interval", -1, ValueError),
        ("backoff_factor", float("nan"), ValueError),
        ("max_interval", "1", TypeError),
        ("jitter", 0.5, TypeError),
        ("max_retry_after", float("inf"), ValueError),
        ("rules", retry_everything, TypeError),
    ],
)
def test_bad_arguments(name, value, kind):
    with pytest.raises(kind, match=name):
        retrying(**{name: value})
