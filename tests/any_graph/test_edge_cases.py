"""Graphs of unusual shapes, and the less common ways to run, pause and read one."""

import asyncio
import operator
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import SummarizationMiddleware
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.tools import tool
from langgraph.cache.memory import InMemoryCache
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.func import entrypoint, task
from langgraph.graph import END, START, MessagesState, StateGraph, add_messages
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import CachePolicy, Command, RetryPolicy, Send, interrupt
from typing_extensions import TypedDict

from langgraph_bounded import Budget, BudgetExceeded, bounded, idempotent, open_ledger, report, with_budget
from langgraph_bounded.testing import ScriptedModel, tool_call

from ..support.loops import (
    ASK,
    PAIR,
    QUESTION,
    as_agent,
    as_graph,
    figures,
    is_valid,
    model_node,
    runaway,
    thread,
    verdict,
    weather,
)
from .support import Log, around, assert_closed, logs, notices, plain_tool_loop, without_tally

LIMIT = "limit_reached"
DONE = ("completed", None)
EMPTY = {"log": []}
THRICE = Budget(attempts=3)
AT_ONCE = RetryPolicy(initial_interval=0, jitter=False, retry_on=ValueError)


def wired(mode, *edges, deferred=()):
    """A builder whose nodes log their names. An edge is "a b", and a join is "a+b c"."""
    builder = StateGraph(Log)
    pairs = [edge.split() for edge in edges]
    for name in sorted(set(" ".join(edges).replace("+", " ").split()) - {"start"}):
        builder.add_node(name, logs(mode, name), defer=name in deferred)
    for source, target in pairs:
        builder.add_edge(source.split("+") if "+" in source else START if source == "start" else source, target)
    return builder


def assert_nothing_pending(graph, config):
    snapshot = graph.get_state(config)
    assert (snapshot.next, snapshot.tasks, snapshot.interrupts) == ((), (), ())


@pytest.mark.parametrize(
    ("edges", "deferred"),
    [
        (["start a", "a b", "a c", "c d", "b+d e", "e a"], ""),
        (["start a", "a b", "a c", "c d", "b e", "d e", "e a"], "e"),
        (["start a", "a b", "b a", "a z"], "z"),
        (["start a", "a b", "b a", "a y", "b z"], "yz"),
    ],
    ids=["join", "deferred", "deferred after", "two deferred after"],
)
def test_joins_and_deferred_nodes_in_a_loop(mode, edges, deferred):
    graph, config = with_budget(wired(mode, *edges, deferred=deferred).compile(InMemorySaver()), THRICE), thread()
    first = mode.invoke(graph, EMPTY, config)
    assert (figures(first)[:3], first["log"].count("a")) == ((LIMIT, "attempts", 3), 3)
    assert not {"y", "z"} & set(first["log"])
    assert_nothing_pending(graph, config)
    assert mode.invoke(graph, EMPTY, config)["log"] == first["log"] * 2


def test_a_node_that_unequal_branches_reach_twice_is_no_loop(mode):
    bare = wired(mode, "start a", "start b", "b c", "a d", "c d", "d e", "a e").compile()
    result = mode.invoke(with_budget(bare, Budget(attempts=1, repeats=2)), EMPTY)
    assert (result["log"], figures(result)[:3]) == (mode.invoke(bare, EMPTY)["log"], (*DONE, 0))


@pytest.mark.parametrize("saver", [None, True, False])
@pytest.mark.parametrize("durability", ["async", "exit"])
def test_a_subgraph_with_any_checkpointer_starts_anew_each_turn(mode, saver, durability):
    inner = plain_tool_loop(mode, runaway(), checkpointer=saver)
    graph, config = with_budget(around(inner, checkpointer=InMemorySaver()), THRICE), thread()
    for _ in range(2):
        result = mode.invoke(graph, QUESTION, config, durability=durability)
        assert figures(result) == (LIMIT, "attempts", 3, 300, 3)
        assert is_valid(result["messages"])
        assert notices(result["messages"])[-1] is result["messages"][-1]
        assert_nothing_pending(graph, config)


