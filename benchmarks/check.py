"""How the time of `check_graph` grows with the number of nodes.

Run `python -m benchmarks.check`.
"""

import time
import timeit
from functools import partial

from langgraph.graph import END, START, StateGraph

from langgraph_bounded import BoundedState, Budget, bounded_router, check_graph

SIZES = (375, 750, 1500, 3000)


def bounded(again, on, budget):
    return bounded_router(lambda state: "on", budget, done="on", path_map={"again": again, "on": on})


def loops_in_a_row(names, at, following):
    return [bounded(names[at], following, Budget(tokens=1000))]


def nested_loops(names, at, following):
    """Each loop's count is restarted by all the loops after it."""
    return [bounded(names[max(at - 1, 0)], following, Budget())]


def one_long_cycle(names, at, following):
    return [lambda state: None, [names[(at + 1) % len(names)], END]]


def one_tangle(names, at, following):
    return [lambda state: None, [following, names[at // 2], names[at * 7 % len(names)]]]


# Each shape gives the arguments of a node's `add_conditional_edges`. Beside it, the problems to be found.
SHAPES = {
    "Bounded loops in a row": (loops_in_a_row, 0),
    "Bounded loops, each inside the next": (nested_loops, 0),
    "One unbounded cycle": (one_long_cycle, 1),
    "One tangle of unbounded cycles": (one_tangle, 1),
}


def graph_of(shape, size):
    names = [f"n{number}" for number in range(size)]
    builder = StateGraph(BoundedState).add_edge(START, names[0])
    for at, following in enumerate([*names[1:], END]):
        builder.add_node(names[at], lambda state: {})
        builder.add_conditional_edges(names[at], *shape(names, at, following))
    return builder


def seconds(shape, expected, sizes, repeats):
    """The best time at each size. The sizes take turns, so that a slow spell of the machine meets them all."""
    builders = [graph_of(shape, size) for size in sizes]
    for builder in builders:
        if len(problems := check_graph(builder)) != expected:
            raise SystemExit(f"{shape.__name__} gave {len(problems)} problems, not {expected}")
    timers = [timeit.Timer(partial(check_graph, builder), timer=time.process_time) for builder in builders]
    turns = [[timer.timeit(1) for timer in timers] for _ in range(repeats)]
    return [min(times) for times in zip(*turns, strict=True)]


def main(sizes=SIZES, repeats=5):
    print(f"CPU time of `check_graph`, the best of {repeats}. Linear growth keeps the time per node level.\n")
    print("| Graph |", " | ".join(f"{size:,} nodes" for size in sizes), "| Per node, largest over smallest |")
    print("|---|" + "---:|" * (len(sizes) + 1))
    for name, (shape, expected) in SHAPES.items():
        times = seconds(shape, expected, sizes, repeats)
        growth = (times[-1] / sizes[-1]) / (times[0] / sizes[0])
        print(f"| {name} |", " | ".join(f"{each * 1000:.0f} ms" for each in times), f"| {growth:.2f} |")


if __name__ == "__main__":
    main()
