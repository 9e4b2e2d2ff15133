"""An agent that keeps calling `save_memory`, mended in two ways, with the rows that each really writes.

Run `python examples/save_memory.py`. It needs no key and no server.
"""

import logging
import sqlite3

from langchain_core.runnables import RunnableConfig
from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import tools_condition

from langgraph_bounded import (
    BoundedState,
    Budget,
    NotApplied,
    bounded_router,
    idempotent,
    open_ledger,
    report,
    retry_policy,
    stop_node,
    tool_node,
)
from langgraph_bounded.testing import ScriptedModel, tool_call


class State(MessagesState, BoundedState):
    request_id: str


class Memories:
    """Stands in for a memory service. It can lose a reply after it has stored the row."""

    def __init__(self, replies_to_lose: int = 0):
        self.replies_to_lose = replies_to_lose
        self.db = sqlite3.connect(":memory:", check_same_thread=False)
        self.db.execute("CREATE TABLE memories (user, topic, text)")

    def add(self, user: str, topic: str, text: str) -> None:
        self.db.execute("INSERT INTO memories VALUES (?, ?, ?)", (user, topic, text))
        if self.replies_to_lose:
            self.replies_to_lose -= 1
            raise TimeoutError("no reply from the memory service")

    def has(self, user: str, topic: str) -> bool:
        return bool(self.db.execute("SELECT 1 FROM memories WHERE user = ? AND topic = ?", (user, topic)).fetchall())

    def count(self) -> int:
        return self.db.execute("SELECT count(*) FROM memories").fetchone()[0]


def user(config: RunnableConfig) -> str:
    return config["configurable"]["user_id"]


def forgetful(messages):
    """A model that saves the same fact three times, in other words each time, before it answers."""
    wordings = ["Is vegetarian.", "Eats no meat.", "Prefers vegetarian food."]
    saves = sum(message.type == "tool" for message in messages)
    return tool_call("save_memory", topic="diet", text=wordings[saves]) if saves < 3 else "Try the dal."


def unguarded_tool(memories: Memories, guard=lambda save: save):
    @tool
    @guard
    def save_memory(topic: str, text: str, config: RunnableConfig) -> str:
        """Remember one fact about the user."""
        memories.add(user(config), topic, text)
        return "Saved."

    model = ScriptedModel(forgetful)
    router = bounded_router(tools_condition, Budget(attempts=6), on_exhausted="stop")
    builder = StateGraph(State)
    builder.add_node("llm", lambda state: {"messages": [model.invoke(state["messages"])]})
    builder.add_node("tools", tool_node([save_memory], handle_tool_errors=True))
    builder.add_node("stop", stop_node())
    builder.add_edge(START, "llm").add_conditional_edges("llm", router).add_edge("tools", "llm")
    return builder.compile()


def guarded_tool(memories: Memories):
    """The first mend: one memory per user and topic, however the model words it."""
    ledger = open_ledger("memory://")  # In production, a sqlite://, postgresql:// or redis:// URL.
    guard = idempotent("save_memory", ledger=ledger, key="topic", scope=user, compare=())
    return unguarded_tool(memories, guard)


def save_node(memories: Memories):
    """The second mend: the model has no such tool, and a node saves once per request, after the answer."""
    ledger = open_ledger("memory://")
    model = ScriptedModel(["Try the dal."])

    def look_it_up(state: State, config: RunnableConfig):
        if not memories.has(user(config), state["request_id"]):
            raise NotApplied
        return {}

    @idempotent("save_turn", ledger=ledger, key="request_id", scope=user, compare=(), reconcile=look_it_up)
    def save(state: State, config: RunnableConfig):
        memories.add(user(config), state["request_id"], state["messages"][-2].content)
        return {}

    builder = StateGraph(State)
    builder.add_node("llm", lambda state: {"messages": [model.invoke(state["messages"])]})
    builder.add_node("save", save, retry_policy=retry_policy(initial_interval=0.01, jitter=False))
    return builder.add_edge(START, "llm").add_edge("llm", "save").compile()


graph = guarded_tool(Memories())


def try_out(build, *, replies_to_lose: int = 0, requests: int = 1) -> tuple[int, str]:
    """The rows written, and how the last run ended."""
    memories = Memories(replies_to_lose)
    agent = build(memories)
    for _ in range(requests):
        request = {"messages": ["I am vegetarian. What shall I cook?"], "request_id": "r1"}
        result = agent.invoke(request, {"configurable": {"user_id": "ada"}})
    return memories.count(), report(result).outcome


if __name__ == "__main__":
    logging.getLogger("langgraph_bounded").setLevel(logging.ERROR)
    print(f"{'Rows written':16}{'normal task':18}{'tool error':18}repeated request")
    for build in (unguarded_tool, guarded_tool, save_node):
        trials = try_out(build), try_out(build, replies_to_lose=1), try_out(build, requests=2)
        print(f"{build.__name__:16}" + "".join(f"{f'{rows} ({outcome})':18}" for rows, outcome in trials))
