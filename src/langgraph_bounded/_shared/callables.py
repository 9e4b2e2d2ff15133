"""What a callable is, whether it is a function, a method, a `partial` or an object, and how to look like it."""

from __future__ import annotations

import functools
import inspect
import typing
from collections.abc import Callable
from typing import Any


def _without_partials(target: Any) -> Any:
    while isinstance(target, functools.partial):
        target = target.func
    return target


def code_of(target: Any) -> Any:
    """The function that runs when `target` is called. It has the hints, and is or is not async."""
    target = _without_partials(target)
    return target if inspect.isroutine(target) or inspect.iscoroutinefunction(target) else type(target).__call__


def is_async(target: object) -> bool:
    return inspect.iscoroutinefunction(code_of(target))


def is_generator(target: object) -> bool:
    """Whether calling `target` gives a generator, sync or async."""
    code = code_of(target)
    return inspect.isgeneratorfunction(code) or inspect.isasyncgenfunction(code)


def takes_one_argument(target: Callable[..., Any], *, follow_wrapped: bool = False) -> bool:
    """Whether `target` can be called with one positional argument, as far as its signature tells."""
    try:
        inspect.signature(target, follow_wrapped=follow_wrapped).bind(None)
    except TypeError:
        return False
    except ValueError:  # Some builtins have no signature.
        pass
    return True


def name_of(target: object) -> str:
    """The function's name, or for an object that of its class."""
    target = _without_partials(target)
    return getattr(target, "__name__", type(target).__name__)


def hints_of(target: object) -> dict[str, Any]:
    """The type hints of `target`. There are none if they cannot be evaluated, which is how LangGraph takes it."""
    try:
        return typing.get_type_hints(code_of(target), include_extras=True)
    except (NameError, TypeError):
        return {}


def looking_like(function: Callable[..., Any], wrapper: Callable[..., Any]) -> Any:
    """Give `wrapper` the name, signature and hints of `function`, and return it."""
    functools.update_wrapper(wrapper, function)
    if inspect.isfunction(function):
        # LangGraph looks through just one wrapper for the subgraphs that a node calls.
        vars(wrapper)["__wrapped__"] = getattr(function, "__wrapped__", function)
    elif not inspect.isroutine(function):
        wrapper.__name__ = name_of(function)
        wrapper.__annotations__ = hints_of(function)
    return wrapper


def is_named(value: object, name: str) -> bool:
    """`isinstance`, by the name of a class that is slow to import."""
    return any(base.__name__ == name for base in type(value).__mro__)
