"""A run in progress: what it has spent, and what the tasks of its current step have decided.

Tasks add to it in memory, not to their writes, which LangGraph clears at each retry and replays from its cache.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Literal, NotRequired, TypedDict
from uuid import uuid4

from .._budget import tally as tallies
from .._budget.budget import Budget
from .._budget.holds import Line
from .._budget.quota import Limits
from .._budget.report import Report, report_of
from .._budget.tally import LoopRecord, Stop, Tally, Totals, add_spend
from .._langgraph.invocation import NO_INVOCATION, Invocation
from .._langgraph.task import Task
from .._shared import clock
from .._shared.threads import BriefLock

# Begins the id of an account for work that belongs to no task of the step, such as a background task.
NO_TASK = "no task: "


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
    """True once its step has ended."""
    budget: Budget | None = None
    """The budget of the task's latest scope. A retry loop around that scope reads its deadline from here."""
    parked_step: ParkedStep | None = None
    """This and `memory` are stored when the task is interrupted, and are back when it is resumed."""
    batch_calls = 0
    """The part of its `tool_calls` that it admitted from a reply, and would admit again if it ran again."""
    tools_by_hand = 0
    """How many tools it has started that are of no admitted reply, or came without the id of a call."""
    last_call_failed = False
    cut_text: str | None = None
    """The text of its last reply if that was cut at the length limit, and else empty. It is `None` before any."""

    def __init__(self, run: Run, task_id: str, node: str) -> None:
        self.run, self.task_id, self.node = run, task_id, node
        self.spent: Tally = {}
        """Its own spend, which the run has already. It is kept apart only to be stored for a resume."""
        self.entry: Tally = {}
        """Its verdicts, which the run gets when the step ends."""
        self.subgraphs: dict[str, Run] = {}
        self.memory: dict[str, Any] = {}
        """What is known of its sub-agents and their tools."""
        self.scopes: list[Any] = []
        """The `Scope` of the whole task if it has one, and then those that are open inside it."""
        self.streams: set[Any] = set()
        """Each `ModelCall` of the task that has holds, and is in the middle of its stream."""

    def _open_account(self) -> Account:
        """This account or, for work that has outlived its step, that of the current step if there is one."""
        return self.run.account(NO_TASK + self.node, self.node) if self.is_closed and self.run.is_open else self

    def charge(self, spend: Tally, sign: int = 1) -> None:
        """Add to what the task and the run have spent."""
        with self.run.lock:
            add_spend(self._open_account().spent, spend, sign)
            self.run.charge(spend, sign)

    def add(self, entry: Tally) -> None:
        """Add to the task's verdicts."""
        with self.run.lock:
            tallies.join(self._open_account().entry, entry)

    def discard(self, field: Literal["stop", "loops", "owed"]) -> None:
        with self.run.lock:
            self.entry.pop(field, None)

    def grant(self) -> None:
        """Give every budget again, from what has been spent so far."""
        self.discard("stop")
        self.add({"grant": list(self.run.totals())})

    def with_callers(self) -> Iterator[Account]:
        """This account, then that of the task which runs its graph, and so on outwards."""
        account: Account | None = self
        while account:
            yield account
            account = account.run.parent

    def verdicts(self, *, of_running: bool = True) -> Tally:
        """Its entry, with those of its subgraphs, or only of those that are over. Hold the lock."""
        if not self.subgraphs:
            return self.entry
        entry = self.entry.copy()
        for more in (self._settled, *map(self.verdicts_of, self._unsettled if of_running else ())):
            tallies.join(entry, more)
        return entry

    def settle(self, subgraph: Run) -> None:
        """Read a subgraph for the last time, since a task may call thousands. Hold the lock."""
        if self._unsettled.pop(subgraph, False):
            tallies.join(self._settled, self.verdicts_of(subgraph))

    def add_subgraph(self, subgraph: Run) -> None:
        """A retry that resumes a subgraph takes the place of the attempt before. Hold the lock."""
        earlier = self.subgraphs.get(key := subgraph.tally["parent"]["run"])
        self.subgraphs[key] = subgraph
        if earlier:
            self.run.charge(tallies.under(self.node, earlier.spent), -1)
        if earlier or len(self.subgraphs) == 1:
            self._settled: Tally = {}
            self._unsettled = dict.fromkeys(self.subgraphs.values(), True)
        self._unsettled[subgraph] = True
        self.run.charge(tallies.under(self.node, subgraph.spent))

    def verdicts_of(self, subgraph: Run) -> Tally:
        entry = tallies.as_entry(subgraph.current_tally(), self.node, self.run.step_count + 1)
        if ours := self.run.of_step.get("admitted"):
            # A batch that it was only told of must not outlast, in this task's note, the account that counted it.
            entry["admitted"] = {key: ids for key, ids in entry.get("admitted", {}).items() if ids != ours.get(key)}
        return entry

    def view(self, *, of_running: bool = True) -> Tally:
        """The tally with this task's verdicts and no other task's, so that parallel tasks do not sway it."""
        with self.run.lock:
            tally = self.run.tally | self.run.spent
            tallies.apply(tally, self.verdicts(of_running=of_running))
            return tally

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

    def used(self) -> Totals:
        """The totals that a budget is held against, which are those since it was last granted."""
        return self.run.totals().since(grant) if (grant := self._last_grant()) else self.run.totals()

    def worked(self) -> float:
        """The seconds of `used`."""
        return self.run.seconds() - grant.seconds if (grant := self._last_grant()) else self.run.seconds()

    def _last_grant(self) -> Totals | None:
        grant = self.view().get("grant") if self.subgraphs else self.entry.get("grant") or self.run.tally.get("grant")
        return Totals(*grant) if grant else None

    def report(self) -> Report:
        return report_of(self.run.stamped(self.view()))


