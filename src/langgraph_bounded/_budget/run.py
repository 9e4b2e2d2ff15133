"""A run in progress: its stored tally, and what the tasks of the current step have added so far.

Tasks add to an account in memory, not to their writes, which LangGraph clears at each retry and replays
from its cache. A copy of the account is stored only so that a resume finds it.
"""

from __future__ import annotations

import threading
from typing import Any, NamedTuple
from uuid import uuid4

from .. import _clock
from .._langgraph import Invocation, Step, Task
from . import tally as tallies
from .budget import Budget
from .report import Report, report_of
from .tally import KEY, VERSION, Stop, Tally


class Totals(NamedTuple):
    """What the whole run has spent, subgraphs and running tasks included."""

    tokens: int
    cost: float
    tool_calls: int
    seconds: float
    metered: int


class Account:
    """What one task has added to the run, over all of its attempts."""

    __slots__ = ("_batch_calls", "budget", "entry", "held", "node", "run", "subgraphs", "task_id")

    def __init__(self, run: Run, task_id: str, node: str) -> None:
        self.run, self.task_id, self.node = run, task_id, node
        self.entry: Tally = {}
        self.subgraphs: dict[str, Run] = {}
        self._batch_calls = 0
        # Anything that the task needs again when it is resumed after an interrupt.
        self.held: Any = None
        # The last that a meter held the task to, for retries that are wrapped around that meter.
        self.budget: Budget | None = None

    def add(self, entry: Tally) -> None:
        with self.run.lock:
            overlaps = not self.entry.keys().isdisjoint(entry)
            self.entry = tallies.combined(self.entry, entry) if overlaps else self.entry | entry
            if "unpriced" in entry:
                self.run.root.unpriced.update(entry["unpriced"])

    def count_batch(self, key: str, size: int, calls: int) -> None:
        """A task that is tried again replaces the batch of its last attempt."""
        self.add({"batch": [key, size], "tool_calls": calls - self._batch_calls})
        self._batch_calls = calls

    def grant(self) -> None:
        """Give every budget again, from what has been spent so far."""
        self.entry.pop("stop", None)
        self.add({"grant": list(self.run.totals()[:4])})

    def parts(self) -> list[Tally]:
        parts = [self.entry]
        for subgraph in self.subgraphs.values():
            parts += subgraph.parts()
        return parts

    def spend(self) -> Tally:
        """What stays true if the task runs again. A subgraph that has not finished has a checkpoint of its own."""
        return tallies.spend_of(self.entry) | {"tool_calls": self.entry.get("tool_calls", 0) - self._batch_calls}

    def whole(self) -> Tally:
        entry = self.entry
        for subgraph in self.subgraphs.values():
            entry = tallies.combined(entry, tallies.as_entry(subgraph.whole(), self.node, self.run.step_count + 1))
        return entry

    def view(self) -> Tally:
        """The tally with this task's entry, which is all that its decisions may depend on, except totals."""
        with self.run.lock:
            return tallies.applied(self.run.tally, self.whole())

    @property
    def stop(self) -> Stop | None:
        if not (self.subgraphs or "stop" in self.entry or "grant" in self.entry):
            return self.run.tally.get("stop")
        return self.view().get("stop")

    def _grant(self) -> list[float] | None:
        return self.view().get("grant") if self.subgraphs else self.entry.get("grant", self.run.tally.get("grant"))

    def seconds_used(self) -> float:
        return self.run.seconds() - (grant[3] if (grant := self._grant()) else 0)

    def used(self) -> Totals:
        """The totals that a budget is held against: those since it was last granted."""
        totals = self.run.totals()
        if not (grant := self._grant()):
            return totals
        tokens, cost, tool_calls, seconds = grant
        return Totals(
            totals.tokens - int(tokens),
            totals.cost - cost,
            totals.tool_calls - int(tool_calls),
            totals.seconds - seconds,
            totals.metered,
        )

    def report(self) -> Report:
        return report_of(self.run.dated(self.run.whole()))

    def note(self, more: Tally | None = None) -> dict[str, Any] | None:
        """The account as it is stored with the task's writes, if there is anything and anywhere to store."""
        invocation = self.run.invocation
        if not (invocation and invocation.checkpointed and (self.entry or self.subgraphs or more)):
            return None
        with self.run.lock:
            entry = self.whole() | (more or {}) | {"seconds": self.run.stored_seconds()}
        return {"version": VERSION, "task": self.task_id, "entry": entry}

    def save(self, task: Task, more: Tally | None = None) -> None:
        """Make the account outlive a crash, with `more` for whoever resumes. Only once the task will not run again."""
        if note := self.note(more):
            task.attach(note)


