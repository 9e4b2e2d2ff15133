"""Asks one question in a process of its own: `python -m tests.caching.worker MODE CACHE`."""

import json
import os
import sys

from langchain_core.messages import AIMessage
from langgraph.cache.sqlite import SqliteCache

from langgraph_bounded import cached

from ..support.modes import Mode
from .graphs import Chat, one_node

if __name__ == "__main__":
    mode, cache = Mode(is_async=sys.argv[1] == "async"), SqliteCache(path=sys.argv[2])

    @cached("question", "messages", ttl=600.5, cache=cache, name="llm")
    @mode.node
    def node(state):
        return {"messages": [AIMessage(str(os.getpid()), id="reply")]}

    question = {"question": {"red", "green", "blue"}, "messages": [("user", "Hi")]}
    reply = mode.invoke(one_node(node, Chat), question)["messages"][-1]
    print(json.dumps({"pid": str(os.getpid()), "computed_by": reply.content, "id": reply.id}))
