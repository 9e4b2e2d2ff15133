"""One table of scenarios, run as a graph and as a prebuilt agent."""

import dataclasses
import itertools
import json
from dataclasses import dataclass, field

import pytest
from langchain.agents import create_agent
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command, interrupt

from langgraph_bounded import Budget, UsageError, idempotent, open_ledger, report, set_price, spend
from langgraph_bounded.testing import ScriptedModel, tool_call

from ..support.loops import (
    ASK,
    HALF_PARSED,
    QUESTION,
    as_agent,
    as_graph,
    figures,
    is_valid,
    runaway,
    thread,
    weather,
)
from ..support.pairs import in_pairs

set_price("scripted-priced", input=1000, output=1000)

both_forms = pytest.mark.parametrize("form", [as_graph, as_agent])


def make_tools(paid):
    @tool
    @idempotent("refund", ledger=open_ledger("memory://"), key="order", scope="global")
    def refund(order: str, amount: int) -> str:
        """Refund an order."""
        paid.append(order)
        if order == "lost":
            raise TimeoutError
        return "refunded"

    @tool
    def research(topic: str) -> str:
        """Ask a sub-agent."""
        helper = create_agent(ScriptedModel([ASK, "Found."], model_name="scripted-priced"), [weather])
        spend(tokens=5)
        return helper.invoke(QUESTION)["messages"][-1].text

    return [weather, refund, research]


@dataclass
class Scenario:
    script: list
    budget: Budget
    expected: tuple
    options: dict = field(default_factory=dict)
    recursion_limit: int = 99
    paid: int = 0


def refunding(order, amount=5):
    return tool_call("refund", order=order, amount=amount)


LIMIT = "limit_reached"
SCENARIOS = {
    "attempts": Scenario([ASK], Budget(attempts=3), (LIMIT, "attempts", 3, 300, 2)),
    "no progress": Scenario([ASK], Budget(repeats=2), (LIMIT, "no_progress", 3, 300, 2)),
    "steps": Scenario([ASK], Budget(), (LIMIT, "steps", 5, 500, 4), recursion_limit=12),
    "a wrap-up": Scenario([ASK, "Rain?"], Budget(attempts=1), (LIMIT, "attempts", 1, 200, 0), {"wrap_up": True}),
    "an unparsed call": Scenario([HALF_PARSED, ASK], Budget(attempts=2), (LIMIT, "attempts", 2, 200, 1)),
    "a stop on an unparsed call": Scenario([HALF_PARSED], Budget(attempts=1), (LIMIT, "attempts", 1, 100, 0)),
    "bad arguments": Scenario([tool_call("weather")], Budget(repeats=2), (LIMIT, "no_progress", 3, 300, 2)),
    "a sub-agent": Scenario([tool_call("research", topic="x"), "Done."], Budget(), ("completed", None, 2, 405, 2)),
    "a refund asked twice": Scenario(
        [refunding("7"), refunding("7"), "Done."], Budget(), ("completed", None, 3, 300, 2), paid=1
    ),
    "a lost reply, then a claim of success": Scenario(
        [refunding("lost"), "Refunded!"], Budget(), ("failed", "write_unknown", 2, 200, 1), paid=1
    ),
}


@in_pairs
@pytest.mark.parametrize("saver", [None, InMemorySaver()], ids=["bare", "checkpointed"])
@pytest.mark.parametrize("name", SCENARIOS)
def test_both_forms_give_the_same_report(mode, name, saver):
    scenario, reports = SCENARIOS[name], []
    for form in (as_graph, as_agent):
        paid, model = [], ScriptedModel(scenario.script, model_name="scripted-priced")
        graph = form(mode, model, scenario.budget, make_tools(paid), checkpointer=saver, **scenario.options)
        result = mode.invoke(graph, QUESTION, thread(recursion_limit=scenario.recursion_limit))
        assert (figures(result), len(paid)) == (scenario.expected, scenario.paid)
        assert is_valid(result["messages"])
        outcome, reason = scenario.expected[:2]
        mark = None if outcome == "completed" else {"outcome": outcome, "reason": reason}
        assert result["messages"][-1].response_metadata.get("bounded") == mark
        reports.append(dataclasses.replace(report(result), seconds=0, loops={}, nodes={}))
    assert reports[0] == reports[1]


