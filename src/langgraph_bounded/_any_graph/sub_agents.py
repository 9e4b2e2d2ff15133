"""Lets the graphs inside an agent's tool call land when the middleware stops them, as they would under `with_budget`.

The middleware still judges them. Their gates only carry out its stop.
"""

from __future__ import annotations

import copy
from collections.abc import Awaitable, Callable
from functools import cached_property, lru_cache, partial
from typing import Any

from .._budget.budget import Budget, changed
from .._budget.tally import KEY, Stop, Totals
from .._engine.enforcer import Enforcer
from .._engine.run import Account
from .._engine.scope import Scope
from .._engine.stopping import keep_from_caches, mark_stopped
from .._errors import BudgetExceeded, UncaughtBudgetExceeded
from .._langgraph.task import Task
from .deadline import until_deadline
from .gate import hook_nested_graphs
from .graph_run import Caller, GraphRun, Nesting, caller_among
from .net import NO_TERMS, Net


class _MiddlewareNet(Net):
    """Has the deadline and the stop of the middleware's budget, and no other limit."""

    is_of_middleware = True

    def __init__(self, task: Task | None, account: Account, budget: Budget, depth: int) -> None:
        super().__init__(NO_TERMS, depth)
        self._task, self.account = task, account
        self.budget = changed(budget, lambda each: _only_deadline(each.deadline))

    def used(self) -> Totals:
        return self.account.used()

    def worked(self) -> float:
        return self.account.worked()

    def end_with(self, stop: Stop) -> None:
        if not self.stop:
            self.stop = stop
            mark_stopped(self._task, self.account, stop)

    def mark(self, task: Task | None, account: Account) -> None:
        """The agent's own account has the stop. A sub-agent's would only hand it back."""
        keep_from_caches(account, "stopped")


@lru_cache(maxsize=64)
def _only_deadline(deadline: Any) -> Budget:
    return Budget(attempts=None, deadline=deadline)


class SubAgentEnforcer(Enforcer):
    """Holds one tool call of an agent. It is the `Caller` of the graphs that the tool runs."""

    error_class = UncaughtBudgetExceeded
    holds_tools = judges_sub_agents = True

    def __enter__(self) -> None:
        assert self.task
        hook_nested_graphs(self.task.channels[KEY])
        super().__enter__()

    @cached_property
    def _within(self) -> Caller | None:
        """The task's own guard, if the agent is under `with_budget`."""
        outer: Scope | None = self.outer
        while outer and outer.account is self.account and not outer.shares_run:
            outer = outer.outer
        return caller_among([outer]) if outer and outer.account is self.account else None

    @cached_property
    def _nesting(self) -> Nesting:
        return self._within.nesting if self._within else Nesting()

    @cached_property
    def _net(self) -> _MiddlewareNet:
        return _MiddlewareNet(self.task, self.account, self.budget, len(self._within.graph.nets) if self._within else 0)

    @cached_property
    def running(self) -> Caller:
        assert self.task
        channel: Any = self.task.channels[KEY]
        graph = copy.copy(self._within.graph) if self._within else GraphRun(channel, channel.invocation, (), None)
        graph.nets = [*graph.nets, self._net]
        return Caller(graph, self.task, self.account, self._nesting, shares_run=bool(self._within))

    async def _arun(self, function: Callable[..., Awaitable[Any]], args: Any, kwargs: Any) -> Any:
        work = self._run(partial, (function, *args), kwargs)
        if (seconds := self.seconds_left()) is None:
            return await work()
        return await until_deadline(work, self._net, seconds, self._nesting, partial(self.refuse, "deadline"))

    def _reason_not_to_start(self, tokens: int) -> str | None:
        """The call's batch has been admitted already."""
        return "deadline" if self.is_past_deadline() else None

    def standing_stop(self) -> Stop | None:
        return self._net.stop if "_net" in vars(self) else None

    def refuse(self, reason: str, detail: str | None = None) -> BudgetExceeded:
        self._net.halt(reason, detail)
        return self._error()
