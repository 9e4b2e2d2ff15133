"""Each tool call is counted once, wherever it is asked for and whoever runs it."""

from typing import Annotated

import pytest
from langchain.agents import create_agent
from langchain.tools import ToolRuntime
from langchain_core.messages import ToolMessage
from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph, add_messages
from langgraph.prebuilt import ToolNode, tools_condition
from typing_extensions import TypedDict

from langgraph_bounded import Budget, report, with_budget
from langgraph_bounded.testing import ScriptedModel, tool_call

from ..support.loops import (
    ASK,
    PAIR,
    QUESTION,
    figures,
    is_valid,
    model_node,
    runaway,
    verdict,
    weather,
)
from .support import around

LIMIT, DONE, THRICE = "limit_reached", ("completed", None), Budget(attempts=3)


def test_a_batch_that_a_subgraph_runs_is_judged_once(mode):
    builder = StateGraph(MessagesState).add_node("llm", model_node(mode, ScriptedModel([PAIR, "Rain."])))
    builder.add_node("tools", around(ToolNode([weather]))).add_edge(START, "llm")
    builder.add_edge("tools", "llm").add_conditional_edges("llm", tools_condition)
    result = mode.invoke(with_budget(builder.compile(), Budget(tool_calls=3)), QUESTION)
    assert figures(result) == (*DONE, 2, 200, 2)


def test_a_sub_agent_that_is_given_its_parents_messages(mode):
    sub_agent = create_agent(ScriptedModel(["Sun."]), [])

    @tool("weather")
    def ask(city: str, runtime: ToolRuntime):
        """Ask a sub-agent."""
        return sub_agent.invoke({"messages": runtime.state["messages"]})["messages"][-1].text

    graph = with_budget(create_agent(ScriptedModel([ASK, "Done."]), [ask]), Budget(tool_calls=9))
    assert report(mode.invoke(graph, QUESTION)).tool_calls == 1


def test_two_tool_loops_with_a_history_each(mode):
    class Own(TypedDict):
        a: Annotated[list, add_messages]
        b: Annotated[list, add_messages]

    builder, model = StateGraph(Own), runaway()
    for key in "ab":
        builder.add_node(f"llm_{key}", mode.node(lambda state, key=key: {key: [model.invoke(state[key])]}))
        builder.add_node(f"tools_{key}", ToolNode([weather], messages_key=key)).add_edge(START, f"llm_{key}")
        builder.add_edge(f"llm_{key}", f"tools_{key}").add_edge(f"tools_{key}", f"llm_{key}")
    result = mode.invoke(with_budget(builder.compile(), Budget(tool_calls=3, attempts=9)), {"a": "Hi", "b": "Hi"})
    ran = sum(message.text == "unavailable" for message in result["a"] + result["b"])
    assert (ran <= 3, report(result).tool_calls, is_valid(result["a"]), is_valid(result["b"])) == (
        True,
        ran,
        True,
        True,
    )


def test_a_tool_that_a_node_calls_beside_a_batch_counts(mode):
    builder = StateGraph(MessagesState).add_node("llm", model_node(mode, runaway())).add_node(ToolNode([weather]))
    builder.add_node("side", mode.node(lambda state: weather.invoke({"city": "Rome"}) and None))
    builder.add_edge(START, "llm").add_edge("llm", "tools").add_edge("llm", "side").add_edge("tools", "llm")
    assert report(mode.invoke(with_budget(builder.compile(), THRICE), QUESTION)).tool_calls == 6


def test_a_call_that_is_the_final_answer_is_no_tool_call(mode):
    model = ScriptedModel([ASK, tool_call("Answer", text="Rain.")])
    builder = StateGraph(MessagesState).add_node("llm", model_node(mode, model)).add_node(ToolNode([weather]))
    builder.add_node("respond", mode.node(lambda state: None)).add_edge(START, "llm").add_edge("tools", "llm")
    route = {"Answer": "respond", "weather": "tools"}
    builder.add_conditional_edges("llm", lambda state: state["messages"][-1].tool_calls[0]["name"], route)
    assert verdict(mode.invoke(with_budget(builder.compile(), Budget(tool_calls=1)), QUESTION)) == DONE


def test_repeats_on_a_scratchpad_beside_the_messages(mode):
    class Own(MessagesState):
        pad: Annotated[list, add_messages]

    model = runaway()
    builder = StateGraph(Own).add_node("llm", mode.node(lambda state: {"pad": [model.invoke("Hi")]}))
    builder.add_node("tools", ToolNode([weather], messages_key="pad"))
    builder.add_edge(START, "llm").add_edge("llm", "tools").add_edge("tools", "llm")
    result = mode.invoke(with_budget(builder.compile(), Budget(repeats=2, attempts=9)), QUESTION)
    assert verdict(result) == (LIMIT, "no_progress")


@pytest.mark.parametrize("passes_ids", [False, True])
def test_a_batch_that_a_node_runs_by_hand_counts_once(mode, passes_ids):
    def act(state):
        calls = state["messages"][-1].tool_calls
        if passes_ids:
            return {"messages": [weather.invoke(call) for call in calls]}
        return {"messages": [ToolMessage(weather.invoke(call["args"]), tool_call_id=call["id"]) for call in calls]}

    builder = StateGraph(MessagesState).add_node("llm", model_node(mode, ScriptedModel([PAIR, "Rain."])))
    builder.add_node("tools", mode.node(act)).add_edge(START, "llm").add_edge("tools", "llm")
    graph = with_budget(builder.add_conditional_edges("llm", tools_condition).compile(), Budget(tool_calls=2))
    assert figures(mode.invoke(graph, QUESTION)) == (*DONE, 2, 200, 2)


@pytest.mark.parametrize("asks_again", [False, True])
def test_a_node_runs_no_call_of_its_own_cut_off_reply(mode, asks_again):
    ran = []
    counting = tool("weather", description="Counts.")(lambda city: ran.append(city))
    model = ScriptedModel([ASK.model_copy(update={"response_metadata": {"finish_reason": "length"}}), ASK])

    def work(state):
        reply = [model.invoke("Hi") for _ in range(1 + asks_again)][-1]
        counting.invoke(reply.tool_calls[0]["args"])

    result = mode.invoke(with_budget(around(mode.node(work)), THRICE), QUESTION)
    assert (verdict(result), len(ran)) == ((DONE, 1) if asks_again else (("failed", "no_answer"), 0))
