"""The loops of one step: which nodes go round, what their last rounds took, and whether a budget allows more."""

from __future__ import annotations

from functools import partial
from typing import Any

from .._budget import limits
from .._budget.budget import counted
from .._budget.tally import KEY, LoopRecord, Totals, Walk, has_router
from .._engine import repeats
from .._engine.forecasts import round_of_held_calls, unheld_spend
from .._engine.wiring import may_reach
from .._langgraph.graphs import root_key
from .._langgraph.invocation import Step
from .._langgraph.namespaces import namespace_in, node_path
from . import walk, watching
from .graph_run import GraphRun, NextStep
from .net import Net
from .walk import Trail


class Rounds:
    """Follows the walk through one step. `judge` its rounds, then `count`, and `end` it after the step."""

    def __init__(self, graph: GraphRun, step: NextStep) -> None:
        self._graph, self._is_resumed, self._config = graph, step.is_resumed, step.reader.config
        self.trails, self._new_rounds = walk.enter(step.walk, step.nodes, graph.run.step_count)
        self._watching: Net | None = None
        for net in graph.nets:
            # There is one watch, so a budget that is only tried must not take it from one that is enforced.
            if counted(net.budget).repeats and (net.budget.enforce or not self._watching):
                self._watching = net
        # What the graph had spent before this step. A resume has loaded the step's own spend beside the tally.
        self._mark: list[Any] = [graph.run.tally.get("tokens", 0), graph.run.tally.get("cost", 0.0)]
        self._mark += unheld_spend(graph.run)
        visit: LoopRecord = {"mark": self._mark}
        if self._watching:
            graph.state_keys = (
                graph.state_keys or [key for key in step.reader.state_keys() if key != KEY] or [root_key()]
            )
            self._state = step.reader.read(graph.state_keys)
            visit["seen"] = watching.ends_of(self._state)
        self._earlier_visits = step.walk.get("visits", {})
        self._visits = self._earlier_visits | dict.fromkeys(step.nodes, visit)
        for node, _, body in self._new_rounds:
            before = self._earlier_visits.get(node, visit)
            self._visits[node] = (
                before | visit | {"body": body} | (self._watch(step, node, before) if self._watching else {})
            )

    def _watch(self, step: NextStep, node: str, before: LoopRecord) -> LoopRecord:
        """What `repeats` makes of the round since the node's last visit."""
        net, large = self._watching, self._graph.run.large_values[node]
        assert net
        watcher = net.terms.progress
        if not isinstance(watcher, repeats.CallWatcher):
            # The user's function knows the wrapped graph's state, and not that of a graph nested in it.
            if watcher and net in self._graph.own_nets:
                return repeats.watch(before, [watcher(net.terms.read_state(step.reader, ()))], large)
            watcher = repeats.EVERY_CALL
        parts = watching.parts_of_round(self._state, before.get("seen", ""), watcher)
        return repeats.watch(before, parts, large, watcher.mask)

    def judge(self, step: NextStep) -> None:
        """Halt each net that has no room for one of the new rounds. Hold the run's lock."""
        graph = self._graph
        for node, rounds, body in self._new_rounds:
            mark = self._earlier_visits.get(node, self._visits[node])["mark"]
            last = Totals(self._mark[0] - mark[0], self._mark[1] - mark[1])
            least = partial(self._least_needed, [node, *body], mark, last)
            for net in graph.nets:
                # A step that is resumed was admitted before, and has since spent some of what it was forecast to.
                budget = limits.for_loops_only(net.budget) if self._is_resumed else net.budget
                account = graph.account_under(net, step.account)
                if stop := net.judge_round(budget, account, rounds, self._visits[node], last, least):
                    net.halt(stop["reason"], stop["detail"] or graph.path_of(node))

    def _least_needed(self, nodes: list[str], mark: list[Any], last: Totals) -> Totals:
        """The room that a round of these nodes needs, since its model calls are admitted one by one."""
        around = "".join(node_path(namespace_in(self._config.get("metadata"))).rpartition("/")[:2])
        unheld = Totals(*self._mark[2:]).since(Totals(*mark[2:]))
        return round_of_held_calls(self._graph.run, [around + name for name in nodes], last, unheld)

    def used_by(self, node: str) -> int:
        """The most rounds that any loop around the node has ended. An earlier loop on its trail is over."""
        invocation = self._graph.invocation
        return max(
            (
                count - 1
                for head, (_, count) in self.trail_of(node).items()
                if count > 1
                and (node in self._visits.get(head, {}).get("body", ()) or may_reach(invocation, node, head))
            ),
            default=0,
        )

    def count(self, step: NextStep, *, is_admitted: bool) -> None:
        """Add the new rounds to the report's attempts."""
        run = self._graph.run
        for node, rounds, body in self._new_rounds:
            # Otherwise its own router reports it.
            if not any(has_router(loop) and name in body for name, loop in run.tally.get("loops", {}).items()):
                step.account.add({"loops": {node: walk.record_of(rounds, is_admitted, run.step_count + 1)}})

    def trail_of(self, node: str) -> Trail:
        """An error handler goes on from the node that failed. A `@task` has no trail."""
        if node in self.trails:
            return self.trails[node]
        failed = (trail for name, trail in self.trails.items() if self._graph.steps.error_handler_of(name) == node)
        return next(failed, {})

    def end(self, step: Step, before: Walk) -> Walk:
        """The walk after the step, in which each task has handed its trail on to the nodes that it triggered."""
        triggered = self._graph.steps.nodes_triggered
        led_to = [(self.trail_of(task.name), triggered(task.writes)) for task in step.tasks]
        waiting = walk.waiting_after(before.get("waiting", {}), self.trails, led_to)
        last = next(iter(self.trails.values()))
        visits = {node: self._visits[node] for node in set(last).union(*waiting.values()) if node in self._visits}
        return before | {"waiting": waiting, "last": last, "visits": visits}