class Run:
    """The run as one graph sees it. A subgraph that takes part in the run has its own, with a `parent`.

    Attributes:
        tally: The run as it was when the last step ended.
        spent: What this graph and its subgraphs have spent by now.
        root_spent: The same for the whole run.
    """

    parent: Account | None = None
    parent_task: Task | None = None
    around: Any = None
    """The `Scope` in which the graph was called."""
    last_late_batch: str | None = None
    """The key of the last reply whose calls no router had admitted when its tools started."""
    is_over = False
    """Whether it had an invocation, which has ended."""
    promised = Totals()
    _root: Run | None = None

    # These are used on the `root` alone.
    is_under_with_budget = False
    enforced_budget: Budget | None = None
    """The last budget that admitted a model call, for a wrap-up, which has none of its own."""
    reserved_tokens = 0
    all_promised = Totals()

    def __init__(self, tally: Tally, invocation: Invocation = NO_INVOCATION) -> None:
        self.tally, self.invocation = tally, invocation
        self.is_open = invocation.is_running
        self.rejoins_on_resume = invocation.is_checkpointed
        """Whether this subgraph will bring its spend along from its own checkpoint, if its caller is resumed."""
        self.spent = self.root_spent = tallies.only(tally, tallies.SPEND)
        self.lock = BriefLock()
        self.large_values: defaultdict[str, dict[int, Any]] = defaultdict(dict)
        """For each loop, the large values that `repeats` has read."""
        self.router_budgets: dict[str, Budget] = {}
        """By node, what each router's budget function last gave."""
        self.open_writes = dict(tally.get("open_writes", ()))
        self.last_calls = dict(tally.get("last_calls", ()))
        """The tally's `last_calls` as they are by now. Unlike verdicts, parallel tasks see them at once."""
        self.line = Line()
        """On the `root`: the holds on its tokens and cost. Use it under the lock."""
        self.waiters: set[Any] = set()
        """On the `root`: the `Holds` that wait for room, in this run or in a quota."""
        self.quotas_left: dict[object, Limits] = {}
        """On the `root`: what each count had left when it was last asked."""
        self.tenants: dict[str, object] = {}
        """On the `root`: by the name of each quota, its scope value as it is logged."""
        self.warnings: set[str] = set()
        """On the `root`: those that have been logged."""
        self._stopped_at = None if self.is_open or not tally["steps"] else tally["seconds"]
        self._clock_zero = clock.monotonic() - tally["seconds"]
        self._begin_step()

    def _begin_step(self) -> None:
        self.accounts: dict[str, Account] = {}
        self.of_step: dict[Any, Any] = {}
        """What the rules have worked out for all the tasks of this step, each under a key of its own."""

    @property
    def root(self) -> Run:
        """The outermost graph's run, which this one is or takes part in."""
        return self._root or self

    def identity(self) -> dict[str, Any]:
        """The fields of a log record that say whose run this is. A nested graph's run goes by the outermost."""
        outer = self.around.account.run.identity() if self.around else {}
        return {
            "thread_id": outer.get("thread_id") or self.invocation.thread_id(),
            "run_id": outer.get("run_id") or self.root.tally.get("run_id"),
            "scopes": self.root.tenants | outer.get("scopes", {}),
        }

    @property
    def step_count(self) -> int:
        return self.tally["steps"]

    def account(self, task_id: str, node: str) -> Account:
        if found := self.accounts.get(task_id):
            return found
        with self.lock:
            return self.accounts.setdefault(task_id, Account(self, task_id, node))

    def charge(self, spend: Tally, sign: int = 1) -> None:
        """Add to what this graph and those above it have spent. Hold the lock."""
        add_spend(self.spent, spend, sign)
        if self.parent:
            if "tokens" in spend:
                left = self.promised.since(Totals.of(spend))
                self.promise(Totals(max(left.tokens, 0), max(left.cost, 0.0)))
            self.parent.run.charge(tallies.under(self.parent.node, spend), sign)

    def promise(self, amount: Totals) -> None:
        """Say what this subgraph has yet to spend in its round, for the routers of others. Hold the lock."""
        if self.parent and not self.parent.is_closed:
            self.parent.run.of_step.setdefault(("begun", self.parent.node), set()).add(self.parent.task_id)
        if amount != self.promised:
            self.root.all_promised = self.root.all_promised.plus(amount).since(self.promised)
            self.promised = amount

    def serve_line(self) -> None:
        """Let in or turn away those that wait for room in the run, in their order. Hold the lock."""
        for hold, verdict in self.root.line.serve():
            hold.tell(verdict)

    def wake_waiters(self) -> None:
        """Have all that wait for room look whether they still should. Call it at a stop."""
        waiters = self.root.waiters
        for waiter in waiters.copy():
            waiters.discard(waiter)
            waiter.wake()

    def totals(self) -> Totals:
        """What the whole run has used."""
        spent = self.root_spent
        return Totals(spent.get("tokens", 0), spent.get("cost", 0.0), spent.get("tool_calls", 0), self.seconds())

    def seconds(self) -> float:
        root = self._root or self
        return clock.monotonic() - root._clock_zero if root._stopped_at is None else root._stopped_at

    def stored_seconds(self) -> float:
        """The seconds to four places. `round` with places goes by way of text, and is slow."""
        return round(self.seconds() * 1e4) / 1e4

    def catch_up(self, seconds: float) -> None:
        """Make the clock show at least `seconds`."""
        self.root._clock_zero = min(self.root._clock_zero, clock.monotonic() - seconds)

    def join(self, parent: Account, task: Task) -> None:
        """Take part in the run of the task that this subgraph runs in."""
        self.parent, self.parent_task = parent, task
        root = self._root = parent.run.root
        self.lock, self.root_spent, self.open_writes = root.lock, root.spent, root.open_writes
        with self.lock:
            if "parent" not in self.tally:
                before = parent.view(of_running=False)
                self.tally = self.tally | tallies.only(before, tallies.SHARED)
                if admitted := parent.run.of_step.get("admitted"):
                    self.tally["admitted"] = before.get("admitted", {}) | admitted
                attempts = sum(loop["rounds"] for loop in before.get("loops", {}).values())
                attempts += before["parent"]["attempts"] if "parent" in before else 0
                self.tally["parent"] = {"task": parent.task_id, "run": uuid4().hex[:8], "attempts": attempts}
            parent.add_subgraph(self)
            self.catch_up(self.tally["seconds"])

    def current_tally(self) -> Tally:
        """The tally as it would be if the step ended now."""
        with self.lock:
            entry: Tally = {}
            for account in self.accounts.values():
                if account.entry or account.subgraphs:
                    tallies.join(entry, account.verdicts())
            tally = self.tally | self.spent
            if entry:
                tallies.apply(tally, entry)
            return tally

    def stamped(self, tally: Tally) -> Tally:
        """Give a new tally the time, and in a subgraph what the rest of the run has spent."""
        tally["seconds"] = max(tally["seconds"], self.stored_seconds())
        if self.parent:
            whole: Any = self.root_spent
            elsewhere: Any = {name: whole.get(name, 0) - tally.get(name, 0) for name in tallies.COUNTERS}
            tally["parent"] = tally["parent"] | elsewhere
        elif self.open_writes:
            tally["open_writes"] = dict(self.open_writes)
        else:
            tally.pop("open_writes", None)
        return tally

    def report(self) -> Report:
        return report_of(self.stamped(self.current_tally()))

    def commit(self, *, counts_step: bool) -> None:
        """End the step: move every account into the tally. Hold the lock."""
        tally = self.tally = self.stamped(self.current_tally())
        if tally.pop("ended", None):
            tally.pop("ending", None)
        tally["steps"] += counts_step
        if self.last_calls:
            tally["last_calls"] = tally.get("last_calls", {}) | self.last_calls
        self._close_accounts()

    def _close_accounts(self) -> None:
        for account in self.accounts.values():
            account.is_closed = True
            account.subgraphs, account._unsettled, account.scopes = {}, {}, []
        self._begin_step()

    def close(self) -> None:
        """The invocation is over. Let go of LangGraph's objects, which hold the state."""
        with self.lock:
            self.invocation, self.parent_task, self.around, self.is_open = NO_INVOCATION, None, None, False
            self.is_over = True
            self.wake_waiters()
            for account in self.accounts.values():
                account.scopes = []
            if self.parent:  # A subgraph's unfinished step is still a part of its parent's.
                self.promise(Totals())
                self.parent.settle(self)
            else:
                self._close_accounts()
