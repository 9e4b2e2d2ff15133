"""The loops that `repeats` stops, and those that only look stuck, under every front end."""

import asyncio
import itertools
import json
import random

import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.outputs import ChatGenerationChunk
from langchain_core.tools import ToolException
from langgraph.func import entrypoint, task
from langgraph.graph import START, StateGraph
from langgraph.types import Command

from langgraph_bounded import (
    Budget,
    BudgetExceeded,
    bounded_command,
    bounded_router,
    report,
    stop_node,
    tool_node,
    watch_calls,
    with_budget,
)
from langgraph_bounded._engine.chanting import Chant
from langgraph_bounded.testing import ScriptedModel, tool_call

from ..support.loops import ASK, QUESTION, State, model_node, thread, weather
from ..support.pairs import in_pairs
from .table import FRONT_ENDS, Ends, Row, World, check, every_in_turn

BUDGET = Budget(repeats=3, attempts=300)
SENTENCE = "Let me check the file again. "


class Streaming(ScriptedModel):
    """Streams the text of its replies in chunks of 29 characters, and counts what it has sent."""

    as_reasoning: bool = False
    sent: int = 0

    def _should_stream(self, **details):
        return True

    def _stream(self, messages, *args, **kwargs):
        reply = self._generate(messages).generations[0].message
        self.tokens_served = 0  # The usage of a stream that is cut never arrives.
        for at in range(0, len(reply.text), len(SENTENCE)):
            text = reply.text[at : at + len(SENTENCE)]
            self.sent += len(text)
            content = [{"type": "reasoning", "reasoning": text, "index": 0}] if self.as_reasoning else text
            yield ChatGenerationChunk(message=AIMessageChunk(content))
        yield ChatGenerationChunk(message=AIMessageChunk("", tool_calls=reply.tool_calls))

    async def _astream(self, messages, *args, **kwargs):
        for chunk in self._stream(messages):
            yield chunk


def reads(*cities):
    return [*(tool_call("weather", city=str(city)) for city in cities), "Done."]


def shuffled(rounds):
    chance = random.Random(1)
    return [city for _ in range(rounds) for city in chance.sample(range(7), 7)]


def failing(text):
    def fail(city):
        raise ToolException(text(city))

    return lambda world: [world.tool(fail, handle_tool_error=True)]


def editing(world):
    failures = itertools.count(20, -1)
    return [world.tool(lambda city: "Saved.", "edit"), world.tool(lambda city: f"{next(failures)} failed", "test")]


def delegating(script, tools=lambda world: [world.tool(lambda city: "unavailable")]):
    def delegate(world):
        helper = create_agent(ScriptedModel(script), tools(world))
        return [world.tool(lambda city: helper.invoke(QUESTION)["messages"][-1].text, "delegate")]

    return delegate


def stuck_after(name, rounds, script, detail, **more):
    """`with_budget` judges before the model's next call, and the others after it."""
    but = {"wrapped": Ends("no_progress", rounds, rounds)}
    return Row(name, BUDGET, script, Ends("no_progress", rounds + 1, rounds), but=but, detail=detail, **more)


def healthy(name, script, **more):
    return Row(name, BUDGET, script, Ends(None, len(script), len(script) - 1), **more)


def stuck_inside(name, rounds, tools, detail):
    """A router sees the stop only after its model's next call."""
    but = dict.fromkeys(("router", "stock_router"), Ends("no_progress", 2, rounds + 1))
    return Row(name, BUDGET, [tool_call("delegate")], Ends("no_progress", 1, rounds + 1), tools, but, detail)


def chanting(name, text, **fields):
    ends = Ends("no_progress", 1, 0)
    return Row(name, BUDGET, [text], ends, detail="chanting", model=lambda script: Streaming(script, **fields))


POLLS = {"progress": watch_calls(ignore_tools=["weather"])}
TRACED = failing(lambda city: f"No such file (req_{city})")
ROWS = [
    stuck_after("seven files in turn", 13, reads(*[*range(7)] * 4), "nothing new"),
    stuck_after("seven files in any order", 13, reads(*shuffled(4)), "nothing new"),
    stuck_after("one error", 6, reads(*range(9)), "the same error", tools=failing(lambda city: "No such file")),
    stuck_after(
        "one error but for its id",
        6,
        reads(*range(9)),
        "the same error",
        tools=TRACED,
        options={"progress": watch_calls(mask=r"req_\d+")},
    ),
    healthy("other errors", reads(*range(8)), tools=TRACED),
    healthy("one result that is no error", reads(*range(8))),
    healthy("edits and tests", [*[tool_call("edit"), tool_call("test")] * 7, "Done."], tools=editing),
    healthy("files read again among new work", reads(*range(7), 0, 1, 2, 3, 4, 7, 5, 6, 0, 1, 2)),
    healthy("a poll of seven jobs", reads(*[*range(7)] * 2), options=POLLS),
    healthy("a poll that fails", reads(*range(8)), tools=failing(lambda city: "Not ready"), options=POLLS),
    stuck_inside("a sub-agent repeats a call", 3, delegating([ASK]), "delegate"),
    stuck_inside("a sub-agent reads in turn", 13, delegating(reads(*[*range(7)] * 4)), "nothing new"),
    Row(
        "a sub-agent polls",
        BUDGET,
        [tool_call("delegate"), "Done."],
        Ends(None, 2, 8),
        delegating([*[ASK] * 7, "Rain."]),
        options=POLLS,
    ),
    Row(
        "sub-agents that each repeat a little",
        BUDGET,
        [AIMessage("", tool_calls=[tool_call("delegate", city=city).tool_calls[0] for city in "abc"]), "Done."],
        Ends(None, 2, 9),
        delegating(lambda messages: ASK if len(messages) < 5 else "Rain."),
    ),
    chanting("one sentence", "I see. " + SENTENCE * 3000),
    chanting("one thought", SENTENCE * 3000, as_reasoning=True),
    healthy("a table", ["".join(f"| {row:04} | unavailable | unavailable |\n" for row in range(150))], model=Streaming),
    healthy("a list", ["".join(f"- Item {row} is unavailable.\n" for row in range(200))], model=Streaming),
    healthy("code", ["".join(f"    assert read(files[{row}]) is None\n" for row in range(150))], model=Streaming),
]


