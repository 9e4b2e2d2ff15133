"""Compiled graphs: a copy with one more channel, and what LangGraph's prebuilt agents keep in theirs."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from langchain_core.messages import AIMessage
from langgraph.channels import BaseChannel
from langgraph.graph import StateGraph
from langgraph.pregel import Pregel

from . import private
from .agents import MODEL_NODE
from .invocation import Invocation
from .nodes import Write, function_of, is_from_create_agent
from .private import fails_closed
from .task import Task

_OUT_OF_STEPS = "Sorry, need more steps to process this request."


@fails_closed
def copy_with_channel(graph: Any, key: str, channel: BaseChannel[Any, Any, Any]) -> Any:
    """A copy of `graph` that has `channel`, and shows it in its results unless they are a single value."""
    changes: dict[str, Any] = {"channels": {**graph.channels, key: channel}}
    for name in ("output_channels", "stream_channels"):
        if isinstance(keys := getattr(graph, name), list | tuple) and key not in keys:
            changes[name] = [*keys, key]
    copy = graph.copy(changes)
    # `copy` leaves out these three.
    copy._serde_allowlist = graph._serde_allowlist
    for name in ("_output_mapper", "_state_mapper"):
        if mapper := getattr(graph, name, None):
            setattr(copy, name, _keeping(key, mapper))
    return copy


def _keeping(key: str, mapper: Callable[[Mapping[str, Any]], Any]) -> Callable[[Mapping[str, Any]], Any]:
    """A mapper to the user's own class of state, which gets `key` as an attribute although it has no such field."""

    def to_state(values: Mapping[str, Any]) -> Any:
        state = mapper({name: value for name, value in values.items() if name != key})
        if key in values:
            if not hasattr(state, "__dict__"):  # A dataclass with slots.
                state = type(type(state).__name__, (type(state),), {})(**{n: values[n] for n in values if n != key})
            object.__setattr__(state, key, values[key])
        return state

    return to_state


@fails_closed
def state_reader(graph: Any) -> Callable[[Task, Sequence[Write]], Any]:
    """A function that gives the graph's state, after some more writes, in the form that its nodes get."""
    builder = getattr(graph, "builder", None)
    keys = list(builder.schemas[builder.state_schema]) if builder else None
    mapper = graph.schema_to_mapper.get(builder.state_schema) if builder else None

    def read(task: Task, more: Sequence[Write]) -> Any:
        values = task.read(keys or task.state_keys(), more)
        return values.get(root_key()) if keys == [root_key()] else mapper(values) if mapper else values

    return read


@fails_closed
def graphs_in_nodes(graph: Any) -> Iterator[tuple[str, Any]]:
    """The graphs that each node is or names. LangGraph itself finds only the first that a function names."""
    for name, node in graph.nodes.items():
        found = {id(each): each for each in (*node.subgraphs, *_graphs_named_by(function_of(node.bound), set()))}
        yield from ((name, each) for each in found.values() if isinstance(each, Pregel))


def _graphs_named_by(value: Any, seen: set[object]) -> Iterator[Any]:
    """The graphs in a function's closure and globals, also by way of a container or of a function of its module."""
    if isinstance(value, Pregel):
        yield value
    elif type(value) in (dict, list, tuple):
        yield from (part for part in (value.values() if isinstance(value, dict) else value) if isinstance(part, Pregel))
    elif isinstance(value, functools.partial):
        for part in (value.func, *value.args, *value.keywords.values()):
            yield from _graphs_named_by(part, seen)
    elif inspect.isfunction(value) and (value := inspect.unwrap(value)) not in seen and inspect.isfunction(value):
        seen.add(value)
        codes = [value.__code__]
        for code in codes:  # A comprehension or an inner function has code of its own.
            codes += filter(inspect.iscode, code.co_consts)
        named = [value.__globals__.get(name) for code in codes for name in code.co_names]
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # The variable has not been set yet.
                named.append(cell.cell_contents)
        for part in named:
            if not inspect.isfunction(part) or inspect.unwrap(part).__module__ == value.__module__:
                yield from _graphs_named_by(part, seen)


@functools.cache
def root_key() -> str:
    """The one channel of a state that has no fields, such as a bare list."""
    return next(iter(StateGraph(list).channels))  # type: ignore[type-var]  # Not every version has a constant for it.


def asks_for_structured_response(invocation: Invocation) -> bool:
    """Whether the graph is a `create_agent` agent with a `response_format`."""
    model = function_of(invocation.node(MODEL_NODE))
    if not (inspect.isfunction(model) and is_from_create_agent(model)):
        return False
    closure = inspect.getclosurevars(model).nonlocals
    if "initial_response_format" not in closure:
        raise private.unsupported("an agent's model node does not say which response it asks for")
    return closure["initial_response_format"] is not None


def is_out_of_steps_reply(reply: AIMessage) -> bool:
    """Whether `create_react_agent` has made this up near its `recursion_limit`, as if it were an answer."""
    return reply.content == _OUT_OF_STEPS
