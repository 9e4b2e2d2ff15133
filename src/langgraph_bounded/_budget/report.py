"""`report`: how a run ended, and what it spent."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, fields, replace
from typing import Any

from langgraph.types import StateSnapshot

from .._errors import BudgetExceeded, RunFailed, UsageError
from .._shared.fields import field_of
from .tally import KEY, SEVERITY, STOP_UPDATE, Outcome, Tally, fresh, opened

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
    """One node's part of a `Report`."""

    tokens: int
    """What its model calls used, with what it passed to `spend`."""
    cost: float
    """The same in USD."""


@dataclass(frozen=True)
class ModelReport:
    """One model's part of a `Report`."""

    calls: int
    """The calls that it served."""
    input_tokens: int
    """What it was sent, `cached_tokens` included."""
    output_tokens: int
    """What it wrote, reasoning included."""
    cached_tokens: int
    """The input that was read from the provider's cache."""
    cost: float
    """In USD."""


@dataclass(frozen=True)
class ToolReport:
    """One tool's part of a `Report`."""

    calls: int
    """The calls that started. The retries of a call count as that call."""
    errors: int
    """Those of them that ended in an error or a timeout."""
    refused: int
    """The calls that its `ToolLimit` kept from starting."""


@dataclass(frozen=True)
class Report:
    """How a run ended, and what it spent. `dataclasses.asdict` gives it as plain data.

    Example:
        ```python
        ended = report(result)
        if ended.outcome != "completed":
            print("No answer:", ended.reason, ended.detail)
        ```
    """

    outcome: Outcome
    """`"completed"`, `"limit_reached"`, `"failed"`, or `"running"` while a loop is open."""
    reason: str | None
    """For a limit: `"attempts"`, `"deadline"`, `"tokens"`, `"cost"`, `"tool_calls"`, `"no_progress"`, `"steps"`,
    `"quota"`, `"quota_busy"`, or `"length"` if the final reply was cut at the model's length limit. For a failure:
    `"error"`, `"write_unknown"`, `"no_answer"`, or the label of the `failed` exit."""
    detail: str | None
    """More about the ending: the failed node and its error's type, the unknown write, the quota, the rule of `repeats`,
    the tool whose sub-agent used up `attempts`, or why there is no answer. `"prompt"`: the history alone passes the
    limit."""
    attempts: int
    """The rounds of all loops."""
    tokens: int
    """Input and output tokens of all model calls, with what was passed to `spend`."""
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
    """By node, named in the same way."""
    models: dict[str, ModelReport] = field(default_factory=dict)
    """By the name of the model that served the calls. What `spend` adds is in none of them."""
    tools: dict[str, ToolReport] = field(default_factory=dict)
    """By name, each LangChain tool that was called, at any depth."""
    longest_loop: int = 1
    """The least `attempts` under which the run would have come as far."""
    would_stop: str | None = None
    """Under `Budget(enforce=False)`: the reason of the first limit that would have stopped the run."""

    def __str__(self) -> str:
        verdict = f"{self.outcome}: {self.reason}" if self.reason else self.outcome
        parts = [
            f"{verdict} ({self.detail})" if self.detail else verdict,
            f"after {self.attempts} attempt{'s' * (self.attempts != 1)}",
            f"{'about ' * self.estimated}{self.tokens:,} tokens",
            *([f"${self.cost:.4f}"] if self.cost else []),
            f"{self.seconds:.1f} s",
            *([f"would stop: {self.would_stop}"] if self.would_stop else []),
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
        outcome, reason, detail = worst["outcome"], worst["reason"], worst.get("detail")
    if outcome == "completed" and (ending := tally.get("ending")):
        outcome, reason, detail = ending["outcome"], ending["reason"], ending["detail"]
    elif outcome == "completed":
        detail = detail or tally.get("detail")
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
        models={name: ModelReport(**model) for name, model in tally.get("models", {}).items()},
        tools={
            name: ToolReport(tool.get("calls", 0), tool.get("errors", 0), tool.get("refused", 0))
            for name, tool in tally.get("tools", {}).items()
        },
        longest_loop=tally.get("longest_loop", 1),
        would_stop=tally["would_stop"][1] if "would_stop" in tally else None,
    )


_PARTS = {"loops": LoopReport, "nodes": NodeReport, "models": ModelReport, "tools": ToolReport}
_FIELDS = {field.name for field in fields(Report)}
# A question that an earlier release stored lacks the fields that were added since, which all have defaults.
_REQUIRED_FIELDS = {field.name for field in fields(Report) if field.default is field.default_factory is MISSING}


def _from_question(source: Any) -> Report | None:
    """The report in a pending "continue?". It is newer than the tally, which lacks the step that is asking."""
    interrupts = field_of(source, "__interrupt__") or field_of(source, "interrupts") or ()
    if isinstance(interrupts, Mapping):
        # A thread from LangGraph's server lists them by task.
        interrupts = [interrupt for of_task in interrupts.values() for interrupt in of_task]
    for interrupt in interrupts:
        asked = field_of(interrupt, "value")
        if isinstance(asked, dict) and _REQUIRED_FIELDS <= asked.keys() <= _FIELDS:
            parts: dict[str, Any] = {
                part: {name: kind(**values) for name, values in asked.get(part, {}).items()}
                for part, kind in _PARTS.items()
            }
            return Report(**(asked | parts))
    return None


# Where a snapshot, the result of `invoke(..., version="v2")` and a chunk of the `updates` stream have the state.
_HOLDERS = ("values", "value", STOP_UPDATE)


def _holds_tally(state: Any) -> bool:
    return KEY in state if isinstance(state, Mapping) else hasattr(state, KEY)


def report(state_or_snapshot: Any) -> Report:
    """Say how a run ended, and what it spent.

    Args:
        state_or_snapshot: The result of `invoke`, a node's state, the snapshot from `get_state`, the
            `bounded_stop` update of a stream, or the JSON of one of these from LangGraph's server.

    Raises:
        UsageError: The state has no tally, or one of a newer format.

    Example:
        ```python
        print(report(graph.invoke(question)))
        # limit_reached: attempts, after 5 attempts, 18,900 tokens, 12.4 s
        ```
    """
    source = state_or_snapshot
    if isinstance(source, StateSnapshot) and not source.values:
        raise UsageError("This thread has no state to report on. Check its thread_id.")
    state = next(filter(_holds_tally, (source, *(field_of(source, part) for part in _HOLDERS))), None)
    if state is None:
        raise UsageError(
            f"There is no tally in this {type(source).__name__}. Run the copy that with_budget(graph, budget) returns, "
            "or give the agent a BoundedMiddleware, or let the graph's state, and its output_schema if it has one, "
            f"inherit from {MIXINS}. An @entrypoint has no state: its figures are in the run_end log record."
        )
    stored = field_of(state, KEY)
    found = _from_question(source) or report_of(fresh() if stored == {} else opened(stored))
    # A node after a loop is told that the loop has completed, but the run has not while more of it is waiting.
    waiting = ["__interrupt__"] if source is state else ["next", "interrupts"]
    if found.outcome == "completed" and any(field_of(source, name) for name in waiting):
        return replace(found, outcome="running")
    return found