@both_forms
def test_a_conflict_and_an_unknown_write_are_tool_errors(mode, form):
    model = ScriptedModel([refunding("7"), refunding("7", 9), refunding("lost"), "Done."])
    result = mode.invoke(form(mode, model, Budget(), make_tools([])), QUESTION)
    done, conflict, unknown = [message for message in result["messages"] if message.type == "tool"]
    assert (done.status, conflict.status, unknown.status) == ("success", "error", "error")
    assert ("amount" in conflict.text, unknown.text.startswith("Result unknown")) == (True, True)
    assert report(result).detail == "refund"


@both_forms
def test_the_deadline(mode, form, advance):
    model = ScriptedModel(lambda messages: advance(10) or ASK)
    assert figures(mode.invoke(form(mode, model, Budget(deadline=25)), QUESTION)) == (
        LIMIT,
        "deadline",
        3,
        300,
        2,
    )


@both_forms
def test_approvals_do_not_refill_the_budget_and_a_new_turn_does(mode, form):
    approved = tool("weather", description="Asks first.")(lambda city: interrupt("May I?"))
    model, config = runaway(), thread()
    graph = form(mode, model, Budget(attempts=3), [approved], checkpointer=InMemorySaver())
    for turn in (1, 2):
        result = mode.invoke(graph, QUESTION, config)
        while "__interrupt__" in result:
            result = mode.invoke(graph, Command(resume="yes"), config)
        assert (figures(result), model.calls) == ((LIMIT, "attempts", 3, 300, 2), 3 * turn)


@in_pairs
@both_forms
@pytest.mark.parametrize(
    ("budget", "calls"),
    [
        (Budget(attempts=1), [1, 2, 3]),
        (Budget(attempts=3), [3, 6, 9]),
        (Budget(tokens=250), [2, 4, 6]),
        (Budget(tool_calls=2), [3, 5, 7]),
        (Budget(repeats=2), [3, 5, 7]),
        (Budget(deadline=15), [2, 4, 6]),
    ],
)
@pytest.mark.parametrize("refusal", [False, "yes"])
def test_continue_grants_exactly_one_more(mode, form, budget, calls, refusal, advance):
    model, config = ScriptedModel(lambda messages: advance(10) or ASK), thread()
    graph = form(mode, model, budget, checkpointer=InMemorySaver(), ask=True)
    for given, expected in zip([QUESTION, Command(resume=True), Command(resume=True)], calls, strict=True):
        result = mode.invoke(graph, given, config)
        [asked] = [json.loads(json.dumps(question.value)) for question in result["__interrupt__"]]
        assert (model.calls, asked["attempts"], asked["tokens"]) == (expected, expected, 100 * expected)
        assert figures(result) == figures(graph.get_state(config))
        assert asked["outcome"] == report(result).outcome == LIMIT
        advance(1000)
    result = mode.invoke(graph, Command(resume=refusal), config)
    assert (figures(result), model.calls) == (
        (LIMIT, asked["reason"], expected, 100 * expected, expected - 1),
        expected,
    )
    assert is_valid(result["messages"])


@both_forms
def test_a_granted_run_can_complete(mode, form):
    graph = form(mode, ScriptedModel([ASK, "Rain."]), Budget(attempts=1), checkpointer=InMemorySaver(), ask=True)
    config = thread()
    mode.invoke(graph, QUESTION, config)
    assert figures(mode.invoke(graph, Command(resume=True), config)) == ("completed", None, 2, 200, 1)


@both_forms
def test_a_refusal_to_continue_holds_though_the_steps_restart(mode, form):
    graph, config = (
        form(mode, runaway(), Budget(), checkpointer=InMemorySaver(), ask=True),
        thread(recursion_limit=8),
    )
    mode.invoke(graph, QUESTION, config)
    assert figures(mode.invoke(graph, Command(resume=False), config)) == (LIMIT, "steps", 3, 300, 2)


