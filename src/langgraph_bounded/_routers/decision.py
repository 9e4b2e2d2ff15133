"""From the labels that the user's route chose to those that the budget allows, with wiring checks on the way."""

from __future__ import annotations

import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from langgraph.constants import END
from langgraph.types import Send

from .._budget.budget import Budget, BudgetSource
from .._budget.labels import Routing, label_for, label_of, unknown_label
from .._budget.tally import Stop
from .._engine.preparing import prepare
from .._engine.replies import missing_answer
from .._engine.rounds import Round
from .._engine.run import Account
from .._engine.state import state_for
from .._engine.stopping import failure_stop
from .._engine.tool_limits import require_batch_held
from .._engine.wiring import is_bypassed, is_in_loop
from .._errors import BudgetExceeded, UsageError
from .._history.in_state import messages_of, reply_among
from .._langgraph.nodes import Write
from .._langgraph.task import Task
from .._langgraph.tool_nodes import tool_nodes_of
from .._langgraph.tool_runs import ToolRuns
from .quota_check import require_holders


def prepare_for(budget: BudgetSource) -> None:
    """A loop's tools may run before its router has asked a budget function, whose `tools` must hold for them too."""
    prepare()
    if not isinstance(budget, Budget):
        ToolRuns.intercept()


def cached_source(node: str) -> str:
    return (
        f"The node {node!r} has a cache_policy, and a hit would replay its route without counting the round. "
        "Remove the policy, and decorate the node with @cached."
    )


def bypassed(node: str) -> str:
    return (
        f"A static edge from {node!r} leads back to it, so the loop goes on after its exit is taken. "
        f"Remove that add_edge({node!r}, ...), and let the bounded router or command choose that way."
    )


class Decision:
    """One decision of a bounded router or command.

    Args:
        ends: Where each label leads, or `None` if labels are names of nodes.
        is_handoff: The choice comes from inside a subgraph, so the wiring does not show where it leads.
    """

    def __init__(
        self,
        routing: Routing,
        task: Task,
        account: Account,
        ends: Mapping[Hashable, str] | None = None,
        *,
        is_handoff: bool = False,
    ) -> None:
        self._routing, self._task, self._account, self._ends = routing, task, account, ends
        self._is_handoff, self._invocation = is_handoff, account.run.invocation
        if self._invocation.has_cache_policy(task.id):
            raise UsageError(cached_source(task.name))

    def allowed(self, choices: Sequence[Any], budget: Budget, state: Any, update: Sequence[Write] = ()) -> list[Any]:
        """The choices if they are exits or the budget allows a round, and otherwise `on_exhausted`."""
        routing, task, account = self._routing, self._task, self._account
        if not choices and not account.stop:
            raise UsageError(
                f"The route after {task.name!r} is an empty list, which would end the run without a word. "
                "Return one of its exits when there is nothing to send."
            )
        exits, onward = [], []
        for choice in choices:
            destination = self._destination(choice)
            if routing.is_exit(label_of(choice)):
                exits.append(choice)
            else:
                onward.append(destination)
        exhausted = [self._destination(label) for label in routing.on_exhausted.values()]

        _, messages = messages_of(task, None if update else state, update)
        require_holders(budget, account)
        account.run.router_budgets[task.name] = budget
        if budget.tools:
            self._require_tools_held(budget, messages)
        this = Round(task, account, budget, messages)
        if stop := account.stop:
            return self._exhausted(this.stop(stop), [])
        if not onward:
            return self._leave(this, exits, update)
        if this.has_open_calls and END in exhausted:
            raise UsageError(
                f"on_exhausted leads to END after {task.name!r}, which would leave tool calls unanswered, and "
                "providers reject such a history. Add a stop_node(), and name it in on_exhausted."
            )
        destinations = () if self._is_handoff else onward
        stop = this.go_round(destinations, routing.progress, lambda: state_for(task, state, update))
        return self._exhausted(stop, exits) if stop else list(choices)

    def _require_tools_held(self, budget: Budget, messages: Sequence[Any]) -> None:
        invocation, run, source = self._invocation, self._account.run, self._task.name
        for node in sorted(invocation.remembered(tool_nodes_of).stock):
            if invocation.remembered(is_in_loop, node, source):
                raise UsageError(
                    f"The budget of the loop at {source!r} has tools=, but {node!r} is LangGraph's own ToolNode, which "
                    "cannot apply all of that. Use tool_node(tools) in its place, or with_budget(graph, budget)."
                )
        require_batch_held([(budget, run)], run, messages)

    def _destination(self, choice: Any) -> str:
        ends = None if isinstance(choice, Send) else self._ends
        label = label_of(choice)
        name = label if ends is None else ends.get(label) if label.__hash__ else None
        if isinstance(name, str) and (name == END or self._invocation.has_node(name)):
            return name
        # What does not look like a name may be content, returned by mistake.
        is_name = isinstance(label, str) and re.fullmatch(r"[\w.-]{0,64}", label)
        shown = label if is_name or isinstance(label, bool | None) else type(label)
        raise UsageError(unknown_label(self._task.name, shown, ends))

    def _leave(self, this: Round, exits: list[Any], update: Sequence[Write]) -> list[Any]:
        """Take the exits. A `done` exit to `END` is no success if the round's reply is unfinished."""
        if failures := [label for label in map(label_of, exits) if label in self._routing.failed]:
            this.leave("failed", str(failures[0]))
            return exits
        before, reply = self._account.loop, this.batch and this.batch.reply
        if (
            self._task.is_edit
            and reply
            and before.get("reason")
            and (missing_answer(reply) or "bounded" in reply.response_metadata)
        ):
            this.leave(before["outcome"], before["reason"], before.get("detail"))  # The edit has brought no answer.
            return exits
        ends_on_reply = all(self._destination(choice) == END for choice in exits) and self._has_new_reply(update)
        if not (ends_on_reply and reply and (cause := missing_answer(reply))):
            this.leave("completed")
            return exits
        this.stop(failure_stop("no_answer", cause))
        # The default way out is for limits. It is taken here only so that open calls are answered.
        label = label_for(self._routing.on_exhausted, "no_answer")
        is_wanted = this.has_open_calls or "no_answer" in self._routing.on_exhausted
        return [label] if is_wanted and label is not None and self._destination(label) != END else exits

    def _has_new_reply(self, update: Sequence[Write]) -> bool:
        """Whether a reply that needs judging may have come in this round, and not with the input or an earlier one."""
        written_at = self._account.run.tally.get("unfinished_at", 0)
        return written_at > self._account.loop.get("step", 0) or bool(reply_among([*self._task.writes, *update]))

    def _exhausted(self, stop: Stop, exits: list[Any]) -> list[Any]:
        if (label := label_for(self._routing.on_exhausted, stop["reason"])) is None:
            raise BudgetExceeded(self._account.report())
        if is_bypassed(self._invocation, self._task.name):
            raise UsageError(bypassed(self._task.name))
        return exits if label in exits else [*exits, label]
