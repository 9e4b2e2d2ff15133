"""Threads that are parked in mid-run, by code that every release can run. Each is named `form/place/limit`.

To store those of a release, with how that release itself ends them:

    PYTHONPATH=<the release>/src python -m tests.releases.threads tests/releases/<its version>
"""

import asyncio
import json
import lzma
import multiprocessing
import os
import signal
import sqlite3
import sys
from contextlib import closing
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command, interrupt

import langgraph_bounded as lb
from langgraph_bounded.middleware import BoundedMiddleware
from langgraph_bounded.testing import ScriptedModel, tool_call

FORMS = ["router", "stock router", "bounded node", "middleware", "wrapped agent", "wrapped graph"]
PLACES = [
    *("before tools", "after tools", "approval", "in a tool", "in a sub-agent", "in a bounded sub-agent"),
    *("continue", "killed in the model", "killed after a write"),
]
LIMITS = {"attempts": 4, "tokens": 650, "tool_calls": 7, "repeats": 3, "quotas": 650}
QUESTION = {"messages": [("user", "What is the weather?")]}
PAIR = AIMessage("", tool_calls=[*tool_call("book", city="Oslo").tool_calls, *tool_call("look").tool_calls])


class State(MessagesState, lb.BoundedState):
    pass


def names():
    """Those that this release can build: each form at each place, with the limits in turns, and in mid-streak."""
    for form, place, (turn, limit) in product(FORMS, PLACES, enumerate(LIMITS)):
        is_its_turn = turn == (FORMS.index(form) + PLACES.index(place)) % len(LIMITS)
        is_wanted = is_its_turn or (limit == "repeats" and place in ("after tools", "continue"))
        needs_0_2 = form.startswith("wrapped") or limit == "quotas"
        cannot_be = (form, place) == ("wrapped agent", "continue") or (limit == "quotas" and "router" in form)
        if is_wanted and not cannot_be and (hasattr(lb, "with_budget") or not needs_0_2):
            yield f"{form}/{place}/{limit}"