@both_forms
def test_nobody_is_asked_about_a_failure(mode, form):
    model = ScriptedModel([refunding("lost")])
    graph = form(mode, model, Budget(), make_tools([]), checkpointer=InMemorySaver(), ask=True)
    result = mode.invoke(graph, QUESTION, thread())
    assert ("__interrupt__" in result, report(result).reason) == (False, "write_unknown")


@both_forms
@pytest.mark.parametrize(
    ("budget", "ask", "fix"),
    [(Budget(attempts=1), True, "checkpointer"), (Budget(cost=1), False, "set_price")],
)
def test_bad_input_names_the_fix(mode, form, budget, ask, fix):
    with pytest.raises(UsageError, match=fix):
        mode.invoke(form(mode, runaway(), budget, ask=ask), QUESTION)


STOPS = {
    "attempts": Budget(attempts=2),
    "tokens": Budget(tokens=200),
    "cost": Budget(cost=0.001),
    "tool_calls": Budget(tool_calls=3),
    "no_progress": Budget(repeats=2),
    "deadline": Budget(deadline=500),
    "steps": Budget(),
    "write_unknown": Budget(),
    "wrap_up": Budget(attempts=1),
    "crash": Budget(),
    "abandoned": Budget(attempts=1),
}


@in_pairs
@both_forms
@pytest.mark.parametrize("client", ["openai", "anthropic"])
@pytest.mark.parametrize("stop", STOPS)
def test_a_real_client_takes_the_next_turn_after(mode, form, client, stop, provider, advance):
    call = ("refund", '{"order": "lost", "amount": 1}') if stop == "write_unknown" else ("weather", '{"city": "Oslo"}')

    def reply(request):
        advance(600 * (stop == "deadline"))
        return {"text": "Let me see.", "calls": [call] * 2} if request.get("tools") else {"text": "Rain?"}

    ran = itertools.count()
    crashing = tool("weather", description="Fails once.")(lambda city: 1 / next(ran))
    provider.reply, config = reply, thread(recursion_limit=12)
    options = {"wrap_up": stop == "wrap_up", "ask": stop == "abandoned", "checkpointer": InMemorySaver()}
    tools = [crashing] if stop == "crash" else make_tools([])
    graph = form(mode, getattr(provider, client)(), STOPS[stop], tools, **options)
    if stop == "crash":
        with pytest.raises(ZeroDivisionError):
            mode.invoke(graph, QUESTION, config)
    else:
        result = mode.invoke(graph, QUESTION, config)
        assert report(result).reason == {"wrap_up": "attempts", "abandoned": "attempts"}.get(stop, stop)
        assert (result["messages"][-1].text == "Rain?") == (stop == "wrap_up")

    provider.reply = lambda request: {"text": "Welcome back."}
    for _ in range(2):
        result = mode.invoke(graph, {"messages": [("user", "Hello?")]}, config)
        assert (result["messages"][-1].text, figures(result)) == (
            "Welcome back.",
            ("completed", None, 1, 100, 0),
        )
    assert ("Result unknown" in str(provider.requests[-1])) >= (stop in ("crash", "write_unknown"))


@pytest.mark.parametrize("client", ["openai", "anthropic"])
def test_the_provider_does_reject_an_open_call(provider, client):
    history = [("user", "Hi"), ScriptedModel([ASK]).invoke("Hi"), ("user", "Hello?")]
    with pytest.raises(Exception, match="400"):
        getattr(provider, client)().invoke(history)


@both_forms
def test_a_wrap_up_is_streamed_with_its_mark(mode, form):
    graph = form(mode, ScriptedModel([ASK, "Rain?"]), Budget(attempts=1), wrap_up=True)
    streamed = [
        message for message, _ in mode.stream(graph, QUESTION, stream_mode="messages") if message.text == "Rain?"
    ]
    assert [message.response_metadata.get("bounded") for message in streamed] == [
        {"outcome": "limit_reached", "reason": "attempts"}
    ]
