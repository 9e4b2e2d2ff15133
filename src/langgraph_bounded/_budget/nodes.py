"""Ready nodes for the ways into and out of a bounded loop."""

# No postponed annotations: LangGraph injects `error` by comparing its annotation with the class.
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal

from langchain_core.runnables import Runnable
from langgraph.constants import END
from langgraph.errors import NodeError
from langgraph.types import Command

from .._errors import BudgetExceeded, UsageError
from .._langgraph import as_runnable, current_task
from . import history, prices
from .asking import is_granted, require_checkpointer
from .channel import current
from .closing import UNSTREAMED, Closing, Notice, checked_notice, without_tools
from .marks import marked
from .meter import Meter
from .run import Account
from .steering import unknown_label
from .stops import failure, mark_stopped
from .wiring import may_lead_to
from .wrapping import declare_return

if TYPE_CHECKING:
    from langgraph.prebuilt import ToolNode


def _checked_names(**names: object) -> None:
    for argument, name in names.items():
        if not isinstance(name, str):
            raise TypeError(f"{argument} must be the name of a node, or END, not {type(name).__name__}")


def _go(account: Account, name: str) -> Command[Any]:
    invocation = account.run.invocation
    if invocation and name != END and name not in invocation.node_names:
        raise UsageError(unknown_label(account.node, name, None))
    return Command(goto=name)


class _Stopping:
    """One call of a stop node."""

    def __init__(self, notice: Notice | None) -> None:
        task, account = current("stop_node")
        self._task = task
        self._key, self._messages = history.messages_of(task)
        self.closing = Closing(account, self._messages, notice)
        self.meter = Meter(task, account, is_proof=False)

    def update(self) -> dict[str, Any]:
        update = {self._key: history.update_for(self._task, self._key, self._messages, self.closing.history())}
        self.meter.account.save(self._task)
        return update


def stop_node(*, message: Notice | None = None, model: Runnable[Any, Any] | None = None) -> Runnable[Any, Any]:
    """A node for `on_exhausted` that leaves a history which a provider accepts.

    It answers each pending tool call with an error, then adds a last `AIMessage`, whose
    `response_metadata["bounded"]` holds the outcome and the reason.

    Args:
        message: The text of that message, or a function from the `Report` to it.
        model: A chat model that writes the message, from what is known so far and without tools. That one call
            is metered, but not held to the budget. If it fails, `message` is used.
    """
    notice = checked_notice(message)
    if model is not None and not isinstance(model, Runnable):
        raise TypeError(f"model must be a chat model, not {type(model).__name__}")
    if model is not None:
        model = without_tools(model)
        prices.load_catalogue()

    def stop(state: Any) -> dict[str, Any]:
        stopping = _Stopping(notice)
        if model is not None:
            with stopping.meter, stopping.closing:
                stopping.closing.answer = model.invoke(stopping.closing.prompt(), UNSTREAMED)
        return stopping.update()

    async def astop(state: Any) -> dict[str, Any]:
        stopping = _Stopping(notice)
        if model is not None:
            with stopping.meter, stopping.closing:
                stopping.closing.answer = await model.ainvoke(stopping.closing.prompt(), UNSTREAMED)
        return stopping.update()

    return marked(as_runnable(stop, astop, "stop"), closes=True)


def continue_node(*, goto: str, otherwise: str) -> Callable[..., Command[Any]]:
    """A node for `on_exhausted` that asks a person whether to go on. The graph needs a checkpointer.

    It interrupts with the report as plain data. Resumed with `True`, it grants the same budget once more, and
    the totals keep counting. A run that failed is not asked about.

    Args:
        goto: Where the loop goes on: in a tool loop, the tools.
        otherwise: Where any other answer goes: usually a `stop_node`.
    """
    _checked_names(goto=goto, otherwise=otherwise)

    def ask_to_continue(state: Any) -> Command[Any]:
        task, account = current("continue_node")
        require_checkpointer("continue_node", account)
        spent = account.report()
        if (account.stop and spent.outcome == "failed") or not is_granted(account, spent):
            return _go(account, otherwise)
        command = _go(account, goto)
        batch = next(history.batches_backwards(history.messages_of(task)[1], across_turns=False), None)
        if batch and batch.open:
            account.count_batch(batch.key, batch.size, account.run.uncounted_calls(account, batch.key, batch.size))
        account.save(task)
        return command

    declare_return(ask_to_continue, Command[Literal[goto, otherwise]])  # type: ignore[valid-type]
    return marked(ask_to_continue, destinations=(goto, otherwise), asks=True)


def failure_handler(*, goto: str) -> Callable[..., Command[Any]]:
    """A handler for `add_node(..., error_handler=)` that records the failure, and routes on.

    The run is marked stopped: `failed` with the reason `"error"`, or for a `BudgetExceeded` as its report says.
    A `UsageError` is a wiring mistake, and is raised again.

    Args:
        goto: Where to go: a `stop_node`, a node of your own, or `END`.
    """
    _checked_names(goto=goto)

    def record_failure(state: Any, error: NodeError) -> Command[Any]:
        cause = error.error
        if isinstance(cause, UsageError):
            raise cause
        task, account = current("failure_handler")
        command = _go(account, goto)
        again, invocation = error.node in account.run.tally.get("handled", ()), account.run.invocation
        if again and invocation and may_lead_to(invocation, goto, error.node):
            raise UsageError(
                f"The node {error.node!r} failed again after its failure_handler, which has made a loop that no "
                f"router sees. Give the node a retry_policy, and let goto={goto!r} lead away from it."
            ) from cause
        account.add({"handled": [error.node]})
        if isinstance(cause, BudgetExceeded):
            mark_stopped(task, account, cause.report.outcome, cause.report.reason or "error", cause.report.detail)
        else:
            mark_stopped(task, account, **failure(cause, error.node))
        account.save(task)
        return command

    declare_return(record_failure, Command[Literal[goto]])  # type: ignore[valid-type]
    return marked(record_failure, destinations=(goto,), stops=True)


def start_node() -> Callable[..., dict[str, Any] | None]:
    """A node to put after `START`, which answers the tool calls that an abandoned or crashed run left open.

    Each gets "result unknown", in its right place in the history, since its tool may have run.
    """

    def start(state: Any) -> dict[str, Any] | None:
        task = current_task()
        if task is None:
            raise UsageError("start_node works only inside a running graph. Add it after START.")
        key, messages = history.messages_of(task)
        mended = history.repaired(messages)
        return {key: history.update_for(task, key, messages, mended)} if mended else None

    return start


def tool_node(tools: Sequence[Any], **kwargs: Any) -> "ToolNode":
    """LangGraph's `ToolNode`, metered, and aware of guarded writes.

    A `KeyConflict` goes back to the model as a tool error. A write left unknown is answered as such, and marks
    the run stopped: `failed`, with the reason `"write_unknown"`.

    Args:
        tools: As for `ToolNode`.
        **kwargs: Passed to `ToolNode`.
    """
    from .metered_tools import MeteredToolNode

    prices.load_catalogue()
    return marked(MeteredToolNode(tools, **kwargs))
