"""A run in progress: its stored tally, and what the tasks of the current step have added so far.

Tasks add to an account in memory, not to their writes, which LangGraph clears at each retry and replays from its cache.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any, Literal, NotRequired, TypedDict
from uuid import uuid4

from .._budget import tally as tallies
from .._budget.budget import Budget
from .._budget.report import Report, report_of
from .._budget.tally import Amount, CountedBatch, LastCall, LoopRecord, Stop, Tally, Totals
from .._langgraph.invocation import NO_INVOCATION, MaybeInvocation
from .._langgraph.task import Task
from .._shared import clock
from .._shared.threads import BriefLock
from .sums import SPENT_FIELDS, Peers, Spent, StepSum


class ParkedStep(TypedDict):
    """An agent's model step that waits at "continue?". A resume runs the step again, but not its model calls."""

    reply: list[Any] | None
    """The latest reply's messages, and its structured response."""
    stop: Stop
    questions: int
    """How many questions of this step have been answered before."""
    earlier: NotRequired[list[Any]]
    """The messages of this step that come before that reply."""
    last_round: NotRequired[LoopRecord | None]


class Account:
    """What one task has added to the run, over all of its attempts."""

    is_closed = False
    """True once its step has ended. What is added after that is in no tally."""
    budget: Budget | None = None
    """The budget of the task's latest meter. A retry loop around that meter reads its deadline from here."""
    parked_step: ParkedStep | None = None
    """This and `sub_agent_rounds` are stored when the task is interrupted, and are back when it is resumed."""
    _batch_calls = 0

    def __init__(self, run: Run, task_id: str, node: str) -> None:
        self.run, self.task_id, self.node = run, task_id, node
        self.entry: Tally = {}
        self.subgraphs: dict[str, Run] = {}
        self.spent = Spent()
        self.sub_agent_rounds: dict[str, list[Any]] = {}
        self._peers = run.peers_of(task_id, node)
        self._position = run.step_sum.append(self.entry_with_subgraphs)

    def add(self, entry: Tally) -> None:
        """Add to the task's entry. `tally._JOIN` says how each field joins what is there."""
        with self.run.wide.lock:
            overlaps = not self.entry.keys().isdisjoint(entry)
            self.entry = tallies.combined(self.entry, entry) if overlaps else self.entry | entry
            if "unpriced" in entry:
                self.run.wide.unpriced.update(entry["unpriced"])
            self.update_sums(None if SPENT_FIELDS.isdisjoint(entry) else Spent.of(entry))

    def discard(self, field: Literal["stop", "loops", "owed"]) -> None:
        if field in self.entry:
            with self.run.wide.lock:
                self.entry = self.entry.copy()
                del self.entry[field]
                self.update_sums()

    def replace(self, entry: Tally) -> None:
        """Take a stored entry in place of this one."""
        self.update_sums(Spent.of(self.entry).negated())
        self.entry = {}
        self.add(entry)

    def update_sums(self, more: Spent | None = None) -> None:
        """Bring the sums up to date, here and in the graphs above. Hold the lock."""
        account: Account | None = self
        while account and not account.is_closed:
            run = account.run
            run.step_sum.invalidate(account._position)
            if more:
                account.spent.add(more)
                run.add_spent(more)
                if account._peers:
                    account._peers.add_spend(account.task_id, more)
            account = run.parent

    def with_callers(self) -> Iterator[Account]:
        """This account, then that of the task which runs its graph, and so on outwards."""
        account: Account | None = self
        while account:
            yield account
            account = account.run.parent

    def leave_peers(self) -> Peers | None:
        """Stop counting among the node's tasks that are on their way to a router, and return the others."""
        if self._peers:
            self._peers.remove(self.task_id, self.spent)
        return self._peers

    def count_batch(self, batch: CountedBatch, calls: int) -> None:
        """Add `calls` of `batch` to the tool calls. A task that is tried again replaces its last attempt's batch."""
        self.add({"batch": list(batch), "tool_calls": calls - self._batch_calls})
        self._batch_calls = calls
        self.run.batches[batch.key] = batch, self.task_id

    def grant(self) -> None:
        """Give every budget again, from what has been spent so far."""
        self.discard("stop")
        self.add({"grant": list(self.run.totals())})

    def lasting_spend(self) -> Tally:
        """What stays true if the task runs again. It leaves out subgraphs, which have checkpoints of their own."""
        return tallies.spend_of(self.entry) | {"tool_calls": self.entry.get("tool_calls", 0) - self._batch_calls}

    def entry_of(self, subgraph: Run) -> Tally:
        """What one of the task's subgraphs adds to this run."""
        return tallies.as_entry(subgraph.current_tally(), self.node, self.run.step_count + 1)

    def entry_with_subgraphs(self) -> Tally:
        entry = self.entry
        for subgraph in self.subgraphs.values():
            entry = tallies.combined(entry, self.entry_of(subgraph))
        return entry

    def view(self) -> Tally:
        """The tally with this task's entry and no other task's, so that parallel tasks do not sway its decisions."""
        with self.run.wide.lock:
            return tallies.applied(self.run.tally, self.entry_with_subgraphs())

    @property
    def stop(self) -> Stop | None:
        """The run's stop mark, as this task sees it."""
        if not (self.subgraphs or "stop" in self.entry or "grant" in self.entry):
            return self.run.tally.get("stop")
        return self.view().get("stop")

    @property
    def loop(self) -> LoopRecord:
        """The stored record of the loop whose router follows this node. It is empty before the first round."""
        return self.run.tally.get("loops", {}).get(self.node) or {}

    def last_call(self, node_path: str) -> LastCall:
        own, stored = self.entry.get("last_calls", {}), self.run.tally.get("last_calls", {})
        return LastCall(*own.get(node_path, stored.get(node_path, [])))

    def _granted(self) -> Totals | None:
        """The totals when the budget was last granted, if it has been."""
        stored = self.view().get("grant") if self.subgraphs else self.entry.get("grant") or self.run.tally.get("grant")
        return Totals(*stored) if stored else None

    def used(self) -> Totals:
        """The totals that a budget is held against, which are those since it was last granted."""
        return self.run.totals().since(self._granted())

    def seconds_used(self) -> float:
        """`used().seconds`, which needs no lock."""
        granted = self._granted()
        return self.run.wide.seconds() - (granted.seconds if granted else 0)

    def report(self) -> Report:
        return self.run.report()


