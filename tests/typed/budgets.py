"""Decorated nodes and routers keep their types. mypy checks this file, and reports an ignore that is not needed."""

from typing import Literal, assert_type

from langchain.agents import create_agent
from langchain_core.runnables import Runnable, RunnableConfig, RunnableLambda
from langgraph.graph import END, MessagesState, StateGraph
from langgraph.prebuilt import tools_condition
from langgraph.types import Command, Send

from langgraph_bounded import (
    BoundedState,
    Budget,
    bounded,
    bounded_command,
    bounded_router,
    continue_node,
    failure_handler,
    metered,
    remaining,
    report,
    start_node,
    stop_node,
    tool_node,
)
from langgraph_bounded.middleware import BoundedMiddleware, TransientRetryMiddleware


class State(MessagesState, BoundedState):
    tries: int


budget = Budget(attempts=3)


@metered
def llm(state: State, config: RunnableConfig) -> dict[str, int]:
    return {}


@bounded(lambda state: budget, when_spent="skip")
async def worker(state: State) -> dict[str, str]:
    return {}


@bounded_command(budget, on_exhausted="stop")
def plan(state: State) -> Command[Literal["llm"]]:
    return Command(goto="llm")


def route(state: State) -> Literal["llm", "done"]:
    return "llm"


async def fan(state: State) -> list[Send]:
    return []


async def use(state: State) -> None:
    assert_type(llm(state, {}), dict[str, int])
    assert_type(await worker(state), dict[str, str])
    assert_type(plan(state), Command[Literal["llm"]])
    assert_type(metered(RunnableLambda[int, str](str)), Runnable[int, str])
    assert_type(report(state).tokens, int)
    assert_type(remaining().seconds, float | None)
    builder = StateGraph(State)
    builder.add_node(llm).add_node(worker).add_node(plan, error_handler=failure_handler(goto=END))
    builder.add_node("stop", stop_node()).add_node("start", start_node()).add_node("tools", tool_node([]))
    builder.add_node("ask", continue_node(goto="tools", otherwise="stop"))
    builder.add_conditional_edges("llm", bounded_router(route, budget, done="done"))
    builder.add_conditional_edges("worker", bounded_router(fan, budget, on_exhausted={"default": "stop"}))
    builder.add_conditional_edges("llm", bounded_router(tools_condition, budget))
    create_agent("model", middleware=[BoundedMiddleware(budget), TransientRetryMiddleware()])
    llm(state)  # type: ignore[call-arg]
    bounded_router(route, budget)(5)  # type: ignore[arg-type]
    bounded(budget, when_spent="stop")  # type: ignore[arg-type]