class Run:
    """The run as one graph sees it. A subgraph that shares the run has its own, with a `parent`."""

    def __init__(self, tally: Tally, invocation: Invocation | None = None) -> None:
        self.tally = tally
        self.invocation = invocation
        self.root = self
        self.parent: Account | None = None
        self.parent_task: Task | None = None
        self.accounts: dict[str, Account] = {}
        self.lock = threading.RLock()
        # These two are kept on the root.
        self.reserved = 0
        self.unpriced = set(tally.get("unpriced", ()))
        # In a subgraph: the tokens and cost that it will have spent after the round that it was last let into.
        self.admitted: tuple[float, float] | None = None
        self.exited = False
        self._resumed = False
        self._exits = 0
        self._clock_zero = _clock.monotonic() - tally["seconds"]

    @property
    def step_count(self) -> int:
        return self.tally["steps"]

    def seconds(self) -> float:
        root = self.root
        return (
            _clock.monotonic() - root._clock_zero if root.invocation or not root.step_count else root.tally["seconds"]
        )

    def stored_seconds(self) -> float:
        """To four places. `round` with places goes by way of text, and is slow."""
        return round(self.seconds() * 1e4) / 1e4

    def start_clock_at(self, instant: float) -> None:
        self._clock_zero = min(self._clock_zero, instant)

    def _catch_up(self, seconds: float) -> None:
        self.root.start_clock_at(_clock.monotonic() - seconds)

    def join(self, parent: Account, task: Task) -> None:
        """Share the run of the task that this subgraph runs in."""
        self.parent, self.parent_task, self.root, self.lock = parent, task, parent.run.root, parent.run.lock
        with self.lock:
            if "parent" not in self.tally:
                self.tally = self.tally | tallies.shared_part(parent.view())
                self.tally["parent"] = {
                    "task": parent.task_id,
                    "run": uuid4().hex[:8],
                    "attempts": parent.report().attempts,
                    "tokens": 0,
                    "cost": 0.0,
                    "tool_calls": 0,
                }
            # A retry that resumes this subgraph takes the place of the attempt before.
            parent.subgraphs[self.tally["parent"]["run"]] = self
            self._catch_up(self.tally["seconds"])
            self.root.unpriced |= self.unpriced

    def account(self, task_id: str, node: str) -> Account:
        with self.lock:
            self._resume()
            if (account := self.accounts.get(task_id)) is None:
                account = self.accounts[task_id] = Account(self, task_id, node)
            return account

    def parts(self) -> list[Tally]:
        """The tally and every entry that is not yet in it, subgraphs included. Hold the lock."""
        parts = [self.tally]
        for account in self.accounts.values():
            parts += account.parts()
        return parts

    def totals(self) -> Totals:
        tokens, cost, tool_calls, metered = 0, 0.0, 0, 0
        with self.lock:
            for part in self.root.parts():
                tokens += part.get("tokens", 0)
                cost += part.get("cost", 0.0)
                tool_calls += part.get("tool_calls", 0)
                metered += part.get("metered", 0)
        return Totals(tokens, cost, tool_calls, self.seconds(), metered)

    def uncounted_calls(self, account: Account, key: str, size: int) -> int:
        """How many calls of a batch no other router has counted. Negative if an edit made it smaller."""
        with self.lock:
            counted = self.tally.get("batch")
            for other in self.accounts.values():
                if other is not account and (batch := other.entry.get("batch")) and batch[0] == key:
                    counted = batch
        return size - int(counted[1]) if counted and counted[0] == key else size

    def whole(self) -> Tally:
        """The tally as it would be if the step ended now."""
        step: Tally = {}
        with self.lock:
            for account in self.accounts.values():
                if entry := account.whole():
                    step = tallies.combined(step, entry) if step else entry
            return tallies.applied(self.tally, step) if step else self.tally

    def dated(self, tally: Tally) -> Tally:
        """A copy of `tally` with the time, and in a subgraph with what the rest of the run has spent."""
        tally = tally | {"seconds": max(tally["seconds"], self.stored_seconds())}
        if self.parent:
            totals = self.totals()
            tally["parent"] = tally["parent"] | {
                "tokens": totals.tokens - tally.get("tokens", 0),
                "cost": totals.cost - tally.get("cost", 0.0),
                "tool_calls": totals.tool_calls - tally.get("tool_calls", 0),
            }
        return tally

    def commit(self, step: Step) -> None:
        """End the step: move every account into the tally."""
        with self.lock:
            self._resume()
            if not self.invocation and step.ran:
                self._load_notes(step)
            tally = self.dated(self.whole())
            tally.pop("ended", None)
            tally["steps"] += step.ran and not step.begins_run
            self.tally = tally
            for account in self.accounts.values():
                account.subgraphs = {}
            self.accounts = {}

    def _load(self, task_id: str, node: str, entry: Tally) -> Account:
        account = self.accounts[task_id] = Account(self, task_id, node)
        account.add(entry)
        self._catch_up(entry.get("seconds", 0.0))
        return account

    def _load_notes(self, step: Step) -> None:
        for task_id, node, note in step.notes(KEY):
            # Under another task's id it is a replay from the node cache, or a state passed through.
            if isinstance(note, dict) and note.get("task") == task_id and "entry" in note:
                tallies.opened(note)
                self._load(task_id, node, note["entry"])

    def _resume(self) -> None:
        """Once per invocation, take up what was spent in the step that an earlier one left unfinished."""
        if self._resumed or not self.invocation:
            return
        self._resumed = True
        self.invocation.on_exit(self._exit)
        step = self.invocation.step
        names = {task.id: task.name for task in step.tasks}
        kept = [note for note in self.invocation.kept() if isinstance(note, dict) and "accounts" in note]
        if latest := max(kept, key=lambda note: note["exits"], default=None):
            tallies.opened(latest)
            self._exits = latest["exits"]
            for task_id, (entry, held) in latest["accounts"].items():
                if task_id in names:
                    self._load(task_id, names[task_id], entry).held = held
        self._load_notes(step)

    def _exit(self) -> None:
        """Keep what was spent in a step that an interrupt or an error left unfinished."""
        self.exited = True
        assert self.invocation
        if not (self.accounts and self.invocation.checkpointed):
            return
        step = self.invocation.step
        with self.lock:
            seconds: Tally = {"seconds": self.stored_seconds()}
            accounts = {
                task_id: [
                    (account.whole() if step.completed(task_id) else account.spend()) | seconds,
                    account.held,
                ]
                for task_id, account in self.accounts.items()
            }
        self.invocation.keep({"version": VERSION, "exits": self._exits + 1, "accounts": accounts})
