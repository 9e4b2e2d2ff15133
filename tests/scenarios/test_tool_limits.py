"""`ToolLimit` under every front end."""

import asyncio
import threading

import pytest
from langchain_core.messages import AIMessage
from langchain_core.tools import StructuredTool, ToolException

from langgraph_bounded import Budget, ToolLimit, UsageError
from langgraph_bounded.testing import tool_call

from ..support.loops import ASK, PAIR
from .table import Ends, Row, check, every, every_in_turn
from .test_stuck import delegating, failing


def batch(*cities):
    return AIMessage("", tool_calls=[tool_call("weather", city=city).tool_calls[0] for city in cities])


def hanging(world):
    """A sub-agent that is invoked in a thread uses its sync form."""

    def hang(city: str):
        world.ran.append("weather")
        threading.Event().wait(2)

    async def ahang(city: str):
        world.ran.append("weather")
        await asyncio.sleep(60)

    return [StructuredTool.from_function(hang, ahang, "weather", "Look it up.")]


def flaky(world):
    def look_up(city):
        if city == "Oslo":
            raise ToolException("Down.")
        return "Rain."

    return [world.tool(look_up, handle_tool_error=True)]


def two_tools(world):
    return [world.tool(str), world.tool(str, "news"), world.tool(str, "maps")]


def limited(name, limit, script, ends, by_tool, *, but=None, tools=None, config=None, **budget):
    limits = limit if isinstance(limit, dict) else {"weather": limit}
    but = {"stock_router": UsageError} | (but or {})
    more = {"tools": tools} if tools else {}
    by_tool = by_tool if isinstance(by_tool, dict) else {"weather": by_tool}
    return Row(
        name, Budget(tools=limits, **budget), script, ends, but=but, by_tool=by_tool, config=config or {}, **more
    )


DOWN, ROME, DELEGATE = failing(lambda city: "Down."), tool_call("weather", city="Rome"), tool_call("delegate")
ONE, TWO, BRIEF = ToolLimit(calls=1), ToolLimit(calls=2), ToolLimit(timeout=0.03)
ROWS = [
    Row("no limit", Budget(), [PAIR, ASK, "Done."], Ends(None, 3, 3), flaky, by_tool={"weather": (3, 2, 0)}),
    limited("calls", TWO, [*[ASK] * 4, "Done."], Ends(None, 5, 2), (2, 0, 2)),
    limited("parallel calls", ToolLimit(calls=3), [PAIR, batch(*"abcd"), "Done."], Ends(None, 3, 3), (3, 0, 3)),
    limited(
        "refused calls need no room", TWO, [batch(*"abcd"), PAIR, "Done."], Ends(None, 3, 2), (2, 0, 4), tool_calls=2
    ),
    Row(
        "refused rounds are attempts",
        Budget(attempts=4, tools={"weather": ONE}),
        [ASK],
        Ends("attempts", 4, 1),
        but={"stock_router": UsageError},
    ),
    limited(
        "refused rounds repeat",
        ONE,
        [ASK],
        Ends("no_progress", 4, 1),
        (1, 0, 2),
        but={"wrapped": Ends("no_progress", 3, 1)},
        repeats=2,
    ),
    limited(
        "each of the others",
        {"weather": TWO, "*": ONE},
        [*[ASK, tool_call("news"), tool_call("maps")] * 2, "Done."],
        Ends(None, 7, 4),
        {"weather": (2, 0, 0), "news": (1, 0, 1), "maps": (1, 0, 1)},
        tools=two_tools,
    ),
    limited("failures", ToolLimit(failures=2), [*[ASK] * 4, "Done."], Ends(None, 5, 2), (2, 2, 2), tools=DOWN),
    limited(
        "failures apart", ToolLimit(failures=2), [*[ASK, ROME] * 2, "Done."], Ends(None, 5, 4), (4, 2, 0), tools=flaky
    ),
    limited(
        "timeouts are failures",
        ToolLimit(timeout=0.03, failures=2),
        [*[ASK] * 3, "Done."],
        Ends(None, 4, 2),
        (2, 2, 1),
        tools=hanging,
    ),
    limited(
        "calls of sub-agents",
        ToolLimit(calls=3),
        [AIMessage("", tool_calls=DELEGATE.tool_calls * 2), DELEGATE, "Done."],
        Ends(None, 3, 6),
        {"delegate": (3, 0, 0), "weather": (3, 0, 3)},
        tools=delegating(lambda messages: PAIR if len(messages) == 1 else "Rain."),
    ),
    limited(
        "a timeout in a sub-agent",
        BRIEF,
        [DELEGATE, "Done."],
        Ends(None, 2, 2),
        {"delegate": (1, 0, 0), "weather": (1, 1, 0)},
        tools=delegating([ASK, "Rain."], hanging),
    ),
]


@every_in_turn(ROWS)
def test_scenario(row, front_end, mode, advance):
    check(row, front_end, mode, advance)


ONE_BY_ONE = limited(
    "failures within a batch",
    ToolLimit(failures=1),
    [batch(*"abc"), "Done."],
    Ends(None, 2, 1),
    (1, 1, 2),
    tools=DOWN,
    config={"max_concurrency": 1},
)


@every([ONE_BY_ONE])
@pytest.mark.parametrize("mode", ["sync"], indirect=True)
def test_calls_that_run_one_by_one(row, front_end, mode, advance):
    """An async `ToolNode` starts all of its calls at once, whatever `max_concurrency` says."""
    check(row, front_end, mode, advance)
