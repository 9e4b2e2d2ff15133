"""The report stays true, and the budget holds, when a client leaves a stream or a service edits a paused thread."""

import asyncio
import time
from contextlib import aclosing

import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage, RemoveMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.config import get_stream_writer
from langgraph.func import entrypoint, task
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Command, interrupt

from langgraph_bounded import Budget, bounded_router, continue_node, report, with_budget
from langgraph_bounded.middleware import BoundedMiddleware
from langgraph_bounded.testing import ScriptedModel

from ..support.loops import (
    ASK,
    PAIR,
    QUESTION,
    State,
    as_agent,
    as_graph,
    as_wrapped,
    figures,
    is_valid,
    looping,
    model_node,
    runaway,
    thread,
    verdict,
    weather,
)
from ..support.modes import Mode

SYNC = Mode(False)
every_form = pytest.mark.parametrize("form", [as_graph, as_agent, as_wrapped])


def one_node(node, state=State, saver=None):
    return StateGraph(state).add_node("work", node).add_edge(START, "work").compile(saver)


def leave_at(mode, graph, config, stream_mode, is_last, given=QUESTION, **options):
    """Read a stream up to a chunk, and close it. Return whether there was such a chunk."""

    async def aread():
        async with aclosing(graph.astream(given, config, stream_mode=stream_mode, **options)) as chunks:
            async for chunk in chunks:
                if is_last(chunk):
                    return True
        return False

    if mode.is_async:
        return asyncio.run(aread())
    found = any(map(is_last, chunks := graph.stream(given, config, stream_mode=stream_mode, **options)))
    chunks.close()
    return found


@every_form
@pytest.mark.parametrize("durability", ["async", "exit"])
@pytest.mark.parametrize("limit", [{"attempts": 3}, {"tokens": 300}])
def test_a_sync_client_that_leaves_during_each_model_call_loses_no_round_and_no_spend(form, durability, limit):
    model = ScriptedModel(lambda messages: get_stream_writer()("thinking") or time.sleep(0.03) or ASK)
    graph, config, given = form(SYNC, model, Budget(**limit), checkpointer=InMemorySaver()), thread(), QUESTION
    while model.calls < 6 and leave_at(SYNC, graph, config, "custom", bool, given, durability=durability):
        given = None
    ended = graph.get_state(config)
    assert (verdict(ended), report(ended).tokens, model.calls) == (("limit_reached", *limit), 300, 3)
    assert is_valid(ended.values["messages"])


def test_what_a_node_spends_after_its_sibling_has_failed_is_kept():
    model, failures = ScriptedModel(["Dry."]), [ValueError()]

    def fail(state):
        if failures:
            raise failures.pop()

    builder = (
        StateGraph(State).add_node(fail).add_node("slow", lambda state: time.sleep(0.1) or (model.invoke("A") and None))
    )
    graph, config = builder.add_edge(START, "fail").add_edge(START, "slow").compile(InMemorySaver()), thread()
    with pytest.raises(ValueError, match=r"^$|During task"):
        graph.invoke(QUESTION, config)
    assert report(graph.invoke(None, config)).tokens == model.tokens_served


def test_a_run_whose_router_was_cancelled_has_not_completed():
    async def route(state):
        get_stream_writer()("routing")
        await asyncio.sleep(30)

    builder = StateGraph(State).add_node("llm", model_node(Mode(True), runaway())).add_edge(START, "llm")
    graph, config = (
        builder.add_conditional_edges("llm", bounded_router(route, Budget())).compile(InMemorySaver()),
        thread(),
    )
    assert leave_at(Mode(True), graph, config, "custom", bool)
    assert verdict(Mode(True).invoke(graph, None, config)) == ("failed", "error")


@every_form
def test_a_client_that_leaves_at_the_notice_finds_the_stop(mode, form):
    graph, config = form(mode, runaway(), Budget(tokens=300), checkpointer=InMemorySaver()), thread()
    assert leave_at(mode, graph, config, "messages", lambda chunk: "bounded" in chunk[0].response_metadata)
    for ended in (graph.get_state(config), mode.invoke(graph, None, config)):
        assert (verdict(ended), report(ended).tokens) == (("limit_reached", "tokens"), 300)


