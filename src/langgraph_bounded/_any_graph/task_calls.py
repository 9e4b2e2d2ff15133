"""The loops of the functional API. A round is a `@task` that is called again after its result was read."""

from __future__ import annotations

import concurrent.futures
from collections.abc import Callable
from functools import partial
from typing import Any

from langchain_core.messages import AIMessage

from .._budget.budget import counted
from .._budget.tally import LoopRecord, Totals
from .._engine import repeats
from .._engine.forecasts import round_of_held_calls, unheld_spend
from .._history.fresh_ids import messages_in
from .._langgraph.namespaces import namespace_in, node_path
from .._shared.callables import name_of
from .graph_run import Caller
from .walk import record_of


class _Call:
    """One call of a `@task`, and whether its caller has asked for the result."""

    def __init__(self, name: str, arguments: Any, future: Any, read: list[None]) -> None:
        self.name, self.arguments, self.future = name, arguments, future
        self._was_asked = False
        # In a thread, a task may be done while its caller is still starting others, so `done()` says nothing there.
        if isinstance(future, concurrent.futures.Future):
            result = future.result

            def asked_result(timeout: float | None = None) -> Any:
                self._was_asked = True
                read.append(None)
                return result(timeout)

            future.result = asked_result  # type: ignore[method-assign]
        elif future.done():
            read.append(None)
        else:
            future.add_done_callback(lambda _: read.append(None))

    @property
    def was_read(self) -> bool:
        return self._was_asked if isinstance(self.future, concurrent.futures.Future) else bool(self.future.done())

    def outcome(self) -> list[Any]:
        """For `repeats`. Arguments that hold a history are left out, since it grows with every round."""
        future = self.future
        error = future.done() and (future.cancelled() or future.exception())
        result = type(error).__name__ if error else future.result() if future.done() else None
        return [self.name, None if messages_in(self.arguments) else self.arguments, result]


class _Loop:
    def __init__(self) -> None:
        self.rounds = 0
        self.read: list[None] = []
        """An item for each call in this function's current round whose result has been read."""
        self.all_calls: list[_Call] = []
        """Every function's calls since that round began."""
        self.spent_before = self.unheld_before = Totals()
        self.watched: LoopRecord = {}


class TaskCalls:
    """Counts the `@task` calls of one running task. A resume replays them, and so counts them again from the start.

    Args:
        lineage: If the caller is a `@task` too: the names of those that it was called from, and its own.
    """

    def __init__(self, caller: Caller, lineage: tuple[str, ...]) -> None:
        self._caller, self._lineage = caller, lineage
        self._loops: dict[object, _Loop] = {}

    def call(self, start: Callable[..., Any], function: Any, arguments: Any, **options: Any) -> Any:
        name, caller = name_of(function), self._caller
        # A task that is defined inside a function is a new object at each call of that, but has the same code.
        loop = self._loops.setdefault((name, getattr(function, "__code__", None)), _Loop())
        if not loop.rounds or loop.read:
            self._begin_round(name, loop)
        if name in self._lineage:
            caller.halt_if_too_deep(self._lineage.count(name) + 1, name)
        if net := caller.graph.stopped_net():
            raise net.refusal(caller.task, caller.account)
        call = _Call(name, arguments, start(function, arguments, **options), loop.read)
        if any(counted(net.budget).repeats for net in caller.graph.nets):
            for other in self._loops.values():
                other.all_calls.append(call)
        call.future.add_done_callback(self._note_reply)
        return call.future

    def _note_reply(self, future: Any) -> None:
        """A reply that is replayed from a checkpoint or a cache comes from no model call that a meter could hear."""
        # The class's method, because the future's own would count as the caller's reading of the result.
        result = None if future.cancelled() or future.exception() else type(future).result(future)
        if isinstance(result, AIMessage):
            for net in self._caller.graph.nets:
                net.cut_off_calls.note(result)

    def _begin_round(self, name: str, loop: _Loop) -> None:
        graph, account = self._caller.graph, self._caller.account
        spent, unheld = Totals.of(graph.run.spent), Totals(*unheld_spend(graph.run))
        caller_path = node_path(namespace_in(self._caller.task.config.get("metadata")))
        paths = [f"{caller_path}/{name}", caller_path]
        last = spent.since(loop.spent_before)
        least = partial(round_of_held_calls, graph.run, paths, last, unheld.since(loop.unheld_before))
        if read := [call for call in loop.all_calls if call.was_read]:
            parts = repeats.parts_of_tasks([call.outcome() for call in read])
            loop.watched |= repeats.watch(loop.watched, parts, graph.run.large_values[name])
        for net in graph.nets if loop.rounds else ():
            under_net = graph.account_under(net, account)
            if stop := net.judge_round(net.budget, under_net, loop.rounds, loop.watched, last, least):
                net.halt(stop["reason"], stop["detail"] or name)
        if loop.rounds:
            is_admitted = graph.stopped_net() is None
            account.add({"loops": {name: record_of(loop.rounds, is_admitted, graph.run.step_count)}})
        loop.rounds, loop.read, loop.all_calls = loop.rounds + 1, [], []
        loop.spent_before, loop.unheld_before = spent, unheld
