"""What the features know of the run around them, without importing each other."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal, Protocol

from .._langgraph.task import current_task

WriteState = Literal["running", "unknown", "settled"]


class OpenGuard(Protocol):
    """The guarded write whose function is running."""

    def would_release(self, error: BaseException) -> bool:
        """Whether `error`, leaving the function, would prove that nothing was written."""


open_guard: ContextVar[OpenGuard | None] = ContextVar("bounded_open_guard", default=None)

# Set around a tool call: the name of each write that it left unknown, by the record's id.
unknown_writes: ContextVar[dict[str, str] | None] = ContextVar("bounded_unknown_writes", default=None)

# Set around a tool that has a timeout, and those that it is inside: the name of each running write, by the record's id.
running_writes: ContextVar[tuple[dict[str, str], ...]] = ContextVar("bounded_running_writes", default=())

# Set around a tool call: LangGraph's `ToolCallRequest`, by which a guard tells the model's arguments from others.
tool_request: ContextVar[Any] = ContextVar("bounded_tool_request", default=None)

_stop_watchers: ContextVar[tuple[list[str], ...]] = ContextVar("bounded_stop_watchers", default=())


class Budgets:
    """What retries and guarded writes need from the budgets, which fill these in when they are imported."""

    seconds_left: Callable[[], float | None]
    note_write: Callable[[str, str, WriteState], None]


def seconds_left() -> float | None:
    """The time until the current run's deadline, or `None` without one."""
    return Budgets.seconds_left()


def note_write(identity: str, name: str, state: WriteState) -> None:
    """Tell the tool call and the run in progress what has become of a guarded write. It never blocks."""
    Budgets.note_write(identity, name, state)
    for running in running_writes.get():
        if state == "running":
            running[identity] = name
        else:
            running.pop(identity, None)
    if (writes := unknown_writes.get()) is None:
        return
    if state == "unknown":
        writes[identity] = name
    else:
        writes.pop(identity, None)


@contextmanager
def watching_stops() -> Iterator[list[str]]:
    """Collect the reason of each forced stop or failure inside the block, in any graph, for `@cached`."""
    reasons: list[str] = []
    token = _stop_watchers.set((*_stop_watchers.get(), reasons))
    try:
        yield reasons
    finally:
        _stop_watchers.reset(token)


def tell_stop_watchers(reason: str) -> None:
    for reasons in _stop_watchers.get():
        reasons.append(reason)


# Set where a function is called for a graph from outside its tasks.
given_runtime: ContextVar[Any] = ContextVar("bounded_runtime", default=None)

# Set while a decorator prepares the call of a Runnable, whose config is in no context if it is called outside a graph.
given_config: ContextVar[Any] = ContextVar("bounded_config", default=None)


def call_with_runtime(function: Callable[..., Any], first_argument: object) -> Any:
    """Call a budget or scope function. If it requires a second parameter named `runtime`, it gets LangGraph's."""
    try:
        second = list(inspect.signature(function).parameters.values())[1]
    except (IndexError, ValueError):  # Some builtins have no signature.
        return function(first_argument)
    if second.name != "runtime" or second.default is not second.empty:
        return function(first_argument)
    if second.kind is second.POSITIONAL_ONLY:
        return function(first_argument, current_runtime())
    return function(first_argument, runtime=current_runtime())


def current_runtime() -> Any:
    """LangGraph's `Runtime`, or `None` outside a run."""
    if runtime := given_runtime.get():
        return runtime
    task = current_task()
    return task.runtime if task else None
