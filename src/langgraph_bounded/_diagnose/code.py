"""What a node's or a router's code says about it, read without calling it."""

from __future__ import annotations

import dis
import functools
import inspect
import typing
from collections.abc import Hashable, Iterator
from contextlib import suppress
from itertools import takewhile
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, Literal

from langchain_core import runnables
from langchain_core.runnables import Runnable, RunnableLambda, RunnableParallel, RunnableSequence
from langchain_core.runnables.base import RunnableBindingBase
from langgraph.pregel import Pregel
from langgraph.types import Command
from pydantic import BaseModel

from .._budget.labels import Routing
from .._engine.roles import roles_of
from .._langgraph.nodes import callable_of
from .._langgraph.tool_bodies import functions_of_tool

_GRAPH_BUILDERS = {"add_node", "add_sequence", "create_agent", "create_react_agent"}


class Code:
    """The user's own function in `target`, under any decorators and wrappers. If there is none, it says nothing."""

    def __init__(self, target: Any) -> None:
        self.target = target
        while inner := _inside(target):
            target = inner[-1]
        if _is_proxy(target) or not inspect.isroutine(target):
            self._owner, function = target, type(target).__call__
        else:
            self._owner, function = getattr(target, "__self__", None), getattr(target, "__func__", target)
        function = inspect.unwrap(function)
        self._function = function if isinstance(function, FunctionType) else None
        bodies = [self._function.__code__] if self._function else []
        for body in bodies:  # Inner functions count too.
            bodies += [constant for constant in body.co_consts if isinstance(constant, CodeType)]
        self._names = dict.fromkeys(name for body in bodies for name in (*body.co_names, *body.co_freevars))
        # Python keeps the keywords of each call as a constant tuple.
        keywords = {word for body in bodies for each in body.co_consts if isinstance(each, tuple) for word in each}
        self.builds_graph = not _GRAPH_BUILDERS.isdisjoint(self._names)
        self.makes_command = "Command" in self._names
        self.goes_to = self.makes_command and "goto" in keywords
        self.only_updates = self.makes_command and "update" in keywords and not self.goes_to
        self.goes_to_parent = self.makes_command and "PARENT" in self._names and not self.only_updates

    def _return_hint(self) -> Any:
        """The return type, or its text if that cannot be evaluated. Other hints may name a local class."""
        if not (self._function and (hint := self._function.__annotations__.get("return"))):
            return None
        with suppress(NameError, TypeError, AttributeError, SyntaxError):
            alone = SimpleNamespace(__annotations__={"return": hint})
            return typing.get_type_hints(alone, self._function.__globals__)["return"]
        return hint

    def labels(self) -> tuple[Hashable, ...]:
        """The labels of a `Literal` return type."""
        return _literals(self._return_hint())

    def command_hint(self) -> tuple[str, ...] | None:
        """The destinations of each `Command` in the return type, or `None` if that has no `Command`."""
        hints = [self._return_hint()]
        if isinstance(hints[0], str):
            return () if "Command" in hints[0] else None
        for hint in hints:
            if typing.get_origin(hint) not in (Command, Literal):
                hints += typing.get_args(hint)
        commands = [typing.get_args(hint) for hint in hints if (typing.get_origin(hint) or hint) is Command]
        return tuple(node for args in commands for arg in args for node in _literals(arg)) if commands else None

    def routing(self) -> Routing | None:
        """The settings of the bounded router or command that this is, or that it only wraps, as a lambda may."""
        if (routing := roles_of(self.target).routing) or not self._function:
            return routing
        routings = {roles_of(value).routing for value in self._mentioned() if callable(value) and not _is_proxy(value)}
        routings.discard(None)
        if len(routings) != 1 or any("_IF_" in step.opname for step in dis.get_instructions(self._function)):
            return None  # A call under a condition need not be made in each round.
        return routings.pop()

    def _mentioned(self) -> Iterator[Any]:
        """The values outside itself that the function names. No property is evaluated."""
        if not (function := self._function):
            return
        values = [*map(function.__globals__.get, self._names), *(function.__defaults__ or ())]
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # Not assigned yet.
                values.append(cell.cell_contents)
        yield from values
        for holder in (self._owner, *filter(_is_safe_to_read, values)):
            for name in self._names if holder is not None else ():
                found = inspect.getattr_static(holder, name, None)
                is_method = _is_a(found, FunctionType) and found is inspect.getattr_static(type(holder), name, None)
                yield MethodType(found, holder) if is_method else found

    def callees(self) -> Iterator[Any]:
        """What the target wraps or holds, or else the Runnables, tools and helpers that its function names."""
        from langchain_core.tools import BaseTool  # These are slow to import.
        from langgraph.prebuilt import ToolNode

        if _is_a(self.target, ToolNode):
            for tool in self.target.tools_by_name.values():
                yield from (tool, *functions_of_tool(tool))
        elif inner := _inside(self.target):
            yield from (each for each in inner if callable(each) or _is_a(each, Runnable))
        elif not (_is_a(self.target, Runnable | type) or _is_proxy(self.target)):
            for value in self._mentioned():
                if _is_a(value, Runnable) or self._is_helper(value):
                    yield value
                elif type(value) in (dict, list, tuple):  # A node that runs calls by hand keeps its tools in one.
                    members = value.values() if type(value) is dict else value
                    yield from takewhile(lambda member: _is_a(member, BaseTool), members)

    def _is_helper(self, value: object) -> bool:
        """Whether `value` is a function of the same module, or one of another that routes."""
        if not (self._function and _is_a(value, FunctionType | MethodType | functools.partial)):
            return False
        other = Code(value)
        return not other._function or other._function.__globals__ is self._function.__globals__ or other.goes_to


