"""Other people's agents, unedited, under each limit."""

import asyncio
import warnings

import pytest
from deepagents import create_deep_agent
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, ModelRetryMiddleware
from langchain.agents.structured_output import ToolStrategy
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command
from langgraph_supervisor import create_supervisor
from langgraph_swarm import create_handoff_tool, create_swarm
from pydantic import BaseModel

from langgraph_bounded import Budget, check_graph, report, set_price, with_budget
from langgraph_bounded.middleware import BoundedMiddleware
from langgraph_bounded.testing import ScriptedModel, tool_call

from ..support.loops import ASK, PAIR, QUESTION, figures, is_valid, runaway, thread, verdict, weather
from ..support.pairs import in_pairs
from .support import assert_closed, calling, notices, plain_tool_loop, react_agent

LIMIT = "limit_reached"


class Models:
    """Each is stuck until the user says "Enough", and each call takes a second."""

    def __init__(self, advance):
        self.all, self._advance, self.are_stuck = [], advance, True

    def stuck_on(self, reply):
        def script(messages):
            self._advance(1)
            return reply if self.are_stuck else "Fine."

        self.all.append(ScriptedModel(script, model_name="priced"))
        return self.all[-1]

    @property
    def served(self):
        return sum(model.tokens_served for model in self.all)


def agent(mode, models, saver):
    return create_agent(models.stuck_on(ASK), [weather], checkpointer=saver)


def react(mode, models, saver):
    return react_agent(models.stuck_on(ASK), [weather], checkpointer=saver)


def by_hand(mode, models, saver):
    return plain_tool_loop(mode, models.stuck_on(ASK), checkpointer=saver)


def swarm(mode, models, saver, middleware=()):
    def member(name, other):
        tools = [create_handoff_tool(agent_name=other)]
        return create_agent(models.stuck_on(tool_call(f"transfer_to_{other}")), tools, name=name, middleware=middleware)

    return create_swarm([member("a", "b"), member("b", "a")], default_active_agent="a").compile(saver)


def supervisor(mode, models, saver, worker_says=ASK):
    worker = create_agent(models.stuck_on(worker_says), [weather], name="worker")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "create_react_agent has been moved")
        return create_supervisor([worker], model=models.stuck_on(tool_call("transfer_to_worker"))).compile(saver)


def restless_supervisor(mode, models, saver):
    return supervisor(mode, models, saver, "Nothing found.")


def deep(mode, models, saver):
    delegate = tool_call("task", description="Look it up.", subagent_type="looker")
    helper = {"name": "looker", "description": "Looks.", "system_prompt": "Look.", "tools": [weather]}
    model = models.stuck_on(AIMessage("", tool_calls=[dict(delegate.tool_calls[0]) for _ in range(2)]))
    return create_deep_agent(model, subagents=[helper | {"model": models.stuck_on(ASK)}], checkpointer=saver)


def own_thread(mode, models, saver):
    helper = create_agent(models.stuck_on(PAIR), [weather], checkpointer=InMemorySaver())
    tools = [calling(lambda: helper, config=thread)]
    return create_agent(models.stuck_on(tool_call("research", topic="x")), tools, checkpointer=saver)


LIMITS = {
    "attempts": Budget(attempts=4),
    "tokens": Budget(tokens=1250),
    "cost": Budget(cost=0.00125),
    "tool_calls": Budget(tool_calls=5),
    "deadline": Budget(deadline=100.5, attempts=None),
    "no_progress": Budget(repeats=3),
}


@in_pairs
@pytest.mark.parametrize("reason", LIMITS)
@pytest.mark.parametrize("build", [agent, react, by_hand, swarm, supervisor, restless_supervisor, deep, own_thread])
def test_each_limit_stops_it(mode, build, reason, advance):
    set_price("priced", input=1, output=1)
    models, config = Models(lambda seconds: advance(20 * seconds)), thread()
    bare = build(mode, models, InMemorySaver())
    graph = with_budget(bare, LIMITS[reason])
    result = mode.invoke(graph, QUESTION, config)
    found = report(result)
    assert (found.outcome, found.reason, found.tokens) == (LIMIT, reason, models.served)
    assert found.tokens <= {"tokens": 1300, "cost": 1300, "deadline": 700}.get(reason, 1100)
    assert found.tool_calls <= (LIMITS[reason].tool_calls or 99)
    assert_closed(result["messages"], reason)
    for opened in (graph, bare):
        assert (opened.get_state(config).next, opened.get_state(config).values["messages"]) == ((), result["messages"])
    assert report(graph.get_state(config)) == found

    models.are_stuck = False
    second = mode.invoke(graph, QUESTION, config)
    assert (figures(second), is_valid(second["messages"])) == (("completed", None, 0, 100, 0), True)
    assert [problem for problem in check_graph(graph) if problem.code == "unbounded-loop"] == []


