"""`with_budget`, and the tally that it gives to a graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Self, TypeVar, cast

from langgraph.constants import END, START
from langgraph.graph import StateGraph
from langgraph.pregel import Pregel

from .._budget.budget import BudgetSource, checked_source
from .._budget.labels import Progress, by_reason, checked_progress, listed
from .._budget.tally import KEY, Tally
from .._engine.channel import TallyChannel
from .._engine.closing import Notice, checked_notice
from .._engine.preparing import prepare
from .._engine.scope import Scope
from .._errors import UsageError
from .._langgraph.graphs import copy_with_channel, state_reader
from .._langgraph.invocation import Invocation, Step
from .._langgraph.steps import hook_own_steps
from .._langgraph.task import Task
from .._shared.callables import is_named
from .gate import Gate, before_step
from .graph_run import GraphRun, caller_among
from .net import Terms

Graph = TypeVar("Graph", bound=Pregel[Any, Any, Any, Any])


def with_budget(
    graph: Graph,
    budget: BudgetSource,
    *,
    on_exhausted: str | Mapping[str, str] | None = None,
    message: Notice | None = None,
    progress: Progress | None = None,
) -> Graph:
    """Hold any compiled graph to a budget, with the subgraphs and sub-agents in it. Read the outcome with `report`.

    Every model call is metered and every cycle is held, with no mixin, decorator, router or checkpointer. A limit
    ends the whole run without an exception: open tool calls are answered, and a marked notice comes last. An
    `@entrypoint` has no state to return, so it raises `BudgetExceeded`.

    Args:
        graph: A compiled graph. It is left as it was, and a thread opens under it and under the result.
        budget: A `Budget`, or a function from the state to one.
        on_exhausted: The node to go to at a stop, in place of the notice, or a mapping from reason to node with a
            `"default"` entry. It and the nodes after it run once. Without it, no further node runs.
        message: The text of the notice, or a function from the `Report` to it.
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
    terms = Terms(
        checked_source(budget),
        _checked_exits(graph, on_exhausted),
        checked_notice(message),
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
            "A RemoteGraph runs on its server, where no budget of this process can hold it. "
            "Call with_budget in the code that the server runs."
        )
    if not isinstance(graph, Pregel):
        raise TypeError(
            f"with_budget takes a compiled graph, such as builder.compile() or create_agent(...), not a "
            f"{type(graph).__name__}. For a function or another Runnable, use @bounded."
        )


def _checked_exits(graph: Pregel[Any, Any, Any, Any], on_exhausted: Any) -> dict[str, Any]:
    exits = by_reason(on_exhausted)
    # An `@entrypoint` has no `START` node, and no other node to go to.
    nodes = [name for name in graph.nodes if not name.startswith("__")] if START in graph.nodes else []
    if unknown := [name for name in exits.values() if name != END and name not in nodes]:
        fix = f"Use one of {listed(nodes)}." if nodes else "Leave it out, and catch BudgetExceeded."
        raise ValueError(f"on_exhausted names {listed(unknown)}, which is not a node of the graph. {fix}")
    return exits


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

    def checkpoint(self) -> Tally:
        return super().get()

    def get(self) -> Tally:
        """For results and streams: a copy without the walk, which `show_ending` may change."""
        tally = super().get()
        if self._shown[0] is not tally:
            self._shown = tally, tally.copy()
            self._shown[1].pop("walk", None)
        if self._is_streamed:
            self._last_streamed = self._shown[1]
        return self._shown[1]

    def apply(self, step: Step) -> bool:
        if is_applied := super().apply(step):
            self._last_streamed = None if step.begins_run else self._last_streamed
            self._is_streamed = bool(self.invocation and self.invocation.streams_state_after(step))
        return is_applied

    def show_ending(self, invocation: Invocation) -> None:
        """A run within its budget streams no more than the bare graph, so its last streamed tally is updated."""
        if self.is_in_schema or "stop" in self.run.tally or self._last_streamed is None:
            super().show_ending(invocation)
        elif not self._is_streamed:
            self._last_streamed.update(self.run.tally)
