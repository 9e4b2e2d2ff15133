"""The stored format of what a run has spent, and how the work of a step is added to it.

Everything here is plain JSON, and is copied rather than changed: checkpoints and streams hold on to it.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, NotRequired, TypedDict, cast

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
    # Which of the `with_budget` calls around the task has stopped its run, counted from the outermost.
    net: NotRequired[int]


class NodeRecord(TypedDict):
    tokens: int
    cost: float


class ModelRecord(TypedDict):
    calls: int
    input_tokens: int
    output_tokens: int
    cached_tokens: int
    cost: float


# The tally stores the next five as lists. `Totals(*tally["grant"])` reads one, and `list(totals)` writes it.


class Amount(NamedTuple):
    """Tokens and their cost."""

    tokens: float = 0
    cost: float = 0.0

    def plus(self, other: Amount) -> Amount:
        return Amount(self.tokens + other.tokens, self.cost + other.cost)

    def times(self, factor: float) -> Amount:
        return Amount(self.tokens * factor, self.cost * factor)

    def beyond(self, other: Amount) -> Amount:
        """What is left of this after `other`, and at least nothing."""
        return Amount(max(0, self.tokens - other.tokens), max(0.0, self.cost - other.cost))

    def at_most(self, other: Amount) -> Amount:
        return Amount(min(self.tokens, other.tokens), min(self.cost, other.cost))


class Totals(NamedTuple):
    """What a whole run has spent, subgraphs and running tasks included."""

    tokens: int
    cost: float
    tool_calls: int
    seconds: float

    def since(self, earlier: Totals | None) -> Totals:
        return Totals(*map(operator.sub, self, earlier)) if earlier else self


class Odometer(NamedTuple):
    """What a graph had spent at the end of a round. The next round's size is the difference."""

    tokens: float = 0
    cost: float = 0.0
    metered: float = 0
    """How often something had been metered."""

    @property
    def amount(self) -> Amount:
        return Amount(self.tokens, self.cost)


class CountedBatch(NamedTuple):
    """A reply's tool calls, as they were added to `tool_calls`."""

    key: str = ""
    size: int = 0


class LastCall(NamedTuple):
    """A node's latest model call."""

    prompt: int = 0
    """The estimated tokens of the text that it was sent."""
    tokens: int = 0
    cost: float = 0.0


class LoopRecord(TypedDict, total=False):
    """A loop as its router last saw it. A loop without a router here, such as a subgraph's, has the first five."""

    outcome: Outcome
    reason: str | None
    detail: str
    rounds: int
    step: int
    # Rounds since the loop was entered, and whether the next one adds to them.
    count: int
    open: bool
    # The most steps that a round has taken, and the nodes where the next one begins.
    length: int
    next: list[str]
    # The `Odometer` then, and the `Amount` of the round that had ended.
    mark: list[float]
    last: list[float]
    # For `repeats`: the batch last watched, the latest digests, and the streak for each length of cycle.
    seen: str
    recent: list[str]
    streaks: list[int]


class Walk(TypedDict, total=False):
    """What `with_budget` knows of a graph's loops. A trail gives each of some nodes its first step and its count."""

    # The trail of each node that waits to run, and that of a node of the last step.
    waiting: dict[str, dict[str, list[int]]]
    last: dict[str, list[int]]
    # For each node on a trail: `mark` and what `repeats` needs, from its last entry.
    visits: dict[str, LoopRecord]
    # The keys of the last batches of tool calls that were let through, one for each history.
    batches: list[str]
    # The node that wrote the last unfinished reply.
    replier: str
    # After a stop with `on_exhausted`: the nodes that have run since.
    way_out: list[str]
    # The `Totals` when its own budget was last granted.
    grant: list[Any]


class Parent(TypedDict):
    """In a subgraph's tally: whose task it runs in, and what the rest of the run has spent."""

    task: str
    run: str
    attempts: int
    # The `COUNTERS`, from the subgraph's first step on.
    tokens: NotRequired[int]
    cost: NotRequired[float]
    tool_calls: NotRequired[int]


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
    models: dict[str, ModelRecord]
    loops: dict[str, LoopRecord]
    # The `LastCall` of each node whose calls are admitted.
    last_calls: dict[str, list[Any]]
    # Under quotas: the `Amount` of the run's last model call, and by node the names of the quotas that it has held.
    last_spend: list[float]
    quotas: dict[str, list[str]]
    # The latest `CountedBatch`.
    batch: list[Any]
    stop: Stop
    # The nodes whose failure was recorded.
    handled: list[str]
    # The `Totals` when a person last granted the budget again.
    grant: list[Any]
    # The last step that wrote a reply which was unfinished or cut off.
    unfinished_at: int
    # What an agent would end without, if it ended now.
    owed: str | None
    # The kinds of warning that the model has been given.
    warned: list[str]
    # The guarded writes that are running or unknown: their names, by id.
    open_writes: dict[str, str]
    # The report's detail for a completed run that no router has judged.
    detail: str
    walk: Walk


