"""Seeded random graphs, with cycles by edge, `Command` and `Send`, joins, deferred nodes and subgraphs."""

import random
import zlib

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import GraphRecursionError
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command, Send

from langgraph_bounded import Budget, report, with_budget
from langgraph_bounded.testing import ScriptedModel

from ..support.loops import thread
from ..support.pairs import in_pairs
from .support import Log, without_tally

SEEDS = range(40)


def random_graph(mode, rng, model, *, is_nested=False):
    """Its routes depend only on the state, so that every run takes the same ones."""
    names = [f"n{number}" for number in range(rng.randint(1, 3 if is_nested else 5))]
    builder = StateGraph(Log).add_edge(START, names[0])
    for name in names:
        targets, salt = [*rng.choices(names, k=2), *[END] * rng.choice([0, 1, 3])], rng.random()

        def choose(state, targets=targets, salt=salt):
            return targets[zlib.crc32(f"{salt}{len(state['log'])}".encode()) % len(targets)]

        def work(state, name=name):
            model.invoke("?")
            return {"log": [name]}

        kind = rng.choice(["router", "router", "command", "send", "fork", "deferred", "silent", "subgraph"])
        if kind == "command":
            builder.add_node(name, mode.node(lambda s, w=work, c=choose: Command(update=w(s), goto=c(s))))
            continue
        if kind == "subgraph" and not is_nested:
            inner = random_graph(mode, rng, model, is_nested=True).compile()

            async def acall(state, inner=inner):
                return await inner.ainvoke({})

            builder.add_node(name, acall if mode.is_async else lambda state, inner=inner: inner.invoke({}))
        else:
            node = (lambda state, work=work: work(state) and None) if kind == "silent" else work
            builder.add_node(name, mode.node(node), defer=kind == "deferred")
        if kind == "fork":
            builder.add_edge(name, rng.choice(names))
        if kind == "send" and name != names[-1]:
            builder.add_conditional_edges(name, lambda state: [Send(names[-1], {"log": state["log"]})] * 2)
        else:
            builder.add_conditional_edges(name, choose)
    if len(names) > 2 and rng.random() < 0.3:
        builder.add_edge(names[:2], names[2])
    return builder


def compiled(mode, seed):
    model = ScriptedModel(["Hm."])
    return random_graph(mode, random.Random(seed), model).compile(InMemorySaver()), model


def ending(result):
    found = report(result)
    return result["log"], found.outcome, found.reason, found.attempts, found.tokens


@in_pairs
@pytest.mark.parametrize("seed", SEEDS)
def test_every_run_ends_and_pausing_changes_nothing(mode, seed):
    bare, model = compiled(mode, seed)
    graph, config = with_budget(bare, Budget(attempts=2)), thread()
    result = mode.invoke(graph, {}, config)
    assert report(result).reason in (None, "attempts")
    assert (report(result).tokens, graph.get_state(config).next) == (model.tokens_served, ())

    config, given = thread(), {}
    while given == {} or graph.get_state(config).next:
        mode.invoke(graph, given, config, interrupt_before="*")
        given = None
    paused = graph.get_state(config).values
    # Which of several parallel subgraphs a stop finds still running is a race.
    if not any("/" in name for name in report(result).loops) or report(result).outcome == "completed":
        assert ending(paused) == ending(result)
    assert report(paused).outcome == report(result).outcome


def trace(mode, graph):
    config = thread(recursion_limit=12)
    chunks = mode.stream(graph, {}, config, stream_mode=["values", "updates"])
    history = [(snapshot.values, snapshot.next) for snapshot in graph.get_state_history(config)]
    # Parallel tasks end in any order.
    updates = sorted(str(chunk) for kind, chunk in chunks if kind == "updates")
    return [chunk for kind, chunk in chunks if kind == "values"], updates, history


def test_a_run_within_its_budget_equals_the_bare_run(mode):
    compared = 0
    for seed in SEEDS:
        bare, _ = compiled(mode, seed)
        graph = with_budget(bare, Budget(tokens=10**6, deadline=3600, tool_calls=1))
        try:
            expected = trace(mode, bare)
        except GraphRecursionError:
            assert report(mode.invoke(graph, {}, thread(recursion_limit=12))).reason == "steps", seed
            continue
        found = trace(mode, graph)
        if expected[0]:  # With no state to stream, only the tally is.
            assert without_tally(found) == expected, seed
            assert report(found[0][-1]).outcome == "completed", seed
            compared += 1
    assert compared >= 8
