"""Ready nodes for the ways into and out of a bounded loop."""

# No postponed annotations: LangGraph injects `error` by comparing its annotation with the class.
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal

from langchain_core.runnables import Runnable
from langgraph.constants import END
from langgraph.errors import NodeError
from langgraph.types import Command

from .._budget import limits
from .._budget.budget import Budget, whole_of
from .._budget.labels import unknown_label
from .._budget.tally import has_router
from .._engine import resume
from .._engine.batches import admit_batch
from .._engine.channel import current, is_in_tool
from .._engine.closing import UNSTREAMED, Closing, Notice, checked_notice
from .._engine.continuing import ask_for_grant, require_checkpointer
from .._engine.last_word import checked_wrap_up, wrap_up_enforcer
from .._engine.preparing import prepare
from .._engine.roles import roles_of, with_roles
from .._engine.run import Account
from .._engine.scope import Scope
from .._engine.stopping import error_stop, mark_stopped
from .._engine.wiring import loops_around, may_lead_to
from .._errors import BudgetExceeded, UsageError
from .._history.calls import latest_batch
from .._history.in_state import messages_of, update_for
from .._history.repair import repaired
from .._langgraph.nodes import as_instant_node, as_runnable
from .._langgraph.rewrites import apply_first
from .._langgraph.task import Task, current_task
from .._shared.wrapping import declare_return

if TYPE_CHECKING:
    from langgraph.prebuilt import ToolNode


def _checked_names(**names: object) -> None:
    for argument, name in names.items():
        if not isinstance(name, str):
            raise TypeError(f"{argument} must be the name of a node, or END, not {type(name).__name__}")


def _go(account: Account, name: str) -> Command[Any]:
    if name != END and not account.run.invocation.has_node(name):
        raise UsageError(unknown_label(account.node, name, None))
    return Command(goto=name)


def _stopped_loops(account: Account) -> list[str]:
    """The nodes of this graph whose routers last found a limit reached."""
    loops = account.run.tally.get("loops", {})
    return [name for name, loop in loops.items() if loop["outcome"] == "limit_reached" and has_router(loop)]


def _budget_behind_stop(account: Account) -> Budget | None:
    """The budget that last admitted a call, or after a resume that of the router which stopped the run."""
    tally = account.run.tally
    # Where no call is admitted, no prompt has been measured, and there is nothing to compare a wrap-up with.
    is_measured = "last_calls" in tally or "stop" in tally
    budgets = [budget for node in _stopped_loops(account) for budget in loops_around(account.run, node).values()]
    return account.run.root.enforced_budget or next(
        (each for each in budgets if is_measured or whole_of(each).reserve), None
    )


def _mending(task: Task, key: str, old: Sequence[Any], new: list[Any]) -> dict[str, Any]:
    update = update_for(task, key, old, new)
    apply_first(task.channels.get(key), update)
    return {key: update}


class _Stopping:
    """One call of a stop node."""

    def __init__(self, notice: Notice | None) -> None:
        self._task, self._account = current("stop_node")
        self._key, self._messages = messages_of(self._task)
        self.closing = Closing(self._account, self._messages, notice, is_in_tool=is_in_tool(self._task))
        self.may_wrap_up = limits.may_wrap_up(self._account.report().reason)

    def scope(self) -> Scope:
        budget = _budget_behind_stop(self._account)
        return wrap_up_enforcer(self._task, self._account, budget) if budget else Scope(self._task, self._account)

    def update(self) -> dict[str, Any]:
        update = _mending(self._task, self._key, self._messages, self.closing.history())
        resume.save(self._account, self._task)
        return update


def stop_node(*, message: Notice | None = None, model: Runnable[Any, Any] | None = None) -> Runnable[Any, Any]:
    """A node for `on_exhausted` that leaves a history which a provider accepts.

    It answers each pending tool call with an error, then adds a last `AIMessage`, whose
    `response_metadata["bounded"]` has the outcome and the reason.

    Args:
        message: The text of that message, or a function from the `Report` to it.
        model: A chat model that writes the message, from what is known so far and without tools. That one call
            is counted, and without `reserve` may pass the budget. If it fails, or the history has grown too much to be
            sent, `message` is used.

    Example:
        ```python
        builder.add_node("stop", stop_node())
        builder.add_conditional_edges("llm", bounded_router(tools_condition, budget, on_exhausted="stop"))
        ```
    """
    notice = checked_notice(message)
    model = checked_wrap_up("model", model)
    prepare()

    def stop(state: Any) -> dict[str, Any]:
        stopping = _Stopping(notice)
        if model is not None and stopping.may_wrap_up:
            with stopping.closing:
                stopping.closing.answer = stopping.scope().call(model.invoke, stopping.closing.prompt(), UNSTREAMED)
        return stopping.update()

    async def astop(state: Any) -> dict[str, Any]:
        stopping = _Stopping(notice)
        if model is not None and stopping.may_wrap_up:
            with stopping.closing:
                stopping.closing.answer = await stopping.scope().acall(
                    model.ainvoke, stopping.closing.prompt(), UNSTREAMED
                )
        return stopping.update()

    node: Runnable[Any, Any] = as_runnable(stop, astop, "stop")
    return with_roles(node, ready_node="stop_node")


