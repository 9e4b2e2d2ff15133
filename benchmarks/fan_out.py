"""What a budget costs in a fan-out of `Send`s, beside the same graph without one.

Run `python -m benchmarks.fan_out`. Each worker makes one call of an instant model. Each ratio is the median of the
ratios of CPU time within a turn. In the last table, each call holds all that is left, so the workers wait in line.
"""

import asyncio
import logging
import operator
import statistics
from dataclasses import replace
from functools import partial
from typing import Annotated

from langchain_core.messages import AIMessage
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command, Send
from typing_extensions import TypedDict

from langgraph_bounded import (
    BoundedState,
    Budget,
    Quota,
    bounded,
    bounded_command,
    bounded_router,
    metered,
    open_ledger,
    report,
    with_budget,
)
from langgraph_bounded.testing import ScriptedModel

from .overhead import BUDGET, cpu_times, ratio, run

model = ScriptedModel(["Done."])
REFUSED = "nine in ten refused"


class Plain(TypedDict):
    done: Annotated[int, operator.add]


class Bounded(Plain, BoundedState):
    pass


def work(state):
    model.invoke("Work.")
    return {"done": 1}


async def awork(state):
    await model.ainvoke("Work.")
    return {"done": 1}


def route(state):
    return END


def fan_out(workers, node, state, router=None):
    builder = StateGraph(state).add_node("worker", node)
    builder.add_conditional_edges(START, lambda state: [Send("worker", {"done": 0}) for _ in range(workers)])
    return (builder.add_conditional_edges("worker", router) if router else builder).compile()


def subgraph(node, state, router):
    return (
        StateGraph(state).add_node("work", node).add_edge(START, "work").add_conditional_edges("work", router).compile()
    )


def as_command(node):
    async def acommand(state):
        return Command(update=await node(state), goto=END)

    return acommand if node is awork else lambda state: Command(update=node(state), goto=END)


def shapes(workers, node):
    """For each shape, the plain graph and ours."""
    held, tight = bounded_router(route, BUDGET), replace(BUDGET, tokens=10 * workers)
    flat, nested = fan_out(workers, node, Plain), fan_out(workers, subgraph(node, Plain, route), Plain)
    return {
        "`@bounded` workers that reserve": (flat, fan_out(workers, bounded(BUDGET, reserve_tokens=500)(node), Bounded)),
        "A router after each worker": (
            fan_out(workers, node, Plain, route),
            fan_out(workers, metered(node), Bounded, held),
        ),
        "`@bounded_command` workers": (
            fan_out(workers, as_command(node), Plain),
            fan_out(workers, bounded_command(BUDGET)(as_command(node)), Bounded),
        ),
        "Subgraph workers with routers": (nested, fan_out(workers, subgraph(metered(node), Bounded, held), Bounded)),
        "`with_budget`": (flat, with_budget(flat, BUDGET)),
        "`with_budget`, subgraph workers": (nested, with_budget(nested, BUDGET)),
        f"`with_budget`, {REFUSED}": (flat, with_budget(flat, tight)),
        f"`@bounded` workers, {REFUSED}": (flat, fan_out(workers, bounded(tight, when_spent="skip")(node), Bounded)),
    }


def wait_in_line(workers, has_quota):
    """The first reply is so long that each later call holds all that is left, and they take turns."""
    long = 1000 * workers
    first = AIMessage("Done.", usage_metadata={"input_tokens": 1, "output_tokens": long, "total_tokens": long + 1})
    taking_turns, limit = ScriptedModel([first, "Done."]), 2 * (long + 1)

    async def worker(state):
        await taking_turns.ainvoke("Work.")

    async def one_then_all(state):
        await worker(state)
        await asyncio.gather(*(worker(state) for _ in range(workers)))

    with open_ledger("memory://") as ledger:
        quota = Quota("all", ledger=ledger, scope="global", tokens=limit)
        budget = Budget(quotas=[quota]) if has_quota else Budget(tokens=limit)
        result = run(with_budget(fan_out(1, one_then_all, Plain), budget), True, {"done": 0})
    assert report(result).tokens == long + 1 + 100 * workers


def print_waiters(sizes, turns):
    print(f"\n| Waiting for | {' | '.join(f'{size:,} waiters' for size in sizes)} | Ratio |")
    print("|---|" + "--:|" * (len(sizes) + 1))
    for name, has_quota in (("A run's tokens", False), ("A quota", True)):
        times = cpu_times([partial(wait_in_line, size, has_quota) for size in sizes], turns)
        cells = " | ".join(f"{statistics.median(each):.2f} s" for each in times)
        print(f"| {name} | {cells} | {ratio(times[-1], times[0]):.1f} |")


def main(sizes=(200, 2000), turns=3):
    variants = [(workers, is_async) for workers in sizes for is_async in (False, True)]
    rows = {}
    for workers, is_async in variants:
        for name, graphs in shapes(workers, awork if is_async else work).items():
            results = {}
            works = [lambda g=g, a=is_async, r=results: r.update({id(g): run(g, a, {"done": 0})}) for g in graphs]
            plain, ours = cpu_times(works, turns)
            assert report(results[id(graphs[1])]).tokens == (10 if REFUSED in name else 100) * workers
            rows.setdefault(name, []).append(f"{ratio(ours, plain):.2f} of {statistics.median(plain):.2f} s")
    print("| Shape |", " | ".join(f"{n:,} {'async' if is_async else 'sync'}" for n, is_async in variants), "|")
    print("|---|" + "--:|" * len(variants))
    for name, cells in rows.items():
        print(f"| {name} | {' | '.join(cells)} |")
    print_waiters(sizes, turns)


if __name__ == "__main__":
    logging.disable()
    main()
