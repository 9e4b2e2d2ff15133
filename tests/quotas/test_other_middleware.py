"""What an agent's other middleware spends is charged, and is refused as gracefully as the agent's own calls."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware, ModelRetryMiddleware, SummarizationMiddleware
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from pydantic import BaseModel

from langgraph_bounded import Budget, LedgerError, open_ledger, spend
from langgraph_bounded.middleware import BoundedMiddleware
from langgraph_bounded.testing import ScriptedModel, tool_call

from ..support.loops import QUESTION, is_valid, runaway, thread, weather
from ..support.pairs import in_pairs
from .support import COMPLETED, STOPPED, answering, daily, ending, spent
from .test_charging import SlowLedger, stored


def calling(model, hook):
    """Middleware that calls `model` in one of its hooks, and in that way alone."""

    def call(self, first, second):
        model.invoke("Is that polite?")
        return second(first) if hook.startswith("wrap") else None

    async def acall(self, first, second):
        await model.ainvoke("Is that polite?")
        return await second(first) if hook.startswith("wrap") else None

    def node(self, state, runtime):
        return call(self, state, runtime)

    async def anode(self, state, runtime):
        return await acall(self, state, runtime)

    forms = (call, acall) if hook.startswith("wrap") else (node, anode)
    return type("Moderates", (AgentMiddleware,), dict(zip((hook, f"a{hook}"), forms, strict=True)))()


@in_pairs
@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize("limit", [5, 6])
@pytest.mark.parametrize("kind", ["summary", "before_agent", "before_model", "wrap_model_call"])
def test_calls_before_the_models_are_charged_and_refused(mode, kind, limit, is_first):
    model, helper, config = runaway(), answering(), thread()
    summary = SummarizationMiddleware(helper, trigger=("messages", 3), keep=("messages", 2))
    with SlowLedger() as ledger:
        quota = daily(ledger, calls=limit)
        middleware = [
            BoundedMiddleware(Budget(quotas=[quota])),
            summary if kind == "summary" else calling(helper, kind),
        ]
        order = middleware[:: 1 if is_first else -1]
        agent = create_agent(model, [weather], middleware=order, checkpointer=InMemorySaver())
        for _ in range(2):
            result = mode.invoke(agent, QUESTION, config)
            assert (ending(result), result["messages"][-1].response_metadata["bounded"]["reason"]) == (STOPPED, "quota")
            assert is_valid(result["messages"])
            assert (model.calls + helper.calls, stored(ledger, quota)) == (limit, (limit * 100, limit))
        assert helper.calls > 0
        assert ending(agent.get_state(config)) == STOPPED


@pytest.mark.parametrize("hook", ["after_model", "after_agent"])
def test_a_check_of_a_reply_runs_although_it_does_not_fit_but_not_after_a_stop(mode, hook):
    with SlowLedger() as ledger:
        quota, helper = daily(ledger, calls=1), answering()
        budget = BoundedMiddleware(lambda state: Budget(quotas=[quota]))
        agent = create_agent(answering(), middleware=[budget, calling(helper, hook)])
        assert [ending(mode.invoke(agent, QUESTION)) for _ in range(3)] == [COMPLETED, STOPPED, STOPPED]
        assert (helper.calls, stored(ledger, quota)) == (1, (200, 2))


def test_a_call_around_a_tool_is_charged(mode, ledger):
    quota = daily(ledger, calls=4)
    middleware = [calling(helper := answering(), "wrap_tool_call"), BoundedMiddleware(Budget(quotas=[quota]))]
    assert ending(mode.invoke(create_agent(runaway(), [weather], middleware=middleware), QUESTION)) == STOPPED
    assert (helper.calls, spent(quota)) == (2, (400, 4))


@pytest.mark.parametrize("others", [[], [ModelRetryMiddleware()]])
def test_a_tools_own_thread_is_held_through_the_config_alone(mode, ledger, others):
    @tool
    def research(config: RunnableConfig) -> str:
        """Ask another model, in a thread that lacks the context."""
        with ThreadPoolExecutor(1) as threads:
            return [threads.submit(helper.invoke, "Hi", config).result().text for _ in range(9)][-1]

    quota, helper = daily(ledger, calls=3), answering()
    middleware = [BoundedMiddleware(Budget(quotas=[quota])), *others]
    agent = create_agent(ScriptedModel([tool_call("research")]), [research], middleware=middleware)
    assert (ending(mode.invoke(agent, QUESTION)), helper.calls, spent(quota)) == (STOPPED, 2, (300, 3))


def test_what_a_hook_spends_lands_before_the_run_ends(mode):
    class Bills(AgentMiddleware):
        def after_agent(self, state, runtime):
            spend(tokens=7)

    with SlowLedger() as ledger:
        quota = daily(ledger, calls=9)
        agent = create_agent(answering(), middleware=[BoundedMiddleware(Budget(quotas=[quota])), Bills()])
        mode.invoke(agent, QUESTION)
        assert stored(ledger, quota) == (107, 1)


def test_a_refusal_around_ours_shows_no_earlier_structured_response(mode, ledger):
    class Forecast(BaseModel):
        text: str

    middleware = [calling(answering(), "wrap_model_call"), BoundedMiddleware(Budget(quotas=[daily(ledger, calls=2)]))]
    model, config = ScriptedModel([tool_call("Forecast", text="Sunny.")]), thread()
    agent = create_agent(model, middleware=middleware, response_format=Forecast, checkpointer=InMemorySaver())
    assert mode.invoke(agent, QUESTION, config)["structured_response"].text == "Sunny."
    result = mode.invoke(agent, QUESTION, config)
    assert (ending(result), result.get("structured_response")) == (STOPPED, None)


def test_a_hook_calls_no_model_while_the_ledger_is_down(mode):
    with open_ledger("memory://") as ledger:
        middleware = [
            calling(helper := answering(), "before_model"),
            BoundedMiddleware(Budget(quotas=[daily(ledger, calls=9)])),
        ]
    with pytest.raises(LedgerError):
        mode.invoke(create_agent(answering(), middleware=middleware), QUESTION)
    assert helper.calls == 0