@pytest.mark.parametrize("node", ["write", "ask"])
def test_an_edit_of_another_key_does_not_divert_a_paused_landing(mode, node):
    class Titled(MessagesState):
        title: str

    model = ScriptedModel(["A finding."])
    builder = StateGraph(Titled).add_node("research", model_node(mode, model)).add_edge(START, "research")
    builder.add_node("write", lambda state: {"messages": [("ai", "The report.")]}).add_edge("research", "research")
    builder.add_node("ask", continue_node(goto="research", otherwise="write"))
    graph = builder.compile(InMemorySaver(), interrupt_before=["write"] if node == "write" else [])
    graph, config = with_budget(graph, Budget(attempts=3), on_exhausted=node), thread()
    mode.invoke(graph, QUESTION, config)
    graph.update_state(config, {"title": "Tides"})
    result = mode.invoke(graph, None, config)
    if node == "ask":  # The edit has dropped the question, so it is asked again.
        result = mode.invoke(graph, Command(resume=False), config)
    assert (result["messages"][-1].text, model.calls, graph.get_state(config).next) == ("The report.", 3, ())


FILTERED = AIMessage("", response_metadata={"finish_reason": "content_filter"})


@pytest.mark.parametrize(
    ("reply", "ending"), [(FILTERED, ("failed", "no_answer")), (ASK, ("limit_reached", "attempts"))]
)
def test_an_edit_that_brings_no_answer_leaves_a_routers_verdict(mode, reply, ending):
    graph, config = looping(mode, ScriptedModel([reply]), Budget(attempts=2), checkpointer=InMemorySaver()), thread()
    mode.invoke(graph, QUESTION, config)
    graph.update_state(config, {}, as_node="llm")
    assert verdict(graph.get_state(config)) == ending


def test_a_run_that_waits_after_its_loop_is_running(mode):
    seen = []
    builder = StateGraph(State).add_node("draft", lambda state: None).add_edge(START, "draft")
    builder.add_node("publish", lambda state: seen.append(verdict(state)) or (interrupt("Publish?") and None))
    builder.add_conditional_edges(
        "draft", bounded_router(lambda state: "publish", Budget(), done="publish", on_exhausted=END)
    )
    graph, config = builder.compile(InMemorySaver()), thread()
    assert verdict(mode.invoke(graph, QUESTION, config)) == verdict(graph.get_state(config)) == ("running", None)
    assert verdict(mode.invoke(graph, Command(resume=True), config)) == seen[0] == ("completed", None)


def test_a_snapshot_counts_once_an_agent_that_has_finished_beside_a_paused_node(mode):
    builder = StateGraph(State).add_node("agent", as_agent(mode, ScriptedModel([ASK, "Dry."]), Budget()))
    builder.add_node("approve", lambda state: interrupt("Well?")).add_edge(START, "agent").add_edge(START, "approve")
    graph, config = builder.compile(InMemorySaver()), thread()
    mode.invoke(graph, QUESTION, config)
    assert figures(graph.get_state(config)) == ("running", None, 2, 200, 1)


@pytest.mark.parametrize("middleware", [[], [BoundedMiddleware(Budget())]], ids=["plain", "own budget"])
@pytest.mark.parametrize("edits", [False, True])
def test_edits_of_the_parent_neither_refill_nor_inflate_a_paused_sub_agents_budget(mode, middleware, edits):
    agent = create_agent(
        model := runaway(), [weather], checkpointer=True, interrupt_before=["tools"], middleware=middleware
    )
    builder = StateGraph(MessagesState).add_sequence([("first", lambda state: None), ("agent", agent)])
    graph, config = with_budget(builder.add_edge(START, "first").compile(InMemorySaver()), Budget(attempts=3)), thread()
    result = mode.invoke(graph, QUESTION, config)
    while model.calls < 6 and graph.get_state(config).next:
        if edits:
            graph.update_state(config, {"messages": []})
        result = mode.invoke(graph, None, config)
    assert (figures(result), model.calls) == (("limit_reached", "attempts", 3, 300, 3), 3)


@pytest.mark.parametrize(("durability", "calls"), [("sync", 1), ("exit", 2)])
def test_a_graph_that_has_ended_before_another_pauses_is_charged_for_each_of_its_runs(mode, durability, calls):
    model = ScriptedModel(["Dry."])
    first, second = one_node(model_node(SYNC, model)), one_node(lambda state: interrupt("Well?") and None)
    graph, config = (
        one_node(lambda state: first.invoke(state) and second.invoke(state) and None, saver=InMemorySaver()),
        thread(),
    )
    for given in (QUESTION, Command(resume=True)):
        result = mode.invoke(graph, given, config, durability=durability)
    assert (report(result).tokens, model.calls) == (100 * calls, calls)