class RunWide:
    """What a graph shares with the subgraphs that take part in its run."""

    def __init__(self, tally: Tally, spent: Spent, *, is_clock_running: bool) -> None:
        self.lock = BriefLock()
        self.spent = spent
        self.unpriced = set(tally.get("unpriced", ()))
        self.open_writes = dict(tally.get("open_writes", ()))
        self.is_under_with_budget = False
        """Whether `with_budget` holds this run. It then counts the tool calls of sub-agents, and holds handoffs."""
        self.reserved_tokens = 0
        self.waiting_workers: deque[Callable[[], bool]] = deque()
        """For each worker that reservations keep out, a function that admits or refuses it, or returns `False`."""
        self.promised = Amount()
        """What subgraphs have yet to spend on the rounds that they were let into."""
        self.enforced_budget: Budget | None = None
        """The last budget that admitted a model call, for a wrap-up, which has none of its own."""
        self._stopped_at = None if is_clock_running else tally["seconds"]
        self._clock_zero = clock.monotonic() - tally["seconds"]

    def seconds(self) -> float:
        return clock.monotonic() - self._clock_zero if self._stopped_at is None else self._stopped_at

    def stored_seconds(self) -> float:
        """The seconds to four places. `round` with places goes by way of text, and is slow."""
        return round(self.seconds() * 1e4) / 1e4

    def catch_up(self, seconds: float) -> None:
        """Make the clock show at least `seconds`."""
        self._clock_zero = min(self._clock_zero, clock.monotonic() - seconds)


