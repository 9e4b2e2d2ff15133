"""From the user's choice of labels to the choice that the budget allows, with the wiring checks on the way."""

from __future__ import annotations

import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from langgraph.constants import END
from langgraph.types import Send

from .._errors import BudgetExceeded, UsageError
from .._langgraph import Task, Write
from .budget import Budget
from .history import messages_of
from .reading import state_for
from .rounds import Round
from .routing import Routing, label_of, listed
from .run import Account
from .wiring import is_bypassed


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


def unknown_label(node: str, label: object, ends: Mapping[Hashable, str] | None) -> str:
    if ends is not None and label not in ends:
        return f"After {node!r}, {label!r} is not among the labels {listed(ends)}. Correct it, or add it to path_map."
    name = label if ends is None else ends[label]
    return f"After {node!r}, {name!r} names no node. Correct the label, add the node, or map it with path_map=."


class Steering:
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
        self._is_handoff = is_handoff
        self._routing, self._task, self._account, self._ends = routing, task, account, ends
        invocation = self._invocation = account.run.invocation
        if invocation and invocation.is_cached(task.id):
            raise UsageError(cached_source(task.name))

    def _destination(self, choice: Any) -> str:
        ends = None if isinstance(choice, Send) else self._ends
        label = label_of(choice)
        name = label if ends is None else ends.get(label) if label.__hash__ else None
        if isinstance(name, str) and (name == END or not self._invocation or name in self._invocation.node_names):
            return name
        # What does not look like a name may be content, returned by mistake.
        is_name = isinstance(label, str) and re.fullmatch(r"[\w.-]{0,64}", label)
        shown = label if is_name or isinstance(label, bool | None) else type(label)
        raise UsageError(unknown_label(self._task.name, shown, ends))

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
        this = Round(task, account, budget, messages)
        if stop := account.stop:
            exits = []
            this.stop(stop)
        elif not onward:
            failure = next((label for label in map(label_of, exits) if label in routing.failed), None)
            this.leave("completed" if failure is None else "failed", None if failure is None else str(failure))
        else:
            if this.pending and END in exhausted:
                raise UsageError(
                    f"on_exhausted leads to END after {task.name!r}, which would leave tool calls unanswered, and "
                    "providers reject such a history. Add a stop_node(), and name it in on_exhausted."
                )
            progress = routing.progress
            stop = this.go_round(
                () if self._is_handoff else onward,
                progress and (lambda: progress(state_for(task, state, update))),
            )
        if stop is None:
            return list(choices)
        if (label := routing.exhausted_label(stop["reason"])) is None:
            raise BudgetExceeded(account.report())
        if self._invocation and is_bypassed(self._invocation, task.name):
            raise UsageError(bypassed(task.name))
        return exits if label in exits else [*exits, label]