def test_what_is_stored_for_a_step_grows_as_its_resumes_do():
    def stored_bytes(turns):
        model, saver, config = ScriptedModel(["Hello."]), InMemorySaver(), thread()

        @entrypoint(checkpointer=saver)
        def chat(_):
            while interrupt(task(lambda: model.invoke("Hi.").text, name="reply")().result()):
                pass

        graph = with_budget(chat, Budget())
        for given in ["Hi.", *[Command(resume=True)] * turns]:
            graph.invoke(given, config)
        return sum(len(write[2][1]) for writes in saver.writes.values() for write in writes.values())

    assert stored_bytes(20) < 4.4 * stored_bytes(5)


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_resume_may_pause_again_before_anything_is_spent(mode, is_wrapped):
    builder = StateGraph(State).add_node("ask", lambda state: interrupt("One?") and interrupt("Two?") and None)
    graph, config = builder.add_edge(START, "ask").compile(InMemorySaver()), thread()
    graph = with_budget(graph, Budget()) if is_wrapped else graph
    endings = [verdict(mode.invoke(graph, given, config))[0] for given in (QUESTION, *[Command(resume=1)] * 2)]
    assert endings == ["running", "running", "completed"]


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_the_tasks_of_a_node_that_has_finished_beside_a_paused_one_stay_charged(mode, is_wrapped):
    ask = task(lambda: model.invoke("Go.").text, name="ask")
    model, builder = ScriptedModel(["Dry."]), StateGraph(State).add_edge(START, "work").add_edge(START, "approve")
    builder.add_node("work", lambda state: [ask().result() for _ in range(3)] and None)
    graph = builder.add_node("approve", lambda state: interrupt("Well?") and None).compile(InMemorySaver())
    graph, config = with_budget(graph, Budget()) if is_wrapped else graph, thread()
    graph.invoke(QUESTION, config)
    assert report(mode.invoke(graph, Command(resume=True), config)).tokens == model.tokens_served == 300


def test_a_node_that_its_error_handler_recovers_over_a_pause_has_not_failed(mode):
    def handler(state):
        return interrupt("Try again?") and Command(goto="llm")

    model = ScriptedModel([ConnectionError(), "Dry."])
    graph = looping(mode, model, Budget(), llm={"error_handler": handler}, checkpointer=InMemorySaver())
    mode.invoke(graph, QUESTION, config := thread())
    assert verdict(mode.invoke(graph, Command(resume=True), config)) == ("completed", None)


def test_a_batch_stays_counted_if_one_call_runs_a_sub_agent_and_another_pauses(mode):
    ran, helper = [], create_agent(ScriptedModel(["Dry."]))

    @tool("weather", description="Ask.")
    def ask(city: str):
        ran.append(interrupt("Well?") if city == "Rome" else helper.invoke(QUESTION))

    graph = as_wrapped(
        mode, ScriptedModel([PAIR]), Budget(tool_calls=4, attempts=6), [ask], checkpointer=InMemorySaver()
    )
    result = mode.invoke(graph, QUESTION, config := thread())
    while "__interrupt__" in result:
        result = mode.invoke(graph, Command(resume=True), config)
    assert (report(result).reason, report(result).tool_calls, len(ran)) == ("tool_calls", 4, 4)


def test_calls_that_a_node_runs_after_an_approval_count_although_it_replaces_their_reply(mode):
    def act(state):
        interrupt("Well?")
        reply = state["messages"][-1]
        return {"messages": [AIMessage(weather.invoke(reply.tool_calls[0]["args"]), id=reply.id)]}

    builder = StateGraph(MessagesState).add_sequence([("llm", model_node(mode, runaway())), act])
    builder.add_node(ToolNode([weather])).add_edge(START, "llm").add_edge("act", "llm")
    graph = with_budget(builder.compile(InMemorySaver()), Budget(tool_calls=2, attempts=5))
    result = mode.invoke(graph, QUESTION, config := thread())
    while "__interrupt__" in result:
        result = mode.invoke(graph, Command(resume=True), config)
    assert (report(result).reason, report(result).tools["weather"].calls) == ("tool_calls", 2)


def test_a_call_that_has_raised_counts_although_a_person_removes_its_reply(mode):
    broken = tool("weather", description="Fail.")(lambda city: 1 / 0)
    graph, config = as_agent(mode, runaway(), Budget(), [broken], checkpointer=InMemorySaver()), thread()
    with pytest.raises(ZeroDivisionError):
        mode.invoke(graph, QUESTION, config)
    reply = graph.get_state(config).values["messages"][-1]
    graph.update_state(config, {"messages": [RemoveMessage(reply.id)]}, as_node="tools")
    assert report(graph.get_state(config)).tool_calls == 1
