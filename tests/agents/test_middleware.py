"""`BoundedMiddleware` and `TransientRetryMiddleware` among the other parts of `create_agent`."""

import asyncio
import subprocess
import sys

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import (
    AgentMiddleware,
    HumanInTheLoopMiddleware,
    LLMToolEmulator,
    ModelCallLimitMiddleware,
    ModelFallbackMiddleware,
    ModelRetryMiddleware,
    SummarizationMiddleware,
    ToolCallLimitMiddleware,
    ToolRetryMiddleware,
    after_agent,
    after_model,
)
from langchain.agents.structured_output import ToolStrategy
from langchain_core.messages import AIMessage, SystemMessage
from langchain_core.tools import StructuredTool, tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command
from pydantic import BaseModel

from langgraph_bounded import (
    Budget,
    BudgetExceeded,
    UsageError,
    bounded,
    idempotent,
    open_ledger,
    report,
    tool_node,
)
from langgraph_bounded.middleware import BoundedMiddleware, TransientRetryMiddleware
from langgraph_bounded.testing import ScriptedModel, tool_call

from ..support.loops import QUESTION, State, figures, is_valid, runaway, thread, tool_loop, verdict, weather

ASK = tool_call("weather", city="Oslo")
THRICE, LIMIT = Budget(attempts=3), "limit_reached"
STOPPED = (LIMIT, "attempts", 3, 300, 2)


@pytest.fixture(params=["ours first", "ours last"])
def agent(request):
    def build(model, budget, *others, tools=(weather,), ask=False, **options):
        middleware = [BoundedMiddleware(budget, ask=ask), *others]
        ordered = middleware if request.param == "ours first" else middleware[::-1]
        return create_agent(model, tools, middleware=ordered, checkpointer=InMemorySaver(), **options)

    return build


@pytest.mark.parametrize("options", [{}, {"ask": True, "wrap_up": True}])
def test_it_adds_no_step_and_no_checkpoint(mode, options):
    def checkpoints(*middleware):
        model, config = ScriptedModel([ASK] * 5 + ["Rain."]), thread()
        graph = create_agent(model, [weather], middleware=middleware, checkpointer=InMemorySaver())
        mode.invoke(graph, QUESTION, config)
        return [snapshot.next for snapshot in graph.get_state_history(config)]

    assert checkpoints(BoundedMiddleware(Budget(), **options)) == checkpoints()


def test_streaming(mode, agent):
    chunks = mode.stream(agent(runaway(), THRICE), QUESTION, thread(), stream_mode=["updates", "messages", "values"])
    updates = [update for kind, chunk in chunks if kind == "updates" for update in chunk.values()]
    assert [type(update) for update in updates] == [dict] * 5
    assert "bounded" in [chunk for kind, chunk in chunks if kind == "messages"][-1][0].response_metadata
    assert figures(chunks[-1][1]) == STOPPED


APPROVE = Command(resume={"decisions": [{"type": "approve"}]})


def test_human_approval(mode, agent):
    model, config, approvals = runaway(), thread(), 0
    graph = agent(model, THRICE, HumanInTheLoopMiddleware({"weather": True}))
    result = mode.invoke(graph, QUESTION, config)
    while "__interrupt__" in result:
        result, approvals = mode.invoke(graph, APPROVE, config), approvals + 1
    assert (figures(result), model.calls, approvals) == (STOPPED, 3, 2)


def test_continue_does_not_skip_an_approval(mode, agent):
    graph, config = (
        agent(runaway(), Budget(attempts=1), HumanInTheLoopMiddleware({"weather": True}), ask=True),
        thread(),
    )
    questions = [
        mode.invoke(graph, given, config)["__interrupt__"][0].value
        for given in (QUESTION, Command(resume=True), APPROVE)
    ]
    assert ["action_requests" in question for question in questions] == [False, True, False]
    assert questions[2]["attempts"] == 2