@pytest.mark.parametrize("budget", [THRICE, Budget(tokens=1000), Budget(tool_calls=7), Budget(repeats=2)], ids=repr)
def test_sends_to_subgraphs(mode, budget):
    model = runaway()
    builder = StateGraph(MessagesState).add_node("worker", plain_tool_loop(mode, model))
    builder.add_conditional_edges(START, lambda state: [Send("worker", QUESTION)] * 3)
    graph, config = with_budget(builder.compile(InMemorySaver()), budget), thread()
    result = mode.invoke(graph, QUESTION, config)
    found = report(result)
    assert_closed(result["messages"], found.reason)
    ran = [message for message in result["messages"] if message.text == "unavailable"]
    assert (found.tokens, found.tool_calls) == (model.tokens_served, len(ran))
    assert_nothing_pending(graph, config)


def test_a_loop_by_command_to_the_parent(mode):
    model = ScriptedModel(["Again."])

    def hand_back(state):
        return Command(graph=Command.PARENT, goto="inner", update={"messages": [model.invoke("Hi")]})

    graph = with_budget(around(around(mode.node(hand_back)), checkpointer=InMemorySaver()), THRICE)
    result = mode.invoke(graph, QUESTION, config := thread())
    assert figures(result) == (LIMIT, "attempts", 3, 300, 0)
    assert_closed(result["messages"], "attempts")
    assert_nothing_pending(graph, config)


@pytest.mark.parametrize("budget", [THRICE, Budget(tokens=600)], ids=repr)
@pytest.mark.parametrize("is_nested", [False, True])
def test_a_loop_through_an_error_handler(mode, budget, is_nested):
    model = ScriptedModel(["Fine."])

    def fail(state):
        raise ValueError(model.invoke("Hi").text)

    node = around(mode.node(fail)) if is_nested else mode.node(fail)
    policy = AT_ONCE._replace(max_attempts=2)
    bare = around(
        node, checkpointer=InMemorySaver(), retry_policy=policy, error_handler=lambda s: Command(goto="inner")
    )
    result = mode.invoke(graph := with_budget(bare, budget), QUESTION, config := thread())
    assert (report(result).outcome, report(result).tokens, model.tokens_served) == (LIMIT, 600, 600)
    assert_closed(result["messages"], report(result).reason)
    assert_nothing_pending(graph, config)


def test_a_node_timeout_still_fires_and_its_loop_is_held():
    async def hang(state):
        await asyncio.Event().wait()

    bare = around(hang, Log, timeout=0.01, error_handler=lambda state: Command(goto="inner", update={"log": ["late"]}))
    result = asyncio.run(with_budget(bare, THRICE).ainvoke(EMPTY))
    assert (result["log"], verdict(result)) == (["late"] * 3, (LIMIT, "attempts"))


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_cache_hit_spends_nothing(mode, is_nested):
    model = ScriptedModel(["Fine."])
    node = around(model_node(mode, model)) if is_nested else model_node(mode, model)
    builder = StateGraph(MessagesState).add_node("llm", node, cache_policy=CachePolicy(key_func=lambda state: "same"))
    graph = with_budget(builder.add_edge(START, "llm").compile(cache=InMemoryCache()), THRICE)
    assert [report(mode.invoke(graph, QUESTION)).tokens for _ in range(2)] == [100, 0]


def test_a_cached_subgraph_that_was_stopped_runs_again(mode):
    model = ScriptedModel([ASK, ASK, ASK, "Rain."])
    policy = CachePolicy(key_func=lambda state: "same")
    builder = StateGraph(MessagesState).add_node("agent", plain_tool_loop(mode, model), cache_policy=policy)
    graph = with_budget(builder.add_edge(START, "agent").compile(cache=InMemoryCache()), THRICE)
    assert [verdict(mode.invoke(graph, QUESTION)) for _ in range(2)] == [(LIMIT, "attempts"), DONE]


def loop_on(mode, builder, key, model, name="llm"):
    builder.add_node(name, mode.node(lambda state: {key: [model.invoke(state[key])]})).add_edge(START, name)
    builder.add_node(f"{name}_tools", ToolNode([weather], messages_key=key)).add_edge(f"{name}_tools", name)
    return builder.add_conditional_edges(name, lambda state: f"{name}_tools" if state[key][-1].tool_calls else END)


