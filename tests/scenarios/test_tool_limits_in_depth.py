"""`ToolLimit` beside retries, resumes, guarded writes, real MCP tools and tools that a node runs by hand."""

import asyncio
import pickle
import signal
import subprocess
import sys
import threading
from dataclasses import asdict, astuple
from datetime import timedelta
from pathlib import Path

import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.tools import StructuredTool
from langchain_mcp_adapters.client import MultiServerMCPClient
from langchain_mcp_adapters.tools import load_mcp_tools
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import tools_condition
from langgraph.types import Command, interrupt

from langgraph_bounded import (
    Budget,
    ToolLimit,
    UsageError,
    bounded_router,
    idempotent,
    open_ledger,
    report,
    stop_node,
    with_budget,
)
from langgraph_bounded.middleware import BoundedMiddleware, TransientRetryMiddleware
from langgraph_bounded.testing import ScriptedModel, tool_call

from ..support.loops import ASK, PAIR, QUESTION, State, model_node, thread, tool_that_runs, verdict
from ..support.modes import Mode
from ..support.pairs import in_pairs
from . import crashing
from .table import FRONT_ENDS, World
from .test_stuck import failing
from .test_tool_limits import batch, hanging

HOLDERS = ["router", "middleware", "wrapped"]
each_front_end = pytest.mark.parametrize("front_end", HOLDERS)


def limit(name="weather", **limits):
    return Budget(tools={name: ToolLimit(**limits)})


def statuses(result):
    return [message.status for message in result["messages"] if message.type == "tool"]


def counts(result, name="weather"):
    return astuple(report(result).tools[name])


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (ToolLimit, ValueError, "limits nothing"),
        (lambda: ToolLimit(calls=0), ValueError, "calls"),
        (lambda: ToolLimit(failures=-1), ValueError, "failures"),
        (lambda: ToolLimit(timeout=timedelta(0)), ValueError, "above 0"),
        (lambda: ToolLimit(timeout="10"), TypeError, "timeout"),
        (lambda: Budget(tools=["search"]), TypeError, "map names"),
        (lambda: Budget(tools={"search": 5}), TypeError, "ToolLimit"),
        (lambda: limit("", calls=1), ValueError, "empty"),
        (lambda: limit("mcp_*", calls=1), ValueError, "no pattern"),
    ],
)
def test_bad_input(make, error, words):
    with pytest.raises(error, match=words):
        make()


def test_a_budget_with_tools_is_a_plain_value():
    budget = limit(" search", calls=5, timeout=timedelta(seconds=10))
    serde = JsonPlusSerializer(allowed_msgpack_modules=[Budget, ToolLimit])
    copies = [
        serde.loads_typed(serde.dumps_typed(budget)),
        pickle.loads(pickle.dumps(budget)),
        Budget(**asdict(budget)),
    ]
    assert {budget, *copies} == {limit("search", calls=5, timeout=10)}
    assert budget != limit("search", calls=6, timeout=10)


@in_pairs
@each_front_end
@pytest.mark.parametrize("is_nested", [False, True])
def test_the_first_calls_of_a_batch_are_those_that_run(front_end, is_nested, mode):
    cities = []
    model, tools = ScriptedModel([batch(*"abcdefgh"), "Done."]), [World(mode, None).tool(cities.append)]
    if is_nested:
        model, tools = ScriptedModel([tool_call("research"), "Done."]), [tool_that_runs(create_agent(model, tools))]
    result = mode.invoke(FRONT_ENDS[front_end](mode, model, tools, limit(calls=3)), QUESTION, thread())
    assert (sorted(cities), counts(result)) == ([*"abc"], (3, 0, 5))
    assert is_nested or "its limit of 3 calls" in result["messages"][-2].text


@in_pairs
@each_front_end
def test_calls_that_share_an_id_count_one_by_one(front_end, mode):
    world, twins = World(mode, None), AIMessage("", tool_calls=[ASK.tool_calls[0] | {"id": "call_0"}] * 3)
    graph = FRONT_ENDS[front_end](mode, ScriptedModel([twins, "Done."]), [world.tool(str)], limit(calls=2))
    assert report(mode.invoke(graph, QUESTION, thread())).tool_calls == len(world.ran) == 2


@in_pairs
@each_front_end
@pytest.mark.parametrize("is_nested", [False, True])
def test_an_approval_neither_refills_the_limit_nor_uses_it_twice(front_end, is_nested, mode):
    approved = []
    tools = [World(mode, None).tool(lambda city: interrupt(city) and approved.append(city))]
    model = ScriptedModel([batch("a"), batch("b", "c"), batch("d"), "Done."])
    if is_nested:
        model, tools = ScriptedModel([tool_call("research"), "Done."]), [tool_that_runs(create_agent(model, tools))]
    graph = FRONT_ENDS[front_end](mode, model, tools, lambda state: limit(calls=2))
    for given in (QUESTION, Command(resume=True), Command(resume=True)):
        result = mode.invoke(graph, given, {"configurable": {"thread_id": "1"}})
    assert (approved, counts(result), verdict(result)) == (["a", "b"], (2, 0, 2), ("completed", None))
    assert report(result).tool_calls == 2 + is_nested


