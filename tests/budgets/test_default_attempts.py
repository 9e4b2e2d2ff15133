"""A budget that limits spend leaves room for a long run, but not for endless recursion."""

import dataclasses

import pytest
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from langgraph_bounded import Budget, report
from langgraph_bounded.testing import ScriptedModel, tool_call

from ..any_graph.support import calling
from ..support.loops import ASK, QUESTION, as_agent, as_graph, as_wrapped, verdict


@pytest.mark.parametrize(
    ("budget", "attempts"),
    [
        (Budget(), 50),
        (Budget(deadline=5, tool_calls=5, repeats=3), 50),
        (Budget(cost=5), 500),
        (Budget(tokens=0), 500),
        (dataclasses.replace(Budget(), cost=5), 500),
        (Budget(cost=5, attempts=50), 50),
        (Budget(cost=5, attempts=None), None),
    ],
)
def test_the_default_follows_the_limits_on_spend(budget, attempts):
    serde = JsonPlusSerializer(allowed_msgpack_modules=True)
    assert (budget.attempts, serde.loads_typed(serde.dumps_typed(budget))) == (attempts, budget)


@pytest.mark.parametrize("form", [as_graph, as_agent, as_wrapped])
def test_a_long_healthy_run_is_not_stopped(mode, form):
    graph = form(mode, ScriptedModel([*[ASK] * 55, "Rain."]), Budget(tokens=10**6))
    assert verdict(mode.invoke(graph, QUESTION)) == ("completed", None)


@pytest.mark.parametrize("form", [as_agent, as_wrapped])
def test_an_agent_that_calls_itself_stops_at_a_depth_of_50(mode, form):
    model = ScriptedModel([tool_call("research", topic="More")])
    agent = form(mode, model, Budget(tokens=10**6), [calling(lambda: agent)])
    assert (report(mode.invoke(agent, QUESTION)).reason, model.calls in (50, 51)) == ("attempts", True)
