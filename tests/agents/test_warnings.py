"""`warn_at`: the model is told, once, that its run is about to be stopped."""

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
    ModelRetryMiddleware,
    SummarizationMiddleware,
    before_model,
)
from langchain_core.messages import AIMessage
from langchain_core.tools import StructuredTool, ToolException, tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command

from langgraph_bounded import Budget, report, set_price, watch_calls, with_budget
from langgraph_bounded.middleware import BoundedMiddleware
from langgraph_bounded.testing import ScriptedModel, tool_call

from ..support.loops import ASK, QUESTION, State, as_agent, figures, is_valid, runaway, thread, verdict, weather

CUT_OFF = AIMessage("", tool_calls=ASK.tool_calls, response_metadata={"finish_reason": "length"})


def is_warning(message):
    return "bounded_warning" in message.response_metadata


def warned_after(result):
    """For each warning, how many replies came before it."""
    messages = result["messages"]
    return [sum(m.type == "ai" for m in messages[:at]) for at, message in enumerate(messages) if is_warning(message)]


def warning_in(result):
    [warning] = filter(is_warning, result["messages"])
    return warning


@pytest.mark.parametrize(
    ("cities", "fails", "rounds", "words"),
    [([*range(7)] * 3, False, 13, "had before"), (range(9), True, 6, "same error")],
)
def test_the_warning_comes_one_round_before_a_stop_for_nothing_new_or_one_error(mode, cities, fails, rounds, words):
    def look_up(city: str):
        """Look up the weather."""
        if fails:
            raise ToolException("Down.")

    tools = [StructuredTool.from_function(look_up, name="weather", handle_tool_error=True)]
    model = ScriptedModel([tool_call("weather", city=str(city)) for city in cities])
    result = mode.invoke(as_agent(mode, model, Budget(repeats=3), tools, warn_at=0.8), QUESTION)
    assert (report(result).reason, report(result).tool_calls) == ("no_progress", rounds)
    assert warned_after(result) == [rounds - 1]
    assert words in warning_in(result).text


def test_it_is_off_by_default(mode):
    assert warned_after(mode.invoke(as_agent(mode, runaway(), Budget(attempts=10, repeats=9)), QUESTION)) == []


@pytest.mark.parametrize(
    ("limits", "left"),
    [
        ({"attempts": 10}, "2 model calls"),
        ({"tokens": 1000}, "200 tokens"),
        ({"tool_calls": 10}, "2 tool calls"),
        ({"cost": 1}, "$0.2000"),
        ({"deadline": 1000}, "199 seconds"),
    ],
)
def test_the_model_is_told_once_what_is_left_of_any_limit(mode, limits, left, advance):
    set_price("dime", input=1000, output=1000)
    prompts = []
    model = ScriptedModel(lambda messages: advance(100) or prompts.append(messages) or ASK, model_name="dime")
    result = mode.invoke(as_agent(mode, model, Budget(**limits), warn_at=0.8), QUESTION)
    warning = warning_in(result)
    assert (warned_after(result), warning.type, left in warning.text) == ([8], "human", True)
    assert ([message.type for message in prompts[8][-2:]], prompts[8][-1]) == (["tool", "human"], warning)
    assert figures(result) == figures(mode.invoke(as_agent(mode, model, Budget(**limits)), QUESTION))


@pytest.mark.parametrize(("cities", "repeats", "rounds"), [("a", 2, 1), ("a", 3, 2), ("ab", 3, 5)])
def test_it_is_told_before_the_last_identical_round_and_that_is_no_progress(mode, cities, repeats, rounds):
    model = ScriptedModel([tool_call("weather", city=city) for city in cities * 9])
    result = mode.invoke(as_agent(mode, model, Budget(repeats=repeats), warn_at=0.8), QUESTION)
    assert (warned_after(result), report(result).reason, report(result).tool_calls) == (
        [rounds],
        "no_progress",
        rounds + 1,
    )


