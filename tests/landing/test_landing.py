"""Which nodes a landing runs, what it returns, and how it goes on after a pause."""

import asyncio
from typing import Literal

import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.types import Command, Send, interrupt

from langgraph_bounded import Budget, continue_node, idempotent, open_ledger, report, with_budget
from langgraph_bounded.testing import ScriptedModel, tool_call

from ..any_graph.support import Log, around, assert_closed, logs
from ..support.loops import QUESTION, is_valid, runaway, thread, verdict, weather
from ..support.modes import Mode
from .research import Research, Summary

STOPPED = ("limit_reached", "attempts")


def chain(mode, *names, loop=None, checkpointer=None, **nodes):
    """The nodes in a row. `loop=(a, b)` leads back from `a` to `b` for ever."""
    builder = StateGraph(Log)
    for before, name in zip((START, *names), names, strict=False):
        builder.add_node(name, nodes.get(name) or logs(mode, name))
        if loop and before == loop[0]:
            builder.add_conditional_edges(before, lambda state: loop[1], [loop[1], name])
        else:
            builder.add_edge(before, name)
    return builder.compile(checkpointer)


def calls(mode, graph, fresh=lambda state: {"log": []}):
    async def acall(state):
        return await graph.ainvoke(fresh(state))

    return acall if mode.is_async else lambda state: graph.invoke(fresh(state))


def log_of(mode, graph, on_exhausted, budget=None):
    result = mode.invoke(with_budget(graph, budget or Budget(attempts=2), on_exhausted=on_exhausted), {"log": []})
    assert verdict(result) == STOPPED
    return " ".join(result["log"])


@pytest.mark.parametrize(
    ("on_exhausted", "expected"),
    [
        ("write", "write publish poll poll"),
        (["write", "sorry"], "write publish poll poll sorry"),
        (["poll"], "write publish poll poll poll"),
        ({"attempts": ["publish", "sorry"], "default": END}, "write publish poll poll sorry"),
    ],
)
def test_a_landing_only_goes_forward(mode, on_exhausted, expected):
    graph = chain(mode, "write", "publish", "poll", "sorry", loop=("poll", "poll"))
    assert log_of(mode, graph, on_exhausted) == expected


def test_a_named_node_of_an_earlier_loop_is_passed_over(mode):
    def enough(state) -> Literal["write", "publish"]:
        return "publish" if state["log"].count("write") == 2 else "write"

    builder = StateGraph(Log).add_edge(START, "write").add_edge("publish", "poll").add_edge("poll", "poll")
    for name in ("write", "publish", "poll"):
        builder.add_node(name, logs(mode, name))
    graph = builder.add_conditional_edges("write", enough).compile()
    assert log_of(mode, graph, "write") == "write write publish poll poll"


@pytest.mark.parametrize(
    ("on_exhausted", "expected"),
    [
        (None, "work work"),
        ("end", "work work end"),
        (["end"], "work work end tidy end"),
        (["inner/end"], "work work end tidy"),
        (["*/end"], "work work end tidy"),
        (["tidy", "end"], "work work tidy end"),
    ],
)
@pytest.mark.parametrize("is_node", [True, False])
def test_which_graphs_a_name_matches(mode, on_exhausted, expected, is_node):
    inner = chain(mode, "work", "end", "tidy", loop=("work", "work"))
    graph = chain(mode, "inner", "other", "end", inner=inner if is_node else calls(mode, inner))
    assert log_of(mode, graph, on_exhausted) == expected


def test_a_graph_inside_a_tool_is_named_with_a_star(mode):
    researcher = Research(Mode(False)).researcher()
    ask = tool("ask", description="Ask.")(lambda: researcher.invoke(QUESTION)["summary"])
    agent = create_agent(ScriptedModel([tool_call("ask")]), [ask])
    with pytest.raises(ValueError, match=r"write '\*/summarise'"):
        with_budget(agent, Budget(), on_exhausted=["summarise"])
    result = mode.invoke(with_budget(agent, Budget(attempts=2), on_exhausted=["*/summarise"]), QUESTION)
    assert result["messages"][-2].text == "fact-0. fact-1."
    assert_closed(result["messages"], "attempts")


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"on_exhausted": ["nowhere"]}, ValueError, "'research/summarise'"),
        ({"on_exhausted": ["plan/summarise"]}, ValueError, "not a node"),
        ({"on_exhausted": "summarise"}, ValueError, r"in a list: \['summarise'\]"),
        ({"on_exhausted": []}, ValueError, "empty list"),
        ({"on_exhausted": {"tokens": ["plan"]}}, ValueError, "default"),
        ({"on_exhausted": [["plan"]]}, TypeError, "list of names"),
        ({"wrap_up": True}, TypeError, "wrap_up must be a chat model"),
    ],
)
def test_bad_input_names_the_fix(mode, options, error, words):
    with pytest.raises(error, match=words):
        with_budget(Research(mode).graph(), Budget(), **options)


