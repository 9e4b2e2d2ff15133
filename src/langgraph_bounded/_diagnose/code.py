"""What a node's or a router's code says about it, read without calling it."""

from __future__ import annotations

import functools
import inspect
import typing
from collections.abc import Hashable, Iterator
from contextlib import suppress
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, Literal, NamedTuple

from langchain_core.runnables import (
    Runnable,
    RunnableLambda,
    RunnableParallel,
    RunnableSequence,
    RunnableWithFallbacks,
)
from langchain_core.runnables.base import RunnableBindingBase
from langgraph.pregel import Pregel
from langgraph.types import Command

from .._budget import marks
from .._budget.metering import spend
from .._langgraph import callable_of


def _inside(target: Any) -> list[Any]:
    """What a wrapper of any kind holds."""
    if isinstance(target, RunnableBindingBase):
        return [target.bound]
    if isinstance(target, RunnableSequence):
        return target.steps
    if isinstance(target, RunnableParallel):
        return list(target.steps__.values())
    if isinstance(target, RunnableWithFallbacks):
        return list(target.runnables)
    if isinstance(target, RunnableLambda):
        return [getattr(target, "func", None) or target.afunc]
    if isinstance(target, functools.partial):
        return [*target.args, *target.keywords.values(), target.func]
    if isinstance(target, MethodType) and isinstance(target.__self__, Runnable):
        return [target.__self__]
    if isinstance(target, Runnable):
        function = callable_of(target)
        return [] if function is target else [function]
    return []


def _function(target: Any) -> FunctionType | None:
    """The user's own function, under any decorators and wrappers."""
    while inner := _inside(target := inspect.unwrap(target)):
        target = inner[-1]
    if callable(target) and not inspect.isroutine(target):
        target = type(target).__call__
    target = inspect.unwrap(getattr(target, "__func__", target))
    return target if isinstance(target, FunctionType) else None


class _Words(NamedTuple):
    names: tuple[str, ...]
    keywords: frozenset[object]


@functools.lru_cache(maxsize=256)
def _words(code: CodeType) -> _Words:
    """The names that the code uses, and the keywords of its calls, inner functions included."""
    codes = [code]
    for each in codes:
        codes += [constant for constant in each.co_consts if isinstance(constant, CodeType)]
    return _Words(
        tuple(dict.fromkeys(name for each in codes for name in (*each.co_names, *each.co_freevars))),
        frozenset(word for each in codes for c in each.co_consts if isinstance(c, tuple) for word in c),
    )


def _return_hint(function: FunctionType | None) -> Any:
    """Evaluated apart from the other hints, which may name a local class. Text if that fails."""
    hint = function and function.__annotations__.get("return")
    if function and hint:
        with suppress(NameError, TypeError, AttributeError, SyntaxError):
            alone = SimpleNamespace(__annotations__={"return": hint})
            return typing.get_type_hints(alone, function.__globals__)["return"]
    return hint


def _literals(hint: Any) -> tuple[Any, ...]:
    return typing.get_args(hint) if typing.get_origin(hint) is Literal else ()


def labels_of(router: object) -> tuple[Hashable, ...]:
    """The labels of a `Literal` return type."""
    return _literals(_return_hint(_function(router)))


class Commands(NamedTuple):
    """The signs that a node routes itself."""

    hinted: bool
    """Its return type has a `Command`."""
    destinations: tuple[str, ...]
    built: bool
    """Its own code makes a `Command`."""
    with_goto: bool


def commands_of(node: object) -> Commands:
    function = _function(node)
    hints = [_return_hint(function)]
    for hint in hints:
        if typing.get_origin(hint) not in (Command, Literal):
            hints += typing.get_args(hint)
    commands = [hint for hint in hints if (typing.get_origin(hint) or hint) is Command]
    names, keywords = _words(function.__code__) if function else _Words((), frozenset())
    built = "Command" in names
    return Commands(
        hinted=bool(commands) or (isinstance(hints[0], str) and "Command" in hints[0]),
        destinations=tuple(n for hint in commands for arg in typing.get_args(hint) for n in _literals(arg)),
        built=built,
        with_goto=built and "goto" in keywords,
    )


def _mentioned(function: FunctionType, owner: object) -> Iterator[Any]:
    """The values outside itself that a function names. No property is evaluated."""
    names = _words(function.__code__).names
    values = [owner, *(function.__globals__.get(name) for name in names), *(function.__defaults__ or ())]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # Not assigned yet.
            values.append(cell.cell_contents)
    for value in values:
        yield value
        if value is owner is not None or isinstance(value, ModuleType):
            for name in names:
                found = inspect.getattr_static(value, name, None)
                is_method = value is owner and isinstance(found, FunctionType)
                yield MethodType(found, owner) if is_method else found


class Callees(NamedTuple):
    graphs: list[Pregel[Any, Any, Any, Any]]
    meters: bool
    """It, or something that it calls, is metered or calls `spend`."""
    to_parent: bool
    """It, or a helper, makes a command for the parent graph."""


def callees_of(node: object) -> Callees:
    """Looks through wrappers, and into the helpers of the node's own module."""
    graphs, meters, to_parent = [], False, False
    found, seen = [node], {id(node)}
    for target in found:
        if isinstance(target, Pregel):
            graphs.append(target)
            continue
        meters = meters or target is spend or marks.is_metered(target)
        if function := _function(target):
            to_parent = to_parent or {"Command", "PARENT"}.issubset(_words(function.__code__).names)
        for callee in _inside(target) or _called_by(target):
            identity = id(callee.__func__ if isinstance(callee, MethodType) else callee)
            if identity not in seen and (callable(callee) or isinstance(callee, Runnable)):
                seen.add(identity)
                found.append(callee)
    return Callees(graphs, meters, to_parent)


def _called_by(target: Any) -> Iterator[Any]:
    if isinstance(target, Runnable | type) or target is spend or not (function := _function(target)):
        return
    target = inspect.unwrap(target, stop=lambda wrapper: isinstance(wrapper, MethodType))
    if _inside(target):
        yield target
        return
    owner = None if isinstance(target, FunctionType) else getattr(target, "__self__", target)
    for value in _mentioned(function, owner):
        if isinstance(value, Runnable) or (
            isinstance(value, FunctionType | MethodType | functools.partial)
            and (value is spend or marks.is_metered(value) or _is_helper(value, function))
        ):
            yield value


def _is_helper(value: object, user: FunctionType) -> bool:
    function = _function(value)
    return function is None or function.__globals__ is user.__globals__
