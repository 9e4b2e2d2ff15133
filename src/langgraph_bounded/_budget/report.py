"""`report`: how a run ended, and what it spent."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from langgraph.types import StateSnapshot

from .._errors import BudgetExceeded, RunFailed, UsageError
from .tally import KEY, SEVERITY, Outcome, Tally, fresh, opened

MIXINS = "BoundedState (or BoundedPydanticState, or BoundedDataclassState)"


@dataclass(frozen=True)
class LoopReport:
    """One loop's part of a `Report`."""

    attempts: int
    """Its rounds in this run, however often it was entered."""
    outcome: Outcome
    """Its router's latest verdict."""
    reason: str | None
    """As `Report.reason`."""


@dataclass(frozen=True)
class NodeReport:
    """One metered node's part of a `Report`."""

    tokens: int
    """What its model calls used, with what it passed to `spend`."""
    cost: float
    """The same in USD."""


@dataclass(frozen=True)
class Report:
    """How a run ended, and what it spent. `dataclasses.asdict` gives it as plain data."""

    outcome: Outcome
    """`"completed"`, `"limit_reached"`, `"failed"`, or `"running"` while a loop is open."""
    reason: str | None
    """For a limit: `"attempts"`, `"deadline"`, `"tokens"`, `"cost"`, `"tool_calls"`, `"no_progress"` or
    `"steps"`. For a failure: `"error"`, `"write_unknown"`, or the label of the `failed` exit."""
    detail: str | None
    """The node that stopped the run with the type of its error, or the name of the unknown write."""
    attempts: int
    """The rounds of all loops."""
    tokens: int
    """Input and output tokens of all metered calls."""
    cost: float
    """In USD, without the models in `unpriced`."""
    tool_calls: int
    """The tool calls that were let through."""
    seconds: float
    """Working time."""
    estimated: bool
    """Whether some reply had no usage, so that its tokens were estimated."""
    unpriced: list[str]
    """The models that were called without a known price."""
    loops: dict[str, LoopReport]
    """By the node that the router follows. A subgraph's loop is `"subgraph/node"`."""
    nodes: dict[str, NodeReport]
    """By metered node, named in the same way."""

    def __str__(self) -> str:
        verdict = f"{self.outcome}: {self.reason}" if self.reason else self.outcome
        parts = [
            f"{verdict} ({self.detail})" if self.detail else verdict,
            f"after {self.attempts} attempt{'s' * (self.attempts != 1)}",
            f"{'about ' * self.estimated}{self.tokens:,} tokens",
            *([f"${self.cost:.4f}"] if self.cost else []),
            f"{self.seconds:.1f} s",
        ]
        return ", ".join(parts)

    def raise_for_outcome(self) -> None:
        """Raise unless the run completed.

        Raises:
            BudgetExceeded: A limit was reached.
            RunFailed: The run failed, or has not ended.
        """
        if self.outcome != "completed":
            raise (BudgetExceeded if self.outcome == "limit_reached" else RunFailed)(self)


def report_of(tally: Tally) -> Report:
    loops = {
        name: LoopReport(loop["rounds"], loop["outcome"], loop["reason"])
        for name, loop in tally.get("loops", {}).items()
    }
    outcome: Outcome = "completed" if tally.get("ended") else "running"
    reason = detail = None
    if stop := tally.get("stop"):
        outcome, reason, detail = stop["outcome"], stop["reason"], stop["detail"]
    elif loops:
        worst = max(tally["loops"].values(), key=lambda loop: (SEVERITY[loop["outcome"]], loop["step"]))
        outcome, reason = worst["outcome"], worst["reason"]
    elsewhere: Mapping[str, Any] = tally.get("parent", {})
    return Report(
        outcome=outcome,
        reason=reason,
        detail=detail,
        attempts=sum(loop.attempts for loop in loops.values()) + elsewhere.get("attempts", 0),
        tokens=tally.get("tokens", 0) + elsewhere.get("tokens", 0),
        cost=tally.get("cost", 0.0) + elsewhere.get("cost", 0.0),
        tool_calls=tally.get("tool_calls", 0) + elsewhere.get("tool_calls", 0),
        seconds=tally["seconds"],
        estimated=tally.get("estimated", False),
        unpriced=list(tally.get("unpriced", ())),
        loops=loops,
        nodes={name: NodeReport(**node) for name, node in tally.get("nodes", {}).items()},
    )


def as_question(asked: Report) -> dict[str, Any]:
    """What a "continue?" interrupt holds."""
    return asdict(asked)


def _field(holder: Any, name: str) -> Any:
    return holder.get(name) if isinstance(holder, Mapping) else getattr(holder, name, None)


def _from_question(source: Any) -> Report | None:
    """An agent asks before its step is saved, and a subgraph before its parent's, so the question is newer."""
    interrupts = _field(source, "__interrupt__") or _field(source, "interrupts") or ()
    if isinstance(interrupts, Mapping):
        # A thread from LangGraph's server lists them by task.
        interrupts = [interrupt for of_task in interrupts.values() for interrupt in of_task]
    for interrupt in interrupts:
        asked = _field(interrupt, "value")
        if isinstance(asked, dict) and asked.keys() == {field.name for field in fields(Report)}:
            loops = {name: LoopReport(**loop) for name, loop in asked["loops"].items()}
            nodes = {name: NodeReport(**node) for name, node in asked["nodes"].items()}
            return replace(Report(**asked), loops=loops, nodes=nodes)
    return None


def _holds_tally(state: Any) -> bool:
    return KEY in state if isinstance(state, Mapping) else hasattr(state, KEY)


def report(state_or_snapshot: Any) -> Report:
    """Say how a run ended, and what it spent.

    Args:
        state_or_snapshot: The result of `invoke`, a node's state, the snapshot from `get_state`, or the JSON of
            one of these from LangGraph's server.

    Raises:
        UsageError: The state has no tally, or one of a newer format.
    """
    source = state_or_snapshot
    if isinstance(source, StateSnapshot) and not source.values:
        raise UsageError("This thread has no state to report on. Check its thread_id.")
    # A snapshot has `values`, and the result of `invoke(..., version="v2")` has `value`.
    state = next(filter(_holds_tally, (source, _field(source, "values"), _field(source, "value"))), None)
    if state is None:
        raise UsageError(
            f"There is no tally in this {type(source).__name__}. Let the graph's state, and its output_schema "
            f"if it has one, inherit from {MIXINS}, or give the agent a BoundedMiddleware."
        )
    stored = _field(state, KEY)
    return _from_question(source) or report_of(fresh() if stored == {} else opened(stored))
