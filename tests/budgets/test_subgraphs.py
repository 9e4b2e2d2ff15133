"""Subgraphs that share the run, and graphs that begin their own."""

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command, RetryPolicy, Send, interrupt
from typing_extensions import TypedDict

from langgraph_bounded import (
    BoundedState,
    Budget,
    bounded,
    bounded_router,
    cached,
    failure_handler,
    metered,
    report,
    retrying,
    spend,
)
from langgraph_bounded.testing import ScriptedModel

from ..support.loops import figures, thread, verdict
from .shapes import Trail, chain, spin, step


def around(mode, inner, **options):
    """100 tokens, and then `inner`."""
    return chain(mode, ("before", 100)).add_node("sub", inner, **options).add_edge("before", "sub")


def calling(mode, graph, given=lambda state: state):
    def call(state):
        return graph.invoke(given(state))

    async def acall(state):
        return await graph.ainvoke(given(state))

    return acall if mode.is_async else call


@pytest.mark.parametrize("saver", [None, InMemorySaver()])
@pytest.mark.parametrize("by_hand", [False, True])
def test_a_subgraph_is_counted_once(mode, saver, by_hand):
    inner = chain(mode, ("work", 10)).compile()
    graph, config = around(mode, calling(mode, inner) if by_hand else inner).compile(saver), thread()
    for _ in range(2):
        found = report(mode.invoke(graph, {}, config))
        assert (found.outcome, found.tokens) == ("completed", 110)
    assert {name: node.tokens for name, node in found.nodes.items()} == {"before": 100, "sub/work": 10}


@pytest.mark.parametrize("checkpointer", [None, True])
def test_it_is_held_to_the_whole_runs_total_at_any_depth(mode, checkpointer):
    inner = spin(mode, Budget(tokens=250), 10).compile(checkpointer)
    graph, config = around(mode, around(mode, inner).compile()).compile(InMemorySaver()), thread()
    for _ in range(2):
        result = mode.invoke(graph, {}, config)
        assert figures(result) == ("limit_reached", "tokens", 5, 250, 0)
    assert list(report(result).loops) == ["sub/sub/work"]


def test_its_nodes_see_the_whole_run(mode):
    seen = []
    inner = chain(mode, ("work", 10)).add_node("look", lambda state: seen.append(report(state).tokens))
    mode.invoke(around(mode, inner.add_edge("work", "look").compile()).compile(), {})
    assert seen == [110]


def test_subgraphs_reached_by_send_share_the_run_without_the_keys(mode):
    class Answer(TypedDict):
        answer: str

    class Worker(BoundedState, Answer):
        pass

    inner = StateGraph(Worker, output_schema=Answer).add_edge(START, "work")
    inner.add_node(
        "work",
        bounded(Budget(tokens=350), when_spent="skip", reserve_tokens=100)(lambda s: spend(tokens=100)),
    )
    builder = chain(mode, ("plan", 100)).add_node("sub", inner.compile())
    builder.add_conditional_edges("plan", lambda state: [Send("sub", {"answer": ""}) for _ in range(5)])
    assert figures(mode.invoke(builder.compile(), {})) == ("limit_reached", "tokens", 0, 300, 0)


def test_a_loop_around_a_subgraph(mode):
    builder = around(mode, spin(mode, Budget(attempts=2), 10).compile())
    builder.add_conditional_edges("sub", bounded_router(lambda s: "sub", Budget(tokens=170), on_exhausted=END))
    found = report(mode.invoke(builder.compile(), {}))
    assert (found.tokens, found.loops["sub"].attempts, found.loops["sub/work"].attempts) == (160, 3, 6)


def test_interrupts_inside_do_not_refill_or_count_twice(mode, advance):
    inner = chain(mode, ("work", 10)).add_node("ask", lambda state: interrupt("?") and advance(10))
    inner.add_edge("work", "ask")
    inner.add_conditional_edges("ask", bounded_router(lambda s: "work", Budget(attempts=3), on_exhausted=END))
    graph, config = around(mode, inner.compile()).compile(InMemorySaver()), thread()
    result = mode.invoke(graph, {}, config)
    while "__interrupt__" in result:
        advance(1000)
        result = mode.invoke(graph, Command(resume=True), config)
    assert figures(result) == ("limit_reached", "attempts", 3, 130, 0)
    assert 30 <= report(result).seconds < 35