def continue_node(*, goto: str, otherwise: str) -> Callable[..., Command[Any]]:
    """A node for `on_exhausted` that asks a person whether to go on. The graph needs a checkpointer.

    It interrupts with the report as plain data. Resumed with `True`, it grants the same budget once more, and
    the totals keep counting. It does not ask where that cannot help: after a failure, at a quota, or if the history
    alone passes the limit.

    Args:
        goto: Where the loop goes on: in a tool loop, the tools.
        otherwise: Where any other answer goes: usually a `stop_node`.

    Example:
        ```python
        builder.add_node("ask", continue_node(goto="tools", otherwise="stop"))
        builder.add_conditional_edges("llm", bounded_router(tools_condition, budget, on_exhausted="ask"))
        ```
    """
    _checked_names(goto=goto, otherwise=otherwise)

    def ask_to_continue(state: Any) -> Command[Any]:
        task, account = current("continue_node")
        require_checkpointer("continue_node", account)
        spent, stopped = account.report(), _stopped_loops(account)
        if not (limits.may_ask_to_continue(spent.reason, spent.detail) and ask_for_grant(account)):
            return _go(account, otherwise)
        command = _go(account, goto)
        batch = latest_batch(messages_of(task)[1])
        if batch and batch.open:
            with account.run.lock:
                admit_batch(account, [batch], lambda calls: None)
        elif roles_of(account.run.invocation.node(goto)).runs_tools:
            # It was the model's call that was refused. A `ToolNode` would run the last reply's calls a second time.
            command = Command(goto=sorted(account.run.invocation.links()[goto].always) or stopped or goto)
        resume.save(account, task)
        return command

    declare_return(ask_to_continue, Command[Literal[goto, otherwise]])  # type: ignore[valid-type]
    return as_instant_node(with_roles(ask_to_continue, destinations=(goto, otherwise), ready_node="continue_node"))


def failure_handler(*, goto: str) -> Callable[..., Command[Any]]:
    """A handler for `add_node(..., error_handler=)` that records the failure, and routes on.

    The run is marked stopped: `failed` with the reason `"error"`, or for a `BudgetExceeded` as its report says.
    A `UsageError` is a wiring mistake, and is raised again.

    Args:
        goto: Where to go: a `stop_node`, a node of your own, or `END`.

    Example:
        ```python
        builder.add_node(llm, retry_policy=retry_policy(), error_handler=failure_handler(goto="stop"))
        ```
    """
    _checked_names(goto=goto)

    def record_failure(state: Any, error: NodeError) -> Command[Any]:
        cause = error.error
        if isinstance(cause, UsageError):
            raise cause
        task, account = current("failure_handler")
        command = _go(account, goto)
        if error.node in account.run.tally.get("handled", ()) and may_lead_to(account.run.invocation, goto, error.node):
            raise UsageError(
                f"The node {error.node!r} failed again after its failure_handler, which has made a loop that no "
                f"router sees. Give the node a retry_policy, and let goto={goto!r} lead away from it."
            ) from cause
        account.add({"handled": [error.node]})
        if isinstance(cause, BudgetExceeded):
            said = cause.report
            mark_stopped(
                task, account, {"outcome": said.outcome, "reason": said.reason or "error", "detail": said.detail}
            )
        else:
            mark_stopped(task, account, error_stop(cause, error.node))
        resume.save(account, task)
        return command

    declare_return(record_failure, Command[Literal[goto]])  # type: ignore[valid-type]
    return as_instant_node(with_roles(record_failure, destinations=(goto,), ready_node="failure_handler"))


def start_node() -> Callable[..., dict[str, Any] | None]:
    """A node to put after `START`, which answers the tool calls that an abandoned or crashed run left open.

    Each gets "result unknown", in its right place in the history, since its tool may have run.

    Example:
        ```python
        builder.add_node("start", start_node()).add_edge(START, "start").add_edge("start", "llm")
        ```
    """

    def start(state: Any) -> dict[str, Any] | None:
        task = current_task()
        if task is None:
            raise UsageError("start_node works only inside a running graph. Add it after START.")
        key, messages = messages_of(task)
        mended = repaired(messages)
        return _mending(task, key, messages, mended) if mended else None

    return as_instant_node(with_roles(start, ready_node="start_node", needs_tally=False))


def tool_node(tools: Sequence[Any], **kwargs: Any) -> "ToolNode":
    """LangGraph's `ToolNode`, aware of `ToolLimit`, cut-off calls and guarded writes.

    No call of a reply that was cut off runs. A `KeyConflict`, an unusable key and a sub-agent's
    `GraphRecursionError` go back to the model as tool errors. A write left unknown is answered as such, and marks
    the run stopped: `failed`, with the reason `"write_unknown"`.

    Args:
        tools: As for `ToolNode`.
        **kwargs: Passed to `ToolNode`.

    Example:
        ```python
        builder.add_node("tools", tool_node([search, refund]))
        ```
    """
    from .tool_node import MeteredToolNode

    prepare()
    return with_roles(MeteredToolNode(tools, **kwargs))
