"""What a budget costs, beside the same loop without one.

Run `python -m benchmarks.overhead`. The model and the tool are instant, and every limit is on. The contenders
take turns, and each ratio is the median of the ratios of CPU time within a turn.
"""

import asyncio
import compileall
import cProfile
import gc
import itertools
import operator
import pstats
import statistics
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path
from typing import Annotated
from uuid import uuid4

from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware, ModelCallLimitMiddleware, ToolCallLimitMiddleware
from langchain_core.messages import ToolMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from typing_extensions import TypedDict

import langgraph_bounded
from langgraph_bounded import BoundedState, Budget, bounded_router, report, set_price, stop_node, with_budget
from langgraph_bounded.middleware import BoundedMiddleware
from langgraph_bounded.testing import ScriptedModel, tool_call

BUDGET = Budget(attempts=10_000, deadline=3600, tokens=10**9, cost=10**6, tool_calls=10**6, repeats=3)
QUESTION = {"messages": [("user", "Count.")]}
ROUNDS = 20

set_price("scripted", input=1, output=2)
numbers = itertools.count()


@tool
def count() -> int:
    """Give the next number."""
    return next(numbers)


def model_for(rounds):
    ask = tool_call("count")
    return ScriptedModel(lambda messages: ask if len(messages) < 2 * rounds - 1 else "Done.")


class Bounded(MessagesState, BoundedState):
    pass


class Counted(MessagesState):
    rounds: Annotated[int, operator.add]
    tokens: Annotated[int, operator.add]


def graph(kind, rounds=ROUNDS, saver=None, is_async=False):
    if kind == "with_budget":
        return with_budget(graph("plain", rounds, saver, is_async), BUDGET)
    model = model_for(rounds)

    def update(reply):
        counts = {"rounds": 1, "tokens": reply.usage_metadata["total_tokens"]} if kind == "counter" else {}
        return {"messages": [reply], **counts}

    def llm(state):
        return update(model.invoke(state["messages"]))

    async def allm(state):
        return update(await model.ainvoke(state["messages"]))

    def counting(state):
        return "stop" if state["rounds"] >= 10_000 or state["tokens"] >= 10**9 else tools_condition(state)

    node = allm if is_async else llm
    state, node, router = {
        "plain": (MessagesState, node, tools_condition),
        "counter": (Counted, node, counting),
        "ours": (Bounded, node, bounded_router(tools_condition, BUDGET, on_exhausted="stop")),
    }[kind]
    builder = StateGraph(state).add_node("llm", node).add_node("tools", ToolNode([count]))
    if kind != "plain":
        builder.add_node("stop", stop_node() if kind == "ours" else lambda state: None)
    return builder.add_edge(START, "llm").add_edge("tools", "llm").add_conditional_edges("llm", router).compile(saver)


class Idle(AgentMiddleware):
    def wrap_model_call(self, request, handler):
        return handler(request)

    async def awrap_model_call(self, request, handler):
        return await handler(request)

    def wrap_tool_call(self, request, handler):
        return handler(request)

    async def awrap_tool_call(self, request, handler):
        return await handler(request)


def agent(kind, rounds=ROUNDS, saver=None, is_async=False):
    if kind == "with_budget":
        return with_budget(agent("plain", rounds, saver, is_async), BUDGET)
    middleware = {
        "plain": [],
        "limiters": [ModelCallLimitMiddleware(run_limit=10_000), ToolCallLimitMiddleware(run_limit=10_000)],
        "idle": [Idle()],
        "ours": [BoundedMiddleware(BUDGET)],
    }[kind]
    return create_agent(model_for(rounds), [count], middleware=middleware, checkpointer=saver)


def run(loop, is_async=False, given=QUESTION):
    config = {"configurable": {"thread_id": uuid4().hex}}
    return asyncio.run(loop.ainvoke(given, config)) if is_async else loop.invoke(given, config)


def cpu_times(works, turns):
    """For each work, its CPU seconds in each turn. The order rotates, and the first turn only warms up."""
    times = [[] for _ in works]
    gc.collect()
    gc.freeze()
    for turn in range(turns + 1):
        for offset in range(len(works)):
            index = (turn + offset) % len(works)
            gc.collect()
            start = time.process_time()
            works[index]()
            times[index].append(time.process_time() - start)
    return [samples[1:] for samples in times]


def ratio(samples, base):
    return statistics.median(map(operator.truediv, samples, base))


