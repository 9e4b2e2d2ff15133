from ..support.types import assert_only_marked_lines_fail

USER_CODE = """
from typing import assert_type
from langgraph.graph import MessagesState, StateGraph
from langgraph_bounded import EvictingCache, cache_policy, cached

@cached("query", ttl=1.5, scope=lambda config: config["configurable"]["user"])
def search(query: str, *, limit: int = 5) -> list[str]: return [query]

@cached("messages", cache=EvictingCache(), name="node")
async def node(state: MessagesState) -> MessagesState: return state

class Shop:
    @cached("item")
    def price(self, item: str) -> int: return 1

async def use() -> None:
    assert_type(search("a", limit=1), list[str])
    assert_type(await node({"messages": []}), MessagesState)
    assert_type(Shop().price("a"), int)
    builder = StateGraph(MessagesState).add_node(node, cache_policy=cache_policy("messages"))
    builder.compile(cache=EvictingCache())
    search(1)  # wrong
    cached("query", scope="user")  # wrong
"""


def test_types_are_kept():
    assert_only_marked_lines_fail(USER_CODE)
