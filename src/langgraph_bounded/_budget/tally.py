"""The stored format of what a run has spent, and how the work of a step is added to it.

Everything here is plain JSON, and is copied rather than changed: checkpoints and streams hold on to it.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypedDict, cast

from .._errors import UsageError

KEY = "bounded_tally"
VERSION = 1

Outcome = Literal["completed", "running", "limit_reached", "failed"]
SEVERITY: dict[Outcome, int] = {"completed": 0, "running": 1, "limit_reached": 2, "failed": 3}


class Stop(TypedDict):
    """Why the whole run must end."""

    outcome: Outcome
    reason: str
    detail: str | None


class NodeRecord(TypedDict):
    tokens: int
    cost: float


class LoopRecord(TypedDict, total=False):
    """A loop as its router last saw it. A subgraph's loop has only the first four fields, and `next`."""

    outcome: Outcome
    reason: str | None
    rounds: int
    step: int
    # Rounds since the loop was entered, and whether the next one adds to them.
    count: int
    open: bool
    # The most steps that a round has taken, and the nodes where the next one begins.
    length: int
    next: list[str]
    # This graph's tokens, cost and metered calls then, and the tokens and cost of the round that had ended.
    mark: list[float]
    last: list[float]
    # For `repeats`: the batch last watched, the latest digests, and the streak for each length of cycle.
    seen: str
    recent: list[str]
    streaks: list[int]


class Parent(TypedDict):
    """In a subgraph's tally: whose task it runs in, and what the rest of the run has spent."""

    task: str
    run: str
    attempts: int
    tokens: int
    cost: float
    tool_calls: int


class Tally(TypedDict, total=False):
    """A whole tally, or an entry: what one task adds to it. An absent field is zero or empty."""

    version: int
    steps: int
    seconds: float
    ended: bool
    parent: Parent
    tokens: int
    cost: float
    tool_calls: int
    metered: int
    estimated: bool
    unpriced: list[str]
    nodes: dict[str, NodeRecord]
    loops: dict[str, LoopRecord]
    # The last batch of tool calls that was counted: its key and size.
    batch: list[Any]
    stop: Stop
    # The nodes whose failure was recorded.
    handled: list[str]
    # The run's tokens, cost, tool calls and seconds when a person last granted the budget again.
    grant: list[float]


_SPEND = ("tokens", "cost", "metered", "estimated", "unpriced", "nodes")
_SHARED = ("batch", "stop", "grant")


def fresh() -> Tally:
    return {"version": VERSION, "steps": 0, "seconds": 0.0}


def opened(stored: object) -> Tally:
    version = stored.get("version") if isinstance(stored, Mapping) else None
    if version == VERSION:
        return cast("Tally", stored)
    if isinstance(version, int) and version > VERSION:
        raise UsageError(
            f"This tally has format version {version}, which is newer than the {VERSION} that this release "
            "reads. Upgrade langgraph-bounded."
        )
    raise UsageError(
        f"{KEY!r} does not hold a tally of any known format version. Declare the key only by inheriting "
        "from BoundedState, BoundedPydanticState or BoundedDataclassState."
    )


def _only(tally: Tally, fields: tuple[str, ...]) -> Tally:
    return cast("Tally", {field: value for field, value in tally.items() if field in fields})


def spend_of(entry: Tally) -> Tally:
    """What stays true of a task that will run again."""
    return _only(entry, _SPEND)


def shared_part(tally: Tally) -> Tally:
    """What a subgraph takes over from its parent, and hands back."""
    return _only(tally, _SHARED)


def worse_stop(first: Stop | None, second: Stop) -> Stop:
    return first if first and SEVERITY[first["outcome"]] >= SEVERITY[second["outcome"]] else second


def _nodes_added(nodes: dict[str, NodeRecord], more: dict[str, NodeRecord]) -> dict[str, NodeRecord]:
    result = nodes | more
    for name in nodes.keys() & more:
        had, spent = nodes[name], more[name]
        result[name] = {"tokens": had["tokens"] + spent["tokens"], "cost": had["cost"] + spent["cost"]}
    return result


