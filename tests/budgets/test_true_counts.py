"""Spend and endings that are easy to lose: in edits, background work, other middleware and streams that are left."""

import asyncio
import logging
import operator
import threading
from contextvars import copy_context
from functools import wraps
from typing import Annotated, Any, TypedDict

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import ModelCallLimitMiddleware, ModelRetryMiddleware, ToolCallLimitMiddleware
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.runnables import RunnableParallel, RunnableSerializable
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END, START, StateGraph, add_messages
from langgraph.pregel import Pregel
from langgraph.types import Command, Send, interrupt

from langgraph_bounded import (
    BoundedState,
    Budget,
    BudgetExceeded,
    bounded,
    bounded_router,
    metered,
    remaining,
    report,
    start_node,
    stop_node,
    with_budget,
)
from langgraph_bounded.middleware import BoundedMiddleware
from langgraph_bounded.testing import ScriptedModel

from ..any_graph.support import Log, around, logs
from ..support.crowds import reply_of
from ..support.loops import (
    ASK,
    QUESTION,
    State,
    as_agent,
    as_graph,
    as_wrapped,
    is_valid,
    model_node,
    runaway,
    thread,
    tool_that_runs,
    verdict,
    weather,
)
from ..support.pairs import in_pairs

every_form = pytest.mark.parametrize("form", [as_graph, as_agent, as_wrapped])
HALF = AIMessage("It will", response_metadata={"finish_reason": "length"})
FILTERED = AIMessage("", response_metadata={"finish_reason": "content_filter"})


def with_middleware(way, model, other):
    if way == "middleware":
        return create_agent(model, [weather], middleware=[BoundedMiddleware(Budget()), other])
    if way == "middleware last":
        return create_agent(model, [weather], middleware=[other, BoundedMiddleware(Budget())])
    agent = create_agent(model, [weather], middleware=[other])
    return with_budget(agent, Budget()) if way == "with_budget" else around(agent, State)


@in_pairs
@pytest.mark.parametrize("way", ["middleware", "middleware last", "with_budget", "as a node"])
@pytest.mark.parametrize(
    ("other", "script", "expected"),
    [
        (ModelCallLimitMiddleware(run_limit=2), [ASK], ("limit_reached", "attempts")),
        (ToolCallLimitMiddleware(run_limit=1, exit_behavior="end"), [ASK], ("limit_reached", "tool_calls")),
        (
            ToolCallLimitMiddleware(tool_name="weather", run_limit=1, exit_behavior="end"),
            [ASK],
            ("limit_reached", "tool_calls"),
        ),
        (ModelRetryMiddleware(max_retries=1, initial_delay=0), [ASK, TimeoutError()], ("failed", "error")),
        (ModelRetryMiddleware(max_retries=0, on_failure=lambda error: "Sorry."), [TimeoutError()], ("failed", "error")),
        (ModelRetryMiddleware(max_retries=1, initial_delay=0), [TimeoutError(), "Rain."], ("completed", None)),
        (ModelCallLimitMiddleware(run_limit=2), ["Model call limits exceeded: is an error."], ("completed", None)),
    ],
)
def test_other_middleware_that_ends_the_run_is_no_answer(mode, way, other, script, expected):
    assert verdict(mode.invoke(with_middleware(way, ScriptedModel(script), other), QUESTION)) == expected


@every_form
def test_only_the_final_reply_can_be_too_long(mode, form):
    helper = tool_that_runs(create_agent(ScriptedModel([HALF])), "weather")
    graph, config = (
        form(mode, ScriptedModel([HALF, ASK, "Rain."]), Budget(), [helper], checkpointer=InMemorySaver()),
        thread(),
    )
    assert (
        verdict(mode.invoke(graph, QUESTION, config)) == verdict(graph.get_state(config)) == ("limit_reached", "length")
    )
    assert verdict(mode.invoke(graph, QUESTION, config)) == ("completed", None)


class Written(State):
    text: str | dict


