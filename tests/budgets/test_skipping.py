"""What a node leaves behind when `@bounded` skips it."""

from typing import Literal

import pytest
from langgraph.graph import END, START, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Command, Send

from langgraph_bounded import Budget, bounded, bounded_command, metered, stop_node, tool_node
from langgraph_bounded.testing import ScriptedModel

from ..support.loops import HALF_PARSED, PAIR, QUESTION, State, is_valid, model_node, verdict, weather

skipping = bounded(Budget(tokens=100), when_spent="skip")


def one_by_one(state):
    return [Send("tools", [call]) for call in state["messages"][-1].tool_calls]


@pytest.mark.parametrize("make", [tool_node, ToolNode])
@pytest.mark.parametrize(
    ("reply", "route"), [(PAIR, lambda state: "tools"), (HALF_PARSED, lambda state: "tools"), (PAIR, one_by_one)]
)
def test_a_tool_node_answers_each_call_once(mode, make, reply, route):
    builder = StateGraph(State).add_node("llm", metered(model_node(mode, ScriptedModel([reply]))))
    builder.add_node("tools", skipping(make([weather]))).add_conditional_edges("llm", route)
    result = mode.invoke(builder.add_edge(START, "llm").compile(), QUESTION)
    assert [message.content[:8] for message in result["messages"][2:]] == ["Not run:"] * 2
    assert (verdict(result), is_valid(result["messages"])) == (("limit_reached", "tokens"), True)


def test_a_bounded_command_takes_on_exhausted(mode):
    model = ScriptedModel(["Draft"])

    def write(state) -> Command[Literal["write", END]]:
        return Command(goto="write", update={"messages": [model.invoke("Write")]})

    builder = StateGraph(State).add_node("stop", stop_node()).add_edge(START, "write")
    builder.add_node("write", skipping(bounded_command(Budget(), on_exhausted="stop")(mode.node(write))))
    result = mode.invoke(builder.compile(), QUESTION)
    assert result["messages"][-1].response_metadata["bounded"] == {"outcome": "limit_reached", "reason": "tokens"}
    assert model.calls == 1
