"""A slow, pure node that is computed, then served from the cache, then computed again once it has expired."""

import time

from langgraph.graph import START, StateGraph
from typing_extensions import TypedDict

from langgraph_bounded import cached

TTL = 2


class State(TypedDict, total=False):
    limit: int
    primes: int


@cached("limit", ttl=TTL)
def count_primes(state: State) -> State:
    print("  computing...")
    numbers = range(2, state["limit"])
    return {"primes": sum(all(n % d for d in range(2, int(n**0.5) + 1)) for n in numbers)}


graph = StateGraph(State).add_node(count_primes).add_edge(START, "count_primes").compile()


def ask(label: str) -> None:
    print(label)
    start = time.perf_counter()
    primes = graph.invoke({"limit": 200_000})["primes"]
    print(f"  {primes:,} primes, in {time.perf_counter() - start:.3f} s")


if __name__ == "__main__":
    ask("The first call")
    ask("The same again")
    time.sleep(TTL)
    ask("After the ttl")
