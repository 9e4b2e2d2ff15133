"""`remaining()` tells what is left of every limit, wherever it is asked."""

import copy
import pickle
from datetime import UTC, datetime, timedelta

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.types import Command

from langgraph_bounded import Budget, Quota, open_ledger, remaining, set_price, with_budget
from langgraph_bounded._budget.left import Remaining
from langgraph_bounded.middleware import BoundedMiddleware
from langgraph_bounded.testing import ScriptedModel, tool_call

from ..support.loops import ASK, QUESTION, as_agent, as_enforced, as_graph, as_wrapped, thread, tool_that_runs, weather

BUDGET = Budget(attempts=4, tokens=1000, cost=2, tool_calls=5)
every_form = pytest.mark.parametrize("form", [as_graph, as_enforced, as_agent, as_wrapped])


def fields(left):
    return left.attempts, left.tokens, round(left.cost, 6), left.tool_calls, round(left.fraction, 6)


def watching(seen, script=(ASK, ASK, "Dry.")):
    """A model that notes what is left before each of its calls, which cost $0.10."""
    set_price("dime", input=1000, output=1000)
    replies = iter(script)
    return ScriptedModel(lambda messages: seen.append(remaining()) or next(replies), model_name="dime")


@every_form
def test_each_field_counts_down(mode, form):
    mode.invoke(form(mode, watching(seen := []), BUDGET), QUESTION)
    assert list(map(fields, seen)) == [(4, 1000, 2, 5, 1), (3, 900, 1.9, 4, 0.75), (2, 800, 1.8, 3, 0.5)]
    seconds, tokens = seen[-1]
    assert (seconds, tokens) == (None, 800)


@every_form
@pytest.mark.parametrize(("deadline", "fraction"), [(1000, 0.6), (timedelta(seconds=1000), 0.6), ("instant", None)])
def test_the_fraction_counts_a_deadline_unless_it_is_an_instant(mode, form, deadline, fraction, advance):
    deadline, seen = datetime.now(UTC) + timedelta(seconds=1000) if deadline == "instant" else deadline, []
    model = ScriptedModel(lambda messages: advance(400) or seen.append(remaining()) or "Dry.")
    mode.invoke(form(mode, model, Budget(attempts=None, deadline=deadline)), QUESTION)
    assert seen[0].seconds == pytest.approx(600, rel=0.05)
    assert seen[0].fraction == (fraction and pytest.approx(fraction, rel=0.05))


def test_it_is_no_more_than_a_quota_had_left_when_it_was_last_asked(mode):
    set_price("a dime a call", input=1000, output=1000)
    with open_ledger("memory://") as ledger:
        quota = Quota("all", ledger=ledger, scope="global", tokens=1000, cost=5)
        for budget in (Budget(attempts=None, quotas=[quota]), Budget(attempts=None, cost=2, quotas=[quota])):
            model = watching(seen := [])
            model.model_name, before = "a dime a call", quota.status()
            mode.invoke(as_agent(mode, model, budget), QUESTION)
            assert [left.tokens for left in seen] == [before.tokens_left - 100 * n for n in range(len(seen))]
            assert seen[0].cost == (budget.cost or 5)
    assert repr(remaining()) == repr(Remaining(None, None))


class Asking(AgentMiddleware):
    def __init__(self):
        self.seen = {}

    def note(self, place):
        self.seen.setdefault(place, []).append(fields(remaining())[:2])

    def before_agent(self, state, runtime):
        self.note("before_agent")

    def before_model(self, state, runtime):
        self.note("before_model")

    def after_model(self, state, runtime):
        self.note("after_model")

    def after_agent(self, state, runtime):
        self.note("after_agent")

    def wrap_model_call(self, request, handler):
        self.note("wrap_model_call")
        return handler(request)

    def wrap_tool_call(self, request, handler):
        self.note("wrap_tool_call")
        return handler(request)

    async def awrap_model_call(self, request, handler):
        return await self.wrap_model_call(request, handler)

    async def awrap_tool_call(self, request, handler):
        return await self.wrap_tool_call(request, handler)


