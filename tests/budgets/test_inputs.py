"""Every name takes the same kinds of callables and numbers, and the ready nodes fit any node defaults."""

import asyncio
import json
from datetime import timedelta
from functools import partial

import numpy as np
import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command

from langgraph_bounded import (
    Budget,
    bounded,
    bounded_command,
    bounded_router,
    cached,
    continue_node,
    failure_handler,
    metered,
    report,
    retrying,
    set_price,
    spend,
    start_node,
    stop_node,
    tool_node,
)
from langgraph_bounded.testing import ScriptedModel

from ..support.loops import (
    ASK,
    QUESTION,
    State,
    as_agent,
    as_enforced,
    as_wrapped,
    model_node,
    runaway,
    thread,
    verdict,
    weather,
)
from ..support.modes import Mode


def partial_of_an_object(mode, function):
    class Callable:
        @mode.node
        def __call__(self, state, extra):
            return function(state)

    return partial(Callable(), extra=1)


@pytest.mark.parametrize(
    "decorate", [metered, bounded(Budget()), retrying(), cached("messages"), lambda node: metered(retrying()(node))]
)
def test_a_partial_of_an_object_as_a_node_and_as_a_route(mode, decorate):
    node = decorate(partial_of_an_object(mode, lambda state: spend(tokens=1) or {"messages": ["Again."]}))
    route = partial_of_an_object(mode, lambda state: "node")
    builder = StateGraph(State).add_node("node", node).add_edge(START, "node")
    builder.add_conditional_edges("node", bounded_router(route, Budget(attempts=3), on_exhausted=END))
    result = mode.invoke(builder.compile(), QUESTION)
    assert (verdict(result), report(result).tokens, len(result["messages"])) == (("limit_reached", "attempts"), 3, 4)


def test_and_as_a_command(mode):
    node = bounded_command(Budget(attempts=3), on_exhausted=END)(
        partial_of_an_object(mode, lambda state: Command(goto="node"))
    )
    assert (
        report(mode.invoke(StateGraph(State).add_node("node", node).add_edge(START, "node").compile(), {})).attempts
        == 3
    )


@pytest.mark.parametrize("form", [as_enforced, as_agent, as_wrapped])
def test_and_as_a_budget(mode, form):
    budget = partial_of_an_object(Mode(False), lambda state: Budget(attempts=2))
    assert report(mode.invoke(form(mode, runaway(), budget), QUESTION)).attempts == 2


def test_numpys_numbers_are_stored_as_plain_ones(mode):
    set_price("numpy", input=np.float32(2), output=np.int64(2))
    budget = Budget(attempts=np.int64(9), tokens=np.int32(450), cost=np.float32(1), deadline=np.int64(60))
    work = mode.node(
        lambda state: runaway(model_name="numpy").invoke("x") and spend(tokens=np.int64(50), cost=np.float32(0.25))
    )
    builder = (
        StateGraph(State).add_node("work", bounded(budget, reserve_tokens=np.int64(5))(work)).add_edge(START, "work")
    )
    builder.add_conditional_edges("work", bounded_router(lambda state: "work", budget, on_exhausted=END))
    found = report(json.loads(json.dumps(mode.invoke(builder.compile(InMemorySaver()), {}, thread()))))
    assert (found.reason, found.tokens, found.cost) == ("tokens", 450, pytest.approx(0.7506))


@pytest.mark.parametrize(
    ("reply", "expected"), [(ASK, ("limit_reached", "attempts")), (ZeroDivisionError, ("failed", "error"))]
)
def test_the_ready_nodes_run_under_a_default_timeout(reply, expected):
    builder = StateGraph(State).set_node_defaults(timeout=timedelta(seconds=30))
    builder.add_node(
        "llm", metered(model_node(Mode(True), ScriptedModel([reply]))), error_handler=failure_handler(goto="stop")
    )
    builder.add_node("start", start_node()).add_node("tools", tool_node([weather])).add_node("stop", stop_node())
    builder.add_node("ask", continue_node(goto="tools", otherwise="stop"))
    builder.add_edge(START, "start").add_edge("start", "llm").add_edge("tools", "llm")
    builder.add_conditional_edges("llm", bounded_router(lambda state: "tools", Budget(attempts=2), on_exhausted="ask"))
    graph, config = builder.compile(InMemorySaver()), thread()
    result = asyncio.run(graph.ainvoke(QUESTION, config))
    if "__interrupt__" in result:
        result = asyncio.run(graph.ainvoke(Command(resume=False), config))
    assert (verdict(result), "bounded" in result["messages"][-1].response_metadata) == (expected, True)
