"""What a node's or a router's code says about it, read without calling it."""

from __future__ import annotations

import dis
import functools
import inspect
import typing
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from itertools import takewhile
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, Literal, NamedTuple

from langchain_core import runnables
from langchain_core.runnables import Runnable, RunnableLambda, RunnableParallel, RunnableSequence
from langchain_core.runnables.base import RunnableBindingBase
from langgraph.pregel import Pregel
from langgraph.types import Command
from pydantic import BaseModel

from .._budget.labels import Routing
from .._engine import roles
from .._langgraph.nodes import callable_of
from .._langgraph.tool_bodies import functions_of_tool


def _is_decorated(value: object) -> bool:
    """Whether `value` is a function that wrapt has decorated, as tracing libraries do. That proxy is safe to read."""
    return type(value).__name__.endswith("FunctionWrapper")


def _is_a(value: object, kind: Any) -> bool:
    """`isinstance`, but without reading `__class__`, which would make a lazy proxy load what it stands for."""
    return issubclass(value.__class__ if _is_decorated(value) else type(value), kind)


def _is_proxy(value: object) -> bool:
    """Whether reading an attribute may run code, as when a lazy client or a configurable model connects."""
    if _is_decorated(value):
        return False
    bases = [base for base in type(value).__mro__ if base not in (object, BaseModel)]
    return any("__getattr__" in vars(base) or "__class__" in vars(base) for base in bases)


def _inside(target: Any) -> list[Any]:
    """What a wrapper of any kind holds."""
    if not _is_a(target, Runnable | functools.partial | MethodType):
        return []
    if isinstance(target, RunnableBindingBase):
        return [target.bound]
    if isinstance(target, RunnableSequence):
        return target.steps
    if isinstance(target, RunnableParallel):
        return list(target.steps__.values())
    if isinstance(target, runnables.RunnableWithFallbacks):  # Importing this name at the top would be slow.
        return list(target.runnables)
    if isinstance(target, RunnableLambda):
        return [getattr(target, "func", None) or target.afunc]
    if isinstance(target, functools.partial):
        return [*target.args, *target.keywords.values(), target.func]
    if isinstance(target, MethodType) and _is_a(target.__self__, Runnable):
        return [target.__self__]
    if isinstance(target, Runnable):
        function = callable_of(target)
        return [] if function is target else [function]
    return []


def _function(target: Any) -> FunctionType | None:
    """The user's own function, under any decorators and wrappers."""
    while inner := _inside(target := target if _is_proxy(target) else inspect.unwrap(target)):
        target = inner[-1]
    if _is_proxy(target):
        target = type(target).__call__
    if callable(target) and not inspect.isroutine(target):
        target = type(target).__call__
    target = inspect.unwrap(getattr(target, "__func__", target))
    return target if isinstance(target, FunctionType) else None


class _Words(NamedTuple):
    """The names that a function uses, and the keywords of its calls."""

    names: tuple[str, ...]
    keywords: frozenset[object]

    @property
    def goes_to(self) -> bool:
        return "Command" in self.names and "goto" in self.keywords

    @property
    def only_updates(self) -> bool:
        return "Command" in self.names and "update" in self.keywords and "goto" not in self.keywords

    @property
    def builds_graph(self) -> bool:
        return not {"add_node", "add_sequence", "create_agent", "create_react_agent"}.isdisjoint(self.names)


@functools.lru_cache(maxsize=256)
def _words(code: CodeType) -> _Words:
    """The words of `code` and of its inner functions."""
    codes = [code]
    for each in codes:
        codes += [constant for constant in each.co_consts if isinstance(constant, CodeType)]
    return _Words(
        tuple(dict.fromkeys(name for each in codes for name in (*each.co_names, *each.co_freevars))),
        frozenset(word for each in codes for c in each.co_consts if isinstance(c, tuple) for word in c),
    )


def _words_of(target: object) -> _Words:
    function = _function(target)
    return _words(function.__code__) if function else _Words((), frozenset())


def _return_hint(function: FunctionType | None) -> Any:
    """The return type, or its text if it cannot be evaluated. Other hints are left out: they may name a local class."""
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
    only_updates: bool
    """It gives that `Command` an update, and nowhere to go."""


