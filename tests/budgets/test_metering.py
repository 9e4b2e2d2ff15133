"""`@metered`, `@bounded`, `spend` and `remaining`."""

import asyncio
import functools
import inspect
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from langchain_core.caches import InMemoryCache
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import FakeListLLM
from langchain_core.runnables import RunnableConfig, RunnableLambda
from langchain_core.tracers.context import _configure_hooks
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.runtime import Runtime
from langgraph.store.base import BaseStore
from langgraph.store.memory import InMemoryStore
from langgraph.types import Send, StreamWriter

from langgraph_bounded import (
    Budget,
    BudgetExceeded,
    UsageError,
    bounded,
    bounded_router,
    failure_handler,
    metered,
    remaining,
    report,
    retrying,
    spend,
)
from langgraph_bounded.testing import ScriptedModel

from ..support.loops import QUESTION, figures, verdict
from .shapes import Trail, chain, step


def alone(node, **options):
    return StateGraph(Trail).add_node("node", node, **options).add_edge(START, "node")


def run(mode, node, **options):
    return mode.invoke(alone(node, **options).compile(), {})


@pytest.fixture
def model():
    return ScriptedModel(["Fine."])


def test_every_way_to_call_a_model_is_counted_once(mode, model):
    plain = StateGraph(MessagesState).add_node("a", metered(lambda s: model.invoke("a") and None)).add_edge(START, "a")

    @metered
    @mode.node
    def node(state, config: RunnableConfig):
        model.invoke("direct")
        model.invoke("own callbacks", {"callbacks": [BaseCallbackHandler()]})
        model.batch(["one", "two"])
        list(model.stream("streamed"))
        metered(lambda: model.invoke("nested meter"))()
        (RunnableLambda(str) | model).invoke("chain")
        plain.compile().invoke(QUESTION)
        with ThreadPoolExecutor() as pool:
            pool.submit(model.invoke, "thread without the context", config).result()

    found = report(run(mode, node))
    assert (found.tokens, found.estimated) == (model.tokens_served, False) == (900, False)
    model.invoke("outside")


def test_methods_objects_partials_and_runnables(mode, model):
    class Nodes:
        @metered
        @mode.node
        def method(self, state):
            model.invoke("x")

        def __call__(self, state):
            model.invoke("x")

    partial = functools.partial(mode.node(lambda text, state: model.invoke(text) and None), "x")
    runnable = RunnableLambda(lambda state: "x") | model | RunnableLambda(lambda reply: {})
    for node in (Nodes().method, metered(Nodes()), metered(partial), metered(runnable)):
        assert report(run(mode, node)).tokens == 100


@pytest.mark.parametrize("decorate", [metered, bounded(Budget())])
def test_what_langgraph_reads_is_kept(mode, decorate):
    def node(state: Trail, config: RunnableConfig, runtime: Runtime, store: BaseStore, writer: StreamWriter):
        """Says what it got."""
        writer([config["configurable"]["user"], runtime.context, type(store)])

    wrapped = decorate(mode.node(node))
    assert (wrapped.__name__, wrapped.__doc__) == ("node", node.__doc__)
    assert inspect.signature(wrapped) == inspect.signature(node)
    graph = StateGraph(Trail).add_node(wrapped).add_edge(START, "node").compile(store=InMemoryStore())
    chunks = mode.stream(graph, {}, {"configurable": {"user": "u"}}, context="c", stream_mode="custom")
    assert chunks == [["u", "c", InMemoryStore]]


@pytest.mark.parametrize(
    "model", [ScriptedModel(["word " * 100], input_tokens=None), FakeListLLM(responses=["word " * 100])]
)
def test_a_reply_without_usage_is_estimated(mode, model):
    found = report(run(mode, metered(mode.node(lambda state: model.invoke("word " * 100) and None))))
    assert found.estimated
    assert 200 < found.tokens < 300


def test_a_hit_of_the_llm_cache_is_free(mode):
    model = ScriptedModel(["Fine."], cache=InMemoryCache())
    node = metered(mode.node(lambda state: [model.invoke("same") for _ in range(3)] and None))
    assert report(run(mode, node)).tokens == model.tokens_served == 100


