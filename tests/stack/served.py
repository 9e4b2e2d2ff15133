"""Async graphs for LangGraph's server, and one that tells the tests what happened in its process."""

import asyncio
import os
import sqlite3
import sys
from collections import Counter, defaultdict
from uuid import uuid4

from langchain.agents import create_agent
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import tool
from langgraph.config import get_config
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import tools_condition
from langgraph.types import interrupt
from langgraph_runtime_inmem.ops import Runs
from langgraph_sdk import Auth
from typing_extensions import TypedDict

import langgraph_bounded as lb
from langgraph_bounded.middleware import BoundedMiddleware, TransientRetryMiddleware
from langgraph_bounded.testing import ScriptedModel, tool_call


async def next_runs_soon(wait, limit=1, next_runs=Runs.next):
    """The server looks for new runs only twice a second, and has no setting for that."""
    await asyncio.sleep(0.02 if wait else 0)
    async for run in next_runs(wait=False, limit=limit):
        yield run


Runs.next = staticmethod(next_runs_soon)

ledger = lb.open_ledger(os.environ["LEDGER_URL"])
# A known model's name, so that the cost limit reads the price catalogue.
model = ScriptedModel([tool_call("refund", order_id="B-1")], model_name="gpt-4o")
budget = lb.Budget(attempts=3, tokens=20_000, cost=1, deadline=600)
calls = defaultdict(Counter)


def count(what, owner=None):
    """Count a call for its thread, and give its number."""
    counts = calls[owner or get_config()["configurable"]["thread_id"]]
    counts[what] += 1
    return counts[what]


@lb.cached("order_id", ttl=600, scope="thread")
@lb.retrying()
async def price(order_id: str) -> float:
    if count("price") == 1:
        raise ConnectionResetError
    return 25.0


@lb.idempotent("refund", ledger=ledger, key="order_id", scope="thread")
async def pay(order_id: str, amount: float) -> str:
    await asyncio.sleep(0)
    count("pay")
    return f"Refunded {amount:.2f} for {order_id}."


@tool
async def refund(order_id: str) -> str:
    """Refund an order."""
    return await pay(order_id, await price(order_id))


class State(MessagesState, lb.BoundedState): ...


@lb.metered
async def llm(state: State):
    return {"messages": [await model.ainvoke(state["messages"])]}


builder = StateGraph(State)
builder.add_node("start", lb.start_node())
builder.add_node("llm", llm, retry_policy=lb.retry_policy())
builder.add_node("tools", lb.bounded(budget)(lb.tool_node([refund])))
builder.add_node("ask", lb.continue_node(goto="tools", otherwise="stop"))
builder.add_node("stop", lb.stop_node())
builder.add_conditional_edges("llm", lb.bounded_router(tools_condition, budget, on_exhausted="ask"))
async_graph = builder.add_edge(START, "start").add_edge("start", "llm").add_edge("tools", "llm").compile()

async_agent = create_agent(
    model, [refund], middleware=[BoundedMiddleware(budget, ask=True), TransientRetryMiddleware()]
)


helper = create_agent(model, [refund])
team = StateGraph(MessagesState).add_node("helper", helper).add_edge(START, "helper").compile()
wrapped = lb.with_budget(team, budget)


class Answer(TypedDict):
    answer: str


class Looking(MessagesState, Answer): ...


remote_model = ScriptedModel(["Looking."])


async def look(state: Looking):
    return {"messages": [await remote_model.ainvoke(state["messages"])]}


async def check(state: Looking):
    """It spends, and writes nothing. The first message says whether to go on for ever, or to ask a person first."""
    await remote_model.ainvoke("Is it enough?")
    if state["messages"][0].text == "Ask." and count("asked") == 1:
        interrupt("Go on?")


def onward(state: Looking):
    return "look" if state["messages"][0].text == "Go on for ever." else END


def remote_child(quotas=(), **schemas):
    child = StateGraph(Looking, **schemas).add_sequence([look, check]).add_edge(START, "look")
    return lb.with_budget(child.add_conditional_edges("check", onward).compile(), lb.Budget(attempts=2, quotas=quotas))


child, child_with_output = remote_child(), remote_child(output_schema=Answer)
child_with_quota = remote_child([lb.Quota("shared", ledger=lb.open_ledger("memory://"), scope="global", tokens=10**6)])


auth = Auth()


@auth.authenticate
async def authenticate(authorization: str | None):
    """The header is a name and its permissions. The session differs in each request."""
    identity, *permissions = (authorization or "anyone").split()
    return {"identity": identity, "permissions": permissions, "session": str(uuid4())}


class Search(TypedDict, total=False):
    query: str
    by_tool: int
    by_policy: int


@tool
@lb.cached("query")
async def documents(query: str, config: RunnableConfig) -> int:
    """Search the caller's documents."""
    return count("by_tool", "search")


async def by_tool(state: Search):
    return {"by_tool": await documents.ainvoke({"query": state["query"]})}


async def by_policy(state: Search):
    return {"by_policy": count("by_policy", "search")}


searching = StateGraph(Search).add_node(by_tool).add_node(by_policy, cache_policy=lb.cache_policy("query"))
search = searching.add_edge(START, "by_tool").add_edge(START, "by_policy").compile(cache=lb.EvictingCache())


class Effects(TypedDict, total=False):
    calls: dict
    payments: list
    model_calls: int


def read_effects(state: Effects):
    """The server imports each file under a name of its own."""
    files = {os.path.basename(vars(module).get("__file__") or ""): module for module in list(sys.modules.values())}
    examples = [files["refund_agent.py"], files["refund_graph.py"]]
    return {
        "calls": dict(calls),
        "payments": [payment for example in examples for payment in example.payments],
        "model_calls": model.calls + sum(example.model.calls for example in examples),
    }


async def block(state: Effects):
    sqlite3.connect(":memory:").execute("SELECT 1")


effects = StateGraph(Effects).add_node(read_effects).add_edge(START, "read_effects").compile()
blocking = StateGraph(Effects).add_node(block).add_edge(START, "block").compile()