@pytest.mark.parametrize("reducer", [add_messages, operator.add])
def test_a_history_under_another_key(mode, reducer):
    class Own(TypedDict):
        chat: Annotated[list, reducer]

    graph = with_budget(loop_on(mode, StateGraph(Own), "chat", ScriptedModel([PAIR])).compile(), Budget(tool_calls=3))
    result = mode.invoke(graph, {"chat": [HumanMessage("Weather?")]})
    assert figures(result) == (LIMIT, "tool_calls", 2, 200, 2)
    assert_closed(result["chat"], "tool_calls")


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
@pytest.mark.parametrize("is_nested", [False, True])
def test_the_count_goes_on_through_interrupts_in_sqlite(mode, durability, is_nested, tmp_path):
    @tool("weather")
    def asking(city: str):
        """Ask the user."""
        return interrupt(city)

    model, config, path = runaway(), thread(), str(tmp_path / "threads.db")

    def graph(saver):
        bare = plain_tool_loop(mode, model, [asking], None if is_nested else saver)
        return with_budget(around(bare, checkpointer=saver) if is_nested else bare, THRICE)

    def turn(given):
        with SqliteSaver.from_conn_string(path) as saver:
            return graph(saver).invoke(given, config, durability=durability)

    async def aturn(given):
        async with AsyncSqliteSaver.from_conn_string(path) as saver:
            return await graph(saver).ainvoke(given, config, durability=durability)

    results = [mode.call(aturn if mode.is_async else turn, given) for given in [QUESTION, *[Command(resume="Sun")] * 3]]
    assert ["__interrupt__" in result for result in results] == [True, True, True, False]
    assert figures(results[-1]) == (LIMIT, "attempts", 3, 300, 3)
    assert_closed(results[-1]["messages"], "attempts")


@pytest.mark.parametrize("edit", ["arguments", "answer", "nothing"])
def test_update_state_does_not_refill_it(mode, edit):
    graph, config = with_budget(plain_tool_loop(mode, runaway(), checkpointer=InMemorySaver()), THRICE), thread()
    result = mode.invoke(graph, QUESTION, config, interrupt_before=["tools"])
    for _ in range(3):
        reply = result["messages"][-1]
        if edit == "arguments":
            reply.tool_calls[0]["args"] = {"city": "Rome"}
            graph.update_state(config, {"messages": [reply]})
        elif edit == "answer":
            answer = ToolMessage("Sun.", tool_call_id=reply.tool_calls[0]["id"])
            graph.update_state(config, {"messages": [answer]}, as_node="tools")
        else:
            graph.update_state(config, None)
        result = mode.invoke(graph, None, config, interrupt_before=["tools"])
    assert figures(result) == (LIMIT, "attempts", 3, 300, 0 if edit == "answer" else 3)
    assert_nothing_pending(graph, config)


@pytest.mark.parametrize("forks", [False, True])
@pytest.mark.parametrize(
    "budget", [THRICE, Budget(tokens=350), Budget(tool_calls=2)], ids=["rounds", "tokens", "calls"]
)
def test_time_travel_from_any_checkpoint_ends_alike(mode, forks, budget):
    graph, config = with_budget(plain_tool_loop(mode, runaway(), checkpointer=InMemorySaver()), budget), thread()
    first = mode.invoke(graph, QUESTION, config)
    for snapshot in list(graph.get_state_history(config))[1:-1]:
        start = graph.update_state(snapshot.config, {"messages": []}) if forks else snapshot.config
        again = mode.invoke(graph, None, start)
        assert (figures(again), len(again["messages"])) == (figures(first), len(first["messages"]))
        assert_closed(again["messages"], report(first).reason)


@pytest.mark.parametrize("when", ["interrupt_before", "interrupt_after"])
@pytest.mark.parametrize("budget", [THRICE, Budget(tool_calls=2)], ids=repr)
def test_a_run_is_reported_as_running_at_each_breakpoint(mode, when, budget):
    graph, config = with_budget(plain_tool_loop(mode, runaway(), checkpointer=InMemorySaver()), budget), thread()
    result = mode.invoke(graph, QUESTION, config, **{when: "*"})
    while graph.get_state(config).next:
        assert report(result).outcome == "running"
        result = mode.invoke(graph, None, config, **{when: "*"})
    assert_closed(result["messages"], report(result).reason)


