"""What `tool_calls` and `repeats` count when replies are edited, share an id or are turned down."""

import itertools
import operator
import threading
from collections import deque
from dataclasses import dataclass
from typing import Annotated, Any

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import AgentState, HumanInTheLoopMiddleware, after_model
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage, ToolMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END, START, MessagesState, StateGraph, add_messages
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command, Send, interrupt
from pydantic import BaseModel

from langgraph_bounded import (
    BoundedState,
    Budget,
    ToolLimit,
    bounded,
    bounded_router,
    report,
    stop_node,
    tool_node,
    with_budget,
)
from langgraph_bounded.middleware import BoundedMiddleware
from langgraph_bounded.testing import ScriptedModel, tool_call

from ..support.loops import ASK, PAIR, State, model_node, thread
from ..support.pairs import in_pairs
from .table import World

QUESTION = {"messages": [HumanMessage("What is the weather?")]}
each_front_end = pytest.mark.parametrize("front_end", ["router", "middleware", "wrapped"])


def build(front_end, mode, script, budget, *, review=None, reducer=add_messages, progress=None, **options):
    """A tool loop, and the names of the tools that have run in it. `review` runs between the model and its tools."""
    world, model, saver = World(mode, None), ScriptedModel(script), InMemorySaver()
    tools = [world.tool(lambda city: "unavailable")]
    if front_end == "middleware":

        class Schema(AgentState):
            messages: Annotated[list, reducer]

        hooks = [after_model(can_jump_to=["model"])(lambda state, runtime: review(state))] if review else []
        middleware = [BoundedMiddleware(budget, progress=progress), *hooks]
        return create_agent(
            model, tools, middleware=middleware, state_schema=Schema, checkpointer=saver, **options
        ), world.ran

    class Plain(MessagesState):
        messages: Annotated[list, reducer]

    class Bounded(Plain, BoundedState):
        pass

    is_routed = front_end == "router"
    builder = StateGraph(Bounded if is_routed else Plain).add_node("model", model_node(mode, model))
    builder.add_node("tools", (tool_node if is_routed else ToolNode)(tools)).add_edge("tools", "model")
    builder.add_node("review", review or (lambda state: None)).add_edge(START, "model")

    def route(state):
        reply = next(message for message in reversed(state["messages"]) if message.type == "ai")
        return "review" if reply.tool_calls else "__end__"

    def after_review(state):
        return "model" if state["messages"][-1].text == "No." else "tools"

    builder.add_conditional_edges("review", after_review)
    if is_routed:
        builder.add_node("stop", stop_node())
        route = bounded_router(route, budget, on_exhausted="stop", progress=progress)
    graph = builder.add_conditional_edges("model", route).compile(saver, **options)
    return graph if is_routed else with_budget(graph, budget, progress=progress), world.ran


def rejection(reply, **fields):
    return [ToolMessage("No.", tool_call_id=call["id"], **fields) for call in reply.tool_calls]


def with_one_id(*replies):
    return [reply.model_copy(update={"id": "chatcmpl"}) for reply in replies]


@each_front_end
def test_calls_that_are_added_to_a_reply_count(front_end, mode):
    def add_a_call(state):
        reply = state["messages"][-1]
        more = [call | {"id": call["id"] + "+"} for call in reply.tool_calls]
        return {"messages": [reply.model_copy(update={"tool_calls": reply.tool_calls + more})]}

    graph, ran = build(front_end, mode, [ASK], Budget(tool_calls=3), review=add_a_call)
    ended = report(mode.invoke(graph, QUESTION, thread()))
    assert (ended.reason, ended.tool_calls, len(ran)) == ("tool_calls", 2, 2)


def reads(cities):
    return with_one_id(*(tool_call("weather", city=str(city)) for city in cities))


