"""`ToolLimit`: the limits of a single tool."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from datetime import timedelta
from typing import Any, Self

from .._langgraph.tool_runs import ToolRuns
from .._shared.checks import seconds, whole_number

ANY_TOOL = "*"


@dataclass(frozen=True, kw_only=True)
class ToolLimit:
    """Limits for one tool, in `Budget(tools=...)`. At a limit the model gets an error result, and the run goes on.

    A refused call does not count toward `tool_calls`, but its round counts toward `attempts` and `repeats`.

    Example:
        ```python
        budget = Budget(tools={"search": ToolLimit(calls=5, timeout=10, failures=3), "*": ToolLimit(timeout=60)})
        ```
    """

    calls: int | None = None
    """The most calls in the run. Those of a batch that fit run, in order. The retries of a call count as that call."""

    timeout: float | timedelta | None = None
    """The time for one call, in seconds or as a `timedelta`.

    An async tool is cancelled, and a sync one is left to finish in its thread. The model is told that the call may have
    taken effect, and it is not retried. A guarded write that is cut short ends the run as `write_unknown`.
    """

    failures: int | None = None
    """After this many errors or timeouts in a row, the tool is not run again in this run."""

    def __new__(cls, *args: Any, **limits: Any) -> Self:
        ToolRuns.intercept()  # Not in `__post_init__`, which unpickling skips.
        return super().__new__(cls)

    def __post_init__(self) -> None:
        if self.calls is None and self.timeout is None and self.failures is None:
            raise ValueError("This ToolLimit limits nothing. Give it calls=, timeout= or failures=.")
        for name in ("calls", "failures"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, whole_number(name, value, 1))
        if self.timeout is not None:
            object.__setattr__(self, "timeout", seconds("timeout", self.timeout, may_be_zero=False))


def checked_tools(tools: object) -> dict[str, ToolLimit]:
    """A copy of what `Budget(tools=...)` was given."""
    example = 'as in tools={"search": ToolLimit(calls=5)}'
    if not isinstance(tools, Mapping | None):
        raise TypeError(f"tools must map names to limits, {example}, and not be a {type(tools).__name__}")
    checked = {}
    for typed, limit in (tools or {}).items():
        # `asdict` and `model_dump` turn the limits inside a budget into plain data.
        if isinstance(limit, dict) and limit.keys() == {field.name for field in fields(ToolLimit)}:
            limit = ToolLimit(**limit)
        if not (isinstance(typed, str) and isinstance(limit, ToolLimit)):
            given = f"a {type(typed).__name__} to a {type(limit).__name__}"
            raise TypeError(f"tools must map names to limits, {example}, and not {given}")
        if not (name := typed.strip()) or name in checked:
            raise ValueError(f"tools has {typed!r}, which is empty or names a tool twice.")
        if ANY_TOOL in name and name != ANY_TOOL:
            raise ValueError(f'tools takes no pattern such as {name!r}. Name each tool, or use "*" for all the others.')
        checked[name] = limit
    return checked
