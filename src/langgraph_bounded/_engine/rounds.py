"""A round as a router or the middleware sees it, at its end: it is measured, judged and recorded."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from .._budget import limits
from .._budget.budget import Budget, counted
from .._budget.labels import Progress
from .._budget.tally import SEVERITY, LoopRecord, Outcome, Stop, Totals
from .._history.calls import Batch, latest_batch
from .._history.in_state import reply_among
from .._langgraph.namespaces import namespace_in, node_path
from .._langgraph.task import Task
from . import repeats
from .batches import admit_batch, answers_in, count_batch_that_ran
from .enforcer import require_prices
from .forecasts import round_of_held_calls, unheld_spend
from .loops import judge_round, other_subgraphs, rest_of_step
from .run import Account
from .stopping import keep_from_caches, limit_stop, log_stop
from .trial import held_to, note_attempts
from .wiring import longest_round, loop_body

_SHORTEST_ROUND = 2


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
        self._is_new, self._is_agent = is_new and run.is_open, is_agent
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

        batch = self.batch = latest_batch(messages)
        """The latest reply, with its calls and their results."""
        self._open = batch if batch and batch.open else None
        self._has_run_them = False
        """Whether this task has written both the reply and its results."""
        if batch and batch.results and batch.calls and reply_among(task.writes) is batch.reply:
            self._has_run_them = any(answers_in(task.writes))
            if "models" in account.spent and not self._has_run_them:
                # It has the id of an earlier reply, and `add_messages` has put it before that one's results.
                self._open = Batch(batch.reply, batch.position)
        self.has_open_calls = self._open is not None
        require_prices(budget, run)
        with run.lock:
            self._rest_of_step = rest_of_step(account) if limits.limits_spend(counted(budget)) else Totals()
            self._measure()

    def _measure(self) -> None:
        """Find what this graph will have spent once the step ends, and how much of that in the round just ended."""
        self._calls_unseen = 0
        """A router after the tools sees a batch only once it has run, so it needs room for one more like it."""
        if self.batch and not (self.has_open_calls or self._is_agent):
            is_written = self._has_run_them and not self._account.subgraphs
            self._calls_unseen = count_batch_that_ran(self._account, self.batch, is_new_reply=is_written)
            if self._run.last_late_batch == self.batch.key:
                self._calls_unseen = len(self.batch.reply.tool_calls)
        if self._is_new or not self._before:
            spent, (tokens, cost, *unheld_before) = self._run.spent, self._before.get("mark", (0, 0.0))
            rest = self._rest_of_step
            mark = self.record["mark"] = [spent.get("tokens", 0) + rest.tokens, spent.get("cost", 0.0) + rest.cost]
            self.record["last"] = [max(mark[0] - tokens, 0), max(mark[1] - cost, 0.0)]
            if self._is_agent and (unheld := unheld_spend(self._run)):
                mark += unheld
                self.record["last"] += Totals(*unheld).since(Totals(*unheld_before))[:2]

    def leave(self, outcome: Outcome, reason: str | None = None, detail: str | None = None) -> None:
        """Take an exit, whatever is left of the budget."""
        if outcome != "completed":
            keep_from_caches(self._account, reason or outcome)
        self._write(outcome, reason, detail)

    def stop(self, stop: Stop, *, logs: bool = True) -> Stop:
        """Leave because the run cannot go on."""
        self.leave(stop["outcome"], stop["reason"], stop["detail"])
        if logs and self._run.is_open and stop != self._account.stop:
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
        if counted(self._budget).repeats and self._is_new:
            self._watch(watched, state)
        invocation, destinations = self._run.invocation, tuple(dict.fromkeys(destinations))
        length = self.record.get("length") or max(self._steps, shortest)
        if not self._is_agent:
            length = max(length, invocation.remembered(longest_round, self._account.node, destinations))
        # Rounds inside one task take no step. They count as if they did, so that they end with no other limit.
        steps = length * max(self.record["rounds"], 1) + max(0, exit_steps - self._budget.reserve_steps)
        spare_steps = invocation.remaining_steps() - steps
        if not (stop := self._go_on(partial(self._judge, destinations, spare_steps), destinations)):
            note_attempts(self._account, self.record["count"] + 1)
        return stop

    def run_last_batch(self) -> Stop | None:
        """Run tool calls after which the loop ends. They need no further round, only room for themselves."""

        def objection(calls: int, budget: Budget) -> Stop | None:
            return limit_stop("tool_calls") if limits.batch_reason(budget, self._account.used(), calls) else None

        return self._go_on(objection, ())

    def let_through(self, destinations: Sequence[str]) -> None:
        """Go round whatever the budget says, because a person has just granted it again."""
        self.record["count"] = 0
        self._go_on(lambda calls, budget: None, destinations)

    def _watch(self, watched: Progress | None, state: Callable[[], Any]) -> None:
        """Add this round's digest to the record, for `repeats`."""
        watched = watched or repeats.EVERY_CALL
        if isinstance(watched, repeats.CallWatcher):
            # In a loop's first round, results from before the last human message are not its own.
            self.record |= repeats.after_latest_results(
                self.record, self._messages, watched, across_turns=bool(self._before), last=self.batch
            )
        else:
            self.record |= repeats.watch(self.record, [watched(state())], self._run.large_values[self._account.node])

    def _judge(self, destinations: Sequence[str], spare_steps: int, calls: int, budget: Budget) -> Stop | None:
        """The limit that forbids these calls and one more round like the last."""
        record, least = self.record, partial(self._least_needed, destinations)
        return judge_round(
            budget, self._account.used(), record["count"], record, self._needed(calls), least, spare_steps
        )

    def _needed(self, calls: int = 0) -> Totals:
        """A round like the last, beside the work that is under way."""
        (tokens, cost, *_), rest = self.record["last"], self._rest_of_step
        needed = Totals(tokens + rest.tokens, cost + rest.cost, calls + self._calls_unseen)
        if self._run.parent and not self._is_agent:
            needed = needed.plus(other_subgraphs(self._run, Totals(tokens, cost)))
        return needed

    def _least_needed(self, destinations: Sequence[str]) -> Totals:
        if self._is_new and not self._follows_a_round:
            self._leave_out_earlier_work(destinations)
        if not self._is_agent:
            return self._needed()
        # An agent admits its model calls one by one.
        path, last = node_path(namespace_in(self._task.config.get("metadata"))), self.record["last"]
        return round_of_held_calls(self._run, [path], Totals(*last[:2]), Totals(*last[2:])).plus(self._rest_of_step)

    def _leave_out_earlier_work(self, destinations: Sequence[str]) -> None:
        """Count only what the loop's own nodes spent. A first round is measured from before the loop began."""
        if not (body := loop_body(self._run.invocation, self._account.node, destinations)):
            return
        nodes = self._run.spent.get("nodes", {}).items()
        own = [node for name, node in nodes if name in body or name.partition("/")[0] in body]
        rounds, latest, rest = self._before.get("rounds", 0) + 1, Totals.of(self._account.spent), self._rest_of_step
        tokens = max(sum(node["tokens"] for node in own) / rounds, latest.tokens) + rest.tokens
        cost = max(sum(node["cost"] for node in own) / rounds, latest.cost) + rest.cost
        last = self.record["last"]
        self.record["last"] = [min(last[0], tokens), min(last[1], cost), *last[2:]]

    def _go_on(self, rule: Callable[[int, Budget], Stop | None], destinations: Sequence[str]) -> Stop | None:
        """Admit the open calls and record that the loop goes round, unless `rule` finds a stop for so many calls."""

        def objection(calls: int) -> Stop | None:
            return held_to(self._budget, self._account, partial(rule, calls))

        with self._run.lock:  # Parallel loops go round one by one, so that each sees the calls admitted before it.
            stop = admit_batch(self._account, [self._open], objection) if self._open else objection(0)
            if self._run.parent:
                self._run.promise(Totals() if stop else Totals(*self.record["last"][:2]))
        if stop:
            return self.stop(stop)
        self.record["next"] = list(destinations)
        self._write("running")
        return None

    def _write(self, outcome: Outcome, reason: str | None = None, detail: str | None = None) -> None:
        """Add the loop's record to the account."""
        record, before = self.record, self._before
        record["open"] = self._is_agent or outcome == "running" or self._has_branch_under_way()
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

    def _has_branch_under_way(self) -> bool:
        """Whether a longer branch of this loop has yet to come to the router, so that the loop has not been left."""
        invocation, node = self._run.invocation, self._account.node
        if "next" in self._before and (deferred := invocation.deferred_nodes_waiting()):
            body = loop_body(invocation, node, self._before["next"])
            if body is None or not body.isdisjoint(deferred):
                return True
        if not ("next" in self._before and len(tasks := invocation.tasks()) > 1):
            return False
        if "nodes" not in self._run.of_step:
            self._run.of_step["nodes"] = {task.name for task in list(tasks.values())}
        if not (others := self._run.of_step["nodes"] - {node}):
            return False
        body = loop_body(invocation, node, self._before["next"])
        return body is None or not body.isdisjoint(others)
