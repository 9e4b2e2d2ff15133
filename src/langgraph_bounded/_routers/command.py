"""`@bounded_command`."""

from __future__ import annotations

import copy
import dataclasses
import typing
from types import UnionType
from typing import Any, Literal

from langgraph.constants import END
from langgraph.types import Command, Send

from .._budget.budget import BudgetSource
from .._budget.labels import Labels, OnExhausted, Progress, Routing, label_of
from .._budget.report import MIXINS
from .._budget.tally import attempts_used
from .._engine.channel import current
from .._engine.roles import with_roles
from .._engine.scope import Scope
from .._engine.state import budget_for
from .._engine.stuck_calls import is_forgiven
from .._errors import UsageError
from .._langgraph.nodes import updates_of
from .._nodes.decorators import NodeDecorator
from .._nodes.node_calls import MeteredCall
from .._shared.callables import hints_of
from .._shared.wrapping import declare_return, wrapped
from .decision import Decision, prepare_for


def _choices(command: Command[Any]) -> list[Any]:
    return [command.goto] if isinstance(command.goto, str | Send) else list(command.goto)


class _CommandCall(MeteredCall):
    """One call of a node that routes itself."""

    def __init__(self, routing: Routing, wrapper: object, state: Any) -> None:
        task, account = current("@bounded_command")
        self._routing, self._state, self._task = routing, state, task
        budget = budget_for(routing.budget, task, state)
        loop = account.loop
        super().__init__(Scope(task, account, budget, lambda: attempts_used(loop)), wrapper)

    def returned(self, result: Any) -> Any:
        return super().returned(self._rerouted(result))

    def raised(self, error: BaseException) -> Any:
        if not is_forgiven(self._scope.account.run.invocation, error):
            raise error
        return self.returned(None)

    def _rerouted(self, result: Any) -> Any:
        """The node's result, with the destinations that the budget allows."""
        parts = list(result) if isinstance(result, list | tuple) else [result]
        commands = [part if isinstance(part, Command) else Command(update=part) for part in parts]
        routed = [command for command in commands if command.goto != ()]
        # A node that names no destination ends its branch.
        choices = [choice for command in routed for choice in _choices(command)] if routed else [END]
        update = [write for command in commands for write in updates_of(command)]

        task, account = self._task, self._scope.account
        if is_handoff := any(command.graph == Command.PARENT for command in routed):
            # The loop is the parent's: this graph begins anew each time that it is handed the work.
            if not (account.run.parent and account.run.parent_task):
                if all(self._routing.is_exit(label_of(choice)) for choice in choices):
                    return result
                raise UsageError(
                    f"@bounded_command at {task.name!r} goes round in the parent graph, which does not share its "
                    f"run. Add the subgraph as a node, and let the parent's state inherit from {MIXINS}."
                )
            task, account = account.run.parent_task, account.run.parent
        budget = budget_for(self._routing.budget, task, self._state, update)
        decision = Decision(self._routing, task, account, is_handoff=is_handoff)
        allowed = decision.allowed(choices, budget, self._state, update)
        if allowed == choices:
            return result
        carrier = (routed or commands)[-1]
        goto = allowed[0] if len(allowed) == 1 else allowed
        rerouted = [dataclasses.replace(command, goto=goto if command is carrier else ()) for command in commands]
        return rerouted if isinstance(result, list | tuple) else rerouted[0]


def _declared_destinations(returns: Any) -> tuple[Any, ...] | None:
    for hint in typing.get_args(returns) if typing.get_origin(returns) in (typing.Union, UnionType) else [returns]:
        if typing.get_origin(hint) is Command and typing.get_origin(names := typing.get_args(hint)[0]) is Literal:
            return typing.get_args(names)
    return None


def bounded_command(
    budget: BudgetSource,
    *,
    done: Labels = END,
    failed: Labels = (),
    on_exhausted: OnExhausted | None = None,
    progress: Progress | None = None,
) -> NodeDecorator:
    """`bounded_router` for a node that returns `Command(goto=...)`. It keeps the node's update.

    With a `Command[Literal[...]]` return type, labels are checked here and destinations at `compile()`.

    Args:
        budget: A `Budget`, or a function from the state to one.
        done: The destination or destinations that mean success.
        failed: The destination or destinations that mean failure.
        on_exhausted: Where to go when a limit is reached, or a mapping from reason to destination with a
            `"default"` entry. Without it the node raises `BudgetExceeded`.
        progress: A function of the state, after the update, that gives what `repeats` watches.

    Example:
        ```python
        @bounded_command(Budget(attempts=3), on_exhausted="give_up")
        def draft(state: State) -> Command[Literal["draft", "__end__"]]:
            text = write(state)
            return Command(update={"text": text}, goto=END if is_good(text) else "draft")
        ```
    """
    checked = Routing(budget, done, failed, on_exhausted, progress)
    prepare_for(budget)

    def decorate(node: Any, /) -> Any:
        routing = copy.copy(checked)
        command = wrapped("@bounded_command", node, lambda wrapper, state: _CommandCall(routing, wrapper, state))
        routing.declare(_declared_destinations(hints_of(node).get("return")), None)
        if declared := routing.declared_returns():
            declare_return(command, Command[Literal[declared]])  # type: ignore[valid-type]
        return with_roles(command, routing=routing)

    return decorate
