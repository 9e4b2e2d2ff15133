"""Proves that limits hold on a version of LangChain that is newer than those tested, unseen by the program."""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import Context, ContextVar
from queue import SimpleQueue
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler, BaseCallbackManager
from langchain_core.tracers.context import tracing_v2_callback_var
from langsmith import tracing_context

from .._shared.log import logger
from .probes import PROBES

_is_probing = ContextVar("is_probing", default=False)
_one_at_a_time = threading.Lock()
_errors: dict[str, BaseException | None] = {}


def first_error(packages: tuple[str, ...]) -> BaseException | None:
    """What the probes of these packages raised, if anything. Each package is probed once."""
    if _is_probing.get():  # The probes put budgets on graphs too.
        return None
    with _one_at_a_time:
        for package in packages:
            if package not in _errors:
                # The caller may be inside an event loop, a graph or a trace. A new thread and context are in none.
                outcome: SimpleQueue[BaseException | None] = SimpleQueue()
                threading.Thread(target=Context().run, args=(_probe, package, outcome), daemon=True).start()
                _errors[package] = outcome.get()
            if error := _errors[package]:
                return error
    return None


def _probe(package: str, outcome: SimpleQueue[BaseException | None]) -> None:
    _is_probing.set(True)
    try:
        with _unseen():
            for probe in PROBES[package]:
                probe(is_async=False)
                probe(is_async=True)
    except BaseException as error:
        outcome.put(error)
    else:
        outcome.put(None)


@contextmanager
def _unseen() -> Iterator[None]:
    """Keep the probes from tracers and logs. The rest of the program is traced and logged as ever."""
    add_handler = BaseCallbackManager.add_handler

    # Instrumentation packages, global hooks and `set_debug` all add their handlers this way.
    def add_unless_foreign(manager: BaseCallbackManager, handler: Any, *args: Any, **kwargs: Any) -> None:
        if not _is_probing.get() or type(handler).__module__.startswith(("langgraph.", "langgraph_bounded.")):
            add_handler(manager, handler, *args, **kwargs)

    def is_of_the_program(record: logging.LogRecord) -> bool:
        return not _is_probing.get()

    # With tracing merely off, LangChain would raise in a program that sets LANGCHAIN_TRACING beside its successor.
    tracing_v2_callback_var.set(BaseCallbackHandler())  # type: ignore[arg-type]
    with tracing_context(enabled=False), ExitStack() as undo:
        BaseCallbackManager.add_handler = add_unless_foreign  # type: ignore[assignment,method-assign]
        undo.callback(setattr, BaseCallbackManager, "add_handler", add_handler)
        for log in (logger, *map(logging.getLogger, ("asyncio", "langsmith.utils"))):
            log.addFilter(is_of_the_program)
            undo.callback(log.removeFilter, is_of_the_program)
        yield
