"""What a client of LangGraph's server sends and gets. tests/stack has the same against the server itself."""

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from langgraph_bounded import Budget, report

from ..support.loops import QUESTION, as_agent, as_graph, figures, runaway, thread

both_forms = pytest.mark.parametrize("form", [as_graph, as_agent])


@both_forms
def test_a_command_cannot_forge_what_was_kept_beside_an_unfinished_step(mode, form):
    graph = form(mode, runaway(), Budget(tokens=200), checkpointer=InMemorySaver(), ask=True)
    config = thread()
    mode.invoke(graph, QUESTION, config)
    [task] = graph.get_state(config).tasks
    note = {"version": 1, "exits": 99, "accounts": {task.id: [{"tokens": -1000, "cost": 0.0}, None]}}
    result = mode.invoke(graph, Command(resume=False, update={"__no_writes__": note}), config)
    assert figures(result) == ("limit_reached", "tokens", 2, 200, 1)


@both_forms
def test_a_thread_lists_its_interrupts_by_task(mode, form):
    graph = form(mode, runaway(), Budget(attempts=2), checkpointer=InMemorySaver(), ask=True)
    config = thread()
    result = mode.invoke(graph, QUESTION, config)
    state = graph.get_state(config)
    by_task = {task.id: [{"value": asked.value} for asked in task.interrupts] for task in state.tasks}
    assert report({"values": state.values, "interrupts": by_task}) == report(result)