@in_pairs
@pytest.mark.parametrize("build", [agent, react, by_hand])
@pytest.mark.parametrize(
    ("budget", "expected"),
    [
        (Budget(attempts=3), ("attempts", 3, 300, 3)),
        (Budget(tokens=250), ("tokens", 2, 200, 2)),
        (Budget(tool_calls=2), ("tool_calls", 3, 300, 2)),
        (Budget(repeats=3), ("no_progress", 3, 300, 3)),
        (Budget(tokens=0), ("tokens", 0, 0, 0)),
    ],
)
def test_the_last_round_is_whole(mode, build, budget, expected, advance):
    result = mode.invoke(with_budget(build(mode, Models(advance), None), budget), QUESTION)
    assert figures(result) == (LIMIT, *expected)
    assert [message.text for message in result["messages"]].count("unavailable") == expected[3]


@in_pairs
@pytest.mark.parametrize("build", [agent, react, by_hand, supervisor, swarm])
@pytest.mark.parametrize("limit", [5, 6, 7])
def test_it_ends_under_the_recursion_limit(mode, build, limit, advance):
    result = mode.invoke(
        with_budget(build(mode, Models(advance), None), Budget()), QUESTION, {"recursion_limit": limit}
    )
    assert verdict(result) == (LIMIT, "steps")
    assert_closed(result["messages"], "steps")
    assert "Sorry" not in str(result["messages"])


def test_success_on_the_last_attempt_is_success(mode):
    graph = with_budget(create_agent(ScriptedModel([ASK, ASK, "Rain."]), [weather]), Budget(attempts=3, tokens=300))
    assert figures(mode.invoke(graph, QUESTION)) == ("completed", None, 3, 300, 2)


@pytest.mark.parametrize("build", [agent, swarm, supervisor, deep])
def test_the_notice_is_streamed_once_and_last(mode, build, advance):
    graph = with_budget(build(mode, Models(advance), None), Budget(attempts=2), message="Out of budget.")
    streamed = [message for message, _ in mode.stream(graph, QUESTION, stream_mode="messages")]
    assert (notices(streamed), streamed[-1].text) == (streamed[-1:], "Out of budget.")


def test_it_streams_events():
    async def last_output():
        graph = with_budget(create_agent(runaway(), [weather]), Budget(attempts=2, deadline=60))
        return [event async for event in graph.astream_events(QUESTION)][-1]["data"]["output"]

    assert figures(asyncio.run(last_output())) == (LIMIT, "attempts", 2, 200, 2)


class City(BaseModel):
    name: str


def test_no_earlier_structured_response_shows(mode):
    model, config = ScriptedModel([tool_call("City", name="Oslo"), ASK]), thread()
    bare = create_agent(model, [weather], response_format=ToolStrategy(City), checkpointer=InMemorySaver())
    budget = lambda state: Budget(tokens=0 if state["messages"][3:] else None)  # noqa: E731
    first, second = (mode.invoke(with_budget(bare, budget), QUESTION, config) for _ in range(2))
    assert (first["structured_response"], second["structured_response"]) == (City(name="Oslo"), None)
    assert verdict(second) == (LIMIT, "tokens")


def test_approvals_do_not_refill_it(mode):
    model, config, given = runaway(), thread(), QUESTION
    bare = create_agent(
        model, [weather], middleware=[HumanInTheLoopMiddleware({"weather": True})], checkpointer=InMemorySaver()
    )
    while "__interrupt__" in (result := mode.invoke(with_budget(bare, Budget(attempts=3)), given, config)):
        given = Command(resume={"decisions": [{"type": "approve"}]})
    assert (figures(result), model.calls) == ((LIMIT, "attempts", 3, 300, 3), 3)