def failing_once(mode, error, model):
    errors = [error]

    def flaky(state):
        model.invoke("x")
        if errors:
            raise errors.pop()

    steps = [
        ("work", metered(lambda state: model.invoke("x") and None)),
        ("flaky", metered(mode.node(flaky))),
    ]
    return StateGraph(Trail).add_sequence(steps).add_edge(START, "work").compile()


@pytest.mark.parametrize("saver", [None, InMemorySaver()])
def test_a_retried_subgraph_is_charged_what_really_ran(mode, saver):
    model = ScriptedModel(["Fine."])
    policy = RetryPolicy(initial_interval=0, jitter=False)
    graph = around(mode, failing_once(mode, ConnectionError(), model), retry_policy=policy).compile(saver)
    assert report(mode.invoke(graph, {}, thread())).tokens == 100 + model.tokens_served >= 400


def test_a_failed_subgraph_keeps_its_spend(mode):
    graph = around(
        mode,
        failing_once(mode, KeyError(), ScriptedModel(["Fine."])),
        error_handler=failure_handler(goto=END),
    ).compile()
    assert figures(mode.invoke(graph, {})) == ("failed", "error", 0, 300, 0)


@pytest.mark.parametrize(
    "wrap", [lambda mode, graph: metered(calling(mode, graph)), lambda mode, graph: metered(graph)]
)
def test_a_graph_inside_a_metered_node_has_its_own_run_and_charges_the_callers(mode, wrap):
    inner = spin(mode, Budget(tokens=30), 10).compile()
    graph = around(mode, wrap(mode, inner)).compile()
    result = mode.invoke(graph, {})
    assert (result["trail"].count("work"), figures(result)) == (3, ("completed", None, 0, 130, 0))
    assert [name for name, _ in graph.get_subgraphs()] == ["sub"]


def test_stacked_decorators_do_not_hide_a_subgraph(mode):
    node = metered(cached("trail")(retrying(calling(mode, chain(mode, "work").compile()))))
    assert [name for name, _ in around(mode, node).compile().get_subgraphs()] == ["sub"]


def test_a_graph_called_without_the_keys_has_its_own_run_and_is_charged_too(mode):
    inner = spin(mode, Budget(tokens=30), 10).compile()
    result = mode.invoke(around(mode, calling(mode, inner, lambda state: {})).compile(), {})
    assert (result["trail"].count("work"), report(result).tokens) == (3, 130)


def test_a_stop_mark_reaches_the_parents_router(mode):
    skipped = bounded(Budget(tokens=100), when_spent="skip")(mode.node(step("never")))
    inner = StateGraph(Trail).add_node("work", skipped).add_edge(START, "work").compile()
    builder = around(mode, inner).add_node("stop", step("stop"))
    builder.add_conditional_edges("sub", bounded_router(lambda s: END, Budget(), on_exhausted="stop"))
    result = mode.invoke(builder.compile(), {})
    assert (result["trail"][-1], verdict(result)) == ("stop", ("limit_reached", "tokens"))


@pytest.mark.parametrize("concurrency", [1, 3, 10])
@pytest.mark.parametrize(("tokens", "expected"), [(1000, ("limit_reached", 1000)), (2400, ("completed", 2400))])
def test_parallel_subgraphs_use_a_shared_budget_exactly(mode, concurrency, tokens, expected):
    inner = spin(mode, Budget(tokens=tokens), 100, lambda state: END if len(state["trail"]) == 3 else "work")
    builder = StateGraph(Trail).add_node("sub", inner.compile())
    builder.add_conditional_edges(START, lambda state: [Send("sub", {}) for _ in range(8)])
    found = report(mode.invoke(builder.compile(), {}, {"max_concurrency": concurrency}))
    assert (found.outcome, found.tokens) == expected


def test_a_metered_node_that_a_subgraph_passes_by_is_not_taken_for_none(mode):
    inner = StateGraph(Trail).add_node("work", metered(step("work")))
    builder = around(mode, inner.add_conditional_edges(START, lambda state: END, ["work", END]).compile())
    builder.add_conditional_edges(
        "sub", bounded_router(lambda s: "sub", Budget(attempts=3, tokens=999), on_exhausted=END)
    )
    assert verdict(mode.invoke(builder.compile(), {})) == ("limit_reached", "attempts")