def test_each_kind_is_given_once_in_a_run_and_again_in_the_next(mode):
    model = ScriptedModel([tool_call("weather", city=city) for city in "aabbcdefgh" * 2])
    agent, config = (
        as_agent(mode, model, Budget(attempts=10, repeats=3), warn_at=0.8, checkpointer=InMemorySaver()),
        thread(),
    )
    first, second = (mode.invoke(agent, QUESTION, config) for _ in range(2))
    assert (warned_after(first), warned_after(second)) == ([2, 8], [2, 8, 13, 19])
    assert second["messages"][: len(first["messages"])] == first["messages"]


def test_a_poll_that_is_ignored_brings_no_warning(mode):
    options = {"warn_at": 0.8, "progress": watch_calls(ignore_tools=["weather"])}
    result = mode.invoke(as_agent(mode, ScriptedModel([ASK] * 5 + ["Dry."]), Budget(repeats=2), **options), QUESTION)
    assert (warned_after(result), verdict(result)) == ([], ("completed", None))


def test_a_progress_of_ones_own_is_warned_of_and_does_not_see_the_warning(mode):
    options = {"warn_at": 0.1, "progress": lambda state: [m.text for m in state["messages"] if m.type == "human"]}
    result = mode.invoke(as_agent(mode, runaway(), Budget(attempts=10, repeats=3), **options), QUESTION)
    assert (warned_after(result), report(result).reason, report(result).attempts) == ([1, 2], "no_progress", 3)


def test_a_model_that_heeds_it_completes(mode):
    model = ScriptedModel(lambda messages: "Dry." if is_warning(messages[-1]) else ASK)
    result = mode.invoke(as_agent(mode, model, Budget(attempts=5), warn_at=0.8), QUESTION)
    assert (verdict(result), model.calls) == (("completed", None), 5)


def test_it_is_given_among_unfinished_replies(mode):
    result = mode.invoke(as_agent(mode, ScriptedModel([CUT_OFF]), Budget(attempts=5), warn_at=0.6), QUESTION)
    assert (warned_after(result), is_valid(result["messages"])) == ([3], True)


def warning_agent(model, *others, budget=Budget(attempts=4), first=False, **options):  # noqa: B008
    ours = BoundedMiddleware(budget, warn_at=0.5)
    return create_agent(model, [weather], middleware=[ours, *others] if first else [*others, ours], **options)


def in_parent(state):
    return lambda agent: StateGraph(state).add_node("agent", agent).add_edge(START, "agent").compile()


@pytest.mark.parametrize("subgraphs", [False, True])
@pytest.mark.parametrize(
    "around",
    [lambda agent: agent, lambda agent: with_budget(agent, Budget()), in_parent(State), in_parent(MessagesState)],
    ids=["alone", "wrapped", "in a parent", "in a plain parent"],
)
def test_it_is_stored_and_left_out_of_the_messages_stream(mode, around, subgraphs):
    graph = around(warning_agent(runaway()))
    parts = [
        part[-2:] for part in mode.stream(graph, QUESTION, stream_mode=["messages", "values"], subgraphs=subgraphs)
    ]
    assert warned_after([part for kind, part in parts if kind == "values"][-1]) == [2]
    streamed = [part[0] for kind, part in parts if kind == "messages"]
    assert ("bounded" in streamed[-1].response_metadata, list(filter(is_warning, streamed))) == (True, [])


@pytest.mark.parametrize("first", [False, True])
def test_approvals_bring_no_second_one(mode, first):
    approval = HumanInTheLoopMiddleware({"weather": True})
    agent, config = warning_agent(runaway(), approval, first=first, checkpointer=InMemorySaver()), thread()
    result = mode.invoke(agent, QUESTION, config)
    while "__interrupt__" in result:
        result = mode.invoke(agent, Command(resume={"decisions": [{"type": "approve"}]}), config)
    assert (warned_after(result), report(result).attempts, is_valid(result["messages"])) == ([2], 4, True)


@pytest.mark.parametrize("first", [False, True])
def test_a_call_that_is_retried_is_sent_the_same_one(mode, first):
    prompts = []
    model = ScriptedModel(lambda messages: prompts.append(messages) or (ConnectionError if len(prompts) == 3 else ASK))
    result = mode.invoke(warning_agent(model, ModelRetryMiddleware(initial_delay=0), first=first), QUESTION)
    assert (warned_after(result), [prompt[-1].text for prompt in prompts[2:4]]) == ([2], [warning_in(result).text] * 2)


