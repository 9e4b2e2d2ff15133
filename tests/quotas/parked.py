"""Two threads that stop at "continue?". `formats/parked.sql` is what version 0.1.0 stored for them.

It uses nothing that is newer than that version. The graph keeps a `Budget` and a `Report` in its state.
"""

from langchain.agents import create_agent
from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import tools_condition

from langgraph_bounded import (
    BoundedState,
    Budget,
    Report,
    bounded,
    bounded_router,
    continue_node,
    report,
    stop_node,
    tool_node,
)
from langgraph_bounded.middleware import BoundedMiddleware


class State(MessagesState, BoundedState):
    budget: Budget
    so_far: Report


@tool
def weather(city: str) -> str:
    """Look up the weather."""
    return "unavailable"


def graph(model, budget, saver):
    @bounded(budget, when_spent="skip")
    def llm(state):
        return {"messages": [model.invoke(state["messages"])], "so_far": report(state), "budget": Budget(tokens=9)}

    builder = StateGraph(State).add_node(llm).add_node("tools", tool_node([weather]))
    builder.add_node("ask", continue_node(goto="tools", otherwise="stop")).add_node("stop", stop_node())
    builder.add_conditional_edges("llm", bounded_router(tools_condition, budget, on_exhausted="ask"))
    return builder.add_edge(START, "llm").add_edge("tools", "llm").compile(saver)


def agent(model, budget, saver):
    return create_agent(model, [weather], middleware=[BoundedMiddleware(budget, ask=True)], checkpointer=saver)