class Thread:
    """Its checkpoints, guarded writes and quota are all in the SQLite file at `path`."""

    def __init__(self, name, path, ledger):
        self.name, self.path, self.ledger = name, str(path), ledger
        self.form, self.place, self.limit = name.split("/")
        self.config = {"configurable": {"thread_id": name}, "recursion_limit": 100}
        self.model, self.helper = ScriptedModel(self.reply), ScriptedModel(self.helpers_reply)
        self.is_parking, self.looks, self.bookings = False, 0, 0

    def die_at(self, place):
        if self.is_parking and self.place == place:
            os.kill(os.getpid(), signal.SIGKILL)

    def reply(self, messages):
        if self.model.calls == 3:
            self.die_at("killed in the model")
        return PAIR

    def helpers_reply(self, messages):
        return "Rain." if messages[-1].type == "tool" else tool_call("confirm")

    def tools(self):
        @lb.idempotent("book", ledger=self.ledger, key="city", scope="thread")
        def book_once(city):
            self.bookings += 1
            return "Booked."

        @tool(description="Book a trip.")
        def book(city: str):
            booked = book_once(city)
            if self.model.calls == 2:
                self.die_at("killed after a write")
            return booked

        @tool(description="Ask a person.")
        def confirm():
            return interrupt("Sure?")

        @tool(description="Look up the weather.")
        def look():
            if self.place == "in a tool":
                lb.spend(tokens=10)
                interrupt("Sure?")
            elif "sub-agent" in self.place:
                middleware = [BoundedMiddleware(lb.Budget(attempts=3))] if "bounded" in self.place else []
                create_agent(self.helper, [confirm], middleware=middleware).invoke(QUESTION)
            self.looks += 1
            return "Rain."

        return [book, look]

    def budget(self):
        if self.limit == "quotas":
            return lb.Budget(quotas=[lb.Quota("chat", ledger=self.ledger, scope="thread", tokens=LIMITS["quotas"])])
        return lb.Budget(**{self.limit: LIMITS[self.limit]})

    def build(self, saver):
        breakpoints = {"before tools": {"interrupt_before": ["tools"]}, "after tools": {"interrupt_after": ["tools"]}}
        build = self.agent if self.form in ("middleware", "wrapped agent") else self.graph
        return build(self.budget(), self.place == "continue", checkpointer=saver, **breakpoints.get(self.place, {}))

    def agent(self, budget, asks, **options):
        middleware = [BoundedMiddleware(budget, ask=asks)] if self.form == "middleware" else []
        middleware += [HumanInTheLoopMiddleware({"look": True})] if self.place == "approval" else []
        agent = create_agent(self.model, self.tools(), middleware=middleware, **options)
        return agent if self.form == "middleware" else lb.with_budget(agent, budget)

    def graph(self, budget, asks, **options):
        def model(state):
            return {"messages": [self.model.invoke(state["messages"])]}

        def approve(state):
            if self.place == "approval":
                interrupt("Sure?")

        is_wrapped = self.form == "wrapped graph"
        meter = lb.bounded(budget, when_spent="skip") if self.form == "bounded node" else lb.metered
        tool_node = ToolNode if is_wrapped or self.form == "stock router" else lb.tool_node
        builder = StateGraph(MessagesState if is_wrapped else State)
        builder.add_node("model", model if is_wrapped else meter(model)).add_node("tools", tool_node(self.tools()))
        builder.add_edge(START, "model").add_edge("tools", "model").add_node("stop", lb.stop_node())
        builder.add_node("ask", lb.continue_node(goto="model" if is_wrapped else "tools", otherwise="stop"))
        last = "model"
        if self.place == "approval":
            builder.add_node(approve).add_edge("model", last := "approve")
        if is_wrapped:
            graph = builder.add_conditional_edges(last, tools_condition).compile(**options)
            return lb.with_budget(graph, budget, on_exhausted="ask" if asks else None)
        router = lb.bounded_router(tools_condition, budget, on_exhausted="ask" if asks else "stop")
        return builder.add_conditional_edges(last, router).compile(**options)

    def invoke(self, given, is_async=False):
        async def ainvoke():
            async with AsyncSqliteSaver.from_conn_string(self.path) as saver:
                await self.build(saver).ainvoke(given, self.config, durability="sync")

        if is_async:
            asyncio.run(ainvoke())
        else:
            with SqliteSaver.from_conn_string(self.path) as saver:
                self.build(saver).invoke(given, self.config, durability="sync")

    def state(self):
        with SqliteSaver.from_conn_string(self.path) as saver:
            return self.build(saver).get_state(self.config)

    def answer(self, state, may_continue=True):
        if not state.interrupts:
            return None
        is_of_agent = self.place == "approval" and self.form in ("middleware", "wrapped agent")
        answer = {"decisions": [{"type": "approve"}]} if is_of_agent else may_continue or self.place != "continue"
        return Command(resume={asked.id: answer for asked in state.interrupts})

    def park(self):
        """At its second pause, so that a round lies behind it. "Continue?" comes after several."""
        self.is_parking = True
        self.invoke(QUESTION)
        if self.place != "continue":
            self.invoke(self.answer(self.state()))

    def finish(self, is_async=False):
        """Approve everything, but only the first "continue?". Returns how it ended, and what really ran."""
        resumes = 0
        while (state := self.state()).next or state.interrupts:
            self.invoke(self.answer(state, may_continue=resumes == 0), is_async)
            resumes += 1
            assert resumes < 20
        ended = lb.report(state)
        return (
            f"{ended.outcome} {ended.reason}: {ended.attempts} attempts, {ended.tokens} tokens, "
            f"{ended.tool_calls} tool calls. Since parked: {self.model.calls + self.helper.calls} replies, "
            f"{self.looks} looks, {self.bookings} bookings, {resumes} resumes."
        )


def restore(dump, path):
    with closing(sqlite3.connect(path)) as database:
        database.executescript(dump)


def _park(name, path):
    with lb.open_ledger(f"sqlite:///{path}") as ledger:
        Thread(name, path, ledger).park()


def _last_checkpoints(path):
    with closing(sqlite3.connect(path)) as database:
        for table in ("writes", "checkpoints"):
            latest = f"SELECT max(checkpoint_id) FROM checkpoints AS c WHERE c.checkpoint_ns = {table}.checkpoint_ns"
            database.execute(f"DELETE FROM {table} WHERE checkpoint_id < ({latest})")
        return "\n".join(database.iterdump())


def _store(name):
    with TemporaryDirectory() as folder:
        process = multiprocessing.get_context("fork").Process(target=_park, args=[name, f"{folder}/parked.db"])
        process.start()
        process.join()
        assert process.exitcode == (-signal.SIGKILL if "killed" in name else 0), name
        restore(dump := _last_checkpoints(f"{folder}/parked.db"), path := f"{folder}/resumed.db")
        with lb.open_ledger(f"sqlite:///{path}") as ledger:
            thread = Thread(name, path, ledger)
            return (dump, thread.finish()) if thread.state().next else None


if __name__ == "__main__":
    stored = {name: found for name in names() if (found := _store(name))}
    dumps, endings = ({name: found[part] for name, found in stored.items()} for part in (0, 1))
    Path(f"{sys.argv[1]}.threads.xz").write_bytes(lzma.compress(json.dumps(dumps).encode()))
    Path(f"{sys.argv[1]}.endings.json").write_text(json.dumps(endings, indent=0) + "\n")