def test_an_entrypoint_takes_no_wrap_up():
    with pytest.raises(ValueError, match="catch BudgetExceeded"):
        with_budget(entrypoint()(lambda given: given), Budget(), wrap_up=runaway())


def test_a_stopped_graph_that_has_written_no_output_still_returns():
    class Spinning(Summary, Log): ...

    spins = StateGraph(Spinning, output_schema=Summary).add_node("spin", lambda state: None)
    stopped = spins.add_edge(START, "spin").add_edge("spin", "spin").compile()
    finished = around(lambda state: {"summary": "Found."}, Summary)

    async def both(state):
        first = await finished.ainvoke({})
        results = await asyncio.gather(stopped.ainvoke({}), asyncio.sleep(0, first))
        return {"log": [result.get("summary", "Nothing.") for result in results]}

    result = asyncio.run(with_budget(around(both, Log), Budget(attempts=3)).ainvoke({"log": []}))
    assert (result["log"], verdict(result)) == (["Nothing.", "Found."], STOPPED)


def test_graphs_that_start_after_the_stop_run_no_node_and_lose_no_result(mode):
    inner = chain(Mode(False), "work", "end", loop=("work", "work"))

    def in_turn(state):
        return {"log": [" ".join(inner.invoke({"log": []})["log"]) or "-" for _ in range(3)]}

    assert log_of(mode, chain(mode, "all", all=in_turn), ["end"]) == "work work end - -"


def test_only_a_named_node_begins_a_guarded_write(mode):
    paid, ledger = [], open_ledger("memory://")
    pay = idempotent("pay", ledger=ledger, key="order", scope="global")(lambda order: paid.append(order))
    inner = chain(Mode(False), "work", "end", loop=("work", "work"), end=lambda state: pay("by the named node"))

    def late(state):
        inner.invoke({"log": []})
        pay("by its caller")

    log_of(mode, chain(mode, "late", late=late), ["end"])
    assert (paid, ledger.unknown()) == (["by the named node"], [])
    pay("by its caller")
    assert len(paid) == 2


@pytest.mark.parametrize("depth", [0, 2])
def test_the_error_of_a_named_node_comes_out_and_a_resume_goes_on(mode, depth):
    errors = [KeyError("broken")]

    def end(state):
        if errors:
            raise errors.pop()
        return {"log": ["end"]}

    graph = chain(mode, "work", "end", loop=("work", "work"), end=mode.node(end))
    for _ in range(depth):
        graph = chain(mode, "inner", inner=calls(mode, graph))
    graph, config = (
        with_budget(graph.copy({"checkpointer": InMemorySaver()}), Budget(attempts=2), on_exhausted=["end"]),
        thread(),
    )
    with pytest.raises(KeyError, match="broken"):
        mode.invoke(graph, {"log": []}, config)
    result = mode.invoke(graph, None, config)
    assert (result["log"], verdict(result)) == (["work", "work", "end"], STOPPED)


