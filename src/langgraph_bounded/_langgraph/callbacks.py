"""How LangChain delivers callbacks, for a handler that may refuse the call which it hears of."""

from __future__ import annotations

import inspect
import logging
import sys
import traceback
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from types import FrameType, MethodType
from typing import Any, TypeVar

from langchain_core.callbacks import BaseCallbackHandler, BaseCallbackManager
from langchain_core.callbacks import manager as manager_module

from .private import fails_closed

H = TypeVar("H", bound=BaseCallbackHandler)


def handler_in(config: Mapping[str, Any] | None, kind: type[H]) -> H | None:
    """The handler of this class among the callbacks of a config, or of the keywords of a tool's run."""
    callbacks = config.get("callbacks") if config else None
    for handler in getattr(callbacks, "handlers", callbacks) or ():
        if isinstance(handler, kind):
            return handler
    return None


class SyncOrAsync:
    """A callback method in two forms. An async call gets the one that it can await, and a sync call the other.

    LangChain has one name for both. It would run a coroutine from a sync call in another loop, and drop its errors.
    """

    def __init__(self, sync_form: Callable[..., None], async_form: Callable[..., Awaitable[None]]) -> None:
        self._sync_form, self._async_form = sync_form, async_form

    def __get__(self, handler: object, owner: type | None = None) -> Any:
        is_async = sys._getframe(1).f_code.co_flags & inspect.CO_COROUTINE
        return MethodType(self._async_form if is_async else self._sync_form, handler) if handler else self


def hide_errors_of(handler_class: type) -> None:
    """Keep LangChain from logging "Error in ... callback" for a handler whose errors reach the caller anyway."""

    def is_about_another(record: logging.LogRecord) -> bool:
        return not (isinstance(record.args, tuple) and record.args[:1] == (handler_class.__name__,))

    logging.getLogger(manager_module.__name__).addFilter(is_about_another)


def withdraw_start(handler: BaseCallbackHandler, error_event: str, error: BaseException, **details: Any) -> None:
    """Tidy up for the other handlers, from the start callback in which `handler` is about to raise `error`.

    LangChain leaves them as they are. Those that have heard of the start would wait for its end for ever, so they
    are given `error_event`. The coroutines that were to tell the rest would never be awaited, so they are closed.
    """
    frame: FrameType | None = sys._getframe(1)
    # Reading a frame's variables keeps a copy of them, which in the handler's own frames would tie `error` in a cycle.
    while frame and frame.f_globals is not vars(manager_module):
        frame = frame.f_back
    while frame and not isinstance(frame.f_locals.get("self"), BaseCallbackManager):
        frame = frame.f_back
    if frame is None:
        return
    local, start_event = frame.f_locals, frame.f_code.co_name
    for coroutine in (*local.get("inline_tasks", ()), *local.get("non_inline_tasks", ())):
        if inspect.getcoroutinestate(coroutine) == inspect.CORO_CREATED:
            coroutine.close()
    manager = local["self"]
    ignores = "ignore_agent" if error_event == "on_tool_error" else "ignore_llm"
    for other in manager.handlers:
        if other is handler:
            break
        has_heard = (other.run_inline or not manager.is_async) and not getattr(other, ignores)
        if has_heard and not inspect.iscoroutinefunction(getattr(other, start_event)):
            with suppress(Exception):  # Its error must not take the place of ours.
                getattr(other, error_event)(error, parent_run_id=manager.parent_run_id, tags=manager.tags, **details)


def error_hidden_by_handler(error: BaseException) -> BaseException | None:
    """If a callback handler raised `error` as it was told of another error: that other one."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return error.__context__ if any(frame.f_globals is vars(manager_module) for frame in frames) else None


@fails_closed
def keep_from_with_retry(kind: type[BaseException]) -> None:
    """Make `Runnable.with_retry` let this error through at once. By default it retries any, and waits in between.

    It tells no callback of a retry, and no `Exception` is exempt, so its settings have to be extended.
    """
    from langchain_core.runnables.retry import RunnableRetry  # These two are slow to import.
    from tenacity import retry_if_exception_type, retry_if_not_exception_type

    settings_of = vars(RunnableRetry)["_kwargs_retrying"].fget

    def settings(runnable: Any) -> dict[str, Any]:
        found: dict[str, Any] = settings_of(runnable)
        return found | {"retry": found.get("retry", retry_if_exception_type()) & retry_if_not_exception_type(kind)}

    RunnableRetry._kwargs_retrying = property(settings)  # type: ignore[assignment,method-assign]