def test_a_stop_beside_a_branch_that_has_interrupted(mode):
    builder = StateGraph(MessagesState).add_node("agent", plain_tool_loop(mode, runaway())).add_edge(START, "agent")
    builder.add_node("ask", mode.node(lambda state: interrupt("Well?") and None)).add_edge(START, "ask")
    graph, config = with_budget(builder.compile(InMemorySaver()), THRICE), thread()
    result = mode.invoke(graph, QUESTION, config)
    if "__interrupt__" in result:
        result = mode.invoke(graph, Command(resume="Yes."), config)
    assert figures(result) == (LIMIT, "attempts", 3, 300, 3)
    assert_closed(result["messages"], "attempts")
    assert_nothing_pending(graph, config)


@pytest.mark.parametrize("kind", ["values", "updates", "messages", "tasks", "checkpoints", "debug", "custom"])
def test_each_stream_has_as_many_parts_as_the_bare_one(mode, kind):
    def parts(wrap):
        inner = plain_tool_loop(mode, ScriptedModel([ASK, "Rain."]))
        graph = wrap(around(inner, checkpointer=InMemorySaver()))
        streamed = mode.stream(graph, QUESTION, thread(), stream_mode=kind, subgraphs=True)
        return [(len(path), list(without_tally(part)) if type(part) is dict else None) for path, part in streamed]

    assert parts(lambda graph: with_budget(graph, Budget(attempts=3, deadline=900))) == parts(lambda graph: graph)


def test_the_events_are_those_of_the_bare_graph():
    async def events(wrap):
        graph = wrap(around(create_agent(ScriptedModel([ASK, "Rain."]), [weather])))
        return sorted([(event["event"], event["name"]) async for event in graph.astream_events(QUESTION)])

    assert asyncio.run(events(lambda graph: with_budget(graph, THRICE))) == asyncio.run(events(lambda graph: graph))


def test_the_notice_is_in_the_updates_stream_and_in_chosen_keys(mode):
    graph = with_budget(plain_tool_loop(mode, runaway()), THRICE)
    (update,) = mode.stream(graph, QUESTION, stream_mode="updates")[-1].values()
    assert notices(update["messages"])
    assert_closed(mode.invoke(graph, QUESTION, output_keys="messages"), "attempts")


def test_the_runs_of_a_batch_count_apart(mode):
    def script(messages):
        return ASK if len(messages) < int(messages[0].text) * 2 - 1 else "Rain."

    graph = with_budget(around(plain_tool_loop(mode, ScriptedModel(script))), THRICE)
    results = mode.call(graph.abatch if mode.is_async else graph.batch, [{"messages": str(n)} for n in (1, 9, 3, 9, 2)])
    assert [(report(result).reason, report(result).tokens) for result in results] == [
        (None, 100),
        ("attempts", 300),
        (None, 300),
        ("attempts", 300),
        (None, 200),
    ]


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("form", [as_graph, as_agent])
@pytest.mark.parametrize(
    "outer", [Budget(attempts=9), Budget(attempts=2), Budget(tool_calls=1)], ids=["9", "2", "calls"]
)
def test_the_librarys_own_loops_inside_it(mode, form, outer, is_nested):
    model = runaway()
    bare = form(mode, model, Budget(attempts=4))
    result = mode.invoke(with_budget(around(bare) if is_nested else bare, outer), QUESTION)
    found, ran = report(result), [message for message in result["messages"] if message.text == "unavailable"]
    rounds = 4 if outer.attempts == 9 else 2
    assert (found.outcome, found.attempts, found.tokens, found.tool_calls) == (LIMIT, rounds, rounds * 100, len(ran))
    assert_closed(result["messages"], found.reason)


