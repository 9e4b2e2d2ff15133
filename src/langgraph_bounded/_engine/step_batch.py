"""The batch of a step as its tools start, by when a node may have changed it, or its deadline may have passed."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from .._budget import limits
from .._budget.budget import Budget
from .._history.calls import latest_batch
from .._history.in_state import messages_of
from .._langgraph.task import Task
from .._langgraph.tool_nodes import tool_nodes_of
from .._shared import clock
from .batches import admit_batch, admitted_ids, forget_replaced_reply, is_admitted_whole, shared_account
from .enforcer import Enforcer
from .run import Account
from .trial import held_to
from .wiring import loops_around, tool_runners

if TYPE_CHECKING:
    from .tools import ToolRun


class StepBatch:
    """The open calls of a step's state. They are judged when the first of them starts."""

    reason: str | None = None
    refused_by: Enforcer | None = None
    _began_at: float | None = None

    def __init__(self, task: Task, account: Account) -> None:
        invocation = account.run.invocation
        keys = sorted(invocation.remembered(tool_nodes_of).history_keys.intersection(task.channels))
        self._histories = [messages or () for messages in task.read(keys).values()] if keys else [messages_of(task)[1]]
        self._has_tool_node = not tool_runners(invocation).isdisjoint(
            [each.name for each in list(invocation.tasks().values())]
        )
        self._batches = [batch for batch in map(latest_batch, self._histories) if batch and batch.open]
        ids = [
            call["id"] or ""
            for each in self._batches
            for call in each.reply.tool_calls
            if call["id"] not in each.results
        ]
        self._ids, self._size = set(ids), len(ids)

    def has(self, tool: ToolRun, account: Account) -> bool:
        """A node may start as many tools by hand as there are calls. Beside a `ToolNode`, it is doing other work."""
        if tool.call_id in self._ids:
            return tool.is_in_own_task or tool.is_of_tool_node
        if self._has_tool_node or not tool.is_in_own_task:
            return False
        account.tools_by_hand += (is_one := account.tools_by_hand < self._size)
        return is_one

    def judge(self, tool: ToolRun, account: Account, enforcers: list[Enforcer]) -> str | None:
        """Why one of its calls may not start. Hold the run's lock."""
        if began_at := self._began_at:
            # A router lets a batch run that began late, but no call once a deadline has passed since then.
            def is_late(budget: Budget) -> str | None:
                left = limits.seconds_left(budget, account.worked())
                return "deadline" if left is not None and began_at - clock.monotonic() < left <= 0 else None

            return self.reason or self._reason_of_routers(tool, account, is_late)
        self._began_at = clock.monotonic()
        if all(is_admitted_whole(account, batch) for batch in self._batches):
            return None

        # A node or a middleware has written or changed the calls after their router.
        def objection(calls: int) -> str | None:
            if calls <= 0:
                return None
            account.run.last_late_batch = self._batches[0].key
            self.refused_by = without_room(enforcers, account, calls)
            rule = partial(limits.batch_reason, used=account.used(), tool_calls=calls)
            return "tool_calls" if self.refused_by else self._reason_of_routers(tool, account, rule)

        shared = shared_account(account)
        if self._has_tool_node and any(admitted_ids(shared, batch.key) is None for batch in self._batches):
            forget_replaced_reply(shared, self._histories)
        self.reason = admit_batch(shared, self._batches, objection, is_starting=True)
        return self.reason

    def _reason_of_routers(self, tool: ToolRun, account: Account, rule: Callable[[Budget], str | None]) -> str | None:
        """Only a `ToolNode` can answer a router's refusal. A parent's routers are asked about the parent's reply."""
        for each in account.with_callers() if tool.is_of_tool_node else ():
            for budget in loops_around(each.run, each.node).values():
                if reason := held_to(budget, account, rule):
                    return reason
            given = each.run.parent_task and latest_batch(messages_of(each.run.parent_task)[1])
            if not (given and given.key == self._batches[0].key):
                break
        return None


def without_room(enforcers: list[Enforcer], account: Account, calls: int) -> Enforcer | None:
    """The innermost of the enforcers of the account's run that has no room for so many more tool calls."""
    holders = (each for each in enforcers if each.holds_tools and each.account.run.root is account.run.root)
    return next(
        (each for each in holders if each.held_to(partial(limits.batch_reason, used=each.used(), tool_calls=calls))),
        None,
    )