def test_a_call_that_was_not_served_is_free(mode):
    model = ScriptedModel([ConnectionError()])
    node = metered(mode.node(lambda state: model.invoke("x")))
    assert figures(run(mode, node, error_handler=failure_handler(goto=END))) == ("failed", "error", 0, 0, 0)


def test_no_hook_piles_up(mode, model):
    before = len(_configure_hooks)
    for _ in range(20):
        run(mode, metered(mode.node(lambda state: model.invoke("x") and None)))
    assert len(_configure_hooks) == before


def test_outside_a_graph(mode, model):
    assert mode.call(metered(mode.node(lambda: model.invoke("x").text))) == "Fine."
    with pytest.raises(BudgetExceeded):
        mode.call(bounded(Budget(tokens=150))(mode.node(lambda: [model.invoke("x") for _ in range(9)])))
    assert (model.calls, remaining()) == (2, (None, None))
    with pytest.raises(UsageError, match="@metered"):
        spend(tokens=1)


def test_a_metered_node_needs_the_mixin(mode):
    builder = StateGraph(MessagesState).add_node("a", metered(mode.node(lambda state: None))).add_edge(START, "a")
    with pytest.raises(UsageError, match="BoundedState"):
        mode.invoke(builder.compile(), QUESTION)


def greedy(model):
    def node(state):
        for _ in range(9):
            model.invoke("x")
        return {"trail": ["finished"]}

    return node


def test_bounded_refuses_another_call(mode, model):
    with pytest.raises(BudgetExceeded) as caught:
        run(mode, bounded(Budget(tokens=300))(mode.node(greedy(model))))
    assert (caught.value.report.reason, caught.value.report.tokens, model.calls) == ("tokens", 300, 3)


def test_a_handler_records_the_refusal(mode, model):
    result = run(mode, bounded(Budget(tokens=300))(mode.node(greedy(model))), error_handler=failure_handler(goto=END))
    assert figures(result) == ("limit_reached", "tokens", 0, 300, 0)


def test_skip_stops_the_run_whatever_the_route_says(mode, model):
    builder = alone(bounded(Budget(tokens=300), when_spent="skip")(mode.node(greedy(model))))
    builder.add_conditional_edges(
        "node", bounded_router(lambda state: state["trail"][0], Budget(), on_exhausted="stop")
    )
    result = mode.invoke(builder.add_node("stop", step("stop")).compile(), {})
    assert (result["trail"], figures(result)) == (["stop"], ("limit_reached", "tokens", 1, 300, 0))


def test_a_swallowed_refusal_still_shows(mode, model):
    def node(state):
        try:
            return greedy(model)(state)
        except Exception:
            return {"trail": ["an answer"]}

    assert verdict(run(mode, bounded(Budget(tokens=100))(mode.node(node)))) == ("limit_reached", "tokens")


def test_skip_does_not_swallow_another_budgets_refusal(mode, model):
    inner = alone(bounded(Budget(tokens=100))(greedy(model))).compile()
    with pytest.raises(BudgetExceeded):
        run(mode, bounded(Budget(), when_spent="skip")(mode.node(lambda state: inner.invoke({}))))


def test_it_does_not_start_after_the_deadline(mode, advance):
    builder = alone(lambda state: advance(61)).add_edge("node", "late")
    builder.add_node("late", bounded(Budget(deadline=60), when_spent="skip")(mode.node(step("late"))))
    result = mode.invoke(builder.compile(), {})
    assert (result["trail"], verdict(result)) == ([], ("limit_reached", "deadline"))


def test_an_async_node_is_cancelled_at_the_deadline(advance):
    cancelled = []

    async def hang(state):
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.append(True)

    async def main():
        builder = alone(lambda state: advance(60 - 0.5)).add_node("hang", bounded(Budget(deadline=60))(hang))
        await builder.add_edge("node", "hang").compile().ainvoke({})

    with pytest.raises(BudgetExceeded, match="deadline"):
        asyncio.run(main())
    assert cancelled == [True]


def test_a_nodes_own_timeout_is_not_the_deadline():
    async def node(state):
        raise TimeoutError

    with pytest.raises(TimeoutError):
        asyncio.run(alone(bounded(Budget(deadline=60), when_spent="skip")(node)).compile().ainvoke({}))


