"""How `@idempotent` and `@cached` read a call: its named values, what LangGraph injected, and its scope."""

from __future__ import annotations

import inspect
import json
import re
import sys
import typing
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from inspect import Parameter
from typing import Any, Literal, NamedTuple
from uuid import UUID

from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.runtime import Runtime, get_runtime
from langgraph.store.base import BaseStore
from langgraph.types import StreamWriter

from .._errors import UsageError
from .callables import code_of, is_async, is_named, name_of
from .context import call_with_runtime
from .fields import field_of

Scope = Literal["global", "thread"] | Callable[[RunnableConfig], Any] | Callable[[RunnableConfig, Any], Any]

MISSING: Any = object()

# These go by name, because a hint may be text that cannot be evaluated, and `langchain_core.tools` is slow to import.
_INJECTION_ANNOTATIONS = frozenset({"InjectedToolArg", "InjectedToolCallId", "InjectedState", "InjectedStore"})
_INJECTED_TYPES = _INJECTION_ANNOTATIONS | frozenset(
    {"RunnableConfig", "BaseStore", "StreamWriter", "Runtime", "ToolRuntime", "NodeError"}
    | {"BaseRunManager", "BaseCallbackManager", "Callbacks"}
    | {"CallbackManagerForToolRun", "AsyncCallbackManagerForToolRun"}
)
_FIELDLESS = (str, int, float, bool, bytes, UUID)


def _is_config(value: object) -> bool:
    """LangChain completes each config that it injects, so one with only `tags` or `metadata` is the user's own."""
    return isinstance(value, Mapping) and "configurable" in value


def _is_previous(value: object) -> bool:
    """Whether `value` is what the running `@entrypoint` returned last time."""
    try:
        return value is get_runtime().previous
    except (RuntimeError, KeyError, AttributeError):  # Outside a graph.
        return False


# These are also injected without a hint. The value tells them from a user's own parameter of the same name.
_INJECTED_VALUES: dict[str, Callable[[Any], bool]] = {
    "config": _is_config,
    "store": lambda value: isinstance(value, BaseStore),
    "writer": callable,
    "runtime": lambda value: isinstance(value, Runtime) or is_named(value, "ToolRuntime"),
    "callbacks": lambda value: is_named(value, "BaseCallbackManager"),
    "run_manager": lambda value: is_named(value, "BaseRunManager"),
    "previous": _is_previous,
    "tool_call_id": lambda value: True,
}


def _evaluated(hint: Any, function: Callable[..., Any]) -> Any:
    if not isinstance(hint, str):
        return hint
    module = sys.modules.get(getattr(code_of(function), "__module__", ""))
    try:
        return eval(hint, vars(module) if module else {})
    except Exception:
        return hint


def _type_names(hint: Any) -> Iterator[str]:
    """The names of the frameworks' types that a hint is made of, their bases and its `Annotated` marks included."""
    if isinstance(hint, typing.ForwardRef):
        hint = hint.__forward_arg__
    origin = typing.get_origin(hint)
    if isinstance(hint, str):
        yield from re.findall(r"\w+", hint)
    elif hint == StreamWriter:
        yield "StreamWriter"
    elif origin is typing.Annotated:
        yield from _type_names(hint.__origin__)
        for mark in hint.__metadata__:
            yield from _type_names(mark if isinstance(mark, type) else type(mark))
    elif origin in (typing.Union, type(int | None)):
        for member in typing.get_args(hint):
            yield from _type_names(member)
    elif isinstance(kind := origin or hint, type):
        yield from (base.__name__ for base in kind.__mro__ if _is_frameworks(base))


def _is_frameworks(kind: type) -> bool:
    return kind.__module__.startswith(("langchain", "langgraph"))


def _has_text(hint: Any) -> bool:
    return isinstance(hint, str | typing.ForwardRef) or any(map(_has_text, typing.get_args(hint)))


def _is_users_own(value: object, hinted: frozenset[str]) -> bool:
    """Whether `value` shows that a hint in text means the user's own type, which is only named like a framework's."""
    namesakes = [base for base in type(value).__mro__ if base.__name__ in hinted]
    if namesakes:
        return not any(map(_is_frameworks, namesakes))
    if isinstance(value, Mapping):
        return "RunnableConfig" not in hinted
    if isinstance(value, list | tuple | set | frozenset):
        return "Callbacks" not in hinted
    return isinstance(value, (*_FIELDLESS, Enum))