@every_in_turn(ROWS)
def test_scenario(row, front_end, mode, advance):
    check(row, front_end, mode, advance)


@in_pairs
@pytest.mark.parametrize("front_end", ["router", "middleware", "wrapped"])
def test_a_stream_is_cut_where_it_is_found_to_chant(front_end, mode):
    model = Streaming([SENTENCE * 3000])
    graph = FRONT_ENDS[front_end](mode, model, [], BUDGET)
    mode.stream(graph, QUESTION, thread(), stream_mode="messages")
    assert 4000 <= model.sent < 4000 + len(SENTENCE)


@pytest.mark.parametrize("seed", range(30))
def test_a_chant_is_heard_in_the_very_chunk_that_completes_it(seed):
    chance = random.Random(seed)
    size, repeats = chance.choice([1, 2, 29, 450, 1999, 2000, 2001]), chance.choice([1, 3])
    passage, start = "".join(chance.choices("ab", k=size - 1)) + ".", "#" * chance.randrange(1, 5000)
    text = "".join(chance.choices("xy", k=len(start))) + passage * (20_000 // size)
    due = len(start) + max(4000, 3 * repeats * size) if size <= 2000 else len(text) + 1
    chant, read = Chant(repeats), 0
    while read < min(due, len(text)):
        chunk = text[read : read + chance.choice([1, 7, 60, 1500])]
        read += len(chunk)
        assert chant.hears(chunk) == (read >= due)


def test_a_router_follows_a_chant_in_a_stream_of_events(mode):
    async def last_event():
        graph = FRONT_ENDS["router"](mode, Streaming([SENTENCE * 200]), [], BUDGET)
        return [event async for event in graph.astream_events(QUESTION, thread())][-1]

    assert report(asyncio.run(last_event())["data"]["output"]).detail == "chanting"


def test_a_command_node_that_chants_takes_its_way_out(mode):
    model = Streaming([SENTENCE * 200])

    @bounded_command(BUDGET, on_exhausted="stop")
    @mode.node
    def write(state):
        return Command(update={"messages": [model.invoke(state["messages"])]}, goto="write")

    builder = StateGraph(State).add_node(write).add_node("stop", stop_node()).add_edge(START, "write")
    result = mode.invoke(builder.compile(), QUESTION)
    assert (report(result).detail, [message.type for message in result["messages"]]) == ("chanting", ["human", "ai"])


def test_a_chant_never_lets_tools_run_an_old_reply_again(mode):
    world, router = World(mode, None), bounded_router(lambda state: "model", BUDGET, on_exhausted="stop")
    builder = StateGraph(State).add_node("model", model_node(mode, Streaming([ASK, SENTENCE * 200])))
    tools = tool_node([world.tool(str)])
    builder.add_node("tools", lambda state: tools.invoke(state)).add_node("stop", stop_node())
    graph = builder.add_edge(START, "model").add_edge("model", "tools").add_conditional_edges("tools", router).compile()
    with pytest.raises(BudgetExceeded, match="chanting"):
        mode.invoke(graph, QUESTION)
    assert len(world.ran) == 1


def test_a_supervisors_router_follows_a_worker_that_is_stuck(mode):
    model, router = ScriptedModel([ASK]), bounded_router(lambda state: "worker", BUDGET, on_exhausted="stop")
    builder = StateGraph(State).add_node("worker", create_agent(model, [weather])).add_node("stop", stop_node())
    builder.add_node("supervisor", lambda state: None).add_edge(START, "supervisor").add_edge("worker", "supervisor")
    result = mode.invoke(builder.add_conditional_edges("supervisor", router).compile(), QUESTION)
    assert (report(result).reason, model.calls) == ("no_progress", 3)


def test_the_tally_keeps_a_hundred_short_digests_and_no_content(mode):
    wide = [
        AIMessage("", tool_calls=[tool_call("weather", city=f"secret {n} {m}").tool_calls[0] for m in range(40)])
        for n in range(3)
    ]
    graph = FRONT_ENDS["router"](mode, ScriptedModel([*wide, ASK, "Done."]), [weather], BUDGET)
    tally = mode.invoke(graph, QUESTION, thread())["bounded_tally"]
    assert len(tally["loops"]["model"]["known"]) == 400
    assert "secret" not in json.dumps(tally)


@pytest.mark.parametrize(
    ("tools", "cities", "detail", "calls"),
    [(ROWS[0].tools, [*range(7)] * 4, "nothing new", 13), (failing(lambda city: "Down."), range(9), "same error", 6)],
)
def test_the_tools_of_an_entrypoint(tools, cities, detail, calls):
    [tool] = tools(world := World(None, None))
    call_tool = task(lambda call: tool.invoke(call), name="call_tool")

    @entrypoint()
    def agent(cities):
        for number, city in enumerate(cities):
            call_tool(tool_call("weather", city=str(city)).tool_calls[0] | {"id": f"call_{number:016}"}).result()

    with pytest.raises(BudgetExceeded, match=detail):
        with_budget(agent, BUDGET).invoke(cities)
    assert len(world.ran) == calls
