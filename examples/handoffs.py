"""Two agents pass a customer back and forth for ever, and one of them refunds the order on each of its turns.

The graph is plain LangGraph. `with_budget` ends the run, and `@idempotent` pays once.
"""

import logging
import os

from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.types import Command

from langgraph_bounded import Budget, idempotent, open_ledger, report, with_budget
from langgraph_bounded.testing import ScriptedModel, tool_call

HAND_OVER, REFUND = tool_call("hand_over").tool_calls, tool_call("refund", order_id="A-17").tool_calls
support = ScriptedModel([AIMessage("That is a matter for billing.", tool_calls=HAND_OVER)])
billing = ScriptedModel([AIMessage("I will refund it. Support does the rest.", tool_calls=REFUND + HAND_OVER)])
if {"OPENAI_BASE_URL", "OPENAI_API_KEY", "OPENAI_MODEL"} <= os.environ.keys():
    from langchain_openai import ChatOpenAI

    support = billing = ChatOpenAI(model=os.environ["OPENAI_MODEL"])

payments = []


@tool
@idempotent("refund", ledger=open_ledger("memory://"), key="order_id", scope="global")
def refund(order_id: str) -> str:
    """Refund an order."""
    payments.append(order_id)
    return "Refunded."


@tool
def hand_over() -> str:
    """Hand the customer over to your colleague."""
    return "Handed over."


def agent(name: str, model, colleague: str):
    tools = {each.name: each for each in (refund, hand_over)}

    def take_turn(state: MessagesState) -> Command:
        reply = model.bind_tools(list(tools.values())).invoke(state["messages"])
        reply.name = name
        results = [tools[call["name"]].invoke(call) for call in reply.tool_calls]
        goto = colleague if any(result.name == "hand_over" for result in results) else name if results else END
        return Command(update={"messages": [reply, *results]}, goto=goto)

    return take_turn


builder = StateGraph(MessagesState).add_edge(START, "support")
builder.add_node("support", agent("support", support, "billing"), destinations=("support", "billing", END))
builder.add_node("billing", agent("billing", billing, "support"), destinations=("support", "billing", END))

graph = with_budget(builder.compile(), Budget(attempts=20, tokens=20_000, deadline=60, repeats=3))

if __name__ == "__main__":
    logging.disable(logging.WARNING)  # The stop is also logged.
    result = graph.invoke({"messages": [("user", "I was charged twice for order A-17.")]})
    for message in result["messages"]:
        if message.type != "tool":
            calls = "".join(f" {call['name']}()" for call in getattr(message, "tool_calls", ()))
            print(f"{message.name or message.type:8} {message.text}{calls}")
    print(f"\nPaid: {payments}\n{report(result)}")
