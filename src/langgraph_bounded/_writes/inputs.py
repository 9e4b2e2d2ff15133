"""Reads a call's arguments and key, and tells a model's mistake in them, which it can mend, from a developer's."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from langchain_core.runnables.config import var_child_runnable_config
from pydantic import ValidationError

from .._errors import BadToolCall, UsageError
from .._shared.arguments import MISSING, Arguments, identifier_text
from .._shared.context import tool_request
from .._shared.fields import fields_of, with_parts
from .guard import Guard
from .schema import JsonSchema

_STAND_IN = "1"  # It makes a usable part of a key, also where a key function turns it into a number.


class Inputs:
    """The arguments and the key of one call, read before any record is made.

    Raises:
        BadToolCall: A model made the call, and its own arguments are at fault.
    """

    def __init__(self, guard: Guard, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._guard = guard
        request = self._tool_request = _tool_request()
        is_the_tool = request is not None and guard.is_body_of(request.tool)
        self.schema = guard.schema
        if is_the_tool and not self.schema and isinstance(request.tool.args_schema, dict):
            self.schema = JsonSchema(request.tool.args_schema)  # The tool was built around the guarded function.
        # A JSON schema describes arguments by name, so it says nothing of a call that gives them by position.
        self._schema_applies = self.schema is not None and not args
        self._is_models = self._schema_applies and (is_the_tool or _is_passed_on(guard, kwargs, request))
        # Interceptors may yet add or change arguments, so those are checked as they are about to be sent.
        self._are_final = not guard.has_interceptors
        if self._are_final:
            self._refuse_what_model_left_out(kwargs)
        self.arguments = guard.parameters.bind(args, kwargs)
        try:
            self.key = guard.key.read(self.arguments, self.schema)
        except Exception:
            if request:
                _refuse([f"{name!r} must be a string or an integer that is not empty." for name in self._at_fault()])
                self.check_against_schema()
            raise
        if self._are_final:
            self._require({**kwargs, **self.arguments.values})

    def check_against_schema(self) -> None:
        """Refuse the model's values that the schema does not allow. This may block."""
        if self._are_final:
            self._refuse_models_values(self.arguments.kwargs)

    def check_request(self, arguments: Mapping[str, Any]) -> None:
        """Make every check of the schema on the arguments that interceptors have passed on. This may block."""
        self._refuse_what_model_left_out(arguments)
        self._require(arguments)
        self._refuse_models_values(arguments)

    def _refuse_what_model_left_out(self, arguments: Mapping[str, Any]) -> None:
        if self.schema and self._is_models:
            # Middleware may have added or dropped an argument, which is not the model's doing.
            missing = self.schema.missing({**self._tool_request.tool_call["args"], **arguments})
            _refuse([f"The required argument {name!r} is missing." for name in missing])

    def _require(self, arguments: Mapping[str, Any]) -> None:
        """Refuse a call that lacks required arguments, where no model is known to have left them out."""
        if not (self.schema and self._schema_applies and (missing := self.schema.missing(arguments))):
            return
        name = self._guard.options.name
        if self._tool_request:  # The `ToolNode` further out would blame its model for a `ValidationError`.
            raise UsageError(f"The write {name!r} was called without {', '.join(missing)}. Pass that.")
        # This is what a tool with a Pydantic schema raises, and a stock `ToolNode` passes it on to the model.
        faults: list[Any] = [{"type": "missing", "loc": (argument,), "input": {}} for argument in missing]
        raise ValidationError.from_exception_data(name, faults, hide_input=True)

    def _refuse_models_values(self, arguments: Mapping[str, Any]) -> None:
        if not (self.schema and self._is_models):
            return
        own, from_model = self.arguments.own(), self._tool_request.tool_call["args"]
        given = {name: value for name, value in arguments.items() if name in own or name in self.schema.properties}
        unchanged = {name for name, value in given.items() if name in from_model and from_model[name] == value}
        # A fault that is no one argument's is the model's if all the arguments are.
        models_own = {*unchanged, None} if unchanged == given.keys() else unchanged
        _refuse([complaint for name, complaint in self.schema.complaints(given) if name in models_own])

    def _at_fault(self) -> list[str]:
        """The model's arguments for lack of which there is no key.

        A key can come from a function, so they are found by trial: with usable values in their place, there is one.
        """
        mended = _mended_arguments(self._guard, self._tool_request, self.arguments)
        if not mended or not self._has_key_with(mended):
            return []
        needed = [name for name in mended if not self._has_key_with({n: mended[n] for n in mended if n != name})]
        values = self.arguments.values
        return [place for name in needed or mended for place in _changed(name, values.get(name), mended[name])]

    def _has_key_with(self, changes: dict[str, Any]) -> bool:
        arguments = self.arguments._replace(
            values=self.arguments.values | changes, kwargs=self.arguments.kwargs | changes
        )
        try:
            self._guard.key.read(arguments, self.schema)
        except Exception:
            return False
        return True