LABEL = reply_of(50, 1, "yes", response_metadata=HALF.response_metadata)
KEEPING = {
    "text": (HALF, lambda reply: {"text": f"# Report\n{reply.text}"}, None, "length"),
    "nested text": (HALF, lambda reply: {"text": {"parts": [reply.text]}}, None, "length"),
    "new message": (HALF, lambda reply: {"messages": [AIMessage(reply.content, name="writer")]}, None, "length"),
    "plain message": (HALF, lambda reply: {"messages": [{"role": "ai", "content": reply.text}]}, None, "length"),
    "not kept": (HALF, lambda reply: {"text": "Too long."}, None, None),
    "label": (LABEL, lambda reply: {"text": reply.text}, None, None),
    "title": (HALF, lambda reply: {"text": reply.text, "messages": [AIMessage("It will rain all day.")]}, None, None),
    "answered later": (HALF, lambda reply: {"text": reply.text}, lambda: {"messages": [AIMessage("No.")]}, None),
    "answered by an SDK": (HALF, lambda reply: {"text": reply.text}, lambda: {"text": "It will rain."}, None),
    "published": (HALF, lambda reply: {"text": reply.text}, lambda: {"text": "Sent."}, "length"),
    "redone": (
        HALF,
        lambda reply: {"text": reply.text},
        lambda: {"text": ScriptedModel(["No."]).invoke("").text},
        None,
    ),
}


@in_pairs
@pytest.mark.parametrize("way", ["mixin", "with_budget"])
@pytest.mark.parametrize(("reply", "keep", "later", "reason"), KEEPING.values(), ids=KEEPING)
def test_a_final_reply_that_was_cut_off_counts_in_any_form(mode, way, reply, keep, later, reason):
    builder = StateGraph(Written).add_node("write", mode.node(lambda state: keep(ScriptedModel([reply]).invoke(""))))
    builder.add_node("publish", lambda state: later and later()).add_edge(START, "write").add_edge("write", "publish")
    graph = builder.compile() if way == "mixin" else with_budget(builder.compile(), Budget())
    assert report(mode.invoke(graph, QUESTION)).reason == reason


def test_nor_does_it_count_beside_a_longer_answer(mode):
    def writing(key, reply):
        return mode.node(lambda state: {key: ScriptedModel([reply]).invoke("Write.").text})

    builder = StateGraph(TypedDict("Texts", {"a": str, "b": str, "c": str}))
    for name, reply in (("a", "It will rain."), ("b", HALF), ("c", "Yes.")):
        builder.add_node(f"write_{name}", writing(name, reply)).add_edge(START, f"write_{name}")
    assert verdict(mode.invoke(with_budget(builder.compile(), Budget()), {})) == ("completed", None)


@pytest.mark.parametrize("way", ["router", "with_budget"])
@pytest.mark.parametrize(("reply", "last"), [(FILTERED, "Sorry."), (HALF, "It will"), ("Rain.", "Rain.")])
def test_a_missing_answer_takes_the_way_out_that_is_named_for_it(mode, way, reply, last):
    exits = {"no_answer": "sorry", "default": END}
    builder = StateGraph(State).add_node("llm", model_node(mode, ScriptedModel([reply]))).add_edge(START, "llm")
    builder.add_node("sorry", lambda state: {"messages": [AIMessage("Sorry.")]})
    if way == "router":
        builder.add_conditional_edges("llm", bounded_router(lambda state: END, Budget(), on_exhausted=exits))
    graph = builder.compile() if way == "router" else with_budget(builder.compile(), Budget(), on_exhausted=exits)
    result = mode.invoke(graph, QUESTION)
    assert (result["messages"][-1].text, report(result).reason == "no_answer") == (last, last == "Sorry.")


@every_form
def test_a_reader_that_leaves_after_the_notice_has_not_failed_the_run(mode, form, caplog):
    caplog.set_level(logging.INFO, "langgraph_bounded")
    graph = form(mode, runaway(), Budget(attempts=2))

    async def read():
        chunks = graph.astream(QUESTION, stream_mode="messages")
        while "bounded" not in (await anext(chunks))[0].response_metadata:
            pass
        await chunks.aclose()

    if mode.is_async:
        asyncio.run(read())
    else:
        chunks = graph.stream(QUESTION, stream_mode="messages")
        next(message for message, _ in chunks if "bounded" in message.response_metadata)
        chunks.close()
    ends = [(each.bounded_outcome, each.bounded_reason) for each in caplog.records if each.bounded_event == "run_end"]
    assert ends == [("limit_reached", "attempts")]


@every_form
@pytest.mark.parametrize("edits", [1, 2])
def test_an_edit_at_an_interrupt_keeps_what_the_paused_step_had_spent(mode, form, edits):
    helper = ScriptedModel(["Shall I?"])
    asks = tool("weather", description="Ask.")(lambda city: interrupt(helper.invoke(city).text))
    graph, config = form(mode, ScriptedModel([ASK, "Rain."]), Budget(), [asks], checkpointer=InMemorySaver()), thread()
    mode.invoke(graph, QUESTION, config)
    for _ in range(edits):
        mode.call(graph.aupdate_state if mode.is_async else graph.update_state, config, {"messages": []})
    assert report(graph.get_state(config)).tokens == 200
    while "__interrupt__" in (result := mode.invoke(graph, Command(resume="Yes."), config)):
        pass
    assert report(result).tokens == 200 + 100 * helper.calls