def test_a_summary_that_drops_it_brings_no_second_one(mode):
    summary = SummarizationMiddleware(ScriptedModel(["So far."]), trigger=("messages", 4), keep=("messages", 2))
    ends = []
    model = ScriptedModel(lambda messages: ends.append(is_warning(messages[-1])) or ASK)
    mode.invoke(warning_agent(model, summary, budget=Budget(attempts=8)), QUESTION)
    assert [call for call, is_warned in enumerate(ends) if is_warned] == [4]


def test_it_is_given_after_another_middlewares_message(mode):
    remind = before_model(lambda state, runtime: {"messages": [("user", "Be brief.")]})
    assert warned_after(mode.invoke(warning_agent(runaway(), remind), QUESTION)) == [2]


@pytest.mark.parametrize("answer", [True, False])
def test_one_that_was_sent_before_a_question_is_kept(mode, answer):
    options = {"warn_at": 0.6, "ask": True, "checkpointer": InMemorySaver()}
    agent, config = as_agent(mode, ScriptedModel([ASK] * 5 + ["Dry."]), Budget(attempts=3), **options), thread()
    mode.invoke(agent, QUESTION, config)
    result = mode.invoke(agent, Command(resume=answer), config)
    assert (warned_after(result), is_valid(result["messages"])) == ([2], True)


def test_one_that_was_never_sent_is_not_stored(mode):
    page = tool("weather", description="Look up the weather.")(lambda city: "x" * 400_000)
    result = mode.invoke(as_agent(mode, runaway(), Budget(tokens=1000), [page], warn_at=0.1), QUESTION)
    assert (report(result).detail, warned_after(result)) == ("prompt", [])


@pytest.mark.parametrize("stream_mode", ["values", "messages"])
@pytest.mark.parametrize("client", ["openai", "responses", "anthropic"])
def test_each_request_begins_with_the_whole_of_the_one_before(mode, provider, client, stream_mode):
    provider.script({"calls": [("weather", '{"city": "Oslo"}')] * 2, "thinking": client == "anthropic"})
    options = {"warn_at": 0.25, "checkpointer": InMemorySaver()}
    agent, config = as_agent(mode, getattr(provider, client)(), Budget(attempts=4, repeats=3), **options), thread()
    for _ in range(2):
        mode.stream(agent, QUESTION, config, stream_mode=stream_mode)
    key = "input" if client == "responses" else "messages"
    assert ([str(request).count("Budget notice") for request in provider.requests], provider.faults) == (
        [0, 1, 2, 2, 2, 3, 4, 4],
        [],
    )
    for before, after in zip(provider.requests, provider.requests[1:], strict=False):
        assert after | {key: after[key][: len(before[key])]} == before


@pytest.mark.parametrize("client", ["gemini", "bedrock", "ollama"])
@pytest.mark.filterwarnings("ignore:Inheritance class AiohttpClientSession")
def test_the_other_providers_accept_it(provider, client):
    provider.script({"calls": [("weather", '{"city": "Oslo"}')]})
    agent = as_agent(None, getattr(provider, client)(), Budget(attempts=3), warn_at=0.3)
    assert (warned_after(agent.invoke(QUESTION)), len(provider.requests), provider.faults) == ([1], 3, [])


@pytest.mark.parametrize("share", [0, -0.1, 80, float("nan"), True, "0.8"])
def test_a_bad_share_is_refused(share):
    with pytest.raises((TypeError, ValueError), match="warn_at"):
        BoundedMiddleware(Budget(), warn_at=share)


@pytest.mark.parametrize("rule", ["nothing new", "the same error"])
def test_the_model_is_warned_before_a_new_rule_with_repeats_of_two(mode, rule):
    @tool
    def read(path: str) -> str:
        """Read a file."""
        if rule == "the same error":
            raise ToolException("Denied.")
        return path

    read.handle_tool_error, last = True, []

    def script(messages):
        last.append(messages[-1].text)
        return tool_call("read", path=str(len(last) % 7))

    agent = create_agent(ScriptedModel(script), [read], middleware=[BoundedMiddleware(Budget(repeats=2), warn_at=0.9)])
    assert report(mode.invoke(agent, {"messages": "Go."})).detail == rule
    assert last[-2].startswith("Budget notice")