def test_a_resume_in_a_new_process_after_a_kill(tmp_path):
    front_end = "middleware"
    command = [sys.executable, "-m", crashing.__name__, tmp_path, front_end]
    assert subprocess.run(command, cwd=Path(__file__).parents[2], check=False).returncode == -signal.SIGKILL
    cities, ended = crashing.run(tmp_path, front_end, None)
    assert (cities, astuple(ended.tools["weather"]), ended.tool_calls) == (["Oslo", "Rome", "Oslo"], (3, 0, 3), 3)


@in_pairs
@pytest.mark.parametrize("order", [1, -1])
def test_retries_are_one_call_and_a_timeout_is_not_retried(order, mode):
    errors, world = [ConnectionResetError()] * 2, World(mode, None)

    def search(city):
        if errors:
            raise errors.pop()

    budget = Budget(tools={"*": ToolLimit(calls=1, failures=1), "weather": ToolLimit(timeout=0.03)})
    middleware = [BoundedMiddleware(budget), TransientRetryMiddleware(tools=True, initial_interval=0)][::order]
    model, tools = ScriptedModel([tool_call("search"), ASK, "Done."]), [world.tool(search, "search"), *hanging(world)]
    result = mode.invoke(create_agent(model, tools, middleware=middleware), QUESTION)
    assert world.ran == [*["search"] * 3, "weather"]
    assert (counts(result, "search"), counts(result)) == ((1, 0, 0), (1, 1, 0))
    assert "may have taken effect" in result["messages"][-2].text


@in_pairs
@each_front_end
@pytest.mark.parametrize("is_coroutine", [False, True])
def test_a_guarded_write_that_times_out_and_lands_later(front_end, is_coroutine, mode):
    may_land, paid = threading.Event(), []
    guard = idempotent("refund", ledger=open_ledger("memory://"), key=lambda city: city, compare=(), scope="global")

    def pay(city: str):
        may_land.wait(5)
        paid.append(city)

    async def apay(city: str):
        await asyncio.shield(asyncio.to_thread(pay, city))

    is_async = is_coroutine and mode.is_async
    guarded = guard(apay if is_async else pay)
    tool = StructuredTool.from_function(
        **{"coroutine" if is_async else "func": guarded}, name="weather", description="Pay."
    )

    async def run():
        result = await graph.ainvoke(QUESTION, thread())
        may_land.set()
        return result

    def reply(messages):
        if len(messages) > 1 and not is_async:  # The write lands and is settled while the run is still going.
            may_land.set()
            guarded("Oslo")
        return ASK

    graph = FRONT_ENDS[front_end](mode, ScriptedModel(reply), [tool], limit(timeout=0.2))
    result = asyncio.run(run()) if mode.is_async else graph.invoke(QUESTION, thread())
    reply(result["messages"])
    assert (verdict(result), report(result).detail, paid) == (("failed", "write_unknown"), "refund", ["Oslo"])


def test_a_timeout_leaves_another_calls_write_alone(mode):
    world = World(mode, None)
    guard = idempotent("refund", ledger=open_ledger("memory://"), key=lambda city: city, compare=(), scope="global")
    tools = [*hanging(world), world.tool(guard(lambda city: threading.Event().wait(0.1)), "refund")]
    both = AIMessage("", tool_calls=ASK.tool_calls + tool_call("refund", city="Oslo").tool_calls)
    graph = FRONT_ENDS["middleware"](mode, ScriptedModel([both, "Done."]), tools, limit(timeout=0.03))
    result = mode.invoke(graph, QUESTION, thread())
    assert (verdict(result), statuses(result)) == (("completed", None), ["error", "success"])


@each_front_end
def test_a_sub_agent_in_a_thread_that_timed_out_calls_its_model_no_more(front_end):
    mode, has_ended, is_over = Mode(is_async=False), threading.Event(), threading.Event()
    model = ScriptedModel([ASK])
    helper = create_agent(model, [World(mode, None).tool(lambda city: has_ended.wait(5))])

    def research(city):
        try:
            helper.invoke(QUESTION)
        finally:
            is_over.set()

    outer, tools = ScriptedModel([tool_call("research"), "Done."]), [World(mode, None).tool(research, "research")]
    result = FRONT_ENDS[front_end](mode, outer, tools, limit("research", timeout=0.1)).invoke(QUESTION, thread())
    has_ended.set()
    assert is_over.wait(5)
    assert verdict(result) == ("completed", None)
    assert model.calls <= 1


