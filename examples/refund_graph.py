"""The refund agent as a graph of your own, with limits, an approval, a guarded refund and retries.

The lines marked `# bounded` are all that this library adds. Set `LEDGER_URL` to keep the ledger.
"""

import os

from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import tools_condition
from langgraph.types import Command, interrupt

import langgraph_bounded as lb
from langgraph_bounded.testing import ScriptedModel, tool_call


class State(MessagesState, lb.BoundedState): ...  # bounded


budget = lb.Budget(attempts=8, tokens=20_000, deadline=60, repeats=3)  # bounded
ledger = lb.open_ledger(os.getenv("LEDGER_URL", "memory://"))  # bounded
payments = []


@lb.idempotent("refund", ledger=ledger, key="order_id", scope="global")  # bounded
def pay(order_id: str, amount: float) -> str:
    payments.append((order_id, amount))
    return f"Refunded {amount:.2f} for {order_id}."


@tool
def refund(order_id: str, amount: float) -> str:
    """Refund an order."""
    approved = interrupt({"order_id": order_id, "amount": amount})  # Ask first, and guard only the write.
    return pay(order_id, amount) if approved is True else "The refund was not approved."


model = ScriptedModel([tool_call("refund", order_id="A-17", amount=25.0)])  # It never stops asking.
if {"OPENAI_BASE_URL", "OPENAI_API_KEY", "OPENAI_MODEL"} <= os.environ.keys():
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model=os.environ["OPENAI_MODEL"], max_retries=0).bind_tools([refund])


def llm(state: State):
    return {"messages": [model.invoke(state["messages"])]}


builder = StateGraph(State)
builder.add_node("start", lb.start_node())  # bounded
builder.add_node("llm", llm, retry_policy=lb.retry_policy())  # bounded
builder.add_node("tools", lb.tool_node([refund]))  # bounded
builder.add_node("stop", lb.stop_node())  # bounded
router = lb.bounded_router(tools_condition, budget, on_exhausted="stop")  # bounded
builder.add_conditional_edges("llm", router)
builder.add_edge(START, "start").add_edge("start", "llm").add_edge("tools", "llm")
graph = builder.compile()

if __name__ == "__main__":
    agent, config = builder.compile(InMemorySaver()), {"configurable": {"thread_id": "1"}}
    result = agent.invoke({"messages": [("user", "Please refund the 25 dollars of order A-17.")]}, config)
    while "__interrupt__" in result:
        result = agent.invoke(Command(resume=True), config)
    print(result["messages"][-1].text, f"Paid: {payments}", sep="\n")
    print(lb.report(result))  # bounded
