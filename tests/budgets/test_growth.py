"""A fan-out's work grows as its workers do, and a finished run holds on to nothing."""

import cProfile
import gc
import pstats
import weakref

import pytest
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END, START, StateGraph
from langgraph.types import Send

from langgraph_bounded import (
    BoundedState,
    Budget,
    ToolLimit,
    bounded,
    bounded_router,
    metered,
    report,
    spend,
    with_budget,
)
from langgraph_bounded.testing import ScriptedModel, tool_call

from ..support.loops import QUESTION, as_agent, as_enforced, as_graph, as_wrapped, thread
from ..support.modes import Mode

BUDGET = Budget(tokens=10**9)


def fan_out(shape, workers, budget=BUDGET):
    if callable(shape):  # A tool loop, with so many calls in one reply.
        work = tool("work", description="Work.")(Mode(True).node(lambda: spend(tokens=1)))
        reply = AIMessage("", tool_calls=[{"name": "work", "args": {}, "id": str(n)} for n in range(workers)])
        return shape(Mode(True), ScriptedModel([reply, "Done."], input_tokens=1, output_tokens=0), budget, [work])

    async def work(state):
        spend(tokens=1)

    if shape in ("graphs_one_by_one", "graphs_together"):
        inner = StateGraph(BoundedState).add_node("inner", work).add_edge(START, "inner").compile()

        async def calls(state):
            await inner.abatch([state] * workers, {"max_concurrency": workers if shape == "graphs_together" else 1})

        return StateGraph(BoundedState).add_node(calls).add_edge(START, "calls").compile()

    node = bounded(BUDGET, reserve_tokens=5)(work) if shape == "reserving" else metered(work)
    router = bounded_router(lambda state: END, BUDGET)
    if shape.startswith("subgraph"):
        inner = StateGraph(BoundedState).add_node("inner", node).add_edge(START, "inner")
        node = (inner.add_conditional_edges("inner", router) if shape == "subgraph_loop" else inner).compile()
    builder = StateGraph(BoundedState).add_node("worker", node)
    builder.add_conditional_edges(START, lambda state: [Send("worker", {})] * workers)
    if shape == "router":
        builder.add_conditional_edges("worker", router)
    graph = builder.compile(InMemorySaver())
    return with_budget(graph, BUDGET) if shape == "wrapped" else graph


def our_calls(shape, workers, budget=BUDGET):
    """How many calls the library's functions make in one async run, those of builtins included."""
    graph, profile = fan_out(shape, workers, budget), cProfile.Profile()
    result = profile.runcall(Mode(True).invoke, graph, QUESTION, thread())
    assert report(result).tokens == workers + 2 * callable(shape)
    by_caller = (item for row in pstats.Stats(profile).stats.values() for item in row[4].items())
    return sum(calls[0] for (path, _, _), calls in by_caller if "langgraph_bounded" in path)


@pytest.mark.parametrize(
    "shape",
    [
        "plain",
        "reserving",
        "router",
        "subgraph",
        "subgraph_loop",
        "graphs_one_by_one",
        "graphs_together",
        "wrapped",
        as_graph,
        as_agent,
        as_wrapped,
    ],
)
def test_four_times_the_workers_take_about_four_times_the_calls(shape):
    assert 3 < our_calls(shape, 120) / our_calls(shape, 30) < 4.4


@pytest.mark.parametrize("shape", [as_agent, as_wrapped])
def test_a_limited_tool_call_reads_its_batch_once(shape):
    """Each call looks at those ahead of it, which gives at most 16 times the work, and not at every task for each."""
    budget = Budget(tools={"work": ToolLimit(calls=1000)})
    assert our_calls(shape, 120, budget) / our_calls(shape, 30, budget) < 16


class Page:
    pass


ENDINGS = [
    pytest.param(form, budget, id=f"{form.__name__}-{ending}")
    for form in (as_graph, as_enforced, as_agent, as_wrapped)
    for ending, budget in {"done": BUDGET, "stop": Budget(attempts=2), "refusal": Budget(tokens=2_000)}.items()
]


@pytest.mark.parametrize(("form", "budget"), ENDINGS)
def test_no_reference_cycle_holds_the_history(mode, form, budget):
    pages = []

    @tool(response_format="content_and_artifact")
    def fetch() -> tuple[str, Page]:
        """Fetch a page."""
        pages.append(weakref.ref(page := Page()))
        return "x" * 20_000, page

    graph = form(mode, ScriptedModel([tool_call("fetch")] * 3 + ["Done."]), budget, [fetch])
    gc.disable()
    try:
        mode.invoke(graph, QUESTION)
        assert {page() for page in pages} == {None}
    finally:
        gc.enable()
