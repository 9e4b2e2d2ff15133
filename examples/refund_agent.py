"""A refund agent from `create_agent`, with limits, an approval, a guarded refund and retries.

The lines marked `# bounded` are all that this library adds. Set `LEDGER_URL` to keep the ledger.
"""

import os

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from langgraph_bounded import Budget, idempotent, open_ledger, report
from langgraph_bounded.middleware import BoundedMiddleware, TransientRetryMiddleware
from langgraph_bounded.testing import ScriptedModel, tool_call

model = ScriptedModel([tool_call("refund", order_id="A-17", amount=25.0)])  # It never stops asking.
if {"OPENAI_BASE_URL", "OPENAI_API_KEY", "OPENAI_MODEL"} <= os.environ.keys():
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model=os.environ["OPENAI_MODEL"], max_retries=0)

payments = []
ledger = open_ledger(os.getenv("LEDGER_URL", "memory://"))  # bounded


@tool
@idempotent("refund", ledger=ledger, key="order_id", scope="global")  # bounded
def refund(order_id: str, amount: float) -> str:
    """Refund an order."""
    payments.append((order_id, amount))
    return f"Refunded {amount:.2f} for {order_id}."


graph = create_agent(
    model,
    [refund],
    middleware=[
        BoundedMiddleware(Budget(attempts=8, tokens=20_000, deadline=60, repeats=3)),  # bounded
        TransientRetryMiddleware(),  # bounded
        HumanInTheLoopMiddleware({"refund": True}),
    ],
)

if __name__ == "__main__":
    graph.checkpointer = InMemorySaver()  # LangGraph's server brings its own.
    config = {"configurable": {"thread_id": "1"}}
    result = graph.invoke({"messages": [("user", "Please refund the 25 dollars of order A-17.")]}, config)
    while "__interrupt__" in result:
        decisions = [{"type": "approve"} for _ in result["__interrupt__"][0].value["action_requests"]]
        result = graph.invoke(Command(resume={"decisions": decisions}), config)
    print(result["messages"][-1].text, f"Paid: {payments}", sep="\n")
    print(report(result))  # bounded
