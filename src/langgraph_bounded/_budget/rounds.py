"""The end of a round: what the loop has used, whether it may go round, and the record of that.

Routers, commands and the agent middleware all decide here.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from .. import _clock
from .._errors import UsageError
from .._langgraph import Task
from . import forecast, limits, marks, prices, progress
from .budget import Budget
from .forecast import Amount
from .history import Batch, batches_backwards
from .run import Account
from .stops import keep_from_caches, log_stop
from .tally import SEVERITY, LoopRecord, Outcome, Stop
from .wiring import loop_body

_SHORTEST_ROUND = 2


def unmetered(node: str) -> str:
    return (
        f"The budget of the loop at {node!r} limits tokens or cost, but nothing in the loop is metered. "
        "Decorate each node that calls a model with @metered."
    )


class Round:
    """One visit to a loop's router.

    Args:
        is_new: False when the last round is only being judged again, as after `update_state`.
        is_agent: An agent's attempts never restart, and a reply that it answered itself is no batch.
        is_attempt: False for a round that the report does not count, as it is counted elsewhere.
    """

    def __init__(
        self,
        task: Task,
        account: Account,
        budget: Budget,
        messages: Sequence[Any],
        *,
        is_new: bool = True,
        is_agent: bool = False,
        is_attempt: bool = True,
    ) -> None:
        self._task, self._account, self._budget, self._messages = task, account, budget, messages
        run = self._run = account.run
        self._is_new, self._is_agent = is_new and run.invocation is not None, is_agent
        before = self._before = run.tally.get("loops", {}).get(account.node) or {}
        self._whole = self._is_new and before.get("open", False) and "grant" not in account.entry
        step = run.step_count + self._is_new
        self._steps = step - before.get("step", 0)
        self._record: LoopRecord = before | {"rounds": int(self._is_new and is_attempt), "step": step}
        self._record["count"] = (
            before.get("count", 0) if not self._is_new else before["count"] + 1 if self._whole else 1
        )
        if self._whole:
            self._record["length"] = max(self._steps, before.get("length", 0))
        elif self._is_new and "recent" in before:
            del self._record["recent"], self._record["streaks"]
        self.batch: Batch | None = next(batches_backwards(messages, across_turns=False), None)
        # The calls of that batch that no router has counted yet.
        self._calls = 0
        self._holds_spend = budget.tokens is not None or budget.cost is not None
        self.pending = bool(self.batch and self.batch.open)
        if budget.cost is not None and run.root.unpriced:
            prices.require_prices(run.root.unpriced)

    def _measure(self) -> None:
        """What this graph has spent once the step ends, and how much of that in the round that has just ended."""
        if self.batch and (self.pending or not self._is_agent):
            self._calls = self._run.uncounted_calls(self._account, self.batch.key, self.batch.size)
        parts = self._run.parts()
        self._coming = forecast.rest_of_step(self._account) if self._holds_spend else Amount()
        if self._is_new or not self._before:
            mark = forecast.total(parts) + self._coming
            last = mark.beyond(Amount(*self._before.get("mark", [])[:2]))
            self._record["mark"] = [mark.tokens, mark.cost, sum([part.get("metered", 0) for part in parts])]
            self._record["last"] = [last.tokens, last.cost]

    def leave(self, outcome: Outcome, reason: str | None = None) -> None:
        """Take an exit, whatever is left of the budget."""
        if outcome != "completed":
            keep_from_caches(self._account, reason or outcome)
        with self._run.lock:
            self._measure()
            self._count_batch(starts=False)
            self._write(outcome, reason)

    def stop(self, stop: Stop, *, logs: bool = True) -> Stop:
        self.leave(stop["outcome"], stop["reason"])
        if logs and self._run.invocation and stop != self._account.stop:
            log_stop(self._task, self._account, stop)
        return stop

    def go_round(
        self,
        destinations: Sequence[str],
        watch: Callable[[], Any] | None = None,
        *,
        shortest: int = _SHORTEST_ROUND,
        exit_steps: int = 0,
    ) -> Stop | None:
        """Go round if the budget allows, else stop.

        Args:
            watch: Gives what `repeats` watches in place of tool calls.
            shortest: The fewest steps that a round can take, until one is measured.
            exit_steps: The steps that leaving takes, where `reserve_steps` may not cover them.
        """
        if self._budget.repeats and self._is_new:
            self._watch(watch)
        spare = None
        if invocation := self._run.invocation:
            length = self._record.get("length") or max(self._steps, shortest)
            spare = invocation.remaining_steps - length - max(0, exit_steps - self._budget.reserve_steps)
        # Parallel loops are let go round one by one, so that each sees the rounds admitted before it.
        with self._run.lock:
            self._measure()
            if self._holds_spend and self._whole and self._record["mark"][2] == self._before["mark"][2]:
                self._require_metering(destinations)
            reason = self._reason(spare)
            if reason in ("tokens", "cost") and self._is_new and not self._whole:
                self._leave_out_earlier_work(destinations)
                reason = self._reason(spare)
            return self._go_on(reason, destinations)

    def run_last_batch(self) -> Stop | None:
        """Run tool calls after which the loop ends. They need no further round, only room for themselves."""
        with self._run.lock:
            self._measure()
            return self._go_on(limits.batch_reason(self._budget, self._account.used(), self._calls), ())

    def let_through(self, destinations: Sequence[str]) -> None:
        """Go round whatever the budget says: a person has just granted it again."""
        self._record["count"] = 0
        with self._run.lock:
            self._measure()
            self._go_on(None, destinations)

    def _go_on(self, reason: str | None, destinations: Sequence[str]) -> Stop | None:
        if reason:
            return self.stop({"outcome": "limit_reached", "reason": reason, "detail": None})
        self._count_batch(starts=True)
        self._record["next"] = list(dict.fromkeys(destinations))
        self._write("running", None)
        return None

    def _reason(self, spare_steps: int | None) -> str | None:
        used, record = self._account.used(), self._record
        calls = self._calls
        needed = last = Amount(*record["last"])
        if self._holds_spend:
            needed += self._coming
        if self._holds_spend and self._run.parent:
            needed += forecast.other_subgraphs(self._run, last)
        next_round = limits.Forecast(
            rounds=record["count"],
            tokens=needed.tokens,
            cost=needed.cost,
            # A router after the tools sees a batch only once it has run, so it needs room for one more like it.
            tool_calls=calls if self.pending else 2 * calls,
            stuck=progress.is_stuck(record, self._budget.repeats),
            spare_steps=spare_steps,
        )
        return limits.round_reason(self._budget, used, _clock.now(), next_round)

    def _count_batch(self, *, starts: bool) -> None:
        if (starts or not self.pending) and self.batch and self._calls:
            self._account.count_batch(self.batch.key, self.batch.size, self._calls)

    def _watch(self, watch: Callable[[], Any] | None) -> None:
        if watch:
            self._record.update(progress.watched(self._record, progress.digest(watch())))
            return
        batch = self.batch
        if not (batch and batch.results and not batch.open):
            # The results came before this reply. In a loop's first round, not from before the last human message.
            earlier = batches_backwards(self._messages, across_turns=bool(self._before), before=batch)
            batch = next(earlier, None)
        if batch and batch.results and batch.calls and not batch.open and batch.key != self._record.get("seen"):
            results = batch.results
            outcomes = [[c["name"], c["args"], progress.content_of(results[c["id"]])] for c in batch.calls if c["id"]]
            self._record.update(progress.watched(self._record, progress.digest(*outcomes)))
            self._record["seen"] = batch.key

    def _require_metering(self, destinations: Sequence[str]) -> None:
        """A metered node may have been served from a cache, or lie on a branch that this round did not take."""
        invocation, node = self._run.invocation, self._account.node
        assert invocation
        body = loop_body(invocation, node, destinations) or {node, *destinations}
        if not any(marks.has_metered_node(invocation.node(name)) for name in body):
            raise UsageError(unmetered(node))

    def _leave_out_earlier_work(self, destinations: Sequence[str]) -> None:
        """A loop's first round is measured from before the loop began. Keep what its own nodes spent."""
        own = forecast.round_of_own_nodes(self._account, destinations, self._before.get("rounds", 0) + 1)
        if own:
            last = Amount(*self._record["last"]).at_most(own + self._coming)
            self._record["last"] = [last.tokens, last.cost]

    def _write(self, outcome: Outcome, reason: str | None) -> None:
        record, before = self._record, self._before
        record["open"] = self._is_agent or outcome == "running"
        if self._run.parent:
            admitted = Amount(*record["mark"][:2]) + Amount(*record["last"] if outcome == "running" else ())
            self._run.admitted = admitted.tokens, admitted.cost
        # One of several parallel tasks was stopped, or failed, while the others went on.
        if self._whole and SEVERITY[before["outcome"]] > max(SEVERITY[outcome], SEVERITY["running"]):
            outcome, reason = before["outcome"], before["reason"]
        record["outcome"], record["reason"] = outcome, reason
        if self._is_agent:
            # Middleware around this one may call the model again in the same step.
            self._account.entry.pop("loops", None)
        self._account.add({"loops": {self._account.node: record}})
