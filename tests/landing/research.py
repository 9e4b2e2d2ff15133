"""A graph shaped like a deep researcher. It knows nothing of the library."""

import asyncio
import itertools
import operator
from typing import Annotated, Literal

from langchain_core.runnables.config import ContextThreadPoolExecutor
from langchain_core.tools import StructuredTool
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from typing_extensions import TypedDict

from langgraph_bounded import set_price
from langgraph_bounded.testing import ScriptedModel, tool_call

set_price("researcher", input=10, output=10)  # A call costs a tenth of a cent.


class Summary(TypedDict):
    summary: str


class Researching(MessagesState, Summary): ...


class Supervising(MessagesState):
    notes: Annotated[list, operator.add]


def asking(mode, model, update):
    """A node that calls `model` with its history, and returns `update(state, reply)`."""

    def node(state):
        return update(state, model.invoke(state["messages"]))

    async def anode(state):
        return update(state, await model.ainvoke(state["messages"]))

    return anode if mode.is_async else node


class Research:
    """`paid_for` has each finding that a search has returned. The report should have them all."""

    def __init__(self, mode, *, searches=None, width=3, on_search=lambda: None, repeats=False):
        self.mode, self.width, self.paid_for = mode, width, []
        numbers = itertools.count()

        def search():
            on_search()
            self.paid_for.append(finding := "fact-0." if repeats else f"fact-{next(numbers)}.")
            return finding

        def think(messages):
            return "Enough." if searches and len(messages) > 2 * searches else tool_call("search")

        def copy(messages):
            return " ".join(message.text for message in messages if "fact-" in message.text) or "Nothing."

        self.search = StructuredTool.from_function(search, description="Search.")
        self.thinker, self.summariser, self.writer, self.planner = (
            ScriptedModel(script, model_name="researcher") for script in (think, copy, copy, ["Go on."])
        )

    @property
    def tokens(self):
        return sum(model.tokens_served for model in (self.thinker, self.summariser, self.writer, self.planner))

    def researcher(self):
        builder = StateGraph(Researching, output_schema=Summary).add_edge(START, "think").add_edge("tools", "think")
        builder.add_node("think", asking(self.mode, self.thinker, lambda state, reply: {"messages": [reply]}))
        builder.add_node("summarise", asking(self.mode, self.summariser, lambda state, reply: {"summary": reply.text}))
        builder.add_node("tools", ToolNode([self.search]))
        return builder.add_conditional_edges("think", tools_condition, {"tools": "tools", END: "summarise"}).compile()

    def graph(self, checkpointer=None, rounds=None):
        researcher, topics = self.researcher(), [{"messages": f"Topic {n}"} for n in range(self.width)]

        def notes_of(results):
            found = [result["summary"] for result in results if "summary" in result]
            return {"notes": found, "messages": [("ai", note) for note in found]}

        def research(state):
            with ContextThreadPoolExecutor() as pool:
                return notes_of(list(pool.map(researcher.invoke, topics)))

        async def aresearch(state):
            return notes_of(await asyncio.gather(*map(researcher.ainvoke, topics)))

        def route(state) -> Literal["research", "write_report"]:
            return "write_report" if rounds and len(state["notes"]) >= rounds * self.width else "research"

        builder = StateGraph(Supervising).add_edge(START, "plan").add_edge("research", "plan")
        builder.add_node("plan", asking(self.mode, self.planner, lambda state, reply: None))
        builder.add_node("research", aresearch if self.mode.is_async else research)
        builder.add_node("write_report", asking(self.mode, self.writer, lambda state, reply: {"messages": [reply]}))
        return builder.add_conditional_edges("plan", route).compile(checkpointer)