@each_front_end
@pytest.mark.parametrize("reducer", [add_messages, operator.add])
@pytest.mark.parametrize(
    ("script", "limits", "reason", "calls"),
    [
        (with_one_id(ASK), {"tool_calls": 3}, "tool_calls", 3),
        (with_one_id(ASK), {"repeats": 3}, "no_progress", 3),
        (reads(range(20)), {"repeats": 2, "tool_calls": 6}, "tool_calls", 6),
        (reads([*range(6)] * 4), {"repeats": 2}, "no_progress", 10),
        (with_one_id(ASK), {"tools": {"weather": ToolLimit(calls=2)}, "attempts": 5}, "attempts", 2),
    ],
    ids=["tool calls", "repeats", "new calls", "nothing new", "a tool's limit"],
)
@pytest.mark.parametrize("mode", ["sync"], indirect=True)
def test_replies_that_all_have_one_id(front_end, reducer, script, limits, reason, calls, mode):
    graph, ran = build(front_end, mode, script, Budget(**limits), reducer=reducer)
    ended = report(mode.invoke(graph, QUESTION, thread()))
    assert (ended.reason, ended.tool_calls, len(ran)) == (reason, calls, calls)


@in_pairs
@each_front_end
@pytest.mark.parametrize("fields", [{}, {"name": "weather"}, {"name": "weather", "status": "error"}])
def test_calls_that_a_review_rejects_do_not_count(front_end, fields, mode):
    verdicts = iter([True, True])

    def review(state):
        return {"messages": rejection(state["messages"][-1], **fields)} if next(verdicts, False) else None

    budget = Budget(tool_calls=2, tools={"weather": ToolLimit(calls=2)})
    graph, ran = build(front_end, mode, [PAIR, PAIR, PAIR, "Done."], budget, review=review)
    ended = report(mode.invoke(graph, QUESTION, thread()))
    assert (ended.outcome, ended.tool_calls, len(ran)) == ("completed", 2, 2)


@each_front_end
def test_calls_that_update_state_answers_do_not_count(front_end, mode):
    graph, ran = build(front_end, mode, [PAIR, PAIR, "Done."], Budget(tool_calls=2), interrupt_before=["tools"])
    reply = mode.invoke(graph, QUESTION, config := thread())["messages"][-1]
    graph.update_state(config, {"messages": rejection(reply)}, as_node="tools")
    mode.invoke(graph, None, config)
    ended = report(mode.invoke(graph, None, config))
    assert (ended.outcome, ended.tool_calls, len(ran)) == ("completed", 2, 2)


@pytest.mark.parametrize("front_end", ["router", "wrapped"])
@pytest.mark.parametrize("is_removed", [False, True])
def test_calls_that_a_person_takes_out_of_the_history_do_not_count(front_end, is_removed, mode):
    def review(state):
        reply = state["messages"][-1]
        edit = [RemoveMessage(reply.id), HumanMessage("No.")] if is_removed else [AIMessage("No.", id=reply.id)]
        return None if interrupt("May these run?") == "yes" else {"messages": edit}

    graph, ran = build(front_end, mode, [PAIR, PAIR, PAIR, "Done."], Budget(tool_calls=2), review=review)
    mode.invoke(graph, QUESTION, config := thread())
    *_, ended = (report(mode.invoke(graph, Command(resume=answer), config)) for answer in ("no", "no", "yes"))
    assert (ended.outcome, ended.tool_calls, len(ran)) == ("completed", 2, 2)


@pytest.mark.parametrize("way", ["sent", "summarised", "answered elsewhere"])
def test_calls_that_have_run_count_although_their_reply_is_gone(way, mode):
    class Two(MessagesState):
        side: Annotated[list, add_messages]

    world, model = World(mode, None), ScriptedModel([ASK])
    key, tool = "side" if way == "answered elsewhere" else "messages", world.tool(str)

    def act(state):
        reply = state[key][-1]
        if way == "sent":
            return Command(update={key: [RemoveMessage(reply.id)]}, goto=Send("tools", reply.tool_calls))
        result = tool.func("Oslo")
        new = AIMessage(result, id=reply.id) if way == "summarised" else rejection(reply)[0]
        return Command(update={key: [new]}, goto="model")

    builder = StateGraph(Two).add_node("model", lambda state: {key: [model.invoke("Go.")]}).add_edge(START, "model")
    builder.add_node(act).add_node(ToolNode([tool])).add_edge("model", "act").add_edge("tools", "model")
    ended = report(mode.invoke(with_budget(builder.compile(), Budget(tool_calls=3)), {}))
    assert (ended.reason, ended.tool_calls, len(world.ran)) == ("tool_calls", 3, 3)


