"""An agent that ends without the answer that was asked for does not report `completed`."""

import inspect

import pytest
from langchain.agents import create_agent, factory
from langchain.agents.structured_output import ToolStrategy
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command, Send
from pydantic import BaseModel

from langgraph_bounded import Budget, bounded_command, report
from langgraph_bounded.middleware import BoundedMiddleware
from langgraph_bounded.testing import ScriptedModel, tool_call

from ..support.loops import ASK, QUESTION, State, as_agent, as_graph, is_valid, verdict, weather

UNPARSED = AIMessage("", invalid_tool_calls=[{"name": "weather", "args": "{", "id": "bad", "error": None}])


class Forecast(BaseModel):
    degrees: int


GOOD, BAD = tool_call("Forecast", degrees=4), tool_call("Forecast", degrees="mild")


@tool(return_direct=True)
def final(degrees: int) -> str:
    """Give the answer."""
    return f"{degrees} degrees"


# Earlier versions of `create_agent` end after the tools even if the structured output beside them was an error.
GOES_ON_AFTER_TOOLS = 'status != "error"' in inspect.getsource(factory._make_tools_to_model_edge)


def beside(*replies):
    return AIMessage("", tool_calls=[call for reply in replies for call in reply.tool_calls])


def structured(model):
    middleware = [BoundedMiddleware(Budget(attempts=3))]
    return create_agent(model, [weather, final], middleware=middleware, response_format=ToolStrategy(Forecast))


def test_a_reply_of_only_unparsed_calls_is_answered_and_gets_another_round(mode):
    result = mode.invoke(as_agent(mode, ScriptedModel([UNPARSED, "Dry."]), Budget()), QUESTION)
    assert [message.type for message in result["messages"]] == ["human", "ai", "tool", "ai"]
    assert (verdict(result), report(result).attempts, is_valid(result["messages"])) == (("completed", None), 2, True)


def test_a_graph_takes_its_way_out_after_it(mode):
    result = mode.invoke(as_graph(mode, ScriptedModel([UNPARSED]), Budget()), QUESTION)
    assert (verdict(result), is_valid(result["messages"])) == (("failed", "no_answer"), True)


@pytest.mark.parametrize("first", [beside(BAD, ASK), beside(ASK, BAD), beside(GOOD, GOOD, ASK), BAD])
def test_invalid_structured_output_gets_another_round(mode, first):
    result = mode.invoke(structured(ScriptedModel([first, GOOD])), QUESTION)
    if GOES_ON_AFTER_TOOLS or first is BAD:
        assert (verdict(result), result["structured_response"]) == (("completed", None), Forecast(degrees=4))
    else:
        assert (verdict(result), result["structured_response"]) == (("failed", "no_answer"), None)
    assert is_valid(result["messages"])


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (beside(BAD, ASK), ("limit_reached", "attempts") if GOES_ON_AFTER_TOOLS else ("failed", "no_answer")),
        ("It is mild.", ("failed", "no_answer")),
        (tool_call("final", degrees=4), ("failed", "no_answer")),
    ],
)
def test_a_run_without_its_structured_response(mode, reply, expected):
    result = mode.invoke(structured(ScriptedModel([reply])), QUESTION)
    assert (verdict(result), result.get("structured_response")) == (expected, None)


def test_valid_structured_output_beside_a_call_is_an_answer(mode):
    result = mode.invoke(structured(model := ScriptedModel([beside(GOOD, ASK)])), QUESTION)
    assert (verdict(result), result["structured_response"].degrees, model.calls) == (("completed", None), 4, 1)


@pytest.mark.parametrize("good_calls", [0, 1], ids=["alone", "after_a_good_call"])
def test_the_error_of_a_direct_tool_is_no_answer(mode, good_calls):
    reply = beside(*[tool_call("final", degrees=4)] * good_calls, tool_call("final", degrees="mild"))
    result = mode.invoke(as_agent(mode, ScriptedModel([reply]), Budget(attempts=3), [final]), QUESTION)
    assert (verdict(result), report(result).detail) == (("failed", "no_answer"), "error in final")


def test_a_direct_tools_error_that_the_run_goes_on_from_is_forgotten(mode):
    model = ScriptedModel([beside(tool_call("final", degrees="mild"), ASK), "Dry."])
    result = mode.invoke(as_agent(mode, model, Budget(), [final, weather]), QUESTION)
    assert (verdict(result), result["messages"][-1].text) == (("completed", None), "Dry.")


@pytest.mark.parametrize("last_word", ["stop", "length"])
def test_the_cause_of_one_workers_failure_outlasts_the_others_rounds(mode, last_word):
    def ending(text, word):
        return Command(update={"messages": [AIMessage(text, response_metadata={"finish_reason": word})]}, goto=END)

    def work(job):
        if job["rounds"] is None:
            return ending("", "content_filter")
        return Command(goto=Send("work", {"rounds": job["rounds"] - 1})) if job["rounds"] else ending("Dry", last_word)

    builder = StateGraph(State).add_node("work", bounded_command(Budget(), on_exhausted=END)(mode.node(work)))
    builder.add_conditional_edges(START, lambda state: [Send("work", {"rounds": rounds}) for rounds in (None, 2)])
    ended = report(mode.invoke(builder.compile(), QUESTION))
    assert (ended.outcome, ended.reason, ended.detail) == ("failed", "no_answer", "filtered: content_filter")
