"""The same tool loop under each of the ways to hold a quota."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from langchain_core.messages import AIMessage
from langgraph.graph import START, StateGraph

from langgraph_bounded import Budget, Quota, bounded, report
from langgraph_bounded.testing import ScriptedModel

from ..support.loops import QUESTION, State, as_agent, as_enforced, as_wrapped, weather
from ..support.modes import Mode

_BUILDERS = {"bounded": as_enforced, "middleware": as_agent, "with_budget": as_wrapped}
FORMS = list(_BUILDERS)
STOPPED = ("limit_reached", "quota", "daily")
BUSY = ("limit_reached", "quota_busy", "daily")
COMPLETED = ("completed", None, None)


def tenant(config):
    return config["configurable"]["tenant"]


def of(tenant, **configurable):
    return {"configurable": {"tenant": tenant, **configurable}}


def daily(ledger, **options):
    return Quota("daily", ledger=ledger, **{"scope": "global", "per": "day", **options})


def answering(**fields):
    """A model that answers at once, at 100 tokens a call."""
    return ScriptedModel(["Sunny."], **fields)


def sized(tokens, text="Sunny."):
    return AIMessage(text, usage_metadata={"input_tokens": tokens - 1, "output_tokens": 1, "total_tokens": tokens})


class SlowModel(ScriptedModel):
    """It serves each reply only once `gate`, a function, is true."""

    gate: object
    started: list = []  # noqa: RUF012

    def _generate(self, messages, *args, **kwargs):
        return asyncio.run(self._agenerate(messages)) if self.gate else super()._generate(messages)

    async def _agenerate(self, messages, *args, **kwargs):
        self.started.append(messages)
        async with asyncio.timeout(120):
            while not self.gate():  # noqa: ASYNC110
                await asyncio.sleep(0.005)
        return super()._generate(messages)


def ending(result):
    found = report(result)
    return found.outcome, found.reason, found.detail


def spent(quota, *scope):
    status = quota.status(*scope)
    return status.tokens, status.calls


def one_node(node, budget, checkpointer=None, **options):
    builder = StateGraph(State).add_node("work", bounded(budget, when_spent="skip")(node), **options)
    return builder.add_edge(START, "work").compile(checkpointer)


@dataclass(frozen=True)
class Service:
    form: str
    mode: Mode

    def graph(self, model, budget, tools=(weather,), **options):
        """`budget` may be a list of quotas."""
        budget = Budget(quotas=budget) if isinstance(budget, list) else budget
        return _BUILDERS[self.form](self.mode, model, budget, tools, **options)

    def ask(self, graph, config=None, question=QUESTION, **options):
        return self.mode.invoke(graph, question, config, **options)

    def ask_at_once(self, graph, runs):
        if not self.mode.is_async:
            with ThreadPoolExecutor(runs) as threads:
                return list(threads.map(graph.invoke, [QUESTION] * runs))

        async def gather():
            return await asyncio.gather(*(graph.ainvoke(QUESTION) for _ in range(runs)))

        return asyncio.run(gather())