def test_a_real_mcp_tool_that_hangs(tmp_path):
    script, mode = Path(__file__).parents[1] / "retries" / "mcp_server.py", Mode(is_async=True)
    server = {"command": sys.executable, "args": [str(script), str(tmp_path / "calls")], "transport": "stdio"}

    async def ask(front_end, tool):
        model = ScriptedModel([*[tool_call(tool.name, to="Ann")] * 2, "Done."])
        return await FRONT_ENDS[front_end](mode, model, [tool], limit("*", timeout=0.7)).ainvoke(QUESTION, thread())

    async def talk():
        async with MultiServerMCPClient({"desk": server}).session("desk") as session:
            return await asyncio.gather(*map(ask, HOLDERS, await load_mcp_tools(session)))

    assert [statuses(result) for result in asyncio.run(talk())] == [["error", "success"]] * 3


def by_hand(front_end, mode, script, run_call, budget):
    def tools(state):
        calls = state["messages"][-1].tool_calls
        return {"messages": [run_call(call) for call in calls]}

    builder = StateGraph(State).add_node("model", model_node(mode, ScriptedModel(script))).add_node(tools)
    builder.add_node("stop", stop_node()).add_edge(START, "model")
    if front_end == "router after the tools":
        router = bounded_router(lambda state: "model", budget, on_exhausted="stop")
        return builder.add_conditional_edges("model", tools_condition).add_conditional_edges("tools", router).compile()
    route = bounded_router(tools_condition, budget, on_exhausted="stop") if front_end == "router" else tools_condition
    graph = builder.add_edge("tools", "model").add_conditional_edges("model", route).compile()
    return graph if front_end == "router" else with_budget(graph, budget)


by_any_hand = pytest.mark.parametrize("front_end", ["router", "router after the tools", "wrapped"])


@in_pairs
@by_any_hand
@pytest.mark.parametrize("passes_id", [True, False])
@pytest.mark.parametrize(
    ("tools", "limits", "expected"),
    [
        (lambda world: [world.tool(str)], {"calls": 3}, (3, 0, 3)),
        (failing(lambda city: "Down."), {"failures": 3}, (3, 3, 3)),
        (hanging, {"timeout": 0.02, "failures": 1}, (1, 1, 5)),
    ],
)
def test_a_tool_that_a_node_runs_by_hand(front_end, passes_id, tools, limits, expected, mode):
    [tool] = tools(world := World(mode, None))

    def run_call(call):
        return tool.invoke(call) if passes_id else ToolMessage(tool.invoke(call["args"]), tool_call_id=call["id"])

    graph = by_hand(front_end, mode, [PAIR, PAIR, PAIR, "Done."], run_call, lambda state: limit(**limits))
    result = mode.invoke(graph, QUESTION)
    assert (counts(result), report(result).tool_calls, len(world.ran)) == (expected, expected[0], expected[0])
    assert result["messages"][-2].text.startswith("Not run")


@in_pairs
@by_any_hand
def test_a_limit_on_what_is_no_langchain_tool_is_loud(front_end, mode):
    graph = by_hand(front_end, mode, [ASK], lambda call: ToolMessage("Rain.", tool_call_id=call["id"]), limit(calls=1))
    with pytest.raises(UsageError, match="Make it a @tool"):
        mode.invoke(graph, QUESTION)


@in_pairs
@each_front_end
@pytest.mark.parametrize(("name", "runs"), [("weather", 2), ("*", 3)])
def test_a_tool_inside_another_is_held_only_by_name(front_end, name, runs, mode):
    weather = (world := World(mode, None)).tool(str)
    tools = [world.tool(lambda _: [weather.invoke({"city": city}) for city in "abc"], "tour")]
    graph = FRONT_ENDS[front_end](mode, ScriptedModel([tool_call("tour"), "Done."]), tools, limit(name, calls=2))
    assert report(mode.invoke(graph, QUESTION, thread())).tool_calls == 1
    assert world.ran.count("weather") == runs


def test_refused_calls_of_an_agent_with_its_own_budget_need_no_room_in_the_outer_one(mode):
    world, model = World(mode, None), ScriptedModel([batch(*"abcd"), "Done."])
    agent = create_agent(model, [world.tool(str)], middleware=[BoundedMiddleware(Budget())])
    graph = StateGraph(MessagesState).add_node("agent", agent).add_edge(START, "agent").compile()
    result = mode.invoke(with_budget(graph, Budget(tool_calls=2, tools={"weather": ToolLimit(calls=2)})), QUESTION)
    assert (verdict(result), report(result).tool_calls, len(world.ran)) == (("completed", None), 2, 2)