def test_a_bounded_node_inside_it_counts_once(mode):
    model = ScriptedModel(["Fine."])
    builder = StateGraph(MessagesState).add_node("llm", bounded(Budget(tokens=900))(model_node(mode, model)))
    result = mode.invoke(with_budget(builder.add_edge(START, "llm").add_edge("llm", "llm").compile(), THRICE), QUESTION)
    assert figures(result) == (LIMIT, "attempts", 3, 300, 0)


def test_a_write_that_is_unknown_fails_the_run(mode, tmp_path):
    @tool
    @idempotent("pay", ledger=open_ledger(f"sqlite:///{tmp_path}/writes.db"), key="order", scope="global")
    def pay(order: str) -> str:
        """Pay."""
        raise TimeoutError

    model = ScriptedModel([tool_call("pay", order="A17"), "Paid."])
    builder = StateGraph(MessagesState).add_node("llm", model_node(mode, model)).add_edge(START, "llm")
    builder.add_node("tools", ToolNode([pay], handle_tool_errors=True)).add_edge("tools", "llm")
    graph = with_budget(builder.add_conditional_edges("llm", tools_condition).compile(), THRICE)
    assert verdict(mode.invoke(graph, QUESTION)) == ("failed", "write_unknown")


@pytest.mark.parametrize(
    ("edges", "deferred", "after"),
    [
        (["out x", "out y", "y w", "x+w z"], "", ["out", "x", "y", "w", "z"]),
        (["out x"], ["out", "x"], ["out", "x"]),
        (["a publish"], ["publish"], ["out"]),
        (["out a"], "", ["out", "a"]),
        (["a+never publish"], "", ["out"]),
    ],
    ids=["join", "deferred", "deferred elsewhere", "back into the loop", "half a join"],
)
def test_shapes_of_the_way_out(mode, edges, deferred, after):
    builder = wired(mode, "start a", "a a", "never out", *edges, deferred=deferred)
    graph, config = with_budget(builder.compile(InMemorySaver()), THRICE, on_exhausted="out"), thread()
    result = mode.invoke(graph, EMPTY, config)
    assert (result["log"], verdict(result)) == (["a"] * 3 + after, (LIMIT, "attempts"))
    assert_nothing_pending(graph, config)
    assert mode.invoke(graph, EMPTY, config)["log"] == result["log"] * 2


@pytest.mark.parametrize(
    "budget", [THRICE, Budget(tokens=300), Budget(tool_calls=2)], ids=["rounds", "tokens", "calls"]
)
def test_the_way_out_may_interrupt_and_be_an_agent(mode, budget):
    builder = StateGraph(MessagesState).add_node("agent", plain_tool_loop(mode, runaway())).add_edge(START, "agent")
    builder.add_node("ask", mode.node(lambda state: {"messages": [("user", interrupt("Well?"))]}))
    builder.add_node("sum_up", plain_tool_loop(mode, ScriptedModel([ASK, "Rain."]))).add_edge("ask", "sum_up")
    graph, config = with_budget(builder.compile(InMemorySaver()), budget, on_exhausted="ask"), thread()
    assert "__interrupt__" in mode.invoke(graph, QUESTION, config)
    result = mode.invoke(graph, Command(resume="Sum up."), config)
    assert (report(result).outcome, report(result).tokens, result["messages"][-1].text) == (LIMIT, 500, "Rain.")
    assert is_valid(result["messages"])


def test_a_runaway_agent_on_the_way_out_is_held(mode):
    builder = StateGraph(MessagesState).add_node("agent", plain_tool_loop(mode, runaway())).add_edge(START, "agent")
    builder.add_node("other", plain_tool_loop(mode, runaway()))
    graph = with_budget(builder.compile(), Budget(tokens=300), on_exhausted="other")
    result = mode.invoke(graph, QUESTION, {"recursion_limit": 60})
    assert verdict(result) == (LIMIT, "tokens")
    assert is_valid(result["messages"])
    assert notices(result["messages"]) == result["messages"][-1:]


def test_a_graph_that_goes_straight_to_its_end(mode):
    builder = StateGraph(Log).add_node("a", logs(mode, "a")).add_conditional_edges(START, lambda state: END)
    assert verdict(mode.invoke(with_budget(builder.compile(), THRICE), EMPTY)) == DONE


