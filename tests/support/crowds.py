"""Many model calls at once, under each front end that admits calls one by one."""

import asyncio
import threading
import time

from langchain.agents import create_agent
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.tools import StructuredTool
from langgraph.graph import START, StateGraph
from langgraph.types import Send

from langgraph_bounded import BoundedState, bounded, with_budget
from langgraph_bounded.middleware import BoundedMiddleware
from langgraph_bounded.testing import ScriptedModel

from .loops import State

FORMS = ["bounded", "middleware", "with_budget"]
PLAN = 10
"""The tokens of each call of a planner."""


def reply_of(input, output, text="Done.", **fields):
    usage = {"input_tokens": input, "output_tokens": output, "total_tokens": input + output}
    return AIMessage(text, usage_metadata=usage, **fields)


class Slow(ScriptedModel):
    """It takes `seconds`, or waits until `together` calls have begun. `peak` is the most that were under way."""

    seconds: float = 0.0
    together: int = 0
    begun: int = 0
    peak: int = 0
    max_tokens: int | None = None
    lock: object = threading.Lock()

    def _pauses(self):
        with self.lock:
            self.begun += 1
            self.peak = max(self.peak, self.begun - self.calls)
        yield self.seconds
        give_up_at = time.monotonic() + 20
        while self.begun < self.together:
            assert time.monotonic() < give_up_at, "the calls did not run side by side"
            yield 0.005

    def _generate(self, messages, *args, **kwargs):
        for seconds in self._pauses():
            time.sleep(seconds)
        return super()._generate(messages)

    async def _agenerate(self, messages, *args, **kwargs):
        for seconds in self._pauses():
            await asyncio.sleep(seconds)
        return super()._generate(messages)


class Talker(ScriptedModel):
    """It streams `length` chunks of one token, as text, as reasoning or as a tool call, and then the usage."""

    length: int
    kind: str = "text"
    pause: float = 0.0
    sent: list = []  # noqa: RUF012

    def __init__(self, length, **fields):
        super().__init__(["unused"], length=length, **fields)

    def _chunks(self):
        self.calls += 1
        if self.kind == "call":
            yield AIMessageChunk(
                "", tool_call_chunks=[{"name": "weather", "args": '{"city": "', "id": "a", "index": 0}]
            )
        fields = {
            "text": {"content": "la "},
            "reasoning": {"content": "", "additional_kwargs": {"reasoning_content": "la "}},
            "call": {"content": "", "tool_call_chunks": [{"name": None, "args": "la ", "id": None, "index": 0}]},
        }
        for _ in range(self.length):
            self.sent.append(1)
            yield AIMessageChunk(**fields[self.kind])
        yield AIMessageChunk("", usage_metadata=reply_of(5, self.length).usage_metadata, chunk_position="last")

    def _stream(self, *args, **kwargs):
        for chunk in self._chunks():
            time.sleep(self.pause)
            yield ChatGenerationChunk(message=chunk)

    async def _astream(self, *args, **kwargs):
        for chunk in self._chunks():
            await asyncio.sleep(self.pause)
            yield ChatGenerationChunk(message=chunk)


def asking(model, prompt="Work.", **options):
    """A job: a sync and an async function that do the same."""
    return lambda: model.invoke(prompt, **options), lambda: model.ainvoke(prompt, **options)


def node_of(job, is_async):
    def node(state):
        job[0]()

    async def anode(state):
        await job[1]()

    return anode if is_async else node


def crowd(form, mode, budget, jobs):
    """A planner's call, and then all the jobs at once: as `Send`s of one node, or as an agent's tool calls."""
    if form == "middleware":

        async def awork(number: int):
            await jobs[number][1]()

        def work(number: int):
            jobs[number][0]()

        calls = [{"name": "work", "args": {"number": number}, "id": None} for number in range(len(jobs))]
        planner = ScriptedModel([reply_of(PLAN - 1, 1, "", tool_calls=calls), reply_of(PLAN - 1, 1)])
        tool = StructuredTool.from_function(work, awork if mode.is_async else None, description="Work.")
        return create_agent(planner, [tool], middleware=[BoundedMiddleware(budget)])

    async def aworker(number):
        await jobs[number][1]()

    held = bounded(budget, when_spent="skip") if form == "bounded" else lambda node: node
    builder = StateGraph(State).add_edge(START, "plan")
    builder.add_node("plan", held(node_of(asking(ScriptedModel([reply_of(PLAN - 1, 1)])), mode.is_async)))
    builder.add_node("work", held(aworker if mode.is_async else lambda number: jobs[number][0]() and None))
    graph = builder.add_conditional_edges("plan", lambda state: [Send("work", n) for n in range(len(jobs))]).compile()
    return graph if form == "bounded" else with_budget(graph, budget)


def side_by_side(budget, **nodes):
    """A graph under `with_budget`, whose nodes all run in its one step."""
    builder = StateGraph(BoundedState)
    for name, node in nodes.items():
        builder.add_node(name, node).add_edge(START, name)
    return with_budget(builder.compile(), budget)


class Relay(ScriptedModel):
    """A router or a guard: it returns the reply of the model `inner`."""

    inner: object

    def __init__(self, inner, **fields):
        super().__init__(["unused"], inner=inner, **{"model_name": "router", **fields})

    def _generate(self, messages, *args, **kwargs):
        return ChatResult(generations=[ChatGeneration(message=self.inner.invoke(messages))])

    async def _agenerate(self, messages, *args, **kwargs):
        return ChatResult(generations=[ChatGeneration(message=await self.inner.ainvoke(messages))])

    def _stream(self, messages, *args, **kwargs):
        for chunk in self.inner.stream(messages):
            yield ChatGenerationChunk(message=chunk)

    async def _astream(self, messages, *args, **kwargs):
        async for chunk in self.inner.astream(messages):
            yield ChatGenerationChunk(message=chunk)
