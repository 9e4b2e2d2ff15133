"""Agents that hand over to each other, under the real `create_swarm`."""

from typing import Literal

import pytest
from langchain.agents import create_agent
from langgraph.types import Command
from langgraph_swarm import SwarmState, create_handoff_tool, create_swarm

from langgraph_bounded import BoundedState, check_graph, report
from langgraph_bounded.middleware import BoundedMiddleware
from langgraph_bounded.testing import ScriptedModel, tool_call

from .graphs import BUDGET, both, build


class BoundedSwarmState(SwarmState, BoundedState):
    active_agent: str | None


def agent(name, other, is_bounded=True):
    model = ScriptedModel([tool_call(f"transfer_to_{other}")])
    middleware = [BoundedMiddleware(BUDGET)] if is_bounded else []
    return create_agent(model, [create_handoff_tool(agent_name=other)], middleware=middleware, name=name)


def swarm(state_schema, *, is_bounded=True):
    agents = [agent("a", "b", is_bounded), agent("b", "a", is_bounded)]
    return create_swarm(agents, default_active_agent="a", state_schema=state_schema)


def test_with_the_mixin_the_loop_is_held_and_is_no_problem(mode):
    builder = swarm(BoundedSwarmState)
    assert both(builder) == []
    assert report(mode.invoke(builder.compile(), {"messages": "Hi"})).reason == "attempts"


def test_without_the_mixin_the_problem_names_it():
    [problem] = check_graph(swarm(SwarmState).compile())
    assert (problem.code, problem.nodes) == ("unbounded-loop", ("a", "b"))
    assert "BoundedState" in problem.message


def test_the_mixin_alone_holds_nothing():
    assert ("unbounded-loop", "a", "b") in both(swarm(BoundedSwarmState, is_bounded=False))


AGENT = agent("a", "b")


def routes_after_the_agent(state) -> Command[Literal["b"]]:
    return Command(goto="b", update=AGENT.invoke(state))


@pytest.mark.parametrize(
    ("edges", "node"),
    [("a b>a", routes_after_the_agent), ("a>b>a", {"action": AGENT, "destinations": ("b",)})],
    ids=["by the node's own command", "by a static edge"],
)
def test_a_way_on_from_an_agent_that_is_no_handoff_is_not_held(edges, node):
    assert both(build(edges, nodes={"a": node})) == [("unbounded-loop", "a", "b")]
