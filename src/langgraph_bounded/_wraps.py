"""Make a wrapper look like the function inside it, to LangGraph too."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any


def looking_like(function: Callable[..., Any], wrapper: Callable[..., Any]) -> Any:
    functools.update_wrapper(wrapper, function)
    if inspect.isfunction(function):
        # LangGraph looks through just one wrapper for the subgraphs that a node calls.
        vars(wrapper)["__wrapped__"] = getattr(function, "__wrapped__", function)
    return wrapper