# The counts that are added up over a whole run, and that a subgraph's `Parent` has too.
COUNTERS = ("tokens", "cost", "tool_calls")
# What still counts if a task runs again.
_SPEND = ("tokens", "cost", "metered", "estimated", "unpriced", "nodes", "models", "last_spend")
# What a subgraph takes over from its parent, and hands back.
_SHARED = ("batch", "stop", "grant", "warned")


def fresh() -> Tally:
    return {"version": VERSION, "steps": 0, "seconds": 0.0}


def opened(stored: object) -> Tally:
    """`stored` as a tally, or an error if it is none that this release reads."""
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
    """The part of an entry that still counts if its task runs again: what it spent."""
    return _only(entry, (*_SPEND, "last_calls"))


def shared_part(tally: Tally) -> Tally:
    return _only(tally, _SHARED)


def worse_stop(first: Stop | None, second: Stop) -> Stop:
    """The stop with the worse outcome. In a tie it is the one that `with_budget` made, or else the first."""
    return max(first or second, second, key=lambda stop: (SEVERITY[stop["outcome"]], "net" in stop))


def _records_added(records: dict[str, Any], more: dict[str, Any]) -> dict[str, Any]:
    result = records | more
    for name in records.keys() & more:
        record = more[name]
        result[name] = dict(
            zip(record, map(operator.add, record.values(), map(records[name].get, record)), strict=True)
        )
    return result


def _union(names: list[str], more: list[str]) -> list[str]:
    return sorted({*names, *more})


# How a field of an entry joins one that is there. A field that is not here is dropped, but for `loops`, `stop` and
# `grant`, which `combined` and `applied` each join in their own way.
_JOIN: dict[str, Callable[[Any, Any], Any]] = {
    **dict.fromkeys((*COUNTERS, "metered"), operator.add),
    **dict.fromkeys(("seconds", "estimated"), max),
    **dict.fromkeys(("unpriced", "handled", "warned"), _union),
    **dict.fromkeys(("nodes", "models"), _records_added),
    **dict.fromkeys(("batch", "owed", "last_spend"), lambda earlier, later: later),
    **dict.fromkeys(("last_calls", "quotas"), operator.or_),
}


def _added(tally: Tally, entry: Tally) -> Tally:
    result: dict[str, Any] = dict(tally)
    for field, value in entry.items():
        if join := _JOIN.get(field):
            result[field] = join(result[field], value) if field in result else value
    return cast("Tally", result)


def has_router(loop: LoopRecord) -> bool:
    """Whether a router of this graph wrote the record. That of a subgraph's loop, or `with_budget`'s, has no count."""
    return "count" in loop


def attempts_used(loop: LoopRecord) -> int:
    """The rounds that count against `attempts`. There are none once the loop has been left."""
    return loop["count"] if loop.get("open") else 0


def _side_by_side(first: LoopRecord, second: LoopRecord) -> LoopRecord:
    """What two tasks of one step say of the same loop, as one record."""
    worse = max(second, first, key=lambda record: SEVERITY[record["outcome"]]).copy()
    if has_router(first) != has_router(second):  # A router's own record is worth more than `with_budget`'s.
        return first if has_router(first) else second
    if not has_router(worse):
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


def _apply_grant(tally: Tally, grant: list[float]) -> None:
    """Store the grant, and lift the stops that it answers."""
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
    return record | {"count": 0, "open": False, "next": []} if has_router(record) else record


def applied(tally: Tally, entry: Tally) -> Tally:
    """The tally after a step whose tasks' entries add up to `entry`."""
    result = _added(tally, entry)
    if "grant" in entry and entry["grant"] != tally.get("grant"):
        _apply_grant(result, entry["grant"])
    if "loops" in entry:
        loops = result["loops"] = dict(result.get("loops", ()))
        for name, record in entry["loops"].items():
            loops[name] = record | {"rounds": record["rounds"] + loops[name]["rounds"]} if name in loops else record
    if "stop" in entry:
        result["stop"] = worse_stop(result.get("stop"), entry["stop"])
    return result


def as_entry(subgraph: Tally, node: str, step: int) -> Tally:
    """What a subgraph's own tally adds to its parent's, under the name of the node that ran it."""
    entry = _only(subgraph, (*_SPEND, *_SHARED, *COUNTERS, "seconds"))
    if "nodes" in subgraph:
        entry["nodes"] = {f"{node}/{name}": record for name, record in subgraph["nodes"].items()}
    entry["loops"] = {f"{node}/{name}": _verdict_of(loop, step) for name, loop in subgraph.get("loops", {}).items()}
    return entry


def _verdict_of(loop: LoopRecord, step: int) -> LoopRecord:
    verdict: LoopRecord = {"outcome": loop["outcome"], "reason": loop["reason"], "rounds": loop["rounds"], "step": step}
    return verdict | {"detail": loop["detail"]} if "detail" in loop else verdict