def test_calls_that_the_client_answers_in_the_next_turn(mode):
    bare = around(model_node(mode, ScriptedModel([ASK, "Rain."])), checkpointer=InMemorySaver())
    graph, config = with_budget(bare, THRICE), thread()
    call = mode.invoke(graph, QUESTION, config)["messages"][-1].tool_calls[0]
    result = mode.invoke(graph, {"messages": [ToolMessage("Wet.", tool_call_id=call["id"])]}, config)
    assert ([message.text for message in result["messages"][2:]], verdict(result)) == (["Wet.", "Rain."], DONE)


def test_a_resume_after_a_crash_counts_no_call_twice(mode):
    model, crashes = runaway(), [True]

    @tool("weather")
    def flaky(city: str):
        """Fail once."""
        return 1 / 0 if crashes and crashes.pop() else "unavailable"

    graph = with_budget(around(plain_tool_loop(mode, model, [flaky]), checkpointer=InMemorySaver()), THRICE)
    with pytest.raises(ZeroDivisionError):
        mode.invoke(graph, QUESTION, config := thread())
    assert figures(mode.invoke(graph, None, config)) == (LIMIT, "attempts", 3, 300, 3)


def test_repeats_holds_while_the_history_is_summarised(mode):
    model, summariser = runaway(), ScriptedModel(["In short."])
    middleware = [SummarizationMiddleware(summariser, trigger=("messages", 3), keep=("messages", 2))]
    graph = with_budget(create_agent(model, [weather], middleware=middleware), Budget(repeats=3, attempts=9))
    found = report(mode.invoke(graph, QUESTION))
    assert (found.reason, found.tokens) == ("no_progress", model.tokens_served + summariser.tokens_served)


def test_repeats_sees_progress_in_the_state_beside_equal_replies(mode):
    class Own(MessagesState):
        count: int

    def step(state):
        return {"count": state["count"] + 1, "messages": [AIMessage("Working.")]}

    builder = StateGraph(Own).add_node("a", mode.node(step)).add_edge(START, "a")
    builder.add_conditional_edges("a", lambda state: "a" if state["count"] < 6 else END)
    assert verdict(mode.invoke(with_budget(builder.compile(), Budget(repeats=2)), QUESTION | {"count": 0})) == DONE


def test_a_wrapped_graph_in_a_plain_parent_stops_alone(mode):
    builder = StateGraph(MessagesState).add_node("worker", with_budget(plain_tool_loop(mode, runaway()), THRICE))
    builder.add_conditional_edges(START, lambda state: [Send("worker", QUESTION)] * 2)
    builder.add_node("after", mode.node(lambda state: {"messages": [AIMessage("After.")]})).add_edge("worker", "after")
    messages = mode.invoke(builder.compile(InMemorySaver()), QUESTION, thread())["messages"]
    assert (len(notices(messages)), messages[-1].text, is_valid(messages)) == (2, "After.", True)


def test_a_node_that_runs_a_batch_of_graphs(mode):
    model = runaway()
    inner = plain_tool_loop(mode, model)

    def run(state):
        inner.batch([QUESTION] * 3)

    async def arun(state):
        await inner.abatch([QUESTION] * 3)

    result = mode.invoke(with_budget(around(arun if mode.is_async else run), THRICE), QUESTION)
    assert (verdict(result), report(result).tokens) == ((LIMIT, "attempts"), model.tokens_served)


def test_a_graph_in_a_thread_that_was_handed_the_config():
    model = runaway()
    inner = create_agent(model, [weather])

    def run(state, config):
        with ThreadPoolExecutor() as pool:
            pool.submit(inner.invoke, QUESTION, config).result()

    assert figures(with_budget(around(run), THRICE).invoke(QUESTION)) == (LIMIT, "attempts", 3, 300, 3)


def test_the_tools_of_an_entrypoint_count():
    ran = []
    counting = tool("weather", description="Counts.")(lambda city: ran.append(city))
    call = task(lambda call: counting.invoke(call), name="call")

    @entrypoint()
    def main(rounds):
        for _ in range(rounds):
            call({"city": "Oslo"}).result()

    with pytest.raises(BudgetExceeded) as raised:
        with_budget(main, Budget(tool_calls=3)).invoke(20)
    assert (raised.value.report.tool_calls, len(ran)) == (3, 3)


