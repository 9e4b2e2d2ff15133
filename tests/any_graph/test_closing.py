"""What a stop keeps, and the notice that it ends on."""

import asyncio
import operator
from typing import Annotated

import pytest
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import RetryPolicy, Send
from pydantic import BaseModel

from langgraph_bounded import Budget, with_budget
from langgraph_bounded.testing import ScriptedModel, tool_call

from ..support.loops import (
    ASK,
    QUESTION,
    runaway,
    thread,
    verdict,
    weather,
)
from ..support.modes import Mode
from .support import Log, around, assert_closed, logs, notices, plain_tool_loop

LIMIT, DONE, THRICE = "limit_reached", ("completed", None), Budget(attempts=3)


def test_a_subgraph_that_reaches_the_recursion_limit_keeps_its_work(mode):
    graph = with_budget(around(plain_tool_loop(mode, runaway())), Budget(tokens=90_000))
    result = mode.invoke(graph, QUESTION, {"recursion_limit": 6})
    assert_closed(result["messages"], "steps")
    assert any(message.type == "tool" for message in result["messages"])


def test_no_retry_starts_after_the_deadline(mode, advance):
    tries = []

    def fail(state):
        tries.append(advance(10))
        raise ConnectionError

    policy = RetryPolicy(initial_interval=0, jitter=False, max_attempts=20)
    result = mode.invoke(with_budget(around(mode.node(fail), retry_policy=policy), Budget(deadline=25)), QUESTION)
    assert (verdict(result), len(tries)) == ((LIMIT, "deadline"), 3)


def test_the_way_out_leads_into_a_join_that_is_half_full(mode):
    builder = StateGraph(Log)
    for name in ("loop", "side", "out", "send"):
        builder.add_node(name, logs(mode, name))
    builder.add_edge(START, "loop").add_edge("loop", "loop").add_edge(START, "side").add_edge(["side", "out"], "send")
    result = mode.invoke(with_budget(builder.compile(), THRICE, on_exhausted="out"), {"log": []})
    assert result["log"][-2:] == ["out", "send"]


def test_an_empty_history_gets_the_notice(mode):
    builder = StateGraph(MessagesState).add_node("a", mode.node(lambda state: None))
    graph = with_budget(builder.add_edge(START, "a").add_edge("a", "a").compile(), THRICE)
    assert notices(mode.invoke(graph, {"messages": []})["messages"])


def test_a_finished_tool_keeps_its_result_when_its_sibling_is_refused(mode):
    model = ScriptedModel(["Hm."])

    @tool
    def think(topic: str):
        """Think for ever."""
        while True:
            model.invoke(topic)

    both = AIMessage("", tool_calls=ASK.tool_calls + tool_call("think", topic="rain").tool_calls)
    graph = with_budget(plain_tool_loop(mode, ScriptedModel([both]), [weather, think]), Budget(tokens=500))
    assert mode.invoke(graph, QUESTION)["messages"][2].text == "unavailable"


def test_a_finished_tool_keeps_its_result_when_its_sibling_is_cancelled():
    @tool
    async def hang(topic: str):
        """Never answer."""
        await asyncio.Event().wait()

    both = AIMessage("", tool_calls=ASK.tool_calls + tool_call("hang", topic="rain").tool_calls)
    graph = with_budget(plain_tool_loop(Mode(True), ScriptedModel([both]), [weather, hang]), Budget(deadline=1))
    messages = asyncio.run(graph.ainvoke(QUESTION))["messages"]
    assert [message.text.partition(":")[0] for message in messages[2:4]] == ["unavailable", "Result unknown"]
    assert_closed(messages, "deadline")


def test_a_queued_worker_does_not_start_after_the_deadline(mode, advance):
    builder = StateGraph(Log).add_node("worker", mode.node(lambda state: advance(10) or {"log": ["done"]}))
    builder.add_conditional_edges(START, lambda state: [Send("worker", {})] * 9)
    result = mode.invoke(with_budget(builder.compile(), Budget(deadline=25)), {}, {"max_concurrency": 1})
    assert (verdict(result), len(result["log"])) == ((LIMIT, "deadline"), 3)


@pytest.mark.parametrize(
    ("kind", "item", "notice"),
    [
        (str, "Again.", ["Stopped."]),
        (dict, {"role": "assistant", "content": "Again."}, [{"role": "assistant", "content": "Stopped."}]),
        (int, 1, []),
        (str, None, []),
    ],
)
def test_a_history_of_plain_values_stays_plain(mode, kind, item, notice):
    class Plain(BaseModel):
        messages: Annotated[list[kind], operator.add] = []

    written = [item] if item else []
    builder = StateGraph(Plain).add_node("a", mode.node(lambda state: {"messages": written})).add_edge(START, "a")
    graph = with_budget(builder.add_edge("a", "a").compile(InMemorySaver()), THRICE, message="Stopped.")
    config = thread()
    for turn in (1, 2):
        assert mode.invoke(graph, {}, config)["messages"] == (written * 3 + notice) * turn


def test_a_stop_does_not_hold_a_turn_that_the_bare_graph_began(mode):
    bare = plain_tool_loop(mode, ScriptedModel([ASK, ASK, "Rain."]), checkpointer=InMemorySaver())
    config = thread()
    assert verdict(mode.invoke(with_budget(bare, Budget(attempts=1)), QUESTION, config)) == (LIMIT, "attempts")
    mode.invoke(bare, QUESTION, config, interrupt_before=["tools"])
    assert verdict(mode.invoke(with_budget(bare, THRICE), None, config)) == DONE
