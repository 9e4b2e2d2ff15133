"""Each limit and each ending, under every front end."""

import itertools

from langchain.agents import create_agent
from langchain_core.messages import AIMessage

from langgraph_bounded import Budget, KeyConflict, idempotent, open_ledger, set_price, spend, watch_calls
from langgraph_bounded.testing import ScriptedModel, tool_call

from ..support.loops import ASK, PAIR, QUESTION
from .table import Ends, Row, check, every


def ending_on(word, reply):
    return reply.model_copy(update={"response_metadata": {"finish_reason": word}})


def slow(world):
    return [world.tool(lambda city: world.advance(100))]


def counting(world):
    numbers = itertools.count()
    return [world.tool(lambda city: next(numbers))]


def delegating(world):
    helper = create_agent(ScriptedModel([PAIR, "Rain."]), [world.tool(lambda city: "wet", "weather")])
    return [world.tool(lambda city: helper.invoke(QUESTION)["messages"][-1].text, "delegate")]


def refunding(error=None):
    def tools(world):
        @idempotent(
            "refund", ledger=open_ledger("memory://"), key=lambda city: "A-17", compare=["city"], scope="global"
        )
        def pay(city):
            if error:
                raise error
            return "Paid."

        return [world.tool(pay)]

    return tools


set_price("dollar", input=10_000, output=10_000)
DOLLAR = ASK.model_copy(update={"response_metadata": {"model_name": "dollar"}})
CUT_OFF, ROME = ending_on("length", ASK), tool_call("weather", city="Rome")

ROWS = [
    Row("within the budget", Budget(attempts=3, tool_calls=2), [ASK, ASK, "Rain."], Ends(None, 3, 2)),
    # `with_budget` runs the last round whole. The others hold back calls whose results no model would read.
    Row("attempts", Budget(attempts=3), [ASK], Ends("attempts", 3, 2), but={"wrapped": Ends("attempts", 3, 3)}),
    Row("tokens", Budget(tokens=250), [ASK], Ends("tokens", 2, 1), but={"wrapped": Ends("tokens", 2, 2)}),
    Row("cost", Budget(cost=2.5), [DOLLAR], Ends("cost", 2, 1), but={"wrapped": Ends("cost", 2, 2)}),
    Row("tool calls", Budget(tool_calls=5), [PAIR], Ends("tool_calls", 3, 4)),
    Row("no tool calls", Budget(tool_calls=0), [ASK], Ends("tool_calls", 1, 0)),
    Row("repeats", Budget(repeats=3), [ASK], Ends("no_progress", 4, 3), but={"wrapped": Ends("no_progress", 3, 3)}),
    Row("new results", Budget(repeats=2), [*[ASK] * 6, "Rain."], Ends(None, 7, 6), counting),
    Row(
        "a poll",
        Budget(repeats=2),
        [*[ASK] * 6, "Rain."],
        Ends(None, 7, 6),
        options={"progress": watch_calls(ignore_tools=["weather"])},
    ),
    # A router sees the deadline only after the model's call.
    Row(
        "deadline",
        Budget(deadline=150),
        [ASK],
        Ends("deadline", 2, 2),
        slow,
        but=dict.fromkeys(("router", "stock_router"), Ends("deadline", 3, 2)),
    ),
    Row(
        "a queued tool after the deadline",
        Budget(deadline=50),
        [PAIR],
        Ends("deadline", 1, 1),
        slow,
        but=dict.fromkeys(("router", "stock_router"), Ends("deadline", 2, 1)),
        config={"max_concurrency": 1},
    ),
    Row(
        "spend in a tool",
        Budget(tokens=1000),
        [ASK],
        Ends("tokens", 1, 1),
        lambda world: [world.tool(lambda city: spend(tokens=5000))],
        but=dict.fromkeys(("router", "stock_router"), Ends("tokens", 2, 1)),
    ),
    Row("a sub-agent's tools", Budget(tool_calls=3), [tool_call("delegate"), "Rain."], Ends(None, 2, 3), delegating),
    # LangGraph's own ToolNode knows nothing of unfinished replies, or of guarded writes.
    Row("a cut-off call", Budget(), [CUT_OFF, "Rain."], Ends(None, 2, 0), but={"stock_router": Ends(None, 2, 1)}),
    Row(
        "cut-off calls",
        Budget(tool_calls=2, attempts=5),
        [CUT_OFF],
        Ends("attempts", 5, 0),
        but={"stock_router": Ends("tool_calls", 4, 2)},
    ),
    Row("a used key", Budget(), [ASK, ROME, "No."], Ends(None, 3, 2), refunding(), but={"stock_router": KeyConflict}),
    Row(
        "an unknown write",
        Budget(),
        [ASK],
        Ends("write_unknown", 2, 1),
        refunding(TimeoutError()),
        but={"stock_router": TimeoutError, "wrapped": Ends("write_unknown", 1, 1)},
        detail="refund",
    ),
    Row("filtered", Budget(), [ending_on("content_filter", AIMessage("No."))], Ends("no_answer", 1, 0)),
    Row("half a sentence", Budget(), [ASK, ending_on("length", AIMessage("It will"))], Ends("length", 2, 1)),
]


@every(ROWS)
def test_scenario(row, front_end, mode, advance):
    check(row, front_end, mode, advance)