def test_summaries_are_counted_and_do_not_hide_a_stuck_loop(mode, agent):
    model, writer = runaway(), ScriptedModel(["A summary."])
    summarize = SummarizationMiddleware(writer, trigger=("messages", 4), keep=("messages", 2))
    result = mode.invoke(agent(model, Budget(repeats=5), summarize), QUESTION, thread())
    assert figures(result)[:4] == (LIMIT, "no_progress", 6, model.tokens_served + writer.tokens_served)
    assert writer.calls > 1


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        (ModelCallLimitMiddleware(run_limit=9), STOPPED),
        (ModelCallLimitMiddleware(run_limit=2), ("limit_reached", "attempts", 2, 200, 2)),
        (ToolCallLimitMiddleware(run_limit=1), (*STOPPED[:-1], 1)),
    ],
)
def test_stock_limits(mode, agent, other, expected):
    result = mode.invoke(agent(runaway(), THRICE, other), QUESTION, thread())
    assert (figures(result), is_valid(result["messages"])) == (expected, True)


@pytest.mark.parametrize("limit", range(7, 19))
def test_the_steps_of_other_hooks_are_kept_free(mode, agent, limit):
    hooks = [ModelCallLimitMiddleware(run_limit=99), ToolCallLimitMiddleware(run_limit=99)]
    graph = agent(runaway(), Budget(), *hooks, after_agent(lambda state, runtime: None))
    assert figures(mode.invoke(graph, QUESTION, thread(recursion_limit=limit)))[1:3] == (
        "steps",
        (limit - 1) // 5,
    )


@pytest.mark.parametrize(
    "other",
    [
        lambda: ModelRetryMiddleware(initial_delay=0),
        lambda: ModelFallbackMiddleware(runaway()),
        lambda: TransientRetryMiddleware(initial_interval=0),
    ],
)
def test_model_retries_and_fallbacks(mode, agent, other):
    model = ScriptedModel([ASK, ConnectionError(), ASK])
    assert figures(mode.invoke(agent(model, THRICE, other()), QUESTION, thread())) == STOPPED


def test_a_refusal_that_a_retry_turns_into_a_reply_is_still_a_stop(mode, agent, advance):
    model = ScriptedModel(lambda messages: advance(100) or ConnectionError())
    result = mode.invoke(agent(model, Budget(deadline=60), ModelRetryMiddleware(initial_delay=0)), QUESTION, thread())
    assert (verdict(result), model.calls) == ((LIMIT, "deadline"), 1)
    assert [message.type for message in result["messages"]] == ["human", "ai"]


def test_transient_retries_stop_at_a_lasting_error_and_before_the_deadline(mode, agent):
    for error, retry in (
        (KeyError(), {"initial_interval": 0}),
        (TimeoutError(), {"initial_interval": 99, "jitter": False}),
    ):
        model = ScriptedModel([error])
        with pytest.raises(type(error)):
            mode.invoke(agent(model, Budget(deadline=60), TransientRetryMiddleware(**retry)), QUESTION, thread())
        assert model.calls == 1


def test_a_flaky_tool_is_retried(mode, agent):
    errors = [ConnectionError(), TimeoutError()]

    @tool
    def weather(city: str) -> str:
        """Fails twice."""
        if errors:
            raise errors.pop()
        return "rain"

    retry = TransientRetryMiddleware(tools=["weather"], initial_interval=0)
    graph = agent(ScriptedModel([ASK, "Rain."]), THRICE, retry, tools=[weather])
    result = mode.invoke(graph, QUESTION, thread())
    assert (result["messages"][2].text, figures(result)) == ("rain", ("completed", None, 2, 200, 1))


@pytest.mark.parametrize("retry", [TransientRetryMiddleware(initial_interval=0), ToolRetryMiddleware(initial_delay=0)])
def test_a_refund_whose_reply_is_lost_is_paid_once(mode, agent, retry):
    paid = []

    @tool
    @idempotent("refund", ledger=open_ledger("memory://"), key="order", scope="global")
    def refund(order: str) -> str:
        """Refund an order."""
        paid.append(order)
        raise TimeoutError

    graph, config = (
        agent(ScriptedModel([tool_call("refund", order="7")]), Budget(), retry, tools=[refund]),
        thread(),
    )
    for _ in range(2):
        assert verdict(mode.invoke(graph, QUESTION, config)) == ("failed", "write_unknown")
    assert paid == ["7"]


class City(BaseModel):
    name: str


