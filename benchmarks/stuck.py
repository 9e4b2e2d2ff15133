"""What the rules for stuck loops and tools cost: room in the tally, time in a stream, and time in a round.

Run `python -m benchmarks.stuck`. `benchmarks.overhead` has the loop with `repeats`, and without `tools`.
"""

import dataclasses
import json
import random
import statistics
import string
import timeit

from langchain.agents import create_agent
from langgraph.checkpoint.memory import InMemorySaver

from langgraph_bounded import ToolLimit, with_budget
from langgraph_bounded._engine.chanting import Chant
from langgraph_bounded.middleware import BoundedMiddleware

from .overhead import BUDGET, QUESTION, ROUNDS, agent, count, cpu_times, graph, model_for, name_of, ratio, run

FIELDS = ("known", "stale", "error", "errors")
CHUNK = 4


def bytes_of_rules(value):
    """The size, as JSON, of what a tally holds for "nothing new" and "the same error"."""
    if not isinstance(value, dict):
        return 0
    own = {field: value[field] for field in FIELDS if "recent" in value and field in value}
    return (len(json.dumps(own)) if own else 0) + sum(map(bytes_of_rules, value.values()))


def print_tally():
    lengths = (10, 100, 300)
    print("| Most bytes in the tally |", " | ".join(f"{rounds} rounds" for rounds in lengths), "|\n|---|--:|--:|--:|")
    for build, kind in ((graph, "ours"), (agent, "ours"), (agent, "with_budget")):
        sizes = []
        for rounds in lengths:
            config = {"configurable": {"thread_id": "1"}}
            build(kind, rounds, saver := InMemorySaver()).invoke(QUESTION, config)
            latest = saver.list(config, limit=6)
            sizes.append(max(bytes_of_rules(each.checkpoint["channel_values"]["bounded_tally"]) for each in latest))
        print(f"| {name_of(build, kind)} |", " | ".join(map(str, sizes)), "|")


def texts(length):
    chance = random.Random(1)
    yield "Random letters", "".join(chance.choices(string.ascii_lowercase + " ", k=length))
    yield "A table", "".join(f"| {row:07} | unavailable |\n" for row in range(length // 26))
    yield "Runs of one letter, just too short", ("a" * 3900 + "b") * (length // 3901)


def watch(text):
    chant = Chant(3)
    assert not any(chant.hears(text[at : at + CHUNK]) for at in range(0, len(text), CHUNK))


def print_stream():
    lengths = (20_000, 80_000, 320_000)
    print(f"\n| µs a chunk of {CHUNK} |", " | ".join(f"{n:,} characters" for n in lengths), "|\n|---|--:|--:|--:|")
    for kind in zip(*map(texts, lengths), strict=True):
        each = [min(timeit.repeat(lambda t=text: watch(t), number=1, repeat=2)) / len(text) * CHUNK for _, text in kind]
        print(f"| {kind[0][0]} |", " | ".join(f"{seconds * 1e6:.1f}" for seconds in each), "|")


def print_limits(turns=30):
    print("\n| Against the same budget without `tools` | ms a round | `calls` and `failures` | And `timeout` |")
    print("|---|--:|--:|--:|")
    limits = [ToolLimit(calls=10**6, failures=3), ToolLimit(calls=10**6, failures=3, timeout=60)]
    budgets = [BUDGET, *(dataclasses.replace(BUDGET, tools={"count": limit}) for limit in limits)]
    forms = {
        "middleware": lambda budget: create_agent(model_for(ROUNDS), [count], middleware=[BoundedMiddleware(budget)]),
        "`with_budget`": lambda budget: with_budget(create_agent(model_for(ROUNDS), [count]), budget),
    }
    for name, form in forms.items():
        base, *others = cpu_times([lambda loop=loop: run(loop) for loop in map(form, budgets)], turns)
        cells = " | ".join(f"{ratio(samples, base):.2f}" for samples in others)
        print(f"| {name} | {1000 * statistics.median(base) / ROUNDS:.2f} | {cells} |")


if __name__ == "__main__":
    print_tally()
    print_stream()
    print_limits()