def test_a_retry_middleware_does_not_turn_the_refusal_into_a_reply(mode):
    graph = with_budget(create_agent(runaway(), [weather], middleware=[ModelRetryMiddleware()]), Budget(tokens=0))
    assert [message.type for message in mode.invoke(graph, QUESTION)["messages"]] == ["human", "ai"]


@pytest.mark.parametrize(("outer", "inner", "expected"), [(2, 5, (2, 200, 2)), (5, 2, (2, 200, 1))])
def test_the_tighter_of_two_budgets_wins(mode, outer, inner, expected):
    bare = create_agent(runaway(), [weather], middleware=[BoundedMiddleware(Budget(attempts=inner))])
    result = mode.invoke(with_budget(bare, Budget(attempts=outer)), QUESTION)
    assert figures(result) == (LIMIT, "attempts", *expected)
    assert_closed(result["messages"], "attempts")


@pytest.mark.parametrize("limits", [(2, 5), (5, 2)])
def test_it_can_be_wrapped_twice(mode, limits):
    graph = create_agent(runaway(), [weather])
    for attempts in limits:
        graph = with_budget(graph, Budget(attempts=attempts))
    assert figures(mode.invoke(graph, QUESTION)) == (LIMIT, "attempts", 2, 200, 2)


@pytest.mark.parametrize("parent_middleware", [[], [BoundedMiddleware(Budget())]])
@pytest.mark.parametrize("how", ["plain", "middleware", "with_budget"])
def test_a_sub_agent_is_counted_once_and_its_own_stop_is_a_result(mode, how, parent_middleware):
    inner = ScriptedModel([ASK, "Found."] if how == "plain" else [ASK])
    helper = create_agent(inner, [weather], middleware=[BoundedMiddleware(Budget(attempts=2))] * (how == "middleware"))
    helper = with_budget(helper, Budget(attempts=2)) if how == "with_budget" else helper
    outer = ScriptedModel([tool_call("research", topic="x"), "Done."])
    bare = create_agent(outer, [calling(lambda: helper)], middleware=parent_middleware)
    found = report(mode.invoke(with_budget(bare, Budget()), QUESTION))
    assert (found.outcome, found.tokens, found.tool_calls) == ("completed", 400, 3 if how == "with_budget" else 2)


def test_a_swarm_of_bounded_agents_needs_no_mixin(mode, advance):
    bare = swarm(mode, Models(advance), None, [BoundedMiddleware(Budget(attempts=20))])
    result = mode.invoke(with_budget(bare, Budget(attempts=3)), QUESTION)
    assert (verdict(result), report(result).tokens) == ((LIMIT, "attempts"), 600)
    assert_closed(result["messages"], "attempts")


@pytest.mark.parametrize("calls_the_wrapped", [False, True])
@pytest.mark.parametrize("width", [1, 2])
def test_an_agent_that_calls_itself(mode, calls_the_wrapped, width):
    call = tool_call("research", topic="x").tool_calls[0]
    model = ScriptedModel([AIMessage("", tool_calls=[dict(call) for _ in range(width)])])
    bare = create_agent(model, [calling(lambda: graph if calls_the_wrapped else bare)])
    graph = with_budget(bare, Budget(attempts=5))
    result = mode.invoke(graph, QUESTION)
    assert (verdict(result), report(result).tokens) == ((LIMIT, "attempts"), model.tokens_served)
    assert (model.calls <= 1 + 5 * width, report(result).detail) == (True, "research")
    assert_closed(result["messages"], "attempts")


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_hung_tool_is_cancelled_and_the_work_is_kept(is_nested, advance):
    @tool
    async def hang() -> str:
        """Hangs."""
        await asyncio.Event().wait()

    model = ScriptedModel(lambda messages: ASK if len(messages) < 2 else advance(59.7) or tool_call("hang"))
    bare = create_agent(model, [weather, hang], name="a")
    bare = create_swarm([bare], default_active_agent="a").compile() if is_nested else bare
    result = asyncio.run(with_budget(bare, Budget(deadline=60)).ainvoke(QUESTION))
    assert_closed(result["messages"], "deadline")
    assert result["messages"][2].text == "unavailable"
    assert result["messages"][4].status == "error"