@in_pairs
@pytest.mark.parametrize("way", ["mixin", "with_budget"])
@pytest.mark.parametrize("is_nested", [False, True])
def test_so_does_an_edit_while_the_first_node_is_paused(mode, way, is_nested):
    model, config = ScriptedModel(["Shall I?"]), thread()
    node = mode.node(lambda state: interrupt(model.invoke("Ask.").text) and None)
    if is_nested:
        node = StateGraph(State).add_node("ask", node).add_edge(START, "ask").compile()
    graph = StateGraph(State).add_node("first", node).add_edge(START, "first").compile(InMemorySaver())
    graph = graph if way == "mixin" else with_budget(graph, Budget())
    mode.invoke(graph, QUESTION, config)
    for _ in range(2):
        graph.update_state(config, {"messages": []})
        assert report(graph.get_state(config)).tokens == model.tokens_served
        mode.invoke(graph, None, config)
    assert report(mode.invoke(graph, Command(resume="Yes."), config)).tokens == model.tokens_served == 400
    assert report(mode.invoke(graph, QUESTION, config)).tokens <= 100


@pytest.mark.parametrize("way", ["plain", "metered", "bounded", "with_budget"])
def test_background_work_counts_while_the_run_goes_on(mode, way):
    model, started, go = ScriptedModel(["Noted."]), [], threading.Event()

    def begin(state):
        started.append(threading.Thread(target=copy_context().run, args=(lambda: go.wait() and model.invoke("Go."),)))
        started[0].start()

    async def abegin(state):
        async def work():
            await asyncio.to_thread(go.wait)
            await model.ainvoke("Go.")

        started.append(asyncio.create_task(work()))

    async def aend(state):
        go.set()
        await started[0]

    decorate = {"metered": metered, "bounded": bounded(Budget(tokens=1000))}.get(way, lambda node: node)
    nodes = (abegin, aend) if mode.is_async else (begin, lambda state: go.set() or started[0].join())
    graph = (
        StateGraph(State)
        .add_sequence([("begin", decorate(nodes[0])), ("end", nodes[1])])
        .add_edge(START, "begin")
        .compile()
    )
    ended = report(mode.invoke(with_budget(graph, Budget()) if way == "with_budget" else graph, QUESTION))
    assert (ended.tokens, list(ended.nodes)) == (100, ["begin"])


@in_pairs
@pytest.mark.parametrize("reducer", [operator.add, add_messages, lambda old, new: [*old, *new]])
@pytest.mark.parametrize("mender", [start_node(), stop_node()], ids=["start", "stop"])
@pytest.mark.parametrize("sibling", ["a", "z"])
@pytest.mark.parametrize("pauses", [False, True])
def test_mending_a_history_keeps_what_a_sibling_wrote(mode, reducer, mender, sibling, pauses):
    class Chat(BoundedState):
        messages: Annotated[list, reducer]

    note = mode.node(lambda state: {"messages": [HumanMessage(interrupt("?") if pauses else "A note.")]})
    builder = StateGraph(Chat).add_node("mend", mender).add_node(sibling, note)
    graph, config = builder.add_edge(START, "mend").add_edge(START, sibling).compile(InMemorySaver()), thread()
    result = mode.invoke(
        graph, {"messages": [HumanMessage("Hi."), runaway().invoke("Hi."), HumanMessage("Well?")]}, config
    )
    result = mode.invoke(graph, Command(resume="A note."), config) if pauses else result
    assert ([message.text for message in result["messages"]].count("A note."), is_valid(result["messages"])) == (
        1,
        True,
    )


def test_remaining_attempts_are_those_of_the_loop_that_asks(mode):
    left = []
    builder = StateGraph(Log).add_node("first", logs(mode, "first")).add_edge(START, "first")
    builder.add_node("second", mode.node(lambda state: left.append(remaining().attempts))).add_edge("second", "second")
    builder.add_conditional_edges(
        "first", lambda state: "first" if len(state["log"]) < 3 else "second", ["first", "second"]
    )
    mode.invoke(with_budget(builder.compile(), Budget(attempts=3)), {"log": []})
    assert left == [3, 2, 1]


