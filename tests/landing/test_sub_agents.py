"""A stopped sub-agent hands its caller what it had found."""

import asyncio
import itertools

import pytest
from deepagents import create_deep_agent
from langchain.agents import create_agent
from langchain_core.tools import StructuredTool
from langgraph_supervisor import create_supervisor

from langgraph_bounded import Budget, report, with_budget
from langgraph_bounded.testing import ScriptedModel, tool_call

from ..any_graph.support import assert_closed
from ..support.loops import QUESTION, as_agent, as_graph, as_wrapped, verdict
from ..support.modes import Mode

pytestmark = pytest.mark.filterwarnings("ignore:create_react_agent has been moved")


def searching(size=0):
    numbers = itertools.count()
    return StructuredTool.from_function(
        lambda: f"fact-{next(numbers)}." + "x" * size, name="search", description="Search."
    )


def delegating(helper):
    def ask():
        return (
            "It says: "
            + helper.invoke({"messages": [("ai", "An earlier answer."), ("user", "Go.")]})["messages"][-1].text
        )

    async def aask():
        return "It says: " + (await helper.ainvoke(QUESTION))["messages"][-1].text

    return StructuredTool.from_function(ask, aask, "ask", "Delegate.")


def from_findings():
    return ScriptedModel(lambda messages: f"Found {sum(message.text.count('fact-') for message in messages)}.")


@pytest.mark.parametrize("form", [as_agent, as_wrapped])
@pytest.mark.parametrize(
    ("reason", "budget"),
    [("tokens", Budget(tokens=400)), ("attempts", Budget(attempts=3)), ("tool_calls", Budget(tool_calls=4))],
)
def test_the_tool_finishes_with_the_partial_result(mode, form, reason, budget):
    helper = create_agent(ScriptedModel([tool_call("search")]), [searching()])
    result = mode.invoke(form(mode, ScriptedModel([tool_call("ask")]), budget, [delegating(helper)]), QUESTION)
    answer = result["messages"][-2].text
    assert answer.startswith("It says: ")
    assert "partial" in answer
    assert answer.endswith("> fact-0.\n\n> fact-1.\n\n> fact-2.")
    assert "earlier answer" not in answer
    assert_closed(result["messages"], reason)


@pytest.mark.parametrize("form", [as_agent, as_wrapped])
def test_at_the_deadline_too(form):
    search = searching()

    async def slow(numbers=itertools.count()):  # noqa: B008
        await asyncio.sleep(60 * next(numbers))
        return search.func()

    search.coroutine = slow
    helper = create_agent(ScriptedModel([tool_call("search")]), [search])
    graph = form(Mode(True), ScriptedModel([tool_call("ask")]), Budget(deadline=1), [delegating(helper)])
    result = asyncio.run(graph.ainvoke(QUESTION))
    assert result["messages"][-2].text.endswith("> fact-0.")
    assert_closed(result["messages"], "deadline")


@pytest.mark.parametrize("form", [as_graph, as_agent, as_wrapped])
def test_one_that_its_own_budget_stops_is_a_result_with_the_newest_findings(mode, form):
    helper = form(mode, ScriptedModel([tool_call("search")]), Budget(tool_calls=5), [searching(3000)])
    result = mode.invoke(create_agent(ScriptedModel([tool_call("ask"), "Done."]), [delegating(helper)]), QUESTION)
    answer = result["messages"][-2].text
    assert ("partial" in answer, "fact-4." in answer, "fact-2." in answer, len(answer) < 8300) == (
        True,
        True,
        False,
        True,
    )


def test_a_deep_agent_answers_from_a_stopped_sub_agents_findings(mode):
    helper = {"name": "helper", "description": "Helps.", "system_prompt": "Search.", "tools": [searching()]}
    helper["model"] = ScriptedModel([tool_call("search")])
    agent = create_deep_agent(
        ScriptedModel([tool_call("task", description="Go.", subagent_type="helper")]), subagents=[helper]
    )
    result = mode.invoke(with_budget(agent, Budget(attempts=3), wrap_up=from_findings()), QUESTION)
    assert (result["messages"][-1].text, verdict(result)) == ("Found 3.", ("limit_reached", "attempts"))


def test_a_supervisor_answers_from_a_stopped_workers_findings(mode):
    worker = create_agent(ScriptedModel([tool_call("search")]), [searching()], name="worker")
    team = create_supervisor([worker], model=ScriptedModel([tool_call("transfer_to_worker")])).compile()
    result = mode.invoke(with_budget(team, Budget(attempts=3), wrap_up=from_findings()), QUESTION)
    assert (result["messages"][-1].text, verdict(result)) == ("Found 3.", ("limit_reached", "attempts"))
    assert_closed(result["messages"], "attempts")


@pytest.mark.parametrize(("reserve", "calls"), [(0.4, 4), (0.2, 5), (0.0, 6)])
@pytest.mark.parametrize("form", [as_graph, as_agent])
def test_a_router_and_the_middleware_keep_the_reserve_for_their_wrap_up(mode, form, reserve, calls):
    model = ScriptedModel(
        lambda messages: "Rain." if "stopped" in messages[-1].text else tool_call("weather", city="Oslo")
    )
    result = mode.invoke(form(mode, model, Budget(tokens=500, reserve=reserve), wrap_up=True), QUESTION)
    assert (result["messages"][-1].text, report(result).tokens) == ("Rain.", 100 * calls)