class Run:
    """The run as one graph sees it. A subgraph that takes part in the run has its own, with a `parent`."""

    def __init__(self, tally: Tally, invocation: MaybeInvocation = NO_INVOCATION) -> None:
        self.tally = tally
        self.invocation = invocation
        self.rejoins_on_resume = invocation.is_checkpointed
        """Whether this subgraph will bring its spend along from its own checkpoint, if its caller is resumed."""
        self.spent = Spent.of(tally)
        self.wide = RunWide(tally, self.spent, is_clock_running=invocation.is_running or not tally["steps"])
        self.parent: Account | None = None
        self.parent_task: Task | None = None
        self.promised = Amount()
        """This subgraph's part of `RunWide.promised`."""
        self._promised_total: Amount | None = None
        self._begin_step()

    def _begin_step(self) -> None:
        self.accounts: dict[str, Account] = {}
        self.step_sum = StepSum()
        self.batches: dict[str, tuple[CountedBatch, str]] = {}
        """By key, each batch that this step has counted, with the task that counted it last."""
        self._peers: dict[str, Peers] | None = None

    @property
    def step_count(self) -> int:
        return self.tally["steps"]

    def account(self, task_id: str, node: str) -> Account:
        with self.wide.lock:
            if (account := self.accounts.get(task_id)) is None:
                account = self.accounts[task_id] = Account(self, task_id, node)
            return account

    def peers_of(self, task_id: str, node: str) -> Peers | None:
        """The tasks of this node in this step, if the step has several tasks."""
        if len(tasks := self.invocation.tasks()) < 2:
            return None
        if self._peers is None:
            unfinished = defaultdict(list)
            for task in list(tasks.values()):
                if not task.writes or task.id == task_id:
                    unfinished[task.name].append(task.id)
            self._peers = {name: Peers(task_ids) for name, task_ids in unfinished.items()}
        return self._peers.get(node)

    def join(self, parent: Account, task: Task) -> None:
        """Take part in the run of the task that this subgraph runs in."""
        own, self.wide = self.wide, parent.run.wide
        self.parent, self.parent_task = parent, task
        with self.wide.lock:
            if "parent" not in self.tally:
                before = parent.view()
                self.tally = self.tally | tallies.shared_part(before)
                self.tally["parent"] = {
                    "task": parent.task_id,
                    "run": uuid4().hex[:8],
                    "attempts": report_of(before).attempts,
                }
            # A retry that resumes this subgraph takes the place of the attempt before.
            if earlier := parent.subgraphs.get(self.tally["parent"]["run"]):
                parent.update_sums(earlier.spent.negated())
            parent.subgraphs[self.tally["parent"]["run"]] = self
            parent.update_sums(self.spent)
            self.wide.catch_up(self.tally["seconds"])
            self.wide.unpriced |= own.unpriced

    def add_spent(self, more: Spent) -> None:
        self.spent.add(more)
        if self._promised_total:
            self.promise(self._promised_total)

    def promise(self, total: Amount | None) -> None:
        """Say what this subgraph will have spent after the round that it has been let into. Hold the lock."""
        self._promised_total = total
        before, self.promised = self.promised, total.beyond(self.spent.amount) if total else Amount()
        self.wide.promised = self.wide.promised.plus(self.promised).beyond(before)

    def totals(self) -> Totals:
        with self.wide.lock:
            spent = self.wide.spent
            return Totals(spent.tokens, spent.cost, spent.tool_calls, self.wide.seconds())

    def uncounted_calls(self, account: Account, batch: CountedBatch) -> int:
        """How many calls of a batch no other router has counted. It is negative if an edit made the batch smaller."""
        counted, counter = self.batches.get(batch.key, (None, None))
        if counted is None or counter == account.task_id:
            counted = CountedBatch(*self.tally.get("batch", ()))
        return batch.size - counted.size if counted.key == batch.key else batch.size

    def current_tally(self) -> Tally:
        """The tally as it would be if the step ended now."""
        with self.wide.lock:
            entry = self.step_sum.total() if self.accounts else None
            return tallies.applied(self.tally, entry) if entry else self.tally

    def _tally_to_store(self) -> Tally:
        """A copy of the current tally with the time, and in a subgraph with what the rest of the run has spent."""
        tally = self.current_tally()
        tally = tally | {"seconds": max(tally["seconds"], self.wide.stored_seconds())}
        if self.parent:
            elsewhere: Any = {name: getattr(self.wide.spent, name) - tally.get(name, 0) for name in tallies.COUNTERS}
            tally["parent"] = tally["parent"] | elsewhere
        elif self.wide.open_writes:
            tally["open_writes"] = dict(self.wide.open_writes)
        else:
            tally.pop("open_writes", None)
        return tally

    def report(self) -> Report:
        with self.wide.lock:
            return report_of(self._tally_to_store())

    def set_tally(self, tally: Tally) -> None:
        with self.wide.lock:
            self.tally = tally
            if self.parent:
                self.parent.update_sums()

    def commit(self, *, counts_step: bool) -> None:
        """End the step: move every account into the tally."""
        with self.wide.lock:
            tally = self._tally_to_store()
            tally.pop("ended", None)
            tally["steps"] += counts_step
            self._close_accounts()
            self.set_tally(tally)

    def _close_accounts(self) -> None:
        for account in self.accounts.values():
            account.is_closed = True
            account.subgraphs = {}
        self._begin_step()

    def close(self) -> None:
        """The invocation is over. Let go of LangGraph's objects, which hold the state."""
        with self.wide.lock:
            self.invocation, self.parent_task = NO_INVOCATION, None
            if self.parent:
                self.promise(None)
                self.parent.leave_peers()
            else:
                self._close_accounts()