@pytest.mark.parametrize("budget", [BUDGET, lambda state: BUDGET], ids=["budget", "function"])
@pytest.mark.parametrize("place", ["outside", "inside"])
def test_it_answers_in_every_hook_of_every_turn(mode, place, budget):
    middleware = [asking := Asking(), BoundedMiddleware(budget)][:: 1 if place == "outside" else -1]
    model, config = watching([], [ASK, "Dry."] * 2), thread()
    agent = create_agent(model, [weather], middleware=middleware, checkpointer=InMemorySaver())
    for _ in range(2):
        asking.seen.clear()
        mode.invoke(agent, QUESTION, config)
        assert asking.seen == {
            "before_agent": [(4, 1000)],
            "before_model": [(4, 1000), (3, 900)],
            "wrap_model_call": [(4, 1000), (3, 900)],
            "after_model": [(3, 900), (2, 800)],
            "wrap_tool_call": [(3, 900)],
            "after_agent": [(2, 800)],
        }


def test_and_in_those_of_a_wrapped_agent(mode):
    agent = create_agent(watching([], [ASK, "Dry."]), [weather], middleware=[asking := Asking()])
    mode.invoke(with_budget(agent, BUDGET), QUESTION)
    assert asking.seen["before_model"] == asking.seen["wrap_model_call"] == [(4, 1000), (3, 900)]
    assert (asking.seen["before_agent"], asking.seen["after_agent"][0][1]) == ([(4, 1000)], 800)


def test_rounds_after_an_unfinished_reply_are_counted(mode):
    cut_off = ASK.model_copy(update={"response_metadata": {"finish_reason": "length"}})
    mode.invoke(as_agent(mode, watching(seen := [], [cut_off, cut_off, "Dry."]), BUDGET), QUESTION)
    assert [left.attempts for left in seen] == [4, 3, 2]


@pytest.mark.parametrize("form", [as_graph, as_enforced, as_agent])
def test_a_grant_fills_it_again(mode, form):
    model, config = watching(seen := [], [ASK] * 4 + ["Dry."]), thread()
    graph = form(mode, model, BUDGET, ask=True, checkpointer=InMemorySaver())
    mode.invoke(graph, QUESTION, config)
    mode.invoke(graph, Command(resume=True), config)
    assert fields(seen[-1])[:4] == (4, 1000, 2, 4)


@pytest.mark.parametrize("form", [as_agent, as_wrapped])
def test_a_sub_agent_sees_the_tighter_of_its_own_budget_and_its_callers(mode, form):
    own = Budget(attempts=3, tokens=5000, cost=0.5)
    research = tool_that_runs(as_agent(mode, watching(seen := []), own))
    mode.invoke(form(mode, watching([], [tool_call("research"), "Done."]), BUDGET, [research]), QUESTION)
    assert [fields(left)[:3] for left in seen] == [(3, 900, 0.5), (2, 800, 0.4), (1, 700, 0.3)]


@pytest.mark.parametrize("form", [as_agent, as_wrapped])
def test_a_plain_sub_agent_sees_what_its_caller_has_left(mode, form):
    research = tool_that_runs(create_agent(watching(seen := []), [weather]))
    mode.invoke(form(mode, watching([], [tool_call("research"), "Done."]), BUDGET, [research]), QUESTION)
    assert [left.tokens for left in seen] == [900, 800, 700]


@every_form
@pytest.mark.parametrize("config", [None, {"configurable": {"user_id": "u"}}], ids=["inherited", "own config"])
def test_it_answers_in_a_tool(mode, form, config):
    seen = []
    inner = tool("inner", description="Ask.")(lambda: seen.append(remaining()))
    outer = tool("weather", description="Ask.")(lambda city: inner.invoke({}, config))
    mode.invoke(form(mode, watching([], [ASK, "Dry."]), BUDGET, [outer]), QUESTION)
    assert fields(seen[0])[1:4] == (900, 1.9, 4)


def test_a_copy_keeps_every_field():
    left, serializer = Remaining(1.5, 2, 0.5, 3, 4, 0.25), JsonPlusSerializer(allowed_msgpack_modules=[Remaining])
    copies = [
        copy.deepcopy(left),
        pickle.loads(pickle.dumps(left)),
        serializer.loads_typed(serializer.dumps_typed(left)),
    ]
    assert set(map(repr, [*copies, left._replace(tokens=2)])) == {repr(left)}
