"""`repeats` inside a task: the model call of a sub-agent that is stuck is refused, and a stream that chants is cut."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from langgraph.constants import START

from .._budget.budget import Budget, counted
from .._budget.labels import Progress
from .._budget.tally import LoopRecord
from .._errors import UncaughtBudgetExceeded
from .._history.calls import CUT_SHORT, latest_batch
from .._history.in_state import history_of
from .._langgraph.invocation import Invocation
from .._langgraph.namespaces import without_task_id
from .._langgraph.node_errors import nodes_just_before, without_update_on
from .._langgraph.tool_nodes import error_that_tool_nodes_answer
from . import repeats
from .chanting import Chant
from .enforcer import enforcers_of
from .routers_around import routers_around
from .run import Account
from .scope import Scope
from .stopping import limit_stop, mark_stopped
from .tools import running_tool
from .trial import note_would_stop
from .waiting import Refusal
from .wiring import bounded_loops, tool_runners


class _Watch(NamedTuple):
    """A budget with `repeats` that a model call is under."""

    repeats: int
    is_enforced: bool
    progress: Progress | None
    account: Account
    refuse: Callable[[str, str | None], Exception]
    sees_sub_agents: bool
    """False where the rounds of sub-agents are judged elsewhere, as `with_budget` does at each of their steps."""

    def refusal(self, detail: str | None) -> Refusal | None:
        if self.is_enforced:
            return Refusal(self.refuse, "no_progress", detail)
        note_would_stop(self.account, "no_progress")
        return None


def _watches(scopes: Sequence[Scope], namespace: str) -> list[_Watch]:
    found = [
        _Watch(times, each.budget.enforce, each.progress, each.account, each.refuse, each.judges_sub_agents)
        for each in enforcers_of(scopes)
        if (times := counted(each.budget).repeats)
    ]
    return found + [
        _Watch(times, budget.enforce, progress, scope.account, partial(_refusal_of_router, scope, namespace), True)
        for budget, progress, scope in routers_around(scopes)
        if (times := counted(budget).repeats)
    ]


def refuse_stuck_sub_agent(scopes: Sequence[Scope], namespace: str, prompt: Sequence[Any]) -> None:
    """Raise if the latest results in a sub-agent's prompt show it to be stuck."""
    tool = running_tool()
    for number, watch in enumerate(_watches(scopes, namespace)):
        account, watcher = watch.account, watch.progress
        if not watch.sees_sub_agents or namespace.endswith(account.task_id):
            continue
        # The user's own function knows the state of the outer graph, and not a sub-agent's.
        watcher = watcher if isinstance(watcher, repeats.CallWatcher) else repeats.EVERY_CALL
        key = f"repeats {number} {without_task_id(namespace)}"
        loop: LoopRecord = account.memory.get(key, {})
        loop = loop | repeats.after_latest_results(loop, prompt, watcher, across_turns=key in account.memory)
        account.memory[key] = loop
        standing = account.stop if account.stop and account.stop["reason"] == "no_progress" else None
        stop = standing or repeats.stop_if_stuck(loop, watch.repeats)
        if stop and (refusal := watch.refusal(stop["detail"] or (tool.name if tool else None))):
            raise refusal.error()


class StreamWatch:
    """Reads the chunks of one model call."""

    def __init__(self, scopes: Sequence[Scope], namespace: str) -> None:
        strictest_first = sorted(_watches(scopes, namespace), key=lambda each: each.repeats)
        self._chants = [(watch, Chant(watch.repeats)) for watch in strictest_first]

    def objection(self, prose: str) -> Refusal | None:
        """Read the next chunk's text, and say if the stream must be cut there."""
        for watch, chant in self._chants:
            if chant.hears(prose) and (refusal := watch.refusal(repeats.CHANTING)):
                return refusal
        return None


class RouterRefusal(UncaughtBudgetExceeded):
    """Ends a node in a router's loop. It leaves the graph unless it `is_forgiven`."""

    may_be_forgiven_in: object = None
    """The invocation in which the node may end without an update instead, so that the router takes `on_exhausted`."""


def _refusal_of_router(scope: Scope, namespace: str, reason: str, detail: str | None) -> Exception:
    account, invocation = scope.account, scope.account.run.invocation
    mark_stopped(scope.task, account, limit_stop(reason, detail))
    if account.node in tool_runners(invocation):
        return error_that_tool_nodes_answer(CUT_SHORT)
    error = RouterRefusal(account.report())
    # A node before the router must not be missed: tools would run an old reply's calls, or a model get open ones.
    batch = latest_batch(history_of(scope.task)[1]) if scope.task else None
    is_dispensable = not (namespace.endswith(account.task_id) or (batch and batch.open))
    if is_dispensable or account.node in dict(bounded_loops(invocation)):
        error.may_be_forgiven_in = invocation
    return error


def is_forgiven(invocation: object, error: BaseException) -> bool:
    return isinstance(error, RouterRefusal) and error.may_be_forgiven_in is invocation


def let_routers_follow_refusals(invocation: Invocation) -> None:
    """Let the node of each router with `repeats` be forgiven, and each node whose static edges lead only to those."""
    budgets = [(source, routing.budget) for source, routing in bounded_loops(invocation)]
    if sources := {source for source, budget in budgets if not isinstance(budget, Budget) or budget.repeats}:
        sources -= (runners := tool_runners(invocation))
        for node in (sources | nodes_just_before(invocation, sources)) - runners - {START}:
            without_update_on(invocation, node, partial(is_forgiven, invocation))