class Parameters:
    """What a function takes. Built once, at decoration.

    Args:
        function: The decorated function.
        hints: More hints by name, for a tool whose schema says more than its function does.
    """

    def __init__(self, function: Callable[..., Any], hints: Mapping[str, Any] | None = None) -> None:
        self.function_name: str = name_of(function)
        self._signature = inspect.signature(function)
        declared = list(self._signature.parameters.values())
        self.receiver = declared.pop(0).name if declared and declared[0].name in ("self", "cls") else None
        self._extra = next((p.name for p in declared if p.kind is Parameter.VAR_KEYWORD), None)
        self.takes_any_keyword = self._extra is not None
        self._hints = {p.name: _evaluated(p.annotation, function) for p in declared if p.name != self._extra}
        type_names = {name: set(_type_names(hint)) for name, hint in self._hints.items()}
        for name, hint in (hints or {}).items():
            type_names.setdefault(name, set()).update(_type_names(hint))
        self.names = tuple(type_names)
        hinted = {name: _INJECTED_TYPES & type_names[name] for name in type_names if type_names[name] & _INJECTED_TYPES}
        # A hint in text may mean a class that is local to a function. Each call's value then decides.
        texts = {p.name for p in declared if _has_text(p.annotation)}
        self._doubtful = {
            name: hinted[name] for name in hinted.keys() & texts if not hinted[name] & _INJECTION_ANNOTATIONS
        }
        self.injected = frozenset(hinted)
        self.always_injected = self.injected - self._doubtful.keys()
        self.call_id_names = frozenset(
            name for name in type_names if name == "tool_call_id" or "InjectedToolCallId" in type_names[name]
        )
        self.hidden_from_model = frozenset(name for name in type_names if "InjectedToolArg" in type_names[name])
        self._state_names = tuple(name for name in type_names if "InjectedState" in type_names[name])
        self._config_names = (*(name for name in type_names if "RunnableConfig" in type_names[name]), "config")
        self.first = next((p.name for p in declared[:1] if p.name != self._extra), None)

    def takes(self, name: str) -> bool:
        """Whether `name` is a parameter, as opposed to a field of the first argument."""
        return name in self.names or (self._extra is not None and not self._may_have_fields())

    def check(self, name: object, what: str) -> None:
        """Refuse, at decoration, a name that no call could supply. `what` is the argument that gave it."""
        if not isinstance(name, str) or not name:
            raise TypeError(f"{what} takes the names of parameters or of state fields, not {name!r}")
        if not (self.takes(name) or self._may_have_fields()):
            raise ValueError(
                f"{what} names {name!r}, which is not a parameter of {self.function_name}(). "
                f"Use one of: {', '.join(self.names) or '(it has none)'}."
            )

    def _may_have_fields(self) -> bool:
        return self.first is not None and self._hints[self.first] not in _FIELDLESS

    def is_injected(self, name: str, value: object) -> bool:
        """Whether LangGraph or LangChain supplied this argument, and not the caller."""
        if name in self.always_injected:
            return True
        if hinted := self._doubtful.get(name):
            return not _is_users_own(value, hinted)
        return name in _INJECTED_VALUES and (value is None or _INJECTED_VALUES[name](value))

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        """Name the values of one call, with defaults filled in and `**kwargs` spread out."""
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.function_name}() {error}") from None
        bound.apply_defaults()
        values = bound.arguments
        instance = values.pop(self.receiver) if self.receiver else None
        if self._extra:
            values.update(values.pop(self._extra))
        return Arguments(self, values, args, kwargs, instance)


