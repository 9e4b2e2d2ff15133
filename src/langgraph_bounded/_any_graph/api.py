"""`with_budget`, and the tally that it gives to a graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self, TypeVar, cast

from langchain_core.runnables import Runnable
from langgraph.constants import START
from langgraph.graph import StateGraph
from langgraph.pregel import Pregel

from .._budget.budget import BudgetSource, checked_source
from .._budget.labels import Progress, checked_progress
from .._budget.tally import KEY, Tally
from .._engine.channel import TallyChannel
from .._engine.closing import Notice, checked_notice
from .._engine.last_word import checked_wrap_up
from .._engine.preparing import prepare
from .._engine.scope import Scope
from .._errors import UsageError
from .._langgraph.graphs import copy_with_channel, state_reader
from .._langgraph.invocation import Invocation, Step
from .._langgraph.steps import hook_own_steps
from .._langgraph.task import Task
from .._shared.callables import is_named
from .exits import Exits, OnExhausted
from .gate import Gate, before_step
from .graph_run import GraphRun, caller_among
from .net import Terms
from .walk import without_walk

Graph = TypeVar("Graph", bound=Pregel[Any, Any, Any, Any])


def with_budget(
    graph: Graph,
    budget: BudgetSource,
    *,
    on_exhausted: OnExhausted | None = None,
    message: Notice | None = None,
    wrap_up: Runnable[Any, Any] | None = None,
    progress: Progress | None = None,
) -> Graph:
    """Apply a budget to any compiled graph, with the subgraphs and sub-agents in it. Read the outcome with `report`.

    Every model call is counted and every cycle is bounded, with no mixin, decorator, router or checkpointer. A limit
    ends the whole run without an exception: open tool calls are answered, and a marked notice comes last. An
    `@entrypoint` has no state to return, so it raises `BudgetExceeded`.

    Args:
        graph: A compiled graph. It is left as it was, and a thread opens under it and under the result.
        budget: A `Budget`, or a function from the state to one.
        on_exhausted: Where to go at a stop, so that the work so far is used. A name is a node of `graph`. In a list, a
            name matches at any depth, `"research/summarise"` matches one, and `"*/summarise"` one in a graph that
            cannot be seen before it runs. Each graph under way goes to the first of them that it has, and that node
            and those after it run once. A mapping from reason to either needs a `"default"` entry.
        message: The text of the notice, or a function from the `Report` to it.
        wrap_up: A chat model that writes the last message in place of the notice, without tools, unless a named node
            of `graph` ran.
        progress: A function of the state that gives what `repeats` watches, or `watch_calls(...)`.

    Returns:
        A copy of the graph, whose results also have the key `bounded_tally`.

    Example:
        ```python
        graph = with_budget(builder.compile(), Budget(attempts=20, tokens=200_000, deadline=120))
        print(report(graph.invoke(question)))
        ```
    """
    _check_graph_type(graph)
    if wrap_up is not None and START not in graph.nodes:
        raise ValueError("An @entrypoint has no history for wrap_up to end. Leave it out, and catch BudgetExceeded.")
    terms = Terms(
        checked_source(budget),
        Exits(graph, on_exhausted),
        checked_notice(message),
        checked_wrap_up("wrap_up", wrap_up),
        checked_progress(progress),
        state_reader(graph),
    )
    prepare()
    existing = graph.channels.get(KEY)
    if isinstance(existing, GatedTally):
        channel = GatedTally(existing.typ, KEY, [terms, *existing.terms], is_in_schema=existing.is_in_schema)
    elif existing is None or isinstance(existing, TallyChannel):
        channel = GatedTally(dict, KEY, [terms], is_in_schema=existing is not None)
    else:
        raise UsageError(f"The graph's state has a key {KEY!r} of its own, which with_budget needs. Rename it.")
    return cast("Graph", copy_with_channel(graph, KEY, channel))


def _check_graph_type(graph: object) -> None:
    if isinstance(graph, StateGraph):
        raise TypeError("with_budget takes a compiled graph. Write with_budget(builder.compile(), budget).")
    if is_named(graph, "RemoteGraph"):
        raise TypeError(
            "A RemoteGraph runs on its server, where no budget of this process can reach it. "
            "Call with_budget in the code that the server runs."
        )
    if not isinstance(graph, Pregel):
        raise TypeError(
            f"with_budget takes a compiled graph, such as builder.compile() or create_agent(...), not a "
            f"{type(graph).__name__}. For a function or another Runnable, use @bounded."
        )


class GatedTally(TallyChannel):
    """A tally that gives each of its invocations a gate.

    Args:
        terms: Those of each `with_budget` call around the graph, outermost first.
        is_in_schema: Whether the graph had the tally before, from a mixin or the middleware.
    """

    def __init__(self, typ: Any, key: str, terms: Sequence[Terms], *, is_in_schema: bool) -> None:
        super().__init__(typ, key)
        self.terms, self.is_in_schema = terms, is_in_schema
        self._shown: tuple[Tally | None, Tally] = None, {}
        self._last_streamed: Tally | None = None
        self._is_streamed = True

    def blank(self) -> Self:
        return type(self)(self.typ, self.key, self.terms, is_in_schema=self.is_in_schema)

    def open(self, checkpoint: Any, invocation: Invocation, caller: Task | None, around: Scope | None) -> None:
        super().open(checkpoint, invocation, caller, around)
        calling_task = caller_among(hook_own_steps(invocation, before_step) or ())
        self.observer = Gate(GraphRun(self, invocation, self.terms, calling_task))

    def get(self) -> Tally:
        """For results and streams: a copy without the walk, which `show_ending` may change."""
        if paused := self.tally_at_interrupt():
            return without_walk(paused)
        if self._shown[0] is not (tally := self.checkpoint()):
            self._shown = tally, without_walk(tally)
        if self._is_streamed:
            self._last_streamed = self._shown[1]
        return self._shown[1]

    def apply(self, step: Step) -> bool:
        if is_applied := super().apply(step):
            self._last_streamed = None if step.begins_run else self._last_streamed
            self._is_streamed = bool(self.invocation and self.invocation.streams_state_after(step))
        if not (self.invocation or step.ran) and "way_out" in (walk := self.run.tally.get("walk", {})):
            is_answered = any(task.name in walk["waiting"] for task in step.tasks)
            self.run.tally["walk"] = walk | {"diverted": not is_answered}
        return is_applied

    def show_ending(self, invocation: Invocation) -> None:
        """A run within its budget streams no more than the bare graph, so its last streamed tally is updated."""
        if self.is_in_schema or self._is_stopped() or self._last_streamed is None or invocation.is_served():
            super().show_ending(invocation)
        elif not self._is_streamed:
            self._last_streamed.update(self.run.tally)
