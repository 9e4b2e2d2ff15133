"""Agents that call agents, themselves included, or hand over to each other."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import StructuredTool, tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph_swarm import SwarmState, create_handoff_tool, create_swarm

from langgraph_bounded import BoundedState, Budget, UsageError, check_graph, report
from langgraph_bounded.middleware import BoundedMiddleware
from langgraph_bounded.testing import ScriptedModel, tool_call

from ..support.loops import (
    ASK,
    QUESTION,
    as_agent,
    as_graph,
    as_wrapped,
    is_valid,
    runaway,
    thread,
    tool_that_runs,
    verdict,
    weather,
)
from ..support.modes import Mode

every_form = pytest.mark.parametrize("form", [as_graph, as_agent, as_wrapped])
admitting = pytest.mark.parametrize("form", [as_agent, as_wrapped])
sub_agents = pytest.mark.parametrize("own", [[], [BoundedMiddleware(Budget())]], ids=["plain", "bounded"])
RESEARCH = tool_call("research")


@every_form
@sub_agents
def test_what_a_sub_agent_spent_before_it_raised_is_in_the_threads_report(mode, form, own):
    inner = ScriptedModel([ASK, ZeroDivisionError, "Dry."], input_tokens=480)
    research = tool_that_runs(create_agent(inner, [weather], middleware=own))
    outer = ScriptedModel([RESEARCH, "Done."])
    graph, config = form(mode, outer, Budget(), [research], checkpointer=InMemorySaver()), thread()
    with pytest.raises(ZeroDivisionError):
        mode.invoke(graph, QUESTION, config)
    assert report(graph.get_state(config)).tokens == 600
    assert report(mode.invoke(graph, None, config)).tokens == inner.tokens_served + outer.tokens_served == 1200


@every_form
@sub_agents
def test_so_is_what_it_spent_before_it_was_cancelled(form, own):
    async def cancel_in_the_tool():
        has_started = asyncio.Event()

        @tool("weather")
        async def hangs(city: str) -> str:
            """Never answer."""
            has_started.set()
            return await asyncio.Future()

        research = tool_that_runs(create_agent(runaway(input_tokens=480), [hangs], middleware=own))
        graph = form(Mode(True), ScriptedModel([RESEARCH]), Budget(), [research], checkpointer=InMemorySaver())
        run = asyncio.create_task(graph.ainvoke(QUESTION, config := thread()))
        await has_started.wait()
        run.cancel()
        with suppress(asyncio.CancelledError):
            await run
        return await graph.aget_state(config)

    assert report(asyncio.run(cancel_in_the_tool())).tokens == 600


@pytest.mark.parametrize("form", [as_graph, as_agent])
def test_a_sub_agent_out_of_steps_is_a_tool_error_and_its_siblings_results_are_kept(mode, form):
    research = tool_that_runs(create_agent(inner := runaway(), [weather]), config={"recursion_limit": 6})
    outer = ScriptedModel([AIMessage("", tool_calls=RESEARCH.tool_calls + ASK.tool_calls), "Done."])
    result = mode.invoke(form(mode, outer, Budget(), [research, weather]), QUESTION)
    answers = {message.name: message.status for message in result["messages"] if message.type == "tool"}
    assert (answers, verdict(result)) == ({"research": "error", "weather": "success"}, ("completed", None))
    assert report(result).tokens == inner.tokens_served + 200


@admitting
def test_the_report_names_the_tool_whose_sub_agent_used_up_the_attempts(mode, form):
    research = tool_that_runs(create_agent(inner := runaway(), [weather]))
    result = mode.invoke(form(mode, ScriptedModel([RESEARCH]), Budget(attempts=4), [research]), QUESTION)
    assert (verdict(result), report(result).detail, inner.calls) == (("limit_reached", "attempts"), "research", 4)


class Later:
    """Stands for an agent that is built after its own tool."""

    def __getattr__(self, name):
        return getattr(vars(self).get("agent"), name)


@admitting
@pytest.mark.parametrize("width", [1, 2])
@pytest.mark.parametrize("through", ["itself", "another"])
def test_an_agent_whose_tool_calls_that_same_agent(mode, form, width, through):
    later, model = (
        Later(),
        ScriptedModel([AIMessage("", tool_calls=[dict(RESEARCH.tool_calls[0]) for _ in range(width)])]),
    )
    callee = later
    if through == "another":
        callee = create_agent(ScriptedModel([tool_call("back")]), [tool_that_runs(later, "back")])
    later.agent = form(mode, model, Budget(attempts=5), [tool_that_runs(callee)])
    result = mode.invoke(later.agent, QUESTION)
    assert (verdict(result), is_valid(result["messages"])) == (("limit_reached", "attempts"), True)
    assert model.calls <= 1 + 5 * width


@admitting
def test_also_from_a_thread_that_has_only_the_config(form):
    @tool
    def research(config: RunnableConfig) -> str:
        """Delegate."""
        assert model.calls < 20
        with ThreadPoolExecutor() as pool:
            return pool.submit(agent.invoke, QUESTION, config).result()["messages"][-1].text

    agent = form(Mode(False), model := ScriptedModel([RESEARCH]), Budget(attempts=5), [research])
    result = agent.invoke(QUESTION)
    assert (verdict(result), report(result).tokens) == (("limit_reached", "attempts"), model.tokens_served)
    assert model.calls <= 6


@admitting
def test_a_tool_that_calls_itself_without_a_model(mode, form):
    depths = []

    def dig():
        depths.append(1)
        return research.invoke({})

    research = StructuredTool.from_function(dig, name="research", description="Dig.")
    result = mode.invoke(form(mode, ScriptedModel([RESEARCH]), Budget(attempts=5), [research]), QUESTION)
    assert (verdict(result), len(depths)) == (("limit_reached", "attempts"), 5)


@admitting
def test_a_recursion_that_ends_within_the_attempts_completes(mode, form):
    later, model = Later(), ScriptedModel([RESEARCH, RESEARCH, "Done."])
    later.agent = form(mode, model, Budget(attempts=5), [tool_that_runs(later)])
    result = mode.invoke(later.agent, QUESTION)
    assert (verdict(result), model.calls, report(result).tokens) == (("completed", None), 5, 500)


def swarm(budget, handoffs=999, **options):
    def reply(messages):
        done = sum(message.type == "tool" for message in messages)
        return "Done." if done >= handoffs else tool_call(f"transfer_to_{'ann' if done % 2 else 'bob'}")

    model = ScriptedModel(reply)
    agents = [
        create_agent(model, [create_handoff_tool(agent_name=other)], middleware=[BoundedMiddleware(budget)], name=name)
        for name, other in (("ann", "bob"), ("bob", "ann"))
    ]
    return model, create_swarm(agents, default_active_agent="ann", **options)


@pytest.mark.parametrize("budget", [Budget(attempts=3), Budget(attempts=3, tokens=250)])
def test_a_swarm_without_the_mixin_is_told_the_fix(mode, budget):
    model, builder = swarm(budget)
    with pytest.raises(UsageError, match=r"with_budget.*BoundedState.*state_schema"):
        mode.invoke(builder.compile(), QUESTION)
    assert model.calls == 7


def test_but_not_while_its_handoffs_are_within_the_attempts_of_each_turn(mode):
    graph = swarm(Budget(attempts=3), handoffs=6)[1].compile()
    assert [mode.invoke(graph, QUESTION)["messages"][-1].text for _ in range(2)] == ["Done.", "Done."]


@pytest.mark.parametrize(
    ("budget", "reason", "calls"), [(Budget(attempts=3), "attempts", 5), (Budget(tokens=450), "tokens", 3)]
)
def test_a_swarm_with_the_mixin_ends_on_its_budget(mode, budget, reason, calls):
    class State(SwarmState, BoundedState):
        pass

    model, builder = swarm(budget, state_schema=State)
    result = mode.invoke(builder.compile(), QUESTION)
    assert (verdict(result), model.calls, is_valid(result["messages"])) == (("limit_reached", reason), calls, True)
    assert check_graph(builder) == []
