"""Each limit, held by a router."""

import logging
import pickle
from datetime import UTC, datetime, timedelta

import pytest
from langchain_core.messages import AIMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END, START, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Send

from langgraph_bounded import (
    Budget,
    BudgetExceeded,
    RunFailed,
    bounded_router,
    metered,
    report,
    spend,
    stop_node,
)
from langgraph_bounded.testing import ScriptedModel, tool_call

from ..support.loops import QUESTION, State, figures, looping, model_node, runaway, thread, verdict, weather
from .shapes import Trail, chain, spin, step


@pytest.mark.parametrize("attempts", [1, 2, 7])
def test_attempts_include_the_first(mode, attempts):
    result = mode.invoke(spin(mode, Budget(attempts=attempts)).compile(), {})
    assert len(result["trail"]) == report(result).attempts == attempts
    assert verdict(result) == ("limit_reached", "attempts")


def test_the_default_is_fifty_rounds_not_the_recursion_limit(mode):
    assert len(mode.invoke(spin(mode, Budget()).compile(), {})["trail"]) == 50


@pytest.mark.parametrize(("label", "expected"), [(END, ("completed", None)), ("no", ("failed", "no"))])
def test_an_exit_is_taken_on_the_last_attempt(mode, label, expected):
    budget = Budget(attempts=1, tokens=1, deadline=0)
    builder = spin(mode, budget, 100, lambda state: label, failed="no").add_node("no", step("no"))
    assert verdict(mode.invoke(builder.compile(), {})) == expected


@pytest.mark.parametrize(("tokens", "rounds"), [(0, 1), (199, 1), (200, 2), (250, 2), (300, 3)])
def test_a_round_starts_only_if_one_more_would_fit(mode, tokens, rounds):
    model = runaway()
    result = mode.invoke(looping(mode, model, Budget(tokens=tokens)), QUESTION)
    assert figures(result) == ("limit_reached", "tokens", rounds, model.tokens_served, rounds - 1)


def test_cost_is_not_tripped_by_rounding(mode):
    builder = StateGraph(Trail).add_node("work", metered(mode.node(lambda state: spend(cost=0.1))))
    builder.add_edge(START, "work")
    builder.add_conditional_edges("work", bounded_router(lambda s: "work", Budget(cost=0.3), on_exhausted=END))
    found = report(mode.invoke(builder.compile(), {}))
    assert (found.reason, found.attempts, found.cost) == ("cost", 3, pytest.approx(0.3))


def test_work_before_the_loop_is_not_taken_for_a_round(mode):
    builder = chain(mode, ("plan", 500), ("draft", 100), "check")
    builder.add_conditional_edges("check", bounded_router(lambda s: "draft", Budget(tokens=800), on_exhausted=END))
    assert figures(mode.invoke(builder.compile(), {}))[:4] == ("limit_reached", "tokens", 3, 800)


@pytest.mark.parametrize("deadline", [25, timedelta(seconds=25), lambda: datetime.now(UTC) + timedelta(seconds=25)])
def test_deadline(mode, advance, deadline):
    budget = Budget(deadline=deadline() if callable(deadline) else deadline)
    found = report(mode.invoke(spin(mode, budget, route=lambda state: advance(10) or "work").compile(), {}))
    assert (found.reason, found.attempts) == ("deadline", 3)
    assert 30 <= found.seconds < 35


def two_calls(messages):
    return AIMessage(
        "", tool_calls=tool_call("weather", city="A").tool_calls + tool_call("weather", city="B").tool_calls
    )


@pytest.mark.parametrize(("limit", "ran"), [(0, 0), (1, 0), (4, 4), (5, 4)])
@pytest.mark.parametrize("routers", [["llm"], ["llm", "tools"]])
def test_a_batch_that_does_not_fit_is_not_started(mode, limit, ran, routers):
    builder = StateGraph(State).add_node("llm", model_node(mode, ScriptedModel(two_calls)))
    builder.add_node("tools", ToolNode([weather])).add_node("stop", stop_node()).add_edge(START, "llm")
    for source, route in (("llm", tools_condition), ("tools", lambda state: "llm")):
        router = bounded_router(route, Budget(tool_calls=limit), on_exhausted="stop")
        builder.add_conditional_edges(source, router if source in routers else route)
    result = mode.invoke(builder.compile(), QUESTION)
    assert sum(message.content == "unavailable" for message in result["messages"]) == ran
    assert (report(result).reason, report(result).tool_calls) == ("tool_calls", ran)


def test_a_router_after_the_tools_counts_them_too(mode):
    builder = StateGraph(State).add_node("llm", model_node(mode, ScriptedModel(two_calls)))
    builder.add_node("tools", ToolNode([weather])).add_edge(START, "llm").add_edge("llm", "tools")
    builder.add_conditional_edges("tools", bounded_router(lambda s: "llm", Budget(tool_calls=5), on_exhausted=END))
    assert figures(mode.invoke(builder.compile(), QUESTION)) == ("limit_reached", "tool_calls", 2, 200, 4)