def _tool_request() -> Any:
    """The model's call that is being answered. A graph that its tool has started is not part of that call."""
    if (request := tool_request.get()) is None or request.runtime is None:
        return request
    configs = request.runtime.config, var_child_runnable_config.get() or request.runtime.config
    of_call, here = (config.get("metadata", {}).get("langgraph_checkpoint_ns") for config in configs)
    return request if of_call == here else None


def _is_passed_on(guard: Guard, kwargs: dict[str, Any], request: Any) -> bool:
    """Whether another tool has called this one with just what the model gave it."""
    own = {name: value for name, value in kwargs.items() if not guard.parameters.is_injected(name, value)}
    return request is not None and any(
        part == own for part in _parts(request.tool_call["args"]) if isinstance(part, dict)
    )


def _refuse(faults: list[str]) -> None:
    if faults:
        raise BadToolCall(f"{' '.join(faults)} Nothing was done. Correct the arguments and call the tool again.")


def _mended_arguments(guard: Guard, request: Any, arguments: Arguments) -> dict[str, Any]:
    """A usable value for each argument that the model left out, left empty, or gave in a form that is no key."""
    from_model: Mapping[str, Any] = request.tool_call["args"]
    offered = _offered(guard, request.tool)
    mended = {}
    for name in (*guard.parameters.names, *(offered if guard.parameters.takes_any_keyword else ())):
        value, given = arguments.values.get(name, MISSING), from_model.get(name, MISSING)
        if name in guard.parameters.injected:
            continue
        if name not in offered:  # The guard is on a function that the tool calls, under another name.
            if _is_blank(value) and any(type(part) is type(value) and part == value for part in _parts(from_model)):
                mended[name] = _STAND_IN
        elif name in guard.key.names and value is given and _takes_identifiers(offered[name]):
            if identifier_text(value) is None or _is_blank(value):
                mended[name] = _STAND_IN
        elif any(map(_is_blank, _parts(given))) or isinstance(given, dict):
            fields = guard.key.names if name == guard.parameters.first and isinstance(given, dict) else ()
            mended[name] = _filled(value, [field for field in fields if not guard.parameters.takes(field)])
    return mended


def _offered(guard: Guard, tool: Any) -> Mapping[str, Any]:
    """The schema of each argument that the model may give to `tool`."""
    if tool is None or not isinstance(tool.args_schema, dict):
        return tool.args if tool else {}
    # A schema that names no argument takes any, and so takes the key.
    return JsonSchema(tool.args_schema).properties or dict.fromkeys(
        guard.key.names if guard.is_body_of(tool) else (), True
    )


def _takes_identifiers(schema: Mapping[str, Any] | bool) -> bool:
    """False if the developer has declared a type that can never be a key."""
    return isinstance(schema, bool) or schema.get("type") not in ("number", "boolean", "array", "object")


def _is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value is MISSING or (isinstance(value, list) and not value)


def _parts(value: Any) -> Iterator[Any]:
    """A JSON value, and all that it contains."""
    yield value
    for part in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _parts(part)


def _filled(value: Any, absent_fields: list[str]) -> Any:
    if isinstance(value, list):
        return [_filled(item, []) for item in value or [None]]
    if _is_blank(value):
        return _STAND_IN
    fields = dict.fromkeys(absent_fields) | value if isinstance(value, dict) else fields_of(value)
    return with_parts(value, {name: _filled(part, []) for name, part in fields.items()}) if fields else value


def _changed(name: str, before: Any, after: Any) -> list[str]:
    """The places in an argument that were mended, such as `order.id`."""
    old, new = fields_of(before), fields_of(after)
    places = [
        place
        for field in new
        if old.get(field) != new[field]
        for place in _changed(f"{name}.{field}", old.get(field), new[field])
    ]
    return places or [name]
