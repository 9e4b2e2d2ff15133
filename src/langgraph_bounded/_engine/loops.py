"""The end of a round: measures what the loop has used, asks `limits` whether it may go round, and records that."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from .._budget import limits
from .._budget.budget import Budget
from .._budget.labels import Progress
from .._budget.tally import SEVERITY, Amount, CountedBatch, LoopRecord, Odometer, Outcome, Stop
from .._errors import UsageError
from .._history.calls import Batch, batches_backwards
from .._history.unfinished import why_unfinished
from .._langgraph.task import Task
from .._shared import clock
from . import forecast, repeats, roles
from .enforcer import require_prices
from .run import Account
from .stopping import keep_from_caches, limit_stop, log_stop
from .wiring import loop_body

_SHORTEST_ROUND = 2


def unmetered(node: str) -> str:
    return (
        f"The budget of the loop at {node!r} limits tokens or cost, but nothing in the loop is metered. "
        "Decorate each node that calls a model with @metered."
    )


def counted(batch: Batch) -> CountedBatch:
    """The batch as `tool_calls` counts it. The calls of a reply that was cut off do not run."""
    why = why_unfinished(batch.reply) if batch.calls else None
    return CountedBatch(batch.key, 0 if why and why.blocks_calls else batch.size)


class Round:
    """One visit to a loop's router. End it with `leave`, `stop`, `go_round`, `run_last_batch` or `let_through`.

    Args:
        is_new: False when the last round is only being judged again, as after `update_state`.
        is_agent: An agent's attempts never restart, and a reply that it answered itself is no batch.
        is_attempt: False for a round that the report does not count, as it is counted elsewhere.
        earlier: The record of a round that this same task has made already.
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
        earlier: LoopRecord | None = None,
    ) -> None:
        self._task, self._account, self._budget, self._messages = task, account, budget, messages
        run = self._run = account.run
        self._is_new, self._is_agent = is_new and run.invocation.is_running, is_agent
        before = self._before = earlier or account.loop
        is_granted_anew = "grant" in account.entry and not earlier
        self._follows_a_round = self._is_new and before.get("open", False) and not is_granted_anew
        """Whether the loop went round after its last visit, so that this one measures exactly one round."""
        step = run.step_count + (self._is_new or bool(earlier))
        self._steps = step - before.get("step", 0)
        """The steps since the last visit."""

        self.record: LoopRecord = before | {"step": step}
        self.record.pop("detail", None)
        self.record["rounds"] = (earlier["rounds"] if earlier else 0) + (self._is_new and is_attempt)
        if self._follows_a_round:
            self.record["count"] = before["count"] + 1
            self.record["length"] = max(self._steps, before.get("length", 0))
        elif self._is_new:
            self.record["count"] = 1
            self.record.pop("recent", None)
            self.record.pop("streaks", None)
        else:
            self.record["count"] = before.get("count", 0)

        self.batch: Batch | None = next(batches_backwards(messages, across_turns=False), None)
        """The latest reply, with its calls and their results."""
        self.has_open_calls = bool(self.batch and self.batch.open)
        self._counted = CountedBatch()
        self._uncounted_calls = 0
        self._limits_spend = limits.limits_spend(budget)
        require_prices(budget, account)

    def leave(self, outcome: Outcome, reason: str | None = None, detail: str | None = None) -> None:
        """Take an exit, whatever is left of the budget."""
        if outcome != "completed":
            keep_from_caches(self._account, reason or outcome)
        with self._run.wide.lock:
            self._measure()
            if not self.has_open_calls:
                self._count_calls()
            self._write(outcome, reason, detail)

    def stop(self, stop: Stop, *, logs: bool = True) -> Stop:
        """Leave because the run cannot go on."""
        self.leave(stop["outcome"], stop["reason"], stop["detail"])
        if logs and self._run.invocation.is_running and stop != self._account.stop:
            log_stop(self._run, self._account.node, stop, self._task)
        return stop

    def go_round(
        self,
        destinations: Sequence[str],
        watched: Progress | None = None,
        state: Callable[[], Any] = dict,
        *,
        shortest: int = _SHORTEST_ROUND,
        exit_steps: int = 0,
    ) -> Stop | None:
        """Go round if the budget allows, and otherwise stop.

        Args:
            watched: The user's `progress`, and `state` gives what it is called with.
            shortest: The fewest steps that a round can take, until one is measured.
            exit_steps: The steps that leaving takes, where `reserve_steps` may not cover them.
        """
        if self._budget.repeats and self._is_new:
            self._watch(watched, state)
        spare_steps = self._run.invocation.remaining_steps()
        if spare_steps is not None:
            length = self.record.get("length") or max(self._steps, shortest)
            # Rounds inside one task take no step. They count as if they did, so that they end with no other limit.
            spare_steps -= length * max(self.record["rounds"], 1) + max(0, exit_steps - self._budget.reserve_steps)
        # Parallel loops are let go round one by one, so that each sees the rounds admitted before it.
        with self._run.wide.lock:
            self._measure()
            if self._limits_spend and self._follows_a_round and not self._is_agent:
                self._require_metering(destinations)
            reason = self._reason(spare_steps)
            if reason in ("tokens", "cost") and self._is_new and not self._follows_a_round:
                self._leave_out_earlier_work(destinations)
                reason = self._reason(spare_steps)
            return self._go_on(reason, destinations)

    def run_last_batch(self) -> Stop | None:
        """Run tool calls after which the loop ends. They need no further round, only room for themselves."""
        with self._run.wide.lock:
            self._measure()
            return self._go_on(limits.batch_reason(self._budget, self._account.used(), self._uncounted_calls), ())

    def let_through(self, destinations: Sequence[str]) -> None:
        """Go round whatever the budget says, because a person has just granted it again."""
        self.record["count"] = 0
        with self._run.wide.lock:
            self._measure()
            self._go_on(None, destinations)

    def _measure(self) -> None:
        """Find what this graph will have spent once the step ends, and how much of that in the round just ended."""
        if self.batch and (self.has_open_calls or not self._is_agent):
            self._counted = counted(self.batch)
            self._uncounted_calls = self._run.uncounted_calls(self._account, self._counted)
        self._rest_of_step = forecast.rest_of_step(self._account) if self._limits_spend else Amount()
        if self._is_new or not self._before:
            spent = self._run.spent.amount.plus(self._rest_of_step)
            self.record["mark"] = list(Odometer(*spent, self._run.spent.metered))
            self.record["last"] = list(spent.beyond(Odometer(*self._before.get("mark", ())).amount))

    def _watch(self, watched: Progress | None, state: Callable[[], Any]) -> None:
        """Add this round's digest to the record, for `repeats`."""
        watched = watched or repeats.EVERY_CALL
        if isinstance(watched, repeats.CallWatcher):
            # In a loop's first round, results from before the last human message are not its own.
            across_turns = bool(self._before)
            self.record |= repeats.after_latest_results(self.record, self._messages, watched, across_turns=across_turns)
        else:
            self.record |= repeats.after_round(self.record, repeats.digest(watched(state())))

    def _reason(self, spare_steps: int | None) -> str | None:
        """The limit that forbids one more round like the last, beside the work that is under way."""
        last = Amount(*self.record["last"])
        needed = last.plus(self._rest_of_step)
        if self._limits_spend and self._run.parent:
            needed = needed.plus(forecast.other_subgraphs(self._run, last))
        next_round = limits.Forecast(
            rounds=self.record["count"],
            spend=needed,
            # A router after the tools sees a batch only once it has run, so it needs room for one more like it.
            tool_calls=self._uncounted_calls * (1 if self.has_open_calls else 2),
            stuck=repeats.is_stuck(self.record, self._budget.repeats),
            spare_steps=spare_steps,
        )
        return limits.round_reason(self._budget, self._account.used(), clock.now(), next_round)

    def _require_metering(self, destinations: Sequence[str]) -> None:
        """Raise if the round metered nothing, and no node of the loop could have."""
        if Odometer(*self.record["mark"]).metered != Odometer(*self._before["mark"]).metered:
            return
        # A metered node may have been served from a cache, or lie on a branch that this round did not take.
        invocation, node = self._run.invocation, self._account.node
        body = loop_body(invocation, node, destinations) or {node, *destinations}
        if not any(roles.has_metered_node(invocation.node(name)) for name in body):
            raise UsageError(unmetered(node))

    def _leave_out_earlier_work(self, destinations: Sequence[str]) -> None:
        """Count only what the loop's own nodes spent. A first round is measured from before the loop began."""
        if own := forecast.round_of_own_nodes(self._account, destinations, self._before.get("rounds", 0) + 1):
            self.record["last"] = list(Amount(*self.record["last"]).at_most(own.plus(self._rest_of_step)))

    def _go_on(self, reason: str | None, destinations: Sequence[str]) -> Stop | None:
        """Stop for `reason` if there is one, and otherwise record that the loop goes round."""
        if reason:
            return self.stop(limit_stop(reason))
        self._count_calls()
        self.record["next"] = list(dict.fromkeys(destinations))
        self._write("running")
        return None

    def _count_calls(self) -> None:
        if self._uncounted_calls:
            self._account.count_batch(self._counted, self._uncounted_calls)

    def _write(self, outcome: Outcome, reason: str | None = None, detail: str | None = None) -> None:
        """Add the loop's record to the account. A subgraph also tells its peers what its next round will take."""
        record, before = self.record, self._before
        record["open"] = self._is_agent or outcome == "running"
        if self._run.parent:
            next_round = Amount(*record["last"]) if outcome == "running" else Amount()
            self._run.promise(Odometer(*record["mark"]).amount.plus(next_round))
            for caller in self._account.with_callers():
                caller.leave_peers()
        # One of several parallel tasks was stopped, or failed, while the others went on.
        was_worse = self._follows_a_round and SEVERITY[before["outcome"]] > max(SEVERITY[outcome], SEVERITY["running"])
        if was_worse and not self._is_agent:
            outcome, reason, detail = before["outcome"], before["reason"], before.get("detail")
        record["outcome"], record["reason"] = outcome, reason
        if detail:
            record["detail"] = detail
        if self._is_agent:
            # This task may have judged a reply before, and middleware around ours may call the model again.
            self._account.discard("loops")
        self._account.add({"loops": {self._account.node: record}})