def test_a_reply_that_is_edited_after_its_tools_have_run_is_no_new_batch(mode):
    def redact(state):
        return {"messages": [state["messages"][-2].model_copy(update={"content": "-"})]}

    world = World(mode, None)
    steps = [("model", model_node(mode, ScriptedModel([ASK]))), ("tools", tool_node([world.tool(str)])), redact]
    router = bounded_router(lambda state: "model", Budget(attempts=2), on_exhausted=END)
    builder = StateGraph(State).add_sequence(steps).add_edge(START, "model").add_conditional_edges("redact", router)
    ended = report(mode.invoke(builder.compile(), QUESTION))
    assert (ended.reason, ended.tool_calls, len(world.ran)) == ("attempts", 2, 2)


@pytest.mark.parametrize("front_end", ["router", "wrapped"])
@pytest.mark.parametrize("adds_a_call", [False, True])
def test_replies_that_all_have_one_id_and_one_id_of_a_call(front_end, adds_a_call, mode):
    numbers = itertools.count()

    def review(state):
        reply = state["messages"][1]
        more = [reply.tool_calls[0] | {"id": f"late {next(numbers)}"}] * adds_a_call
        return {"messages": [reply.model_copy(update={"tool_calls": reply.tool_calls + more})]}

    reply = AIMessage("", id="chatcmpl", tool_calls=[ASK.tool_calls[0] | {"id": "call_0"}])
    graph, ran = build(front_end, mode, [reply], Budget(tool_calls=3), review=review)
    ended = report(mode.invoke(graph, QUESTION, thread()))
    assert (ended.reason, ended.tool_calls, len(ran) in (2, 3)) == ("tool_calls", len(ran), True)


TOOL_RUNNERS = {
    "node": tool_node,
    "skipped": lambda tools: bounded(Budget(deadline=25), when_spent="skip")(tool_node(tools)),
    "subgraph": lambda tools: StateGraph(State).add_node(tool_node(tools)).add_edge(START, "tools").compile(),
    "plain subgraph": lambda tools: (
        StateGraph(MessagesState).add_node(ToolNode(tools)).add_edge(START, "tools").compile()
    ),
    "function": lambda tools: lambda state: ToolNode(tools).invoke(state),
}


@pytest.mark.parametrize("runner", TOOL_RUNNERS)
@pytest.mark.parametrize(
    ("router_after", "limit", "ran"), [("tools", {"tool_calls": 3}, 0), ("model", {"deadline": 25}, 3)]
)
@pytest.mark.parametrize("mode", ["sync"], indirect=True)
def test_a_router_holds_a_tool_node_wherever_that_is(runner, router_after, limit, ran, mode, advance):
    world, model = World(mode, advance), ScriptedModel([AIMessage("", tool_calls=PAIR.tool_calls * 3)])
    builder = StateGraph(State).add_node("model", model_node(mode, model)).add_node("stop", stop_node())
    builder.add_node("tools", TOOL_RUNNERS[runner]([world.tool(lambda city: advance(10))])).add_edge(START, "model")
    other = "model" if router_after == "tools" else "tools"
    router = bounded_router(lambda state: other, Budget(**limit), on_exhausted="stop")
    graph = builder.add_edge(other, router_after).add_conditional_edges(router_after, router).compile()
    ended = report(mode.invoke(graph, QUESTION, {"max_concurrency": 1}))
    assert ([ended.reason], ended.tool_calls, len(world.ran)) == ([*limit], ran, ran)


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_calls_that_a_person_rejects_do_not_count(is_wrapped, mode):
    world, budget = World(mode, None), Budget(tool_calls=2)
    middleware = [HumanInTheLoopMiddleware({"weather": True}), *([] if is_wrapped else [BoundedMiddleware(budget)])]
    model = ScriptedModel([PAIR, ASK, "Done."])
    agent = create_agent(model, [world.tool(str)], middleware=middleware, checkpointer=InMemorySaver())
    agent = with_budget(agent, budget) if is_wrapped else agent
    mode.invoke(agent, QUESTION, config := thread())
    for kinds in (["reject", "approve"], ["approve"]):
        result = mode.invoke(agent, Command(resume={"decisions": [{"type": kind} for kind in kinds]}), config)
    assert (report(result).outcome, report(result).tool_calls, len(world.ran)) == ("completed", 2, 2)


class Job:
    def __init__(self):
        self.done, self.itself = 0, [self]