@pytest.mark.parametrize("tools", [[], [weather]])
@pytest.mark.parametrize("others", [[], [ToolCallLimitMiddleware(run_limit=99)]])
def test_structured_output_that_keeps_failing_never_returns_an_earlier_one(mode, agent, tools, others):
    model, config = ScriptedModel([tool_call("City", name="Oslo"), tool_call("City")]), thread()
    graph = agent(model, THRICE, *others, tools=tools, response_format=ToolStrategy(City))
    first, second = (mode.invoke(graph, QUESTION, config) for _ in range(2))
    assert (first["structured_response"], figures(first)) == (
        City(name="Oslo"),
        ("completed", None, 1, 100, 0),
    )
    assert (second.get("structured_response"), figures(second)) == (None, (LIMIT, "attempts", 3, 300, 0))
    assert is_valid(second["messages"])


def test_nor_does_a_turn_that_is_stopped_before_the_model(mode, agent):
    model, config = ScriptedModel([tool_call("City", name="Oslo")]), thread()
    graph = agent(
        model,
        lambda state: Budget(tokens=0 if state["messages"][1:] else None),
        response_format=ToolStrategy(City),
    )
    _, second = (mode.invoke(graph, QUESTION, config) for _ in range(2))
    assert (second.get("structured_response"), figures(second)) == (None, (LIMIT, "tokens", 0, 0, 0))


@pytest.mark.parametrize(
    ("budget", "expected"),
    [
        (Budget(attempts=1, tokens=100), ("completed", None, 1, 100, 1)),
        (Budget(tool_calls=0), (LIMIT, "tool_calls", 1, 100, 0)),
    ],
)
def test_a_return_direct_tool_is_an_exit(mode, agent, budget, expected):
    direct = weather.model_copy(update={"return_direct": True})
    assert figures(mode.invoke(agent(runaway(), budget, tools=[direct]), QUESTION, thread())) == expected


@pytest.mark.parametrize("persists", [False, True])
def test_middleware_that_sends_an_answer_back(mode, agent, persists):
    @after_model(can_jump_to=["model"])
    def again(state, runtime):
        if persists or "bounded" not in state["messages"][-1].response_metadata:
            return {"jump_to": "model"}
        return None

    model = ScriptedModel(["A draft."])
    graph = agent(model, THRICE, again, ModelRetryMiddleware(initial_delay=0))
    if persists:
        with pytest.raises(BudgetExceeded):
            mode.invoke(graph, QUESTION, thread())
    else:
        assert figures(mode.invoke(graph, QUESTION, thread())) == (LIMIT, "attempts", 3, 300, 0)
    assert model.calls == 3


def delegating(helper):
    async def arun(topic: str):
        return (await helper.ainvoke(QUESTION))["messages"][-1].text

    def run(topic: str):
        return helper.invoke(QUESTION)["messages"][-1].text

    return StructuredTool.from_function(run, arun, "research", "Ask a sub-agent.")


RESEARCH = tool_call("research", topic="x")


@pytest.mark.parametrize(
    "own",
    [[], [BoundedMiddleware(Budget())], [BoundedMiddleware(Budget()), ModelRetryMiddleware(initial_delay=0)]],
)
def test_a_runaway_sub_agent_is_ended_by_its_parents_budget(mode, agent, own):
    inner, outer = runaway(), ScriptedModel([RESEARCH])
    tools = [delegating(create_agent(inner, [weather], middleware=own))]
    result = mode.invoke(agent(outer, Budget(tokens=600), tools=tools), QUESTION, thread())
    assert (figures(result)[:4], outer.calls, inner.calls) == ((LIMIT, "tokens", 1, 600), 1, 5)
    assert is_valid(result["messages"])


def test_so_it_is_in_a_graph_whose_tool_node_is_bounded(mode):
    inner, budget = runaway(), Budget(tokens=600)
    guard = bounded(budget, when_spent="skip")
    builder = tool_loop(mode, ScriptedModel([RESEARCH]), budget, meter=guard)
    del builder.nodes["tools"]
    builder.add_node("tools", guard(tool_node([delegating(create_agent(inner, [weather]))])))
    result = mode.invoke(builder.add_edge(START, "llm").compile(), QUESTION)
    assert (verdict(result), report(result).tokens, is_valid(result["messages"])) == (
        (LIMIT, "tokens"),
        600,
        True,
    )


