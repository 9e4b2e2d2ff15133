"""A prompt that has grown a lot is sent only if it fits."""

import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END, START, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command

from langgraph_bounded import Budget, bounded, bounded_router, continue_node, report, set_price
from langgraph_bounded.testing import ScriptedModel, tool_call

from ..support.loops import (
    QUESTION,
    State,
    as_agent,
    as_enforced,
    as_wrapped,
    is_valid,
    model_node,
    thread,
    tool_that_runs,
    verdict,
)

every_form = pytest.mark.parametrize("form", [as_enforced, as_agent, as_wrapped])
with_options = pytest.mark.parametrize("form", [as_enforced, as_agent])


def reader(rounds=99, **fields):
    """A model that fetches a page `rounds` times, and is charged a token for every four characters of text."""

    def reply(messages):
        tokens = sum(len(message.text) for message in messages) // 4
        is_done = sum(message.type == "tool" for message in messages) >= rounds
        message = AIMessage("Done.") if is_done else tool_call("fetch")
        message.usage_metadata = {"input_tokens": tokens, "output_tokens": 20, "total_tokens": tokens + 20}
        return message

    return ScriptedModel(reply, **fields)


def fetching(page):
    return [tool("fetch", description="Fetch a page.")(lambda: page)]


def ending(result):
    return *verdict(result), report(result).detail


@every_form
@pytest.mark.parametrize(
    "page", ["x" * 1_600_000, [{"type": "text", "text": "x" * 1_600_000}], {"rows": ["x" * 80] * 20_000}], ids=type
)
def test_a_huge_result_is_never_sent(mode, form, page):
    model = reader()
    result = mode.invoke(form(mode, model, Budget(tokens=20_000), fetching(page)), QUESTION)
    assert (ending(result), model.calls) == (("limit_reached", "tokens", "prompt"), 1)
    assert is_valid(result["messages"])


@with_options
@pytest.mark.parametrize("option", ["wrap_up", "ask"])
def test_nor_is_it_sent_to_wrap_up_and_nobody_is_asked(mode, form, option):
    model, options = reader(), {option: True, "checkpointer": InMemorySaver()}
    graph = form(mode, model, Budget(tokens=20_000), fetching("x" * 1_600_000), **options)
    result = mode.invoke(graph, QUESTION, thread())
    assert (ending(result), model.calls, "__interrupt__" in result) == (("limit_reached", "tokens", "prompt"), 1, False)
    assert "bounded" in result["messages"][-1].response_metadata


@every_form
def test_growth_is_held_to_a_cost_limit(mode, form):
    set_price("dear reader", input=10, output=10)
    model = reader(model_name="dear reader")
    result = mode.invoke(form(mode, model, Budget(cost=0.5), fetching("x" * 1_600_000)), QUESTION)
    assert (ending(result), model.calls) == (("limit_reached", "cost", "prompt"), 1)


@every_form
@pytest.mark.parametrize("limit", [5_000, 9_000, 16_000, 31_000])
def test_steady_growth_never_passes_the_limit_and_stops_no_sooner_than_it_must(mode, form, limit):
    result = mode.invoke(form(mode, model := reader(), Budget(tokens=limit), fetching("x" * 12_000)), QUESTION)
    assert (verdict(result), report(result).tokens) == (("limit_reached", "tokens"), model.tokens_served)
    assert model.tokens_served <= limit < model.tokens_served + 3_000 * model.calls + 100


@pytest.mark.parametrize(("last_call", "calls"), [([5, 900, 0.0], 0), ([5, 100, 0.0], 1)])
def test_a_last_call_that_version_0_2_stored_is_its_nodes_forecast(mode, last_call, calls):
    model, saver, config = ScriptedModel(["Done."]), InMemorySaver(), thread()
    builder = StateGraph(State).add_node(
        "llm", bounded(Budget(tokens=1000), when_spent="skip")(model_node(mode, model))
    )
    graph = builder.add_edge(START, "llm").compile(saver, interrupt_before=["llm"])
    mode.invoke(graph, QUESTION, config)
    stored = saver.get_tuple(config)
    stored.checkpoint["channel_values"]["bounded_tally"] |= {"tokens": 900, "last_calls": {"llm": last_call}}
    saver.put(stored.parent_config, stored.checkpoint, stored.metadata, stored.checkpoint["channel_versions"])
    mode.invoke(graph, None, config)
    assert model.calls == calls


@every_form
def test_a_first_call_is_all_growth(mode, form):
    result = mode.invoke(form(mode, model := reader(), Budget(tokens=2_000)), {"messages": [("user", "x" * 40_000)]})
    assert (ending(result), model.calls) == (("limit_reached", "tokens", "prompt"), 0)


@every_form
@pytest.mark.parametrize(
    "block",
    [
        {"type": "image", "base64": "A" * 400_000, "mime_type": "image/png"},
        {"type": "file", "base64": "A" * 400_000, "mime_type": "application/pdf"},
        {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 400_000}},
    ],
    ids=lambda block: block["type"],
)
def test_files_and_media_are_no_growth(mode, form, block):
    graph = form(mode, reader(rounds=1), Budget(tokens=2_000), fetching([block]))
    assert verdict(mode.invoke(graph, {"messages": [HumanMessage([block])]})) == ("completed", None)


@with_options
def test_a_prompt_that_a_new_grant_has_room_for_is_asked_about(mode, form):
    options = {"ask": True, "checkpointer": InMemorySaver()}
    graph, config = form(mode, model := reader(2), Budget(tokens=8_000), fetching("x" * 12_000), **options), thread()
    asked = mode.invoke(graph, QUESTION, config)
    assert (ending(asked), model.calls, "__interrupt__" in asked) == (("limit_reached", "tokens", None), 2, True)
    result = mode.invoke(graph, Command(resume=True), config)
    assert (verdict(result), model.calls, report(result).tokens) == (("completed", None), 3, model.tokens_served)


@pytest.mark.parametrize("tools", ["plain", "bounded", "with a router"])
def test_a_grant_after_a_refused_call_runs_no_tool_again(mode, tools):
    fetched, budget = [], Budget(tokens=8_000)
    node = ToolNode([tool("fetch", description="Fetch.")(lambda: fetched.append(1) or "x" * 12_000)])
    builder = StateGraph(State).add_edge(START, "llm")
    builder.add_node("llm", bounded(budget, when_spent="skip")(model_node(mode, reader(2))))
    builder.add_node("tools", bounded(budget)(node) if tools == "bounded" else node)
    builder.add_node("ask", continue_node(goto="tools", otherwise=END))
    builder.add_conditional_edges("llm", bounded_router(tools_condition, budget, on_exhausted="ask"))
    if tools == "with a router":
        builder.add_conditional_edges("tools", lambda state: "llm")
    else:
        builder.add_edge("tools", "llm")
    graph, config = builder.compile(InMemorySaver()), thread()
    mode.invoke(graph, QUESTION, config)
    result = mode.invoke(graph, Command(resume=True), config)
    assert (verdict(result), len(fetched), is_valid(result["messages"])) == (("completed", None), 2, True)


@pytest.mark.parametrize("form", [as_agent, as_wrapped])
def test_a_sub_agents_huge_result_is_never_sent(mode, form):
    research = tool_that_runs(create_agent(inner := reader(), fetching("x" * 1_600_000)))
    result = mode.invoke(
        form(mode, ScriptedModel([tool_call("research")]), Budget(tokens=20_000), [research]), QUESTION
    )
    assert (verdict(result), inner.calls, is_valid(result["messages"])) == (("limit_reached", "tokens"), 1, True)
