"""Runs one task of a graph under `with_budget`: metered, cancelled at the deadline, and ended quietly by a stop."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any, NamedTuple, Self

from langchain_core.runnables import Runnable, RunnableConfig
from langgraph.constants import START
from langgraph.errors import GraphBubbleUp, GraphInterrupt, GraphRecursionError, ParentCommand

from .._engine import resume
from .._engine.scope import Scope
from .._errors import BoundedError, BudgetExceeded, UsageError
from .._langgraph.steps import with_task_calls
from .._langgraph.task import Task
from .._shared import clock
from .._shared.log import log_event
from . import closing, deadline, replies
from .graph_run import Caller, GraphRun, Nesting
from .net import NamedNet, Net, NetEnforcer
from .task_calls import TaskCalls


class Guard(NamedTuple):
    """Stands in for what a task runs, which is its node and then its edges. Each attempt is a `RunningTask`."""

    runnable: Runnable[Any, Any]
    graph: GraphRun
    rounds_used: Callable[[], int]
    """Gives the rounds that the loops around the task have ended."""
    lineage: tuple[str, ...]
    """For a `@task`: the names of those that it was called from, and its own."""
    resumes_landing: bool
    """Whether the task runs again although the run is stopped, because a graph in it was landing."""

    def invoke(self, input: Any, config: RunnableConfig) -> Any:
        with RunningTask(self, input, config) as task:
            call = partial(self.runnable.invoke, input, task.config)
            for scope in task.scopes():
                call = partial(scope.call, call)
            return call()

    async def ainvoke(self, input: Any, config: RunnableConfig, work: Any = None) -> Any:
        with RunningTask(self, input, config) as task:
            call = partial(work or self.runnable.ainvoke, input, task.config)
            if found := deadline.nearest(self.graph.nets):
                refusal = partial(found[0].refusal, task.task, task.account)
                call = partial(deadline.until_deadline, call, *found, task.nesting, refusal)
            for scope in task.scopes():
                call = partial(scope.acall, call)
            return await call()

    async def astream(self, input: Any, config: RunnableConfig) -> AsyncIterator[Any]:
        """LangGraph takes each chunk as a sign of life. The work has a task of its own, which a deadline can cancel."""
        chunks: asyncio.Queue[list[Any]] = asyncio.Queue()

        async def stream(input: Any, config: RunnableConfig) -> None:
            async for chunk in self.runnable.astream(input, config):
                chunks.put_nowait([chunk])

        work = asyncio.ensure_future(self.ainvoke(input, config, stream))
        work.add_done_callback(lambda _: chunks.put_nowait([]))
        try:
            while taken := await chunks.get():
                yield taken[0]
        finally:
            work.cancel()
            await asyncio.wait([work])
        work.result()


class RunningTask(Caller):
    """One attempt of a task."""

    def __init__(self, guard: Guard, input: Any, config: RunnableConfig) -> None:
        graph, task = guard.graph, Task(config)
        super().__init__(graph, task, graph.run.account(task.id, task.name), Nesting(), shares_run=True)
        self._guard, self._input = guard, input
        self.config = with_task_calls(config, self._call_task)
        self._task_calls: TaskCalls | None = None
        # An `@entrypoint` and a `@task` return values, so they cannot end with no update.
        self._is_node = task.name in graph.invocation.node_names and not graph.steps.is_entrypoint
        if guard.resumes_landing:
            self.nesting.landed_at, self.nesting.is_stored = clock.monotonic(), True

    def _call_task(self, *args: Any, **options: Any) -> Any:
        self._task_calls = self._task_calls or TaskCalls(self, self._guard.lineage)
        return self._task_calls.call(*args, **options)

    def scopes(self) -> list[Scope]:
        """Innermost first, an enforcer for each budget that wraps this very graph. Those of outer graphs are in place.

        It raises after a stop. The gate has admitted the step, but a retry or a task that had to queue can be late.
        """
        graph, task, account, rounds_used = self.graph, self.task, self.account, self._guard.rounds_used
        if task.name != START and not self._guard.resumes_landing:
            deadline.halt_if_late(graph.nets)
            if net := graph.stopped_net():
                raise net.refusal(task, account)
        scopes: list[Scope] = []
        for net in graph.nets[len(graph.nets) - len(graph.own_nets) :]:
            scopes.insert(0, scope := NetEnforcer(task, account, net, rounds_used))
            scope.outer = scopes[1] if len(scopes) > 1 else scope.outer
        if not scopes:
            held_by = graph.innermost_net()
            scopes.append(Scope(task, account, held_by.budget if held_by else None, rounds_used))
        if graph.nets is not graph.base_nets:
            scopes[0].stand_ins = self._stand_ins(scopes[0])
        scopes[0].shares_run, scopes[0].running = True, self
        return scopes

    def _stand_ins(self, scope: Scope) -> dict[Scope, Scope]:
        """In a nested graph's named node, the enforcer of the whole task around it gives way to one that may land."""
        named = {net.depth: net for net in self.graph.nets if net not in self.graph.base_nets}
        found: dict[Scope, Scope] = {}
        while outer := scope.outer:
            if (
                isinstance(outer, NetEnforcer)
                and outer.task
                and (net := named.get(outer.net.depth))
                and outer.net is not net
            ):
                found[outer] = NetEnforcer(outer.task, outer.account, net, outer.rounds_used)
                found[outer].running = outer.running
            scope = outer
        return found

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        """End the task, and return whether its error is swallowed."""
        self.config = self._task_calls = None  # type: ignore[assignment]  # They refer back to this object.
        if error is None or isinstance(error, ParentCommand):  # A handoff ends a task well, by way of an exception.
            self._end()
            return False
        if not isinstance(error, Exception):
            return False
        if not (net := self._net_that_absorbs(error)):
            self._let_through(error)
            return False
        if not isinstance(error, BudgetExceeded | GraphRecursionError):
            fields = {"node": self.task.name, "error": type(error).__name__}
            log_event(logging.WARNING, "error_after_stop", "A task of a stopped run failed", **fields)
        self._end(net)
        return True

    def _let_through(self, error: Exception) -> None:
        """The error of a named node comes out as any node's does, although the run is stopped.

        So does an interrupt from before the stop, or the work of the graph that it has paused would be lost.
        """
        graph, is_interrupt = self.graph, isinstance(error, GraphInterrupt)
        is_named = graph.nets is not graph.base_nets
        for caller in graph.callers() if is_named or is_interrupt else ():
            caller.nesting.passes_errors = True
        if is_named and is_interrupt:
            closing.show_stop(graph, self.account.view())

    def _net_that_absorbs(self, error: Exception) -> Net | None:
        """The stopped net, if the error is a result of its stop.

        That may be any error: a node that called a graph can trip over a key which that graph never got to write.
        """
        graph, nets = self.graph, self.graph.nets
        is_control_flow = isinstance(error, GraphBubbleUp) and not isinstance(error, BoundedError | GraphInterrupt)
        if not nets or is_control_flow or isinstance(error, UsageError):
            return None
        if self.nesting.passes_errors and not isinstance(error, BudgetExceeded):
            return None
        is_unhandled = (self._is_node or graph.steps.is_entrypoint) and not graph.steps.error_handler_of(self.task.name)
        if isinstance(error, GraphRecursionError) and is_unhandled and (net := graph.innermost_net()):
            net.halt("steps", self.task.name)
        elif isinstance(error, BudgetExceeded) and isinstance(nets[-1], NamedNet) and nets[-1].is_landing:
            nets[-1].halt(error.report.reason or "attempts")
        return graph.stopped_net()

    def _end(self, absorbed_by: Net | None = None) -> None:
        graph, task = self.graph, self.task
        if task.name == START:
            replies.answer_abandoned_calls(graph, task)
        elif self._is_node and graph.nets and not absorbed_by:
            replies.after_task(graph, task)
            replies.fail_if_no_answer(graph, task)
        if net := absorbed_by or graph.stopped_net():
            net.mark(task, self.account)
            if self._is_node:
                self._lead_to_closing(is_cut_short=absorbed_by is not None)
            elif absorbed_by or (graph.own_nets and not self._guard.lineage):
                # A `@task` or a nested `@entrypoint` that has finished keeps its result.
                raise BudgetExceeded(self.account.report()) from None
        resume.save(self.account, task)

    def _lead_to_closing(self, *, is_cut_short: bool) -> None:
        graph, task = self.graph, self.task
        if is_cut_short:
            graph.steps.hide(task.id)
        graph.steps.let_run_on()
        graph.steps.ignore_breakpoints()
        if not graph.has_closing_step:
            graph.has_closing_step = True
            task.writes.append(graph.steps.write_for_one_more_step(task.name, self._input))
