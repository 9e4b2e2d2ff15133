"""A service for many tenants, with a cap on each conversation and one on each tenant's day.

The tenant and its plan come from `context=`. Set `LEDGER_URL` to share the counts with other workers.
"""

import asyncio
import os
from dataclasses import dataclass

from langchain.agents import create_agent
from langgraph.checkpoint.memory import InMemorySaver

from langgraph_bounded import Budget, Quota, open_ledger, report
from langgraph_bounded.middleware import BoundedMiddleware
from langgraph_bounded.testing import ScriptedModel

model = ScriptedModel(["Happy to help."])  # Each reply takes 100 tokens.
if {"OPENAI_BASE_URL", "OPENAI_API_KEY", "OPENAI_MODEL"} <= os.environ.keys():
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model=os.environ["OPENAI_MODEL"])

TOKENS_A_DAY = {"free": 500, "pro": 50_000}
ledger = open_ledger(os.getenv("LEDGER_URL", "memory://"))


@dataclass
class Customer:
    tenant: str
    plan: str


def tenant(config, runtime):
    return runtime.context.tenant


def daily(plan: str) -> Quota:
    """The count belongs to the name, the period and the tenant, so a change of plan keeps what was spent."""
    return Quota("daily", ledger=ledger, scope=tenant, per="day", tokens=TOKENS_A_DAY[plan])


conversation = Quota("conversation", ledger=ledger, scope="thread", calls=3)


def budget(state, runtime):
    return Budget(attempts=10, deadline=60, quotas=[conversation, daily(runtime.context.plan)])


def notice(stopped):
    return {
        "conversation": "This conversation has reached its limit. Please start a new one.",
        "daily": "Today's allowance is used up. Come back tomorrow, or upgrade.",
    }.get(stopped.detail, "I could not finish that.")


graph = create_agent(
    model,
    middleware=[BoundedMiddleware(budget, message=notice)],
    context_schema=Customer,
    checkpointer=InMemorySaver(),
)


async def chat(customer: Customer, conversation_id: str, text: str) -> str:
    """What a request handler calls."""
    config = {"configurable": {"thread_id": f"{customer.tenant}/{conversation_id}"}}
    result = await graph.ainvoke({"messages": [("user", text)]}, config, context=customer)
    return f"{result['messages'][-1].text} [{report(result)}]"


async def main():
    acme, globex = Customer("acme", "pro"), Customer("globex", "free")
    print("One long conversation:")
    for _ in range(4):
        print(" ", await chat(acme, "support", "And another thing."))

    print("Seven conversations at once, on the free plan:")
    for reply in sorted(await asyncio.gather(*(chat(globex, f"chat {n}", "Hello!") for n in range(7)))):
        print(" ", reply)

    print("After an upgrade:")
    globex.plan = "pro"
    print(" ", await chat(globex, "chat 0", "Hello again!"))

    for customer in (acme, globex):
        status = await daily(customer.plan).astatus(customer.tenant)
        print(f"{customer.tenant}: {status.tokens} tokens spent, {status.tokens_left} left until {status.resets_at}")


if __name__ == "__main__":
    with ledger:
        asyncio.run(main())
