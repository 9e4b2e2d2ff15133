"""`check_graph` on the names in a budget's `tools`."""

import pytest
from langchain.agents import create_agent
from langgraph.graph import START, MessagesState, StateGraph

from langgraph_bounded import Budget, ToolLimit, check_graph, with_budget

from ..support.loops import as_agent, as_graph, as_wrapped, runaway, tool_that_runs, weather
from ..support.modes import Mode

BUDGET = Budget(tools=dict.fromkeys(["research", "weather", "wether", "*"], ToolLimit(calls=1)))


@pytest.mark.parametrize("form", [as_graph, as_agent, as_wrapped])
def test_a_name_that_no_tool_has_at_any_depth(form):
    graph = form(Mode(is_async=False), runaway(), BUDGET, [tool_that_runs(create_agent(runaway(), [weather]))])
    [problem] = check_graph(graph, ignore="unbounded-loop")
    assert (problem.code, problem.nodes) == ("unknown-tool", ("wether",))
    assert "'research', 'weather'" in problem.message
    assert check_graph(graph, ignore=["unbounded-loop", "unknown-tool:wether"]) == []


def test_tools_that_a_node_runs_by_hand_are_in_sight():
    by_name = {"weather": weather}
    builder = StateGraph(MessagesState).add_node("tools", lambda state: by_name["weather"].invoke(state))
    problems = check_graph(with_budget(builder.add_edge(START, "tools").compile(), BUDGET))
    assert [problem.nodes for problem in problems] == [("research",), ("wether",)]