def test_an_entrypoint_keeps_its_previous_value_and_starts_anew():
    model = ScriptedModel(["Fine."])
    ask = task(lambda: model.invoke("Hi").text, name="ask")

    @entrypoint(InMemorySaver())
    def main(rounds, *, previous=None):
        answers = [ask().result() for _ in range(rounds)]
        return entrypoint.final(value=previous, save=(previous or 0) + len(answers))

    graph, config = with_budget(main, Budget(attempts=3, tokens=350)), thread()
    assert graph.invoke(3, config) is None
    with pytest.raises(BudgetExceeded):
        graph.invoke(9, config)
    assert graph.invoke(3, config) == 3


def test_a_loop_of_tasks_in_a_node_ends_quietly():
    step = task(lambda: 1, name="step")

    def run(state):
        for _ in range(20):
            step().result()

    graph, config = with_budget(around(run, checkpointer=InMemorySaver()), THRICE), thread()
    assert_closed(graph.invoke(QUESTION, config)["messages"], "attempts")
    assert_nothing_pending(graph, config)


def test_a_question_that_update_state_adds_begins_a_new_run(mode):
    model = ScriptedModel([ASK, ASK, ASK, ASK, "Rain."])
    graph, config = with_budget(plain_tool_loop(mode, model, checkpointer=InMemorySaver()), THRICE), thread()
    mode.invoke(graph, QUESTION, config)
    graph.update_state(config, QUESTION, as_node=START)
    assert figures(mode.invoke(graph, None, config)) == (*DONE, 2, 200, 1)


def test_a_result_that_is_given_back_as_input_begins_a_new_run(mode):
    graph = with_budget(plain_tool_loop(mode, runaway()), THRICE).with_config(tags=["chat"])
    result = mode.invoke(graph, QUESTION)
    result["messages"].append(HumanMessage("Again."))
    assert figures(mode.invoke(graph, result)) == (LIMIT, "attempts", 3, 300, 3)


@pytest.mark.parametrize("reducer", [lambda old, new: new, lambda old, new: (old + new)[-2:], operator.iadd])
@pytest.mark.parametrize(
    ("budget", "reason"), [(Budget(tool_calls=3), "tool_calls"), (Budget(repeats=2), "no_progress")]
)
def test_a_reducer_that_replaces_trims_or_mutates(mode, reducer, budget, reason):
    class Own(TypedDict):
        chat: Annotated[list, reducer]

    graph = with_budget(loop_on(mode, StateGraph(Own), "chat", runaway()).compile(), budget)
    result = mode.invoke(graph, {"chat": [HumanMessage("Weather?")]}, {"recursion_limit": 30})
    assert (verdict(result), notices(result["chat"])) == ((LIMIT, reason), result["chat"][-1:])


def test_a_send_for_each_call(mode):
    builder = StateGraph(MessagesState).add_node("llm", model_node(mode, ScriptedModel([PAIR])))
    builder.add_node("tools", ToolNode([weather])).add_edge(START, "llm").add_edge("tools", "llm")
    builder.add_conditional_edges("llm", lambda state: [Send("tools", [c]) for c in state["messages"][-1].tool_calls])
    result = mode.invoke(with_budget(builder.compile(), Budget(tool_calls=5)), QUESTION)
    assert figures(result) == (LIMIT, "tool_calls", 3, 300, 4)
    assert_closed(result["messages"], "tool_calls")


def test_a_deadline_is_neither_retried_nor_handled_as_an_error():
    async def hang(state):
        await asyncio.Event().wait()

    options = {"retry_policy": RetryPolicy(), "error_handler": lambda state: {"messages": [AIMessage("Fallback.")]}}
    graph = with_budget(around(around(hang), checkpointer=InMemorySaver(), **options), Budget(deadline=0.1))
    messages = asyncio.run(graph.ainvoke(QUESTION, config := thread()))["messages"]
    assert_closed(messages, "deadline")
    assert len(messages) == 2
    assert_nothing_pending(graph, config)
