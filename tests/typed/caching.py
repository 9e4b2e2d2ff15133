"""Cached functions keep their types. mypy checks this file, and reports an ignore that is not needed."""

from typing import assert_type

from langgraph.graph import MessagesState, StateGraph

from langgraph_bounded import EvictingCache, cache_policy, cached


@cached("query", ttl=1.5, scope=lambda config: config["configurable"]["user"])
def search(query: str, *, limit: int = 5) -> list[str]:
    return [query]


@cached("messages", cache=EvictingCache(), name="node")
async def node(state: MessagesState) -> MessagesState:
    return state


class Shop:
    @cached("item")
    def price(self, item: str) -> int:
        return 1


async def use() -> None:
    assert_type(search("a", limit=1), list[str])
    assert_type(await node({"messages": []}), MessagesState)
    assert_type(Shop().price("a"), int)
    builder = StateGraph(MessagesState).add_node(node, cache_policy=cache_policy("messages"))
    builder.compile(cache=EvictingCache())
    search(1)  # type: ignore[arg-type]
    cached("query", scope="user")  # type: ignore[arg-type]
