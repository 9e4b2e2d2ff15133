"""The stored format of what a run has spent, and how a task's work is added to it.

Everything here is plain JSON. A value inside a tally is replaced, never changed: checkpoints and streams hold on to it.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple, NotRequired, TypedDict, cast

from .._errors import UsageError

KEY = "bounded_tally"
VERSION = 1
# The name of the update that tells a stream of a stop.
STOP_UPDATE = "bounded_stop"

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


ToolRecord = dict[str, int]
"""A tool's `calls`, `errors` and `refused`, and under `failures` how many calls in a row have been `failing`."""


class Totals(NamedTuple):
    """What a run, a round or a call has used. The tally stores it as a list."""

    tokens: int = 0
    cost: float = 0.0
    tool_calls: int = 0
    seconds: float = 0.0

    @classmethod
    def of(cls, tally: Tally) -> Totals:
        """The tokens and their cost."""
        return cls(tally.get("tokens", 0), tally.get("cost", 0.0))

    def plus(self, other: Totals) -> Totals:
        return Totals(*map(operator.add, self, other))

    def times(self, factor: int) -> Totals:
        return Totals(*(part * factor for part in self))  # type: ignore[arg-type]

    def since(self, earlier: Totals | None) -> Totals:
        return Totals(*map(operator.sub, self, earlier)) if earlier else self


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
    # The graph's tokens and cost then, and those of the round that had ended. The part without a hold may follow.
    mark: list[Any]
    last: list[Any]
    # For `repeats`: what was last watched, the latest digests, and the streak for each length of cycle.
    seen: str
    recent: list[str]
    streaks: list[int]
    # The digests of the latest distinct calls, joined, and the rounds in a row that had no other.
    known: str
    stale: int
    # The digest of the error that every call of the last round got, and the rounds in a row that had only it.
    error: str
    errors: int
    # Under `with_budget`: the nodes of the last round.
    body: list[str]


class Walk(TypedDict, total=False):
    """What `with_budget` knows of a graph's loops. A trail gives each of some nodes its first step and its count."""

    # The trail of each node that waits to run, and that of a node of the last step.
    waiting: dict[str, dict[str, list[int]]]
    last: dict[str, list[int]]
    # For each node on a trail: `mark` and what `repeats` needs, from its last entry.
    visits: dict[str, LoopRecord]
    # The node that wrote the last unfinished reply.
    replier: str
    # After a stop with `on_exhausted`: the nodes that have run since.
    way_out: list[str]
    # Whether the last edit since then was made as another node than those that wait, and so leads away from them.
    diverted: bool
    # Those that `on_exhausted` names and that have run, each with the step at which it last did.
    ran: dict[str, int]
    # In a sub-agent: the id of the last message of its input.
    input: str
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
    estimated: bool
    unpriced: list[str]
    nodes: dict[str, NodeRecord]
    models: dict[str, ModelRecord]
    tools: dict[str, ToolRecord]
    loops: dict[str, LoopRecord]
    # For forecasts: each `LastCall`, and under "|unheld" what was spent without a hold.
    last_calls: dict[str, list[Any]]
    # By node, the names of the quotas that it has applied.
    quotas: dict[str, list[str]]
    # For the latest replies, by key: the ids of their tool calls that are in `tool_calls`, and have no answer yet.
    admitted: dict[str, list[str]]
    # Those of the ids whose tools have started.
    started: list[str]
    stop: Stop
    # The nodes whose failure was recorded.
    handled: list[str]
    # The `Totals` when a person last granted the budget again.
    grant: list[Any]
    # The last step that wrote a reply which may be no answer.
    unfinished_at: int
    # The characters of the latest reply, if it was cut at the length limit and its node has kept the text.
    cut_length: int
    # What an agent would end without, if it ended now.
    owed: str | None
    # The kinds of warning that the model has been given.
    warned: list[str]
    # The guarded writes that are running or unknown: their names, by id.
    open_writes: dict[str, str]
    # What the last reply says of a run that nothing has stopped.
    ending: Stop
    # The detail of a completed run. Only 0.2.0 wrote it.
    detail: str
    walk: Walk
    # The same through all of the run's resumes.
    run_id: str
    # The least `attempts` that would have let the run come this far, if that is more than 1.
    longest_loop: int
    # The run's seconds and the reason, when a budget that is not enforced would first have stopped it.
    would_stop: list[Any]


# The counts that are added up over a whole run, and that a subgraph's `Parent` has too.
COUNTERS = ("tokens", "cost", "tool_calls")
_RECORDS = ("nodes", "models", "tools")
# What is added to a run at once. The other fields of an entry wait for the end of the step.
SPEND = frozenset({*COUNTERS, *_RECORDS, "estimated", "unpriced"})
# What a subgraph takes over from its parent, and hands back.
SHARED = ("admitted", "stop", "grant", "warned", "longest_loop", "would_stop")


def fresh() -> Tally:
    return {"version": VERSION, "steps": 0, "seconds": 0.0}