def commands_of(node: object) -> Commands:
    function = _function(node)
    hints = [_return_hint(function)]
    for hint in hints:
        if typing.get_origin(hint) not in (Command, Literal):
            hints += typing.get_args(hint)
    commands = [hint for hint in hints if (typing.get_origin(hint) or hint) is Command]
    words = _words_of(function)
    return Commands(
        hinted=bool(commands) or (isinstance(hints[0], str) and "Command" in hints[0]),
        destinations=tuple(n for hint in commands for arg in typing.get_args(hint) for n in _literals(arg)),
        built="Command" in words.names,
        only_updates=words.only_updates,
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
        if value is owner is not None or _is_a(value, ModuleType) or _is_plain_object(value):
            for name in names:
                found = inspect.getattr_static(value, name, None)
                is_method = _is_a(found, FunctionType) and found is inspect.getattr_static(type(value), name, None)
                yield MethodType(found, value) if is_method else found


def _is_plain_object(value: object) -> bool:
    """Whether `value` is an ordinary object whose attributes are safe to read, such as a service."""
    return type(value).__module__ != "builtins" and not (_is_a(value, Runnable | type) or _is_proxy(value))


class Callees(NamedTuple):
    """What a node calls, directly or through helpers and tools."""

    graphs: list[Pregel[Any, Any, Any, Any]]
    """The graphs that it or its tools call."""
    with_goto: bool
    """It, a helper or a tool makes a `Command` that routes."""
    to_parent: bool
    """Such a command is for the parent graph."""
    tools: set[str]
    """The names of the tools that it, a helper or a tool has at hand."""


def callees_of(node: object) -> Callees:
    """Looks through wrappers, and into a tool node's tools and the helpers of the node's own module."""
    from langgraph.prebuilt import ToolNode  # Slow to import.

    direct = _reached([node])
    held = [tool for target in direct if _is_a(target, ToolNode) for tool in target.tools_by_name.values()]
    at_hand = held + [tool for target in direct for tool in _tools_named_by(target)]
    tools = [function for tool in held for function in functions_of_tool(tool)]
    inner = _reached(tools)
    at_hand += [tool for target in inner for tool in _tools_named_by(target)]
    words = [_words_of(target) for target in _reached([node, *tools], for_commands=True)]
    return Callees(
        graphs=[target for target in (*direct, *inner) if _is_a(target, Pregel)],
        with_goto=any(each.goes_to for each in words),
        to_parent=any({"Command", "PARENT"}.issubset(each.names) and not each.only_updates for each in words),
        tools={tool.name for tool in at_hand},
    )


def _tools_named_by(target: Any) -> Iterator[Any]:
    """A node that runs calls by hand mostly keeps its tools in a list or a dict."""
    from langchain_core.tools import BaseTool  # Slow to import.

    function = None if _is_a(target, Runnable | type) or _is_proxy(target) else _function(target)
    owner = None if _is_a(target, FunctionType) else target.__self__ if _is_a(target, MethodType) else target
    for value in _mentioned(function, owner) if function else [target]:
        members = value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
        yield from takewhile(lambda member: _is_a(member, BaseTool), members)


def _reached(roots: Iterable[Any], *, for_commands: bool = False) -> list[Any]:
    """The roots, and all that they wrap or call, short of the nodes of another graph."""
    found = list(roots)
    seen = set(map(_identity, found))
    for target in found:
        if _is_a(target, Pregel):
            continue
        for callee in _inside(target) or _called_by(target, for_commands=for_commands):
            if (callable(callee) or _is_a(callee, Runnable)) and _identity(callee) not in seen:
                seen.add(_identity(callee))
                found.append(callee)
    # The commands in the code that builds a graph are that graph's.
    return [each for each in found if not (for_commands and _words_of(each).builds_graph)]


def _identity(target: Any) -> Hashable:
    """Like `id`, but the same for each read of a method, which makes a new object."""
    return (id(target.__func__), id(target.__self__)) if _is_a(target, MethodType) else id(target)


def _called_by(target: Any, *, for_commands: bool) -> Iterator[Any]:
    if _is_a(target, Runnable | type) or _is_proxy(target) or not (function := _function(target)):
        return
    if for_commands and _words(function.__code__).builds_graph:
        return
    target = inspect.unwrap(target, stop=lambda wrapper: isinstance(wrapper, MethodType))
    if _inside(target):
        yield target
        return
    owner = None if isinstance(target, FunctionType) else getattr(target, "__self__", target)
    for value in _mentioned(function, owner):
        is_function = _is_a(value, FunctionType | MethodType | functools.partial)
        routes = is_function and for_commands and _words_of(value).goes_to
        if _is_a(value, Runnable) or routes or (is_function and _is_helper(value, function)):
            yield value


def routing_in(runnable: object) -> Routing | None:
    """The settings of the bounded router or command that `runnable` is, or that it only wraps, as a lambda may."""
    if (routing := roles.routing_of(runnable)) or not (function := _function(runnable)):
        return routing
    named = (value for value in _mentioned(function, None) if not _is_proxy(value) and callable(value))
    routings = set(filter(None, map(roles.routing_of, named)))
    return routings.pop() if len(routings) == 1 and not _has_branches(function.__code__) else None


def _has_branches(code: CodeType) -> bool:
    return any("_IF_" in instruction.opname for instruction in dis.get_instructions(code))


def _is_helper(value: object, user: FunctionType) -> bool:
    function = _function(value)
    return function is None or function.__globals__ is user.__globals__
