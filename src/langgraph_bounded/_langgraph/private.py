"""LangGraph's private names, imported at first use, and the error for internals that are not as expected.

Write `private.NO_WRITES`, and never import a name from this module. A name that has moved then raises only in the
feature that needs it, so that `classify`, the ledgers and the command go on working.
"""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from .._errors import UsageError

P = ParamSpec("P")
T = TypeVar("T")

# What reading an object raises when it is not built as expected.
SURPRISES = (AttributeError, KeyError, TypeError, ValueError)

_NAMES_BY_MODULE = {
    "langgraph._internal._constants": """
        CONFIG_KEY_CALL CONFIG_KEY_READ CONFIG_KEY_RESUMING CONFIG_KEY_RUNTIME CONFIG_KEY_SCRATCHPAD
        CONFIG_KEY_TASK_ID ERROR INTERRUPT NO_WRITES NS_END NS_SEP NULL_TASK_ID PUSH RESUME TASKS""",
    "langgraph._internal._runnable": "RunnableCallable",
    "langgraph._internal._typing": "MISSING",
    "langgraph.channels": "LastValueAfterFinish NamedBarrierValue NamedBarrierValueAfterFinish",
    "langgraph.graph._branch": "BranchSpec",
    "langgraph.pregel._algo": "apply_writes",
    "langgraph.pregel._io": "map_output_updates map_output_values",
    "langgraph.pregel._loop": "PregelLoop",
    "langgraph.pregel._messages": "StreamMessagesHandler",
    "langgraph.pregel._write": "ChannelWrite ChannelWriteEntry",
    "langgraph.runtime": "DEFAULT_RUNTIME",
    "langgraph_sdk.runtime": "_ReadRuntime",
}
_MODULE_OF = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(name)
    try:
        value = globals()[name] = getattr(importlib.import_module(_MODULE_OF[name]), name)
    except (ImportError, AttributeError) as error:
        raise unsupported(error) from error
    return value


def unsupported(cause: object) -> UsageError:
    """The error that names the versions."""
    from importlib.metadata import version

    imported = filter(None, map(sys.modules.get, ("langchain_core", "langchain")))
    others = " and ".join(f"{package.__name__.replace('_', '-')} {package.__version__}" for package in imported)
    return UsageError(
        f"langgraph-bounded {version('langgraph-bounded')} cannot work with langgraph {version('langgraph')}, "
        f"{others}, whose internals are not as expected ({cause}). "
        "Upgrade langgraph-bounded, or use earlier versions of those."
    )


def fails_closed(function: Callable[P, T]) -> Callable[P, T]:
    """Turn a surprise in LangGraph's objects into the error that names the versions."""

    @functools.wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except SURPRISES as error:
            raise unsupported(repr(error)) from error

    return checked