def opened(stored: object) -> Tally:
    """`stored` as a tally, or an error if it is none that this release reads."""
    version = stored.get("version") if isinstance(stored, Mapping) else None
    if version == VERSION:
        return migrated(cast("Tally", stored))
    if isinstance(version, int) and version > VERSION:
        raise UsageError(
            f"This tally has format version {version}, which is newer than the {VERSION} that this release "
            "reads. Upgrade langgraph-bounded."
        )
    raise UsageError(
        f"{KEY!r} does not hold a tally of any known format version. Declare the key only by inheriting "
        "from BoundedState, BoundedPydanticState or BoundedDataclassState."
    )


def migrated(stored: Tally) -> Tally:
    """A tally or an entry with `admitted`, where 0.2.0 stored the key and the size of one `batch`."""
    if "batch" not in stored:
        return stored
    fields: Any = dict(stored)
    key, size = fields.pop("batch") or ("", 0)
    return cast("Tally", fields | {"admitted": {key: [""] * size}})


def only(tally: Tally, fields: Collection[str]) -> Tally:
    return cast("Tally", {field: value for field, value in tally.items() if field in fields})


def add_spend(total: Any, more: Any, sign: int = 1) -> None:
    """Add the `SPEND` in `more` to `total`, in place. With a `sign` of -1, take its counts away."""
    for field, value in more.items():
        if field in COUNTERS:
            total[field] = total.get(field, 0) + sign * value
        elif field in _RECORDS and (field in total or sign < 0):
            records = total[field] = dict(total.get(field, ()))
            for name, record in value.items():
                after = records[name] = dict(records.get(name, ()))
                for figure, count in record.items():
                    after[figure] = after.get(figure, 0) + sign * count
        elif field == "unpriced":
            total[field] = _union(total.get(field, []), value)
        elif field in SPEND:
            total[field] = value


def under(node: str, spend: Tally) -> Tally:
    """A subgraph's spend, as its parent names it."""
    if "nodes" not in spend:
        return spend
    return spend | {"nodes": {f"{node}/{name}": record for name, record in spend["nodes"].items()}}


def worse_stop(first: Stop | None, second: Stop) -> Stop:
    """The stop with the worse outcome. In a tie it is the one that `with_budget` made, or else the first."""
    return max(first or second, second, key=lambda stop: (SEVERITY[stop["outcome"]], "net" in stop))


def has_router(loop: LoopRecord) -> bool:
    """Whether a router of this graph wrote the record. That of a subgraph's loop, or `with_budget`'s, has no count."""
    return "count" in loop


def attempts_used(loop: LoopRecord) -> int:
    """The rounds that count against `attempts`. There are none once the loop has been left."""
    return loop["count"] if loop.get("open") else 0


def reopened(record: LoopRecord) -> LoopRecord:
    """The loop after a grant, with nothing used of its attempts."""
    record = record | {"outcome": "running", "reason": None}
    return record | {"count": 0, "open": False, "next": []} if has_router(record) else record


def _union(names: list[str], more: list[str]) -> list[str]:
    return sorted({*names, *more})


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


def _loops_of_one_step(first: dict[str, LoopRecord], second: dict[str, LoopRecord]) -> dict[str, LoopRecord]:
    return first | {name: _side_by_side(first[name], loop) if name in first else loop for name, loop in second.items()}


# How a field of an entry joins one that is there. In any other field, the later value wins.
_JOIN: dict[str, Callable[[Any, Any], Any]] = {
    **dict.fromkeys(("handled", "warned"), _union),
    **dict.fromkeys(("last_calls", "quotas", "admitted"), operator.or_),
    **dict.fromkeys(("seconds", "grant", "longest_loop"), max),
    "would_stop": partial(min, key=operator.itemgetter(0)),
    "started": operator.add,
    "stop": worse_stop,
    "loops": _loops_of_one_step,
}


def join(entry: Any, more: Tally) -> None:
    """Add `more`, which has no `SPEND`, to an entry of the same step, in place."""
    for field, value in more.items():
        entry[field] = _JOIN[field](entry[field], value) if field in entry and field in _JOIN else value


def apply(tally: Tally, entry: Tally) -> None:
    """Add the entries of a step, joined as one, to `tally`, in place."""
    if "grant" in entry and entry["grant"] != tally.get("grant"):
        _apply_grant(tally, entry["grant"])
    loops = tally.get("loops", {})
    if "loops" in entry:
        tally.pop("loops", None)
    join(tally, entry)
    if "loops" in entry:
        tally["loops"] = loops | {
            name: loop | {"rounds": loop["rounds"] + loops[name]["rounds"]} if name in loops else loop
            for name, loop in entry["loops"].items()
        }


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


def as_entry(subgraph: Tally, node: str, step: int) -> Tally:
    """What a subgraph's tally adds to its parent's beside its spend, under the name of the node that ran it."""
    entry = only(subgraph, SHARED)
    entry["loops"] = {f"{node}/{name}": _verdict_of(loop, step) for name, loop in subgraph.get("loops", {}).items()}
    return entry


def _verdict_of(loop: LoopRecord, step: int) -> LoopRecord:
    verdict: LoopRecord = {"outcome": loop["outcome"], "reason": loop["reason"], "rounds": loop["rounds"], "step": step}
    return verdict | {"detail": loop["detail"]} if "detail" in loop else verdict