@pytest.mark.parametrize(
    ("own", "calls", "outcome"),
    [(None, 3, LIMIT), (Budget(), 3, LIMIT), (Budget(attempts=2), 2, "completed")],
)
def test_a_sub_agent_gets_at_most_its_parents_attempts(mode, agent, own, calls, outcome):
    inner = runaway()
    tools = [delegating(create_agent(inner, [weather], middleware=[BoundedMiddleware(own)] if own else []))]
    outer = ScriptedModel([RESEARCH, "Done."])
    found = report(mode.invoke(agent(outer, THRICE, tools=tools), QUESTION, thread()))
    assert (inner.calls, found.outcome, found.tokens) == (
        calls,
        outcome,
        inner.tokens_served + outer.tokens_served,
    )


def test_continue_after_a_sub_agent_used_it_all(mode, agent):
    outer = ScriptedModel([RESEARCH, ASK, "Done."])
    tools = [weather, delegating(create_agent(runaway(), [weather]))]
    graph, config = agent(outer, Budget(attempts=2), tools=tools, ask=True), thread()
    assert figures(mode.invoke(graph, QUESTION, config)) == (LIMIT, "attempts", 1, 300, 3)
    assert figures(mode.invoke(graph, Command(resume=True), config)) == ("completed", None, 3, 500, 4)


def test_two_questions_in_one_step(mode, agent):
    budgets = iter([Budget(tokens=0)])
    model, config = runaway(), thread()
    graph = agent(model, lambda state: next(budgets, Budget(attempts=1)), ask=True)
    results = [mode.invoke(graph, given, config) for given in (QUESTION, Command(resume=True), Command(resume=False))]
    assert [figures(result)[1:4] for result in results] == [
        ("tokens", 0, 0),
        ("attempts", 1, 100),
        ("attempts", 1, 100),
    ]
    assert (model.calls, is_valid(results[-1]["messages"])) == (1, True)


def test_a_sub_agents_approvals_lose_no_tokens(mode, agent):
    inner, outer, config = ScriptedModel([ASK, ASK, "Found."]), ScriptedModel([RESEARCH, "Done."]), thread()
    tools = [delegating(create_agent(inner, [weather], middleware=[HumanInTheLoopMiddleware({"weather": True})]))]
    graph = agent(outer, Budget(), tools=tools)
    results = [mode.invoke(graph, given, config) for given in (QUESTION, APPROVE, APPROVE)]
    assert figures(results[-1]) == ("completed", None, 2, inner.tokens_served + outer.tokens_served, 3)


def test_a_hung_async_tool_is_cancelled_at_the_deadline(agent, advance):
    @tool
    async def weather(city: str) -> str:
        """Hangs."""
        await asyncio.Event().wait()

    model = ScriptedModel(lambda messages: advance(59.5) or ASK)
    result = asyncio.run(agent(model, Budget(deadline=60), tools=[weather]).ainvoke(QUESTION, thread()))
    assert (verdict(result), model.calls, is_valid(result["messages"])) == ((LIMIT, "deadline"), 1, True)


def test_an_agent_as_a_node_shares_the_run(mode):
    helper = create_agent(runaway(), [weather], middleware=[BoundedMiddleware(Budget(tokens=300))])
    builder = StateGraph(State).add_sequence([("first", helper), ("second", helper)]).add_edge(START, "first")
    assert figures(mode.invoke(builder.compile(), QUESTION)) == (LIMIT, "tokens", 3, 300, 2)


def test_a_reply_of_only_unparsed_calls_is_answered_next_turn(mode, agent):
    broken = AIMessage("", invalid_tool_calls=[{"name": "weather", "args": "{", "id": "bad", "error": None}])
    graph, config = agent(ScriptedModel([broken, "Fine."]), THRICE), thread()
    mode.invoke(graph, QUESTION, config)
    assert is_valid(mode.invoke(graph, QUESTION, config)["messages"])


def test_a_missing_extra_is_named():
    code = "import sys; sys.modules['langchain'] = None; import langgraph_bounded.middleware"
    assert (
        "langgraph-bounded[agents]"
        in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    )