def test_under_langgraphs_node_timeout(model):
    async def node(state):
        await model.ainvoke("x")

    builder = alone(metered(node), timeout=30)
    builder.add_conditional_edges("node", bounded_router(lambda s: "node", Budget(tokens=200), on_exhausted=END))
    assert figures(asyncio.run(builder.compile().ainvoke({})))[1:4] == ("tokens", 2, 200)


def fanned_out(worker, count):
    builder = StateGraph(Trail).add_node("worker", worker)
    return builder.add_conditional_edges(START, lambda state: [Send("worker", n) for n in range(count)]).compile()


@pytest.fixture
def restless_threads():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def test_reservations_keep_a_fan_out_within_the_budget(model, restless_threads):
    """The four that are admitted are all inside before any has spent a token."""
    inside = threading.Barrier(4, timeout=30)

    @bounded(Budget(tokens=450), when_spent="skip", reserve_tokens=100)
    def worker(number):
        inside.wait()
        return {"trail": [model.invoke("x").text]}

    for _ in range(40):
        result = fanned_out(worker, 20).invoke({}, {"max_concurrency": 20})
        assert (len(result["trail"]), figures(result)) == (4, ("limit_reached", "tokens", 0, 400, 0))


def test_reservations_in_asyncio(model):
    @bounded(Budget(tokens=450), when_spent="skip", reserve_tokens=100)
    async def worker(number):
        await asyncio.sleep(0.01)
        return {"trail": [(await model.ainvoke("x")).text]}

    assert report(asyncio.run(fanned_out(worker, 20).ainvoke({}))).tokens == model.tokens_served == 400


def test_an_unused_reservation_is_given_back(mode):
    worker = bounded(Budget(tokens=450), reserve_tokens=400)(mode.node(step("worker", 10)))
    assert report(mode.invoke(fanned_out(worker, 6), {}, {"max_concurrency": 1})).tokens == 60


def test_a_workers_budget_function_sees_the_graphs_state(mode):
    worker = bounded(lambda state: Budget(tokens=len(state["trail"]) + state["extra"]))(
        lambda state: {"trail": [remaining().tokens]}
    )
    builder = StateGraph(Trail).add_node("worker", worker)
    builder.add_conditional_edges(START, lambda state: [Send("worker", {"extra": 5})])
    assert mode.invoke(builder.compile(), {"trail": ["a", "b"]})["trail"][-1] == 7


def test_remaining(mode, model, advance):
    seen = []

    def node(state):
        advance(10)
        model.invoke("x")
        seen.append(remaining())

    budget = Budget(attempts=1, tokens=1000, deadline=60)
    run(mode, bounded(budget)(mode.node(node)))
    router = bounded_router(lambda state: "node", budget, on_exhausted=END)
    mode.invoke(alone(metered(mode.node(node))).add_conditional_edges("node", router).compile(), {})
    run(mode, metered(mode.node(node)))
    assert [left.tokens for left in seen] == [900, 900, None]
    assert [45 < left.seconds <= 50 for left in seen[:2]] == [True, True]
    assert seen[2].seconds is None


@pytest.mark.parametrize("held_by", ["router", "bounded below"])
def test_retrying_sees_a_deadline_that_is_not_around_it(mode, held_by):
    calls, budget = [], Budget(deadline=20)

    def node(state):
        calls.append(1)
        raise TimeoutError

    node = mode.node(node) if held_by == "router" else bounded(budget)(mode.node(node))
    builder = alone(retrying(initial_interval=30, jitter=False)(node))
    if held_by == "router":
        builder.add_conditional_edges("node", bounded_router(lambda state: END, budget))
    with pytest.raises(TimeoutError):
        mode.invoke(builder.compile(), {})
    assert calls == [1]


def test_a_node_after_the_loop_is_not_under_its_deadline(mode):
    builder = chain(mode, "work").add_node("after", lambda state: {"trail": [remaining()]})
    router = bounded_router(lambda s: "work", Budget(deadline=0), on_exhausted="after", path_map=["work", "after"])
    assert mode.invoke(builder.add_conditional_edges("work", router).compile(), {})["trail"][-1] == (
        None,
        None,
    )