def test_a_tracer_that_wraps_the_graphs_methods_does_not_break_nested_runs(mode, monkeypatch):
    stream, astream = Pregel.stream, Pregel.astream

    @wraps(stream)
    def traced(*args, **options):
        yield from stream(*args, **options)

    @wraps(astream)
    async def atraced(*args, **options):
        async for chunk in astream(*args, **options):
            yield chunk

    monkeypatch.setattr(Pregel, "stream", traced)
    monkeypatch.setattr(Pregel, "astream", atraced)
    inner = tool_that_runs(create_agent(model := runaway(), [weather]), "weather", thread())
    result = mode.invoke(as_wrapped(mode, runaway(), Budget(attempts=3), [inner]), QUESTION)
    assert (verdict(result), model.calls) == (("limit_reached", "attempts"), 3)


@pytest.mark.parametrize(("budget", "reason"), [(Budget(attempts=4), "attempts"), (Budget(attempts=None), "steps")])
@pytest.mark.parametrize("limit", [20, 21, 22])
@pytest.mark.parametrize("fork", ["edges", "route", "sends"])
def test_branches_of_unequal_length_end_on_the_budget(mode, budget, reason, limit, fork):
    class Forked(Log, BoundedState): ...

    builder = StateGraph(Forked).add_edge(START, "fork").add_edge("short", "judge")
    for name in ("fork", "short", "long1", "long2", "long3", "judge"):
        builder.add_node(name, logs(mode, name))
    heads = ["short", "long1"]
    if fork == "edges":
        builder.add_edge("fork", "short").add_edge("fork", "long1")
    else:
        builder.add_conditional_edges(
            "fork", lambda state: [Send(head, state) if fork == "sends" else head for head in heads], heads
        )
    builder.add_edge("long1", "long2").add_edge("long2", "long3").add_edge("long3", "judge")
    router = bounded_router(lambda state: "fork", budget, on_exhausted=END, path_map=["fork", END])
    result = mode.invoke(
        builder.add_conditional_edges("judge", router).compile(), {"log": []}, {"recursion_limit": limit}
    )
    assert verdict(result) == ("limit_reached", reason)
    assert result["log"].count("fork") <= (budget.attempts or limit)


WRAPPERS = {
    "none": lambda graph: graph,
    "metered": metered,
    "bounded": bounded(Budget(tokens=1000)),
    "retry": lambda graph: graph.with_retry(),
    "binding": lambda graph: graph.bind(),
    "chain": lambda graph: (lambda state: state) | graph | (lambda result: {}),
    "parallel": lambda graph: RunnableParallel(log=graph | (lambda result: result["log"])),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_bounded_holds_the_loop_of_a_graph_inside_other_runnables(mode, wrapper):
    class Counted(Log, BoundedState): ...

    rounds = []
    inner = StateGraph(Log).add_node("work", mode.node(lambda state: rounds.append(1))).add_edge(START, "work")
    inner = inner.add_conditional_edges("work", lambda state: "work" if len(rounds) < 20 else END).compile()
    outer = StateGraph(Counted).add_node("inner", bounded(Budget(attempts=3))(WRAPPERS[wrapper](inner)))
    with pytest.raises(BudgetExceeded, match="attempts"):
        mode.invoke(outer.add_edge(START, "inner").compile(), {"log": []})
    assert len(rounds) == 3


def test_a_wide_inner_loop_is_not_taken_for_a_long_round(mode):
    workers, reviews = [f"worker {number}" for number in range(24)], iter(["plan", END])
    builder = StateGraph(BoundedState).add_edge(START, "plan")
    for name in ("plan", "review", *workers):
        builder.add_node(name, lambda state: None)
    for worker in workers:
        builder.add_edge(worker, "plan")
    builder.add_conditional_edges("plan", lambda state: "review", [*workers, "review"])
    router = bounded_router(lambda state: next(reviews), Budget(), on_exhausted=END, path_map=["plan", END])
    graph = builder.add_conditional_edges("review", router).compile()
    assert verdict(mode.invoke(graph, {}, {"recursion_limit": 25})) == ("completed", None)


def test_bounded_leaves_a_graph_as_it_is_inside_a_class_of_the_users():
    class Streaming(RunnableSerializable):
        graph: Any

        def invoke(self, input, config=None):
            return [next(iter(update)) for update in self.graph.stream(input, config, stream_mode="updates")]

    graph = StateGraph(Log).add_sequence([(name, lambda state: None) for name in "ab"]).add_edge(START, "a").compile()
    assert bounded(Budget())(Streaming(graph=graph)).invoke({"log": []}) == ["a", "b"]