@in_pairs
@each_front_end
@pytest.mark.parametrize(("step", "reason"), [(0, "no_progress"), (1, "attempts")])
def test_progress_inside_a_plain_object_that_contains_itself(front_end, step, reason, mode):
    job = Job()

    def progress(state):
        job.done += step
        return job

    graph, _ = build(front_end, mode, [ASK], Budget(repeats=2, attempts=5), progress=progress)
    assert report(mode.invoke(graph, QUESTION, thread())).reason == reason


@pytest.mark.parametrize(("step", "reason"), [(0, "no_progress"), (1, "attempts")])
def test_the_same_in_a_state_that_with_budget_watches(step, reason, mode):
    class Work(MessagesState):
        job: Any

    def work(state):
        state["job"].done += step

    builder = StateGraph(Work).add_node("work", mode.node(work)).add_edge(START, "work").add_edge("work", "work")
    graph = with_budget(builder.compile(), Budget(repeats=2, attempts=5))
    assert report(mode.invoke(graph, {"job": Job()})).reason == reason


@dataclass
class Record:
    def __post_init__(self):
        self._done = 0


class Model(BaseModel):
    _done: int = 0


class Slotted:
    __slots__ = ("_done",)

    def __repr__(self):
        return "<a job>"


class Detached:
    def __repr__(self):
        raise RuntimeError("Its session is closed.")


@pytest.mark.parametrize("kind", [Record, Model, Slotted, Detached])
@pytest.mark.parametrize("container", [list, deque])
@pytest.mark.parametrize("mode", ["sync"], indirect=True)
def test_progress_in_an_attribute_that_an_objects_text_does_not_show(kind, container, mode):
    jobs, rounds = container([kind()]), itertools.count()

    def progress(state):
        jobs[0]._done = next(rounds)
        return jobs

    graph, _ = build("wrapped", mode, [ASK], Budget(repeats=2, attempts=5), progress=progress)
    assert report(mode.invoke(graph, QUESTION, thread())).reason == "attempts"


@in_pairs
@each_front_end
@pytest.mark.parametrize("is_copied", [False, True])
def test_a_large_value_that_does_not_change_is_read_once(front_end, is_copied, mode):
    readings, rounds = [], itertools.count()

    class Page:
        def __repr__(self):
            readings.append(self)
            return "x" * 100

    corpus = [Page() for _ in range(300)]
    budget = Budget(repeats=3, attempts=6)
    graph, _ = build(
        front_end, mode, [ASK], budget, progress=lambda state: [[*corpus] if is_copied else corpus, next(rounds)]
    )
    assert report(mode.invoke(graph, QUESTION, thread())).reason == "attempts"
    assert len(readings) == len(corpus)


def test_the_calls_of_a_history_that_is_the_whole_state_count_once(mode):
    world, model = World(mode, None), ScriptedModel([PAIR])
    builder = StateGraph(Annotated[list, add_messages]).add_node("model", lambda state: [model.invoke("Go.")])
    builder.add_node(ToolNode([world.tool(str)])).add_edge(START, "model").add_edge("model", "tools")
    mode.invoke(with_budget(builder.add_edge("tools", "model").compile(), Budget(tool_calls=5)), QUESTION["messages"])
    assert len(world.ran) == 4


@pytest.mark.parametrize("middleware", [[], [BoundedMiddleware(Budget())]], ids=["plain", "own budget"])
def test_a_sub_agents_call_counts_although_a_siblings_call_has_its_id(middleware, mode):
    world, is_admitted = World(mode, None), threading.Event()
    tools, script = [world.tool(str)], [AIMessage("", tool_calls=[ASK.tool_calls[0] | {"id": "call_0"}]), "Done."]
    agent = create_agent(ScriptedModel(script), tools, middleware=middleware)
    builder = StateGraph(State).add_node("model", model_node(mode, ScriptedModel(script))).add_node(tool_node(tools))
    builder.add_node("side", lambda state: is_admitted.wait(10) and agent.invoke(QUESTION) and None)
    builder.add_conditional_edges("model", bounded_router(tools_condition, Budget(tool_calls=5)))
    builder.add_conditional_edges("model", lambda state: is_admitted.set() or END)
    graph = builder.add_edge(START, "model").add_edge(START, "side").add_edge("tools", "model").compile()
    assert report(mode.invoke(graph, QUESTION)).tool_calls == len(world.ran) == 2