def print_loops(turns):
    print("| Loop | Plain, ms a round | `with_budget` | Router or middleware | Peer | Idle middleware |")
    print("|---|--:|--:|--:|--:|--:|")
    for build, kinds in ((graph, ["counter"]), (agent, ["limiters", "idle"])):
        for is_async, has_saver in itertools.product((False, True), repeat=2):
            loops = [
                build(kind, ROUNDS, InMemorySaver() if has_saver else None, is_async)
                for kind in ["plain", "with_budget", "ours", *kinds]
            ]
            assert [report(run(loop, is_async)).attempts for loop in loops[1:3]] == [ROUNDS] * 2
            plain, *others = cpu_times([lambda loop=loop, a=is_async: run(loop, a) for loop in loops], turns)
            name = f"{build.__name__}, {'async' if is_async else 'sync'}{', checkpointed' * has_saver}"
            cells = [f"{ratio(samples, plain):.2f}" for samples in others] + [""] * (4 - len(others))
            print(f"| {name} | {1000 * statistics.median(plain) / ROUNDS:.2f} | {' | '.join(cells)} |")


def print_import(turns):
    """From bytecode, as after an install."""
    compileall.compile_dir(Path(langgraph_bounded.__file__).parent, quiet=1)
    code = (
        "import time; a = time.process_time(); import langgraph.graph; b = time.process_time(); "
        "import langgraph_bounded; print((time.process_time() - a) / (b - a))"
    )
    print("| Import | Against `langgraph.graph` alone |\n|---|--:|")
    for name, first in (("As it is", ""), ("With the garbage collector off", "import gc; gc.disable(); ")):
        ratios = [float(subprocess.check_output([sys.executable, "-c", first + code])) for _ in range(turns)]
        print(f"| {name} | {statistics.median(ratios):.3f} |")


def checkpoint_sizes(build, kind):
    saver = InMemorySaver()
    run(build(kind, ROUNDS, saver))
    return [len(saver.serde.dumps_typed(saved.checkpoint)[1]) for saved in saver.list(None)]


def print_checkpoints():
    print("| Loop | Checkpoints, plain | Checkpoints, ours | Most bytes more in one |\n|---|--:|--:|--:|")
    for build, kind in itertools.product((graph, agent), ("with_budget", "ours")):
        plain, ours = checkpoint_sizes(build, "plain"), checkpoint_sizes(build, kind)
        print(f"| {name_of(build, kind)} | {len(plain)} | {len(ours)} | {max(map(operator.sub, ours, plain))} |")


def name_of(build, kind):
    way = "`with_budget`" if kind == "with_budget" else "router" if build is graph else "middleware"
    return f"{build.__name__}, {way}"


class Steady(TypedDict):
    messages: list


class SteadyBounded(Steady, BoundedState):
    pass


def steady_loop(rounds, is_ours):
    """A history as long as `rounds` would make it, of which each round replaces the end.

    The cost of `add_messages` and of the model's input grows with the history, and would hide ours.
    """
    model, left = model_for(2), itertools.cycle(range(rounds - 1, -1, -1))
    earlier = run(graph("plain", rounds))["messages"][:-1]

    def work(state):
        reply = model.invoke("Count.")
        return {"messages": [*earlier, reply, ToolMessage(next(numbers), tool_call_id=reply.tool_calls[0]["id"])]}

    def route(state):
        return "work" if next(left) else END

    builder = StateGraph(SteadyBounded if is_ours else Steady).add_node("work", work)
    router = bounded_router(route, BUDGET) if is_ours else route
    return builder.add_edge(START, "work").add_conditional_edges("work", router).compile()


def function_calls(loop):
    with cProfile.Profile() as profile:
        run(loop, given={})
    return pstats.Stats(profile).total_calls


def print_growth(turns):
    print("| Rounds | Our microseconds a round | Our function calls a round |\n|--:|--:|--:|")
    for rounds in (50, 500):
        loops = [steady_loop(rounds, is_ours) for is_ours in (False, True)]
        plain, ours = cpu_times([lambda loop=loop: run(loop, given={}) for loop in loops], turns)
        seconds = statistics.median(map(operator.sub, ours, plain))
        calls = function_calls(loops[1]) - function_calls(loops[0])
        print(f"| {rounds} | {1e6 * seconds / rounds:.0f} | {calls / rounds:.0f} |")


def print_memory(runs):
    marks = (runs // 10, runs // 2, runs)
    print("| Loop |", " | ".join(f"KB after {mark:,} runs" for mark in marks), "|\n|---|--:|--:|--:|")
    for build, kind in ((agent, "with_budget"), (graph, "ours"), (agent, "ours")):
        loop, held = build(kind, rounds=2), []
        tracemalloc.start()
        for done in range(1, runs + 1):
            run(loop)
            if done in marks:
                gc.collect()
                held.append(f"{tracemalloc.get_traced_memory()[0] / 1000:.0f}")
        tracemalloc.stop()
        print(f"| {name_of(build, kind)} | {' | '.join(held)} |")


def main(turns=40, runs=2000):
    tables = (
        lambda: print_loops(turns),
        lambda: print_import(turns // 4 + 1),
        print_checkpoints,
        lambda: print_growth(turns),
        lambda: print_memory(runs),
    )
    for print_table in tables:
        print_table()
        print()


if __name__ == "__main__":
    main()
