"""Calls `key` or `reconcile` with the arguments of the guarded function.

LangChain passes a tool's arguments by keyword, LangGraph adds `config` and its like, and a direct caller
does as it pleases. These two must get the same values each time, whichever it was.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from inspect import Parameter
from typing import Any

from .._shared.arguments import MISSING, Arguments, Parameters
from .schema import JsonSchema

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


class Forwarder:
    """Gives each parameter of `function` the guarded call's argument of that name, or else of that position."""

    def __init__(self, what: str, function: Callable[..., Any], guarded: Parameters) -> None:
        self.function = function
        self._receiver = guarded.receiver
        try:
            declared = list(inspect.signature(function).parameters.values())
        except ValueError:  # Some builtins, such as `str`, have no signature.
            declared = [Parameter("args", Parameter.VAR_POSITIONAL)]
        kinds = {parameter.kind for parameter in declared}
        self._as_called = Parameter.VAR_POSITIONAL in kinds
        self._takes_rest = Parameter.VAR_KEYWORD in kinds
        self._sources: dict[Parameter, str] = {}
        if not self._as_called:
            self._match(what, [p for p in declared if p.kind is not Parameter.VAR_KEYWORD], guarded)

    def _match(self, what: str, declared: list[Parameter], guarded: Parameters) -> None:
        offered = list(guarded.names)
        named = {parameter.name for parameter in declared}
        if self._receiver and declared and (first := declared[0].name) not in offered:
            # If a lookup were given the instance in place of the key, it would find nothing and the write would rerun.
            may_mean_argument = len(declared) <= len(offered) and offered[0] not in named
            if may_mean_argument and first.strip("_") not in ("", "self", "cls"):
                raise TypeError(
                    f"{what} takes {first!r}, which could mean {self._receiver} or {offered[0]} of "
                    f"{guarded.function_name}(). Give it the name of the one that it means."
                )
            offered.insert(0, self._receiver)
        for position, parameter in enumerate(declared):
            in_place = offered[position] if position < len(offered) else None
            if parameter.name in offered or (guarded.takes_any_keyword and in_place is None):
                self._sources[parameter] = parameter.name
            elif parameter.default is not Parameter.empty:
                continue
            elif parameter.kind in _POSITIONAL and in_place and in_place not in named:
                self._sources[parameter] = in_place
            else:
                raise TypeError(
                    f"{what} takes {parameter.name!r}, which {guarded.function_name}() is not given. "
                    f"Give it the same parameters, or some of them: {', '.join(offered) or '(none)'}."
                )

    def __call__(self, arguments: Arguments, schema: JsonSchema | None) -> Any:
        if self._as_called:
            return self.function(*arguments.args, **arguments.kwargs)
        values = dict(arguments.values)
        rest = {name: values[name] for name in values if name not in self._sources.values()}
        if self._receiver:
            values[self._receiver] = arguments.instance
        # A default of the function's own comes before the schema's, since stored keys were made with it.
        for parameter, name in self._sources.items():
            if schema and parameter.default is Parameter.empty and (default := schema.default(name)) is not MISSING:
                values.setdefault(name, default)
        given = {parameter: values[name] for parameter, name in self._sources.items() if name in values}
        by_place = [value for p, value in given.items() if p.kind is Parameter.POSITIONAL_ONLY]
        by_name = {p.name: value for p, value in given.items() if p.kind is not Parameter.POSITIONAL_ONLY}
        return self.function(*by_place, **(rest | by_name if self._takes_rest else by_name))
