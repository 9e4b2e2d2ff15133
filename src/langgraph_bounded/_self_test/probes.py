"""Small runs under a budget, each of which counts what really ran. A probe raises if a limit did not hold."""

from __future__ import annotations

import asyncio
from collections.abc import Generator
from typing import Any, cast

from langchain_core.language_models import GenericFakeChatModel
from langchain_core.runnables import Runnable, RunnableLambda
from langchain_core.tools import BaseTool, StructuredTool
from langgraph.graph import START, MessagesState, StateGraph

from .._any_graph.api import with_budget
from .._budget.budget import Budget
from .._budget.report import Report, report
from .._errors import KeyConflict
from .._langgraph.agents import MODEL_NODE, TOOLS_NODE
from ..testing import ScriptedModel, tool_call


def model_calls(is_async: bool) -> None:
    model = ScriptedModel(["Yes."], cache=False)
    call: Runnable[Any, Any] = RunnableLambda(lambda _: "Again?") | model

    def alone(_: object) -> object:
        return model.invoke("Again?", {"callbacks": []})

    ended = _run_node(call | alone | call | call, Budget(tokens=200), is_async)
    _expect("model calls are charged and refused", (ended.reason, ended.tokens, model.calls), ("tokens", 200, 2))


def streams(is_async: bool) -> None:
    model = GenericFakeChatModel(messages=iter(["word " * 50]), cache=False)
    # Each is left unfinished and open, so that only its chunks can tell of what it has served.
    stream, astream = model.stream("Talk."), model.astream("Talk.")

    async def aread(_: object) -> object:
        return [await anext(astream) for _ in range(20)]

    ended = _run_node(RunnableLambda(lambda _: [next(stream) for _ in range(20)], aread), Budget(), is_async)
    cast("Generator[Any]", stream).close()
    _expect("a stream's chunks are charged", ended.tokens >= 20, True)


def tools(is_async: bool) -> None:
    tool, runs = _counted_tool()
    call: Runnable[Any, Any] = RunnableLambda(lambda _: {}) | tool
    ended = _run_node(call | call, Budget(tool_calls=1), is_async)
    _expect("tools are counted and refused", (ended.reason, ended.tool_calls, len(runs)), ("tool_calls", 1, 1))


def agents(is_async: bool) -> None:
    from langchain.agents import create_agent  # It is an extra.
    from langchain.agents.middleware import ModelCallLimitMiddleware

    from ..middleware import BoundedMiddleware

    def run(budget: Budget, *others: Any, is_wrapped: bool = False) -> tuple[str | None, int, int]:
        # This error ends the run unless the tool's call is wrapped.
        model, (tool, runs) = ScriptedModel([tool_call("look")], cache=False), _counted_tool(KeyConflict)
        agent = create_agent(model, [tool], middleware=[] if is_wrapped else [BoundedMiddleware(budget), *others])
        _expect("an agent's nodes keep their names", {MODEL_NODE, TOOLS_NODE} - set(agent.nodes), set())
        return _run(with_budget(agent, budget) if is_wrapped else agent, is_async).reason, model.calls, len(runs)

    _expect("the middleware's hooks stop an agent", run(Budget(attempts=2)), ("attempts", 2, 1))
    _expect("with_budget stops an agent", run(Budget(tool_calls=1), is_wrapped=True), ("tool_calls", 2, 1))
    with_hooks = run(Budget(attempts=None), ModelCallLimitMiddleware(run_limit=99))
    _expect("other middleware's hooks are steps", with_hooks[0], "steps")


PROBES = {"langchain_core": (model_calls, streams, tools), "langchain": (agents,)}


def _counted_tool(error: type[Exception] | None = None) -> tuple[BaseTool, list[None]]:
    runs: list[None] = []

    def look() -> None:
        runs.append(None)
        if error:
            raise error

    return StructuredTool.from_function(look, description="Look."), runs


def _run_node(work: Runnable[Any, Any], budget: Budget, is_async: bool) -> Report:
    builder = StateGraph(MessagesState).add_node("work", work | (lambda _: {})).add_edge(START, "work")
    return _run(with_budget(builder.compile(), budget), is_async)


def _run(graph: Runnable[Any, Any], is_async: bool) -> Report:
    arguments: Any = {"messages": [("user", "Go.")]}, {"recursion_limit": 10}
    return report(asyncio.run(graph.ainvoke(*arguments)) if is_async else graph.invoke(*arguments))


def _expect(promise: str, found: object, expected: object) -> None:
    if found != expected:
        raise AssertionError(f"a self-test that {promise} found {found}, not {expected}")