class Callees:
    """What a node does, itself or through its helpers and tools."""

    def __init__(self, code: Code) -> None:
        from langchain_core.tools import BaseTool  # Slow to import.

        targets = [each.target for each in _reached(code, through_builders=True)]
        self.graphs: list[Pregel[Any, Any, Any, Any]] = [target for target in targets if _is_a(target, Pregel)]
        self.tools: set[str] = {target.name for target in targets if _is_a(target, BaseTool)}
        # The commands in the code that builds a graph are that graph's.
        own = [each for each in _reached(code, through_builders=False) if not each.builds_graph]
        self.goes_to = any(each.goes_to for each in own)
        self.goes_to_parent = any(each.goes_to_parent for each in own)


def _reached(root: Code, *, through_builders: bool) -> list[Code]:
    """`root`, and all that it wraps or calls, short of the nodes of another graph."""
    found, seen = [root], set()
    for code in found:
        for callee in code.callees() if through_builders or not code.builds_graph else ():
            # Each read of a method makes a new object.
            identity = (id(callee.__func__), id(callee.__self__)) if _is_a(callee, MethodType) else id(callee)
            if identity not in seen:
                seen.add(identity)
                found.append(Code(callee))
    return found


def _literals(hint: Any) -> tuple[Any, ...]:
    return typing.get_args(hint) if typing.get_origin(hint) is Literal else ()


def _inside(target: Any) -> list[Any]:
    """What a decorator or a wrapper of any kind holds. The last of them makes its result."""
    if _is_a(target, functools.partial):
        return [*target.args, *target.keywords.values(), target.func]
    if _is_a(target, MethodType):
        return [target.__self__] if _is_a(target.__self__, Runnable) else []
    if not _is_a(target, Runnable):
        inner = target if _is_proxy(target) else inspect.unwrap(target, stop=inspect.ismethod)
    elif isinstance(target, RunnableSequence):
        return target.steps
    elif isinstance(target, RunnableParallel):
        return list(target.steps__.values())
    elif isinstance(target, runnables.RunnableWithFallbacks):  # Importing this name at the top would be slow.
        return list(target.runnables)
    elif isinstance(target, RunnableLambda):
        inner = getattr(target, "func", None) or target.afunc
    else:
        inner = target.bound if isinstance(target, RunnableBindingBase) else callable_of(target)
    return [] if inner is target else [inner]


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


def _is_safe_to_read(value: object) -> bool:
    """Whether `value` is a module, or an ordinary object such as a service."""
    is_ordinary = type(value).__module__ != "builtins" and not (_is_a(value, Runnable | type) or _is_proxy(value))
    return is_ordinary or _is_a(value, ModuleType)
