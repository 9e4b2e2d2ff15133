"""Runs one task of a graph under `with_budget`: metered, cancelled at the deadline, and ended quietly by a stop."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from langchain_core.runnables import Runnable, RunnableConfig
from langgraph.constants import START
from langgraph.errors import GraphBubbleUp, GraphInterrupt, GraphRecursionError, ParentCommand

from .._engine import resume
from .._engine.meter import Meter
from .._engine.scope import Scope, place, scopes_around
from .._errors import BoundedError, BudgetExceeded, UsageError
from .._langgraph import private
from .._langgraph.namespaces import namespace_in
from .._langgraph.steps import hook_starting_graph, is_task_start, with_task_calls
from .._langgraph.task import Task
from .._shared.log import log_event
from . import replies
from .graph_run import GraphRun, caller_among
from .net import Net, NetEnforcer
from .task_calls import TaskCalls

# How long a task may outlast the deadline while a graph that is nested in it closes.
_SECONDS_TO_CLOSE = 1.0


def hook_nested_graph(before_step: Callable[[Any, Any], None], meter: Meter, details: Mapping[str, Any]) -> None:
    """As a chain starts: if it is a graph, hook it. If it is a task, see that it has a guard."""

    if not is_task_start(details.get("tags")):
        hook_starting_graph(before_step, lambda: scopes_around(meter, namespace_in(details.get("metadata"))))
        return
    scope = place.get().scope  # A thread that was handed only the config has none.
    caller = scope and (getattr(scope, "running", None) or caller_among(scopes_around(meter)))
    if (
        caller
        and not caller.nested_graphs
        and not details["metadata"]["langgraph_checkpoint_ns"].endswith(caller.task.id)
    ):
        raise private.unsupported(
            f"a graph in the node {caller.task.name!r} began a step that the budget had not been asked about. "
            "If that graph is given a control= of its own, leave it out"
        )


class Admission(NamedTuple):
    """What the gate tells a task's guard."""

    graph: GraphRun
    rounds_used: Callable[[], int]
    """Gives the rounds that the loops around the task have ended."""
    lineage: tuple[str, ...]
    """For a `@task`: the names of those that it was called from, and its own."""


class Guard(NamedTuple):
    """Stands in for what a task runs, which is its node and then its edges. Each attempt is a `RunningTask`."""

    runnable: Runnable[Any, Any]
    admission: Admission

    def invoke(self, input: Any, config: RunnableConfig) -> Any:
        task = RunningTask(self.admission, input, config)
        with task:
            task.require_time()
            return task.scope().call(self.runnable.invoke, input, task.config)

    async def ainvoke(self, input: Any, config: RunnableConfig, work: Any = None) -> Any:
        task = RunningTask(self.admission, input, config)
        call = partial(work or self.runnable.ainvoke, input, task.config)
        if task.graph.deadline.net:
            call = partial(task.until_deadline, call)
        with task:
            task.require_time()
            return await task.scope().acall(call)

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


class RunningTask:
    """One attempt of a task. It is the `Caller` of the graphs that are nested in it."""

    def __init__(self, admission: Admission, input: Any, config: RunnableConfig) -> None:
        self.admission, self._input = admission, input
        self.graph = admission.graph
        self.task = Task(config)
        self.account = self.graph.run.account(self.task.id, self.task.name)
        self.config = with_task_calls(config, self._call_task)
        self.nested_graphs: set[GraphRun] = set()
        self._task_calls: TaskCalls | None = None
        # An `@entrypoint` and a `@task` return values, so they cannot end with no update.
        self._is_node = self.graph.invocation.has_node(self.task.name) and not self.graph.steps.is_entrypoint

    def _call_task(self, *args: Any, **options: Any) -> Any:
        self._task_calls = self._task_calls or TaskCalls(self, self.admission.lineage)
        return self._task_calls.call(*args, **options)

    def scope(self) -> Scope:
        """An enforcer for each budget that wraps this very graph. Those of outer graphs are around it already."""
        graph, rounds_used = self.graph, self.admission.rounds_used
        scope: Any = None
        for net in graph.own_nets:
            inner = NetEnforcer(self.task, self.account, net, rounds_used)
            inner.outer, scope = scope or inner.outer, inner
        if scope is None:
            scope = Scope(self.task, self.account, graph.nets[-1].budget if graph.nets else None, rounds_used)
        scope.shares_run, scope.running = True, self
        return scope  # type: ignore[no-any-return]

    def require_time(self) -> None:
        """The gate has admitted the step, but a retry or a task that had to queue can start much later."""
        if self.task.name != START and (net := self.graph.deadline.halt_if_past()):
            raise net.refusal(self.task, self.account)

    async def until_deadline(self, work: Callable[[], Awaitable[Any]]) -> Any:
        deadline, timeout = self.graph.deadline, asyncio.timeout(None)
        net = deadline.net
        assert net

        def expire() -> None:
            if net.is_open:
                net.halt("deadline")
                timeout.reschedule(asyncio.get_running_loop().time() + (_SECONDS_TO_CLOSE if self.nested_graphs else 0))

        try:
            async with timeout:
                deadline.add_listener(expire)
                return await work()
        except TimeoutError:
            if not timeout.expired():
                raise
        finally:
            deadline.remove_listener(expire)
        raise net.refusal(self.task, self.account)

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        """End the task, and return whether its error is swallowed."""
        self.config = self._task_calls = None  # type: ignore[assignment]  # They refer back to this object.
        if error is None or isinstance(error, ParentCommand):  # A handoff ends a task well, by way of an exception.
            self._end()
            return False
        if not (isinstance(error, Exception) and (net := self._net_that_absorbs(error))):
            return False
        if not isinstance(error, BudgetExceeded | GraphRecursionError):
            fields = {"node": self.task.name, "error": type(error).__name__}
            log_event(logging.WARNING, "error_after_stop", "A task of a stopped run failed", **fields)
        self._end(net)
        return True

    def _net_that_absorbs(self, error: Exception) -> Net | None:
        """The stopped net, if the error is a result of its stop.

        That may be any error: a node that called a graph can trip over a key which that graph never got to write.
        """
        graph, nets = self.graph, self.graph.nets
        is_control_flow = isinstance(error, GraphBubbleUp) and not isinstance(error, BoundedError | GraphInterrupt)
        if not nets or is_control_flow or isinstance(error, UsageError):
            return None
        is_unhandled = (self._is_node or graph.steps.is_entrypoint) and not graph.steps.error_handler_of(self.task.name)
        if isinstance(error, GraphRecursionError) and is_unhandled:
            nets[-1].halt("steps", self.task.name)
        elif isinstance(error, BudgetExceeded) and nets[-1].is_leaving:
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
            if not self._is_node:
                net.mark(task, self.account)
                raise BudgetExceeded(self.account.report()) from None
            self._lead_to_closing(net)
        resume.save(self.account, task)

    def _lead_to_closing(self, net: Net) -> None:
        graph, task = self.graph, self.task
        net.mark(task, self.account)
        graph.steps.let_run_on()
        graph.steps.ignore_breakpoints()
        if not graph.has_closing_step:
            graph.has_closing_step = True
            task.writes.append(graph.steps.write_for_one_more_step(task.name, self._input))