# A limit of n lets n - 1 nodes run.
@pytest.mark.parametrize("limit", range(3, 12))
def test_steps_use_all_that_the_recursion_limit_allows(mode, limit):
    result = mode.invoke(looping(mode, runaway(), Budget(attempts=None)), QUESTION, {"recursion_limit": limit})
    assert figures(result)[:3] == ("limit_reached", "steps", (limit - 1) // 2)


def test_reserve_steps_keeps_room_for_the_exit_nodes(mode):
    builder = spin(mode, Budget(reserve_steps=3), on_exhausted="a")
    builder.add_sequence([(name, step(name)) for name in "abc"])
    assert mode.invoke(builder.compile(), {}, {"recursion_limit": 10})["trail"] == ["work"] * 6 + list("abc")


def test_steps_restart_on_resume_and_are_not_the_threads(mode):
    graph = looping(mode, runaway(), Budget(attempts=None), checkpointer=InMemorySaver())
    config = thread(recursion_limit=11)
    assert [report(mode.invoke(graph, QUESTION, config)).attempts for _ in range(3)] == [5, 5, 5]


def test_a_budget_can_come_from_the_state(mode):
    class Plan(Trail):
        tries: int

    builder = chain(mode, "work", state=Plan)
    router = bounded_router(lambda s: "work", lambda state: Budget(attempts=state["tries"]), on_exhausted=END)
    graph = builder.add_conditional_edges("work", router).compile()
    assert [len(mode.invoke(graph, {"tries": n})["trail"]) for n in (2, 4)] == [2, 4]


def test_an_inner_loop_restarts_and_the_worst_latest_verdict_counts(mode):
    builder = chain(mode, "inner").add_node("outer", step("outer"))
    builder.add_conditional_edges("inner", bounded_router(lambda s: "inner", Budget(attempts=2), on_exhausted="outer"))
    again = bounded_router(lambda s: END if s["trail"].count("outer") == 3 else "inner", Budget())
    result = mode.invoke(builder.add_conditional_edges("outer", again).compile(), {})
    assert result["trail"] == ["inner", "inner", "outer"] * 3
    loops = {name: (loop.attempts, loop.outcome) for name, loop in report(result).loops.items()}
    assert loops == {"inner": (6, "limit_reached"), "outer": (3, "completed")}
    assert figures(result)[:3] == ("limit_reached", "attempts", 9)


@pytest.mark.parametrize(("budget", "rounds"), [(Budget(attempts=3), 3), (Budget(tokens=700), 2)])
def test_parallel_tasks_are_one_round_and_agree(mode, budget, rounds):
    builder = chain(mode, "plan").add_node("worker", metered(mode.node(step("worker", 100))))
    builder.add_conditional_edges("plan", lambda state: [Send("worker", n) for n in range(3)])
    builder.add_conditional_edges("worker", bounded_router(lambda s: "plan", budget, on_exhausted=END))
    result = mode.invoke(builder.compile(), {})
    assert result["trail"] == ["plan", "worker", "worker", "worker"] * rounds
    assert figures(result)[2:4] == (rounds, 300 * rounds)


def test_one_worker_that_leaves_does_not_restart_the_count(mode):
    builder = chain(mode, "plan").add_node("worker", lambda n: {"trail": [n]})
    builder.add_conditional_edges("plan", lambda state: [Send("worker", "go"), Send("worker", "leave")])
    router = bounded_router(
        lambda s: END if s["trail"][-1] == "leave" else "plan", Budget(attempts=3), on_exhausted=END
    )
    result = mode.invoke(builder.add_conditional_edges("worker", router).compile(), {})
    assert (result["trail"].count("plan"), verdict(result)) == (3, ("limit_reached", "attempts"))


def test_without_on_exhausted_it_raises_with_the_report(mode):
    graph, config = spin(mode, Budget(attempts=2), 100, on_exhausted=None).compile(InMemorySaver()), thread()
    with pytest.raises(BudgetExceeded, match="limit_reached: attempts, after 2 attempts, 200 tokens") as caught:
        mode.invoke(graph, {}, config)
    assert pickle.loads(pickle.dumps(caught.value)).report == caught.value.report
    assert figures(graph.get_state(config)) == ("limit_reached", "attempts", 2, 200, 0)


@pytest.mark.parametrize(("budget", "last"), [(Budget(tokens=100), "poor"), (Budget(attempts=1), "other")])
def test_on_exhausted_by_reason(mode, budget, last):
    builder = spin(mode, budget, 100, on_exhausted={"tokens": "poor", "default": "other"})
    builder.add_node("poor", step("poor")).add_node("other", step("other"))
    assert mode.invoke(builder.compile(), {})["trail"] == ["work", last]


def test_raise_for_outcome(mode):
    def ending(label):
        routing = {"done": "ok", "failed": "no", "path_map": {"ok": END, "no": END, "work": "work"}}
        return report(mode.invoke(spin(mode, Budget(attempts=1), 0, lambda s: label, **routing).compile(), {}))

    assert ending("ok").raise_for_outcome() is None
    with pytest.raises(RunFailed, match="failed: no"):
        ending("no").raise_for_outcome()
    with pytest.raises(BudgetExceeded):
        ending("work").raise_for_outcome()


def test_a_stop_is_logged_with_keys_and_sizes_only(mode, caplog):
    mode.invoke(looping(mode, runaway(), Budget(attempts=2)), {"messages": [("user", "hunter2")]})
    [record] = [record for record in caplog.records if record.name == "langgraph_bounded"]
    assert (record.levelno, record.bounded_event, record.bounded_reason) == (
        logging.WARNING,
        "stop",
        "attempts",
    )
    assert (record.bounded_step, record.bounded_state) == (3, {"messages": 4})
    assert "hunter2" not in str(vars(record))
    assert "Oslo" not in str(vars(record))