def _union(names: list[str], more: list[str]) -> list[str]:
    return sorted({*names, *more})


# How a field of an entry joins one that is there. `loops`, `stop` and `grant` depend on whose it is.
_JOIN: dict[str, Callable[[Any, Any], Any]] = {
    **dict.fromkeys(("tokens", "cost", "tool_calls", "metered"), operator.add),
    **dict.fromkeys(("seconds", "estimated"), max),
    **dict.fromkeys(("unpriced", "handled"), _union),
    "nodes": _nodes_added,
    "batch": lambda earlier, later: later,
}


def _added(tally: Tally, entry: Tally) -> Tally:
    result: dict[str, Any] = dict(tally)
    for field, value in entry.items():
        if join := _JOIN.get(field):
            result[field] = join(result[field], value) if field in result else value
    return cast("Tally", result)


def _side_by_side(first: LoopRecord, second: LoopRecord) -> LoopRecord:
    worse = max(second, first, key=lambda record: SEVERITY[record["outcome"]]).copy()
    if "count" not in worse:
        worse["rounds"] = first["rounds"] + second["rounds"]
        return worse
    # Parallel tasks are one round, and while any of them goes round the count must not restart.
    worse["open"] = first["open"] or second["open"]
    worse["mark"] = max(first["mark"], second["mark"])
    return worse


def combined(first: Tally, second: Tally) -> Tally:
    """Two entries of the same step, as one."""
    result = _added(first, second)
    if "loops" in second:
        loops = result["loops"] = dict(first.get("loops", ()))
        for name, record in second["loops"].items():
            loops[name] = _side_by_side(loops[name], record) if name in loops else record
    if "stop" in second:
        result["stop"] = worse_stop(first.get("stop"), second["stop"])
    if "grant" in second:
        result["grant"] = max(first.get("grant", []), second["grant"])
    return result


def _granted(tally: Tally, grant: list[float]) -> None:
    tally["grant"] = grant
    tally.pop("handled", None)
    if (stop := tally.get("stop")) and stop["outcome"] == "limit_reached":
        del tally["stop"]
    loops = tally["loops"] = dict(tally.get("loops", ()))
    latest = max((record["step"] for record in loops.values()), default=0)
    for name, record in loops.items():
        if record["step"] == latest and record["outcome"] == "limit_reached":
            loops[name] = reopened(record)


def reopened(record: LoopRecord) -> LoopRecord:
    """The loop after a grant, with nothing used of its attempts."""
    record = record | {"outcome": "running", "reason": None}
    return record | {"count": 0, "open": False, "next": []} if "count" in record else record


def applied(tally: Tally, entry: Tally) -> Tally:
    """The tally after a step whose tasks added up to `entry`."""
    result = _added(tally, entry)
    if "grant" in entry and entry["grant"] != tally.get("grant"):
        _granted(result, entry["grant"])
    if "loops" in entry:
        loops = result["loops"] = dict(result.get("loops", ()))
        for name, record in entry["loops"].items():
            loops[name] = record | {"rounds": record["rounds"] + loops[name]["rounds"]} if name in loops else record
    if "stop" in entry:
        result["stop"] = worse_stop(result.get("stop"), entry["stop"])
    return result


def as_entry(subgraph: Tally, node: str, step: int) -> Tally:
    """What a subgraph's own tally adds to its parent's, under the name of the node that ran it."""
    entry = _only(subgraph, (*_SPEND, *_SHARED, "tool_calls", "seconds"))
    if "nodes" in subgraph:
        entry["nodes"] = {f"{node}/{name}": record for name, record in subgraph["nodes"].items()}
    entry["loops"] = {
        f"{node}/{name}": {
            "outcome": loop["outcome"],
            "reason": loop["reason"],
            "rounds": loop["rounds"],
            "step": step,
        }
        for name, loop in subgraph.get("loops", {}).items()
    }
    return entry