@pytest.mark.parametrize(
    ("budget", "ask", "fix"), [(THRICE, True, "checkpointer"), (Budget(cost=1), False, "set_price")]
)
def test_a_retry_around_it_does_not_swallow_a_wiring_mistake(mode, budget, ask, fix):
    middleware = [ModelRetryMiddleware(initial_delay=0), BoundedMiddleware(budget, ask=ask)]
    with pytest.raises(UsageError, match=fix):
        mode.invoke(create_agent(runaway(), [weather], middleware=middleware), QUESTION)


def test_the_model_calls_of_wrappers_are_counted(mode, agent):
    model, emulating = runaway(), ScriptedModel(["Rain."])
    result = mode.invoke(agent(model, Budget(tokens=650), LLMToolEmulator(model=emulating)), QUESTION, thread())
    assert report(result).tokens == model.tokens_served + emulating.tokens_served in (500, 600)


def test_a_sub_agents_tool_calls_are_held_to_the_budget(mode, agent):
    ran = []
    counted = tool("weather", description="Counts.")(lambda city: ran.append(city))
    tools = [delegating(create_agent(runaway(), [counted]))]
    found = report(mode.invoke(agent(ScriptedModel([RESEARCH]), Budget(tool_calls=5), tools=tools), QUESTION, thread()))
    assert (found.reason, found.tool_calls, len(ran)) == ("tool_calls", 5, 4)


def test_a_sub_agents_approvals_do_not_refill_its_attempts(mode, agent):
    inner, config = runaway(), thread()
    tools = [delegating(create_agent(inner, [weather], middleware=[HumanInTheLoopMiddleware({"weather": True})]))]
    graph = agent(ScriptedModel([RESEARCH]), THRICE, tools=tools)
    results = [mode.invoke(graph, given, config) for given in (QUESTION, APPROVE, APPROVE, APPROVE)]
    assert (verdict(results[-1]), inner.calls) == ((LIMIT, "attempts"), 3)


@pytest.mark.parametrize(("replies", "expected"), [([], (LIMIT, "attempts", 5)), (["Done."], ("completed", None, 3))])
def test_agents_that_hand_over_to_each_other(mode, replies, expected):
    def handing_to(other, script):
        @tool
        def hand_over() -> Command:
            """Hand over."""
            return Command(graph=Command.PARENT, goto=other)

        return create_agent(ScriptedModel(script), [hand_over], middleware=[BoundedMiddleware(THRICE)])

    builder = StateGraph(State).add_node("a", handing_to("b", [tool_call("hand_over"), *replies]))
    builder.add_node("b", handing_to("a", [tool_call("hand_over")])).add_edge(START, "a")
    assert figures(mode.invoke(builder.compile(), QUESTION, {"recursion_limit": 40}))[:3] == expected


class Redact(AgentMiddleware):
    def wrap_model_call(self, request, handler):
        messages = [m.model_copy(update={"content": m.text.replace("Oslo", "[city]")}) for m in request.messages]
        return handler(request.override(messages=messages, system_message=SystemMessage("Be brief.")))

    awrap_model_call = wrap_model_call


@pytest.mark.parametrize("order", [1, -1])
def test_a_wrap_up_passes_through_other_middleware(mode, order):
    prompts = []
    model = ScriptedModel(lambda messages: prompts.append(messages) or [ASK, "Rain?"][len(prompts) - 1])
    middleware = [BoundedMiddleware(Budget(attempts=1), wrap_up=True), Redact()][::order]
    result = mode.invoke(create_agent(model, [weather], middleware=middleware), QUESTION)
    assert [message.text for message in prompts[1][:2]] == ["Be brief.", "What is the weather in [city]?"]
    assert is_valid(prompts[1])
    assert [result["messages"][at].text for at in (0, -1)] == ["What is the weather in Oslo?", "Rain?"]
    assert figures(result) == (LIMIT, "attempts", 1, 200, 0)


def test_a_tool_call_that_the_deadline_keeps_from_starting_is_answered_as_not_run(mode):
    def budget(state):
        return Budget(deadline=0 if state["messages"][-1].type == "ai" and model.calls else 60)

    model = runaway()
    answer = mode.invoke(create_agent(model, [weather], middleware=[BoundedMiddleware(budget)]), QUESTION)["messages"][
        2
    ]
    assert answer.text.startswith("Not run")