class Arguments(NamedTuple):
    """One call: its `values` by name, less `self`, and its `args` and `kwargs` as they were passed."""

    parameters: Parameters
    values: dict[str, Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    instance: Any
    """The `self` or `cls` of a method."""

    @property
    def first(self) -> Any:
        """The first argument, which is a node's state."""
        return self.values.get(self.parameters.first or "")

    def get(self, name: str) -> Any:
        """The parameter `name`, else that field of the first argument, else `MISSING`."""
        if name in self.values:
            return self.values[name]
        return MISSING if isinstance(self.first, _FIELDLESS) else field_of(self.first, name, MISSING)

    def require(self, name: str) -> Any:
        """As `get`, but a missing value is an error that names it."""
        if (value := self.get(name)) is MISSING:
            raise UsageError(
                f"{name!r} is neither a parameter of {self.parameters.function_name}() nor a field of its "
                "first argument. Check the spelling, and that the field is set before this runs."
            )
        return value

    def own(self) -> dict[str, Any]:
        """Every value but the injected ones."""
        return {name: value for name, value in self.values.items() if not self.parameters.is_injected(name, value)}

    def tool_call_id(self) -> str | None:
        """The id of the tool call being answered, if the function was told it."""
        for name, value in self.values.items():
            if name in self.parameters.call_id_names and isinstance(value, str):
                return value
            if self.parameters.is_injected(name, value) and is_named(value, "ToolRuntime"):
                return typing.cast("str | None", value.tool_call_id)
        return None

    def injected_states(self) -> dict[str, Any]:
        """By parameter, what a tool was given of the graph's state: the whole, or one field."""
        states = {name: self.values[name] for name in self.parameters._state_names if name in self.values}
        return states | {name: value.state for name, value in self.values.items() if is_named(value, "ToolRuntime")}

    def sent_tool_call_id(self) -> str | None:
        """The id of the tool call that is itself the first argument, as in `Send("pay", tool_call)`."""
        return self.first.get("id") if isinstance(self.first, dict) and self.first.get("type") == "tool_call" else None

    def config(self) -> RunnableConfig:
        """The config that was passed, else that of the running node or tool, else an empty one."""
        for name in self.parameters._config_names:
            if _is_config(passed := self.values.get(name)) and passed and passed.get("configurable"):
                return typing.cast("RunnableConfig", passed)
        return var_child_runnable_config.get() or {"configurable": {}, "metadata": {}}


def identifier_text(value: object) -> str | None:
    """A `str`, `int` or `UUID` as text. `None` for anything else, a `bool` included."""
    if isinstance(value, Enum):
        value = value.value
    return str(value) if isinstance(value, str | int | UUID) and not isinstance(value, bool) else None


def check_scope(scope: object) -> None:
    """Refuse, at decoration, what is not a scope."""
    if is_async(scope) if callable(scope) else scope not in ("global", "thread"):
        raise (ValueError if isinstance(scope, str) else TypeError)(
            f'scope must be "global", "thread", or a function from the config to a tenant, not {scope!r}'
        )


def scope_parts(value: object) -> tuple[str, ...]:
    """A thread's id or a tenant as texts, or none if it is unusable.

    Ids are taken exactly, not stripped: two tenants must never be merged.
    """
    parts = tuple(identifier_text(part) or "" for part in (value if isinstance(value, tuple) else (value,)))
    return parts if all(part.strip() for part in parts) else ()


def scope_value(scope: Scope, config: RunnableConfig) -> object:
    """The thread's id, or the tenant that the scope function gives. `None` if the scope is global."""
    if scope == "global":
        return None
    if isinstance(scope, str):
        thread_id = config.get("configurable", {}).get("thread_id")
        if thread_id is None or thread_id == "":
            raise UsageError(
                'scope="thread" needs a thread: run the graph with {"configurable": {"thread_id": ...}}, '
                'or use scope="global".'
            )
        return f"{thread_id}"
    try:
        tenant = call_with_runtime(scope, config)
    except KeyError as error:
        raise UsageError(f"The scope function needs {error} in the config. Pass it with the run.") from error
    if not scope_parts(tenant):
        raise UsageError(
            "The scope function must return the tenant as a str, int or UUID that is not empty, or a tuple "
            f"of them, but it returned an unusable {type(tenant).__name__}. Pass the tenant in the config."
        )
    return tenant


def scope_of(scope: Scope, arguments: Arguments) -> str:
    """Whose call this is: `"global"`, `"thread:<id>"` or `"tenant:<id>"`."""
    if scope == "global":
        return "global"
    value = scope_value(scope, arguments.config())
    if scope == "thread":
        return f"thread:{value}"
    parts = scope_parts(value)
    return f"tenant:{parts[0]}" if len(parts) == 1 else f"tenant{json.dumps(parts, ensure_ascii=False)}"