@pytest.mark.parametrize("durability", ["sync", "exit"])
@pytest.mark.parametrize("is_node", [True, False])
def test_an_interrupted_landing_goes_on_and_runs_no_finished_node_again(mode, advance, durability, is_node):
    ran = []

    def noting(name, work=lambda: None):
        return mode.node(lambda state: work() or ran.append(name) or {"log": [name]})

    nodes = {
        "work": noting("work", lambda: advance(100)),
        "end": noting("end"),
        "ask": noting("ask", lambda: interrupt("?")),
    }
    inner = chain(mode, "work", "end", "ask", loop=("work", "work"), **nodes)
    outer = {"inner": inner if is_node else calls(mode, inner), "report": noting("report")}
    graph = chain(mode, "inner", "other", "report", checkpointer=InMemorySaver(), **outer)
    graph, config = with_budget(graph, Budget(deadline=150), on_exhausted=["end", "report"]), thread()
    assert "__interrupt__" in mode.invoke(graph, {"log": []}, config, durability=durability)
    result = mode.invoke(graph, Command(resume=0), config, durability=durability)
    assert (result["log"], verdict(result)) == (ran, ("limit_reached", "deadline"))
    assert ran == ["work", "work", "end", "ask", "report"]


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_grant_ends_the_landing(mode, is_nested):
    builder = StateGraph(Log).add_node("work", logs(mode, "work")).add_edge(START, "work").add_edge("work", "work")
    graph = builder.add_node("ask", continue_node(goto="work", otherwise=END)).compile(
        None if is_nested else InMemorySaver()
    )
    graph = around(graph, Log, InMemorySaver()) if is_nested else graph
    graph, config = with_budget(graph, Budget(attempts=2), on_exhausted=["ask"]), thread()
    mode.invoke(graph, {"log": []}, config)
    assert "__interrupt__" in mode.invoke(graph, Command(resume=True), config)
    result = mode.invoke(graph, Command(resume=False), config)
    assert (result["log"], verdict(result)) == (["work"] * 4, STOPPED)


def test_a_named_node_keeps_what_was_sent_to_it(mode, advance):
    builder = StateGraph(Log).add_node("slow", lambda state: advance(100)).add_edge(START, "slow")
    builder.add_node("each", mode.node(lambda page: {"log": [page]}))
    builder.add_conditional_edges("slow", lambda state: [Send("each", page) for page in "ab"], ["each"])
    result = mode.invoke(with_budget(builder.compile(), Budget(deadline=50), on_exhausted="each"), {"log": []})
    assert (result["log"], verdict(result)) == (["a", "b"], ("limit_reached", "deadline"))


@pytest.mark.parametrize(
    ("script", "budget", "text"),
    [
        (["Probably rain."], Budget(tokens=250), "Probably rain."),
        (["Probably rain."], Budget(tokens=300, reserve=0.3), "Probably rain."),
        (["Probably rain."], Budget(tokens=200, reserve=0.01, attempts=1), "Probably rain."),
        ([TimeoutError()], Budget(tokens=250), "I stopped before finishing"),
    ],
)
def test_a_wrap_up_writes_the_last_message(mode, script, budget, text):
    graph = with_budget(create_agent(runaway(), [weather]), budget, wrap_up=ScriptedModel(script))
    messages = (result := mode.invoke(graph, QUESTION))["messages"]
    assert messages[-1].text.startswith(text)
    assert_closed(messages, report(result).reason)
    assert not budget.reserve or report(result).tokens <= budget.tokens


def test_a_wrap_up_with_fallbacks_is_sent_no_tools(mode, provider):
    provider.script({"text": "Probably rain."})
    wrap_up = ScriptedModel([TimeoutError()]).with_fallbacks([provider.openai().bind_tools([weather])])
    graph = with_budget(create_agent(runaway(), [weather]), Budget(attempts=1), wrap_up=wrap_up)
    assert mode.invoke(graph, QUESTION)["messages"][-1].text == "Probably rain."
    assert ["tools" in request for request in provider.requests] == [False]


def test_no_wrap_up_follows_a_named_node(mode):
    builder = (
        StateGraph(MessagesState).add_node("work", lambda state: None).add_edge(START, "work").add_edge("work", "work")
    )
    graph = builder.add_node("end", lambda state: {"messages": [AIMessage("The end.")]}).compile()
    wrap_up = ScriptedModel(["Unused."])
    messages = mode.invoke(with_budget(graph, Budget(attempts=2), on_exhausted="end", wrap_up=wrap_up), QUESTION)[
        "messages"
    ]
    assert (messages[-1].text, wrap_up.calls, is_valid(messages)) == ("The end.", 0, True)


@pytest.mark.parametrize("where", ["interrupt_before", "interrupt_after"])
def test_a_subgraph_goes_on_past_its_breakpoint(mode, where):
    builder = StateGraph(Log).add_sequence([(name, logs(mode, name)) for name in "abc"]).add_edge(START, "a")
    graph, config = (
        with_budget(around(builder.compile(**{where: ["a", "b"]}), Log, InMemorySaver()), Budget()),
        thread(),
    )
    results = [mode.invoke(graph, given, config) for given in ({"log": []}, None, None)]
    assert [(result["log"], report(result).outcome) for result in results] == [([], "running")] * 2 + [
        (list("abc"), "completed")
    ]
