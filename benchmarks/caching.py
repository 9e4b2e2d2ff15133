"""Cache keys, hit rate and memory, beside LangGraph's defaults: `python -m benchmarks.caching`."""

import argparse
import gc
import platform
import statistics
import time
import tracemalloc
from importlib.metadata import version
from uuid import uuid4

from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langgraph.cache.memory import InMemoryCache
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import CachePolicy
from xxhash import xxh3_128_hexdigest

from langgraph_bounded import EvictingCache, cache_key, cache_policy, cached
from langgraph_bounded.testing import ScriptedModel


def history(length, *, metadata):
    """Turns of a question, a tool call, its result and an answer. No two texts are the same object."""

    def reply(content, **fields):
        if metadata:
            fields["usage_metadata"] = {"input_tokens": 900, "output_tokens": 60, "total_tokens": 960}
            fields["response_metadata"] = {
                "id": uuid4().hex,
                "model_name": "scripted",
                "finish_reason": "stop",
            }
        return AIMessage(content, id=str(uuid4()), **fields)

    messages = []
    for turn in range(length // 4):
        call = {"name": "search", "args": {"query": f"order {turn}", "limit": 5}, "id": uuid4().hex}
        messages += [
            HumanMessage(f"Where is order {turn}? " * 4, id=str(uuid4())),
            reply("", tool_calls=[call]),
            ToolMessage(f"Order {turn} left the depot. " * 16, tool_call_id=call["id"], id=str(uuid4())),
            reply(f"Order {turn} is on its way. " * 8),
        ]
    return {"messages": messages}


def key_seconds(key_funcs, state, rounds):
    """The median time of each, taking turns. It includes the hash that LangGraph takes of every key."""
    samples = [[] for _ in key_funcs]
    for _ in range(rounds):
        for key_func, times in zip(key_funcs, samples, strict=True):
            start = time.perf_counter()
            key = key_func(state)
            xxh3_128_hexdigest(key.encode() if isinstance(key, str) else key)
            times.append(time.perf_counter() - start)
    return [statistics.median(times) for times in samples]


def print_key_times(rounds):
    print("| Messages | Metadata | Default key, ms | `cache_key`, ms | Ratio | `cache_key`, µs a message |")
    print("|--:|---|--:|--:|--:|--:|")
    for metadata in (True, False):
        for length in (20, 200, 2000):
            state = history(length, metadata=metadata)
            default, ours = key_seconds([CachePolicy().key_func, cache_key("messages")], state, rounds)
            print(
                f"| {length:,} | {'yes' if metadata else 'no'} | {default * 1e3:.3f} | {ours * 1e3:.3f} "
                f"| {ours / default:.2f} | {ours / length * 1e6:.2f} |"
            )


def model_calls(threads, *, policy=None, decorate=lambda node: node):
    model = ScriptedModel(["Within 30 days."])

    def answer(state):
        return {"messages": [model.invoke(state["messages"])]}

    builder = StateGraph(MessagesState).add_node("answer", decorate(answer), cache_policy=policy)
    graph = builder.add_edge(START, "answer").compile(checkpointer=InMemorySaver(), cache=InMemoryCache())
    for thread in range(threads):
        question = {"messages": [("user", "When can I return an order?")]}
        graph.invoke(question, {"configurable": {"thread_id": str(thread)}})
    return model.calls


def print_hit_rates(threads):
    print(f"| One question on {threads:,} threads | Model calls | Hit rate |\n|---|--:|--:|")
    for label, calls in {
        "`CachePolicy()`": model_calls(threads, policy=CachePolicy()),
        '`cache_policy("messages")`': model_calls(threads, policy=cache_policy("messages")),
        '`@cached("messages")`': model_calls(threads, decorate=cached("messages")),
    }.items():
        print(f"| {label} | {calls:,} | {1 - calls / threads:.1%} |")


def megabytes_held(cache, marks):
    """What Python has allocated for `cache` after each mark's number of distinct keys."""
    held = []
    gc.collect()
    tracemalloc.start()
    for start, end in zip([0, *marks], marks, strict=False):
        for number in range(start, end):
            cache.set({(("node",), f"{number:032x}"): (f"answer {number}", 3600)})
        held.append(tracemalloc.get_traced_memory()[0] / 1e6)
    tracemalloc.stop()
    return held


def print_memory(keys):
    marks = [keys // 100, keys // 10, keys]
    print("| MB held after distinct keys |", " | ".join(f"{mark:,}" for mark in marks), "|\n|---|--:|--:|--:|")
    for label, cache in {
        "InMemoryCache()": InMemoryCache(),
        "EvictingCache(1024)": EvictingCache(1024),
    }.items():
        print(f"| `{label}` |", " | ".join(f"{size:.2f}" for size in megabytes_held(cache, marks)), "|")


def main(rounds=200, threads=200, keys=1_000_000):
    print(f"Python {platform.python_version()}, langgraph {version('langgraph')}, {platform.machine()}\n")
    print_key_times(rounds)
    print()
    print_hit_rates(threads)
    print()
    print_memory(keys)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keys", type=int, default=1_000_000, help="distinct keys for the memory table")
    main(keys=parser.parse_args().keys)
