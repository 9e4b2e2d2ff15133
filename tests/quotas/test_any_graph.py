"""What is particular to quotas under `with_budget`. The other files test it beside the other two forms."""

import operator
from typing import Annotated

import pytest
from langgraph.func import entrypoint, task
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.types import Send
from typing_extensions import TypedDict

from langgraph_bounded import Budget, BudgetExceeded, bounded, metered, with_budget
from langgraph_bounded.testing import ScriptedModel

from ..support.loops import QUESTION, looping, runaway
from ..support.pairs import in_pairs
from .support import FORMS, STOPPED, answering, daily, ending, sized, spent


class State(TypedDict):
    done: Annotated[list[str], operator.add]


def calling(mode, model, name):
    def node(state):
        model.invoke("Hi")
        return {"done": [name]}

    async def anode(state):
        await model.ainvoke("Hi")
        return {"done": [name]}

    return anode if mode.is_async else node


def test_parallel_workers_get_exactly_what_is_left(mode, ledger):
    model, quota = answering(), daily(ledger, tokens=750)
    builder = StateGraph(State).add_node("work", calling(mode, model, "work"))
    builder.add_conditional_edges(START, lambda state: [Send("work", state)] * 20)
    result = mode.invoke(with_budget(builder.compile(), Budget(quotas=[quota])), {"done": []})
    assert (ending(result), len(result["done"]), model.calls, spent(quota)) == (STOPPED, 7, 7, (700, 7))


@pytest.mark.parametrize(("calls", "done"), [(3, ["draft", "draft", "explain"]), (2, ["draft"] * 2)])
def test_the_way_out_is_charged_and_is_refused_only_by_the_quota(mode, ledger, calls, done):
    model, quota = answering(), daily(ledger, calls=calls)
    builder = StateGraph(State).add_node("draft", calling(mode, model, "draft")).add_edge(START, "draft")
    builder.add_node("explain", calling(mode, model, "explain")).add_edge("explain", END).add_edge("draft", "draft")
    graph = with_budget(builder.compile(), Budget(attempts=2, quotas=[quota]), on_exhausted="explain")
    result = mode.invoke(graph, {"done": []})
    assert (ending(result)[0], result["done"], spent(quota)) == ("limit_reached", done, (calls * 100, calls))


def test_a_quota_stop_can_go_to_a_node_of_its_own(mode, ledger):
    builder = StateGraph(State).add_node("draft", calling(mode, answering(), "draft")).add_edge(START, "draft")
    builder.add_node("upsell", lambda state: {"done": ["upsell"]}).add_edge("draft", "draft")
    budget = Budget(quotas=[daily(ledger, calls=1)])
    graph = with_budget(builder.compile(), budget, on_exhausted={"quota": "upsell", "default": END})
    result = mode.invoke(graph, {"done": []})
    assert (ending(result), result["done"]) == (STOPPED, ["draft", "upsell"])


@pytest.mark.parametrize("is_bounded", [False, True])
def test_it_holds_the_quota_of_a_router_inside_it_and_charges_once(mode, ledger, is_bounded):
    budget = Budget(quotas=[quota := daily(ledger, calls=3)])
    graph = looping(mode, model := runaway(), budget, meter=bounded(budget) if is_bounded else metered)
    assert ending(mode.invoke(with_budget(graph, budget), QUESTION)) == STOPPED
    assert (model.calls, spent(quota)) == (3, (300, 3))


def test_an_entrypoint_raises(ledger):
    model, quota = answering(), daily(ledger, calls=2)
    ask = task(name="ask")(lambda: model.invoke("Hi").text)

    @entrypoint()
    def workflow(times):
        return [ask().result() for _ in range(times)]

    with pytest.raises(BudgetExceeded, match=r"quota \(daily\)"):
        with_budget(workflow, Budget(quotas=[quota])).invoke(5)
    assert spent(quota) == (200, 2)


@pytest.mark.parametrize(
    ("sizes", "limit", "served"),
    [((2000, 2000), 4000, 2), ((2000, 2000), 3999, 1), ((2000, 100, 2000), 4200, 3), ((2000, 100, 2000), 4000, 2)],
)
def test_a_prompts_growth_is_measured_from_the_runs_last_call_in_any_node(mode, ledger, sizes, limit, served):
    model = ScriptedModel([sized(size) for size in sizes])

    def node(state):
        model.invoke("x" * 4 * (sizes[len(state["done"])] - 50))
        return {"done": ["one"]}

    builder = StateGraph(State).add_node("a", node).add_node("b", node).add_edge(START, "a")
    for source, target in ("ab", "ba"):
        builder.add_conditional_edges(source, lambda state: len(state["done"]) < len(sizes), {True: target, False: END})
    mode.invoke(with_budget(builder.compile(), Budget(quotas=[daily(ledger, tokens=limit)])), {"done": []})
    assert model.calls == served


@in_pairs(service=FORMS)
@pytest.mark.parametrize(("outer", "inner"), [(3, 9), (9, 3)])
def test_a_subgraph_with_its_own_run_is_charged_once_and_the_tighter_limit_wins(service, mode, ledger, outer, inner):
    model, quota = runaway(), daily(ledger, calls=outer)
    builder = StateGraph(MessagesState).add_node("agent", service.graph(model, [daily(ledger, calls=inner)]))
    result = service.ask(with_budget(builder.add_edge(START, "agent").compile(), Budget(quotas=[quota])))
    assert (ending(result), model.calls, spent(quota)) == (STOPPED, 3, (300, 3))
