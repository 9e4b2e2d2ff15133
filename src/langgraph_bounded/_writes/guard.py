"""The arguments of `@idempotent`, fitted to one function."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from .._langgraph.interceptors import has_interceptors
from .._langgraph.tool_bodies import bodies_of
from .._shared.arguments import Parameters, Scope
from ..ledgers import Ledger
from .attempt import Proof
from .forwarding import Forwarder
from .keys import KeyReader, check_name
from .schema import JsonSchema


class Options(NamedTuple):
    """The arguments of `idempotent`, once they are checked. Times are in seconds."""

    name: str
    ledger: Ledger
    key: tuple[str, ...] | Callable[..., Any]
    scope: Scope
    compare: tuple[str, ...] | None
    proof: Proof
    ttl: float | None
    lease: float
    wait: float
    reconcile: Callable[..., Any] | None
    retry_unknown: bool


class Guard:
    """The options, applied to one function."""

    def __init__(
        self, options: Options, function: Any, hints: Mapping[str, Any] | None, schema: JsonSchema | None
    ) -> None:
        self.options = options
        self.has_interceptors = has_interceptors(function)
        self.schema = schema
        self.parameters = parameters = Parameters(function, hints)
        self.key = KeyReader(options.key, parameters)
        if options.compare is None and not self.key.is_parameters:
            fields = ", ".join(repr(name) for name in self.key.names if not parameters.takes(name))
            source = f"the state ({fields} is not a parameter)" if fields else "a function"
            raise TypeError(
                f"The key of {parameters.function_name}() comes from {source}, so compare must be given: "
                'name what must be equal on a repeat, as in compare=("amount",), or pass compare=().'
            )
        for name in options.compare or ():
            check_name(name, "compare", parameters)
        self.reconcile = Forwarder("reconcile", options.reconcile, parameters) if options.reconcile else None

    def is_body_of(self, tool: Any) -> bool:
        """Whether `tool` hands its arguments straight to the guarded function."""
        return tool is not None and any(
            self in getattr(body, "_bounded_guards", ()) for body in bodies_of(tool).values()
        )
