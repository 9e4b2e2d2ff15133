"""The loops of one step: which nodes go round, what their last rounds took, and whether a budget allows more."""

from __future__ import annotations

from .._budget import limits
from .._budget.tally import KEY, Amount, LoopRecord, Walk, has_router
from .._engine import forecast, repeats
from .._langgraph.graphs import root_key
from .._langgraph.invocation import Step
from .._shared import clock
from . import walk, watching
from .graph_run import GraphRun, NextStep
from .net import Net
from .walk import Trail


class Rounds:
    """Follows the walk through one step. Ask each net with `judge`, then `count`, and `end` it after the step."""

    def __init__(self, graph: GraphRun, step: NextStep) -> None:
        self._graph, self._is_resumed = graph, step.is_resumed
        self.trails, self._new_rounds = walk.enter(step.walk, step.nodes, graph.run.step_count)
        self._watching: Net | None = None
        for net in graph.nets:
            self._watching = net if net.budget.repeats else self._watching
        # What the graph had spent before this step. A resume has loaded the step's own spend beside the tally.
        self._mark = [graph.run.tally.get("tokens", 0), graph.run.tally.get("cost", 0.0)]
        visit: LoopRecord = {"mark": self._mark}
        if self._watching:
            graph.state_keys = (
                graph.state_keys or [key for key in step.reader.state_keys() if key != KEY] or [root_key()]
            )
            self._state = step.reader.read(graph.state_keys)
            visit["seen"] = watching.ends_of(self._state)
        self._earlier_visits = step.walk.get("visits", {})
        self._visits = self._earlier_visits | dict.fromkeys(step.nodes, visit)
        for new_round in self._new_rounds if self._watching else ():
            before = self._earlier_visits.get(new_round.node, visit)
            latest = self._digest(step, before.get("seen", ""))
            self._visits[new_round.node] = before | visit | (repeats.after_round(before, latest) if latest else {})

    def _digest(self, step: NextStep, earlier_ends: str) -> str | None:
        """What `repeats` sees of the round that began when the histories had these ends."""
        net, reader = self._watching, step.reader
        assert net
        watcher = net.terms.progress
        if not isinstance(watcher, repeats.CallWatcher):
            # The user's function knows the wrapped graph's state, and not that of a graph nested in it.
            if watcher and net in self._graph.own_nets:
                return repeats.digest(watcher(net.terms.read_state(reader, ())))
            watcher = repeats.EVERY_CALL
        return watching.digest_of_round(self._state, earlier_ends, watcher)

    def judge(self, net: Net) -> None:
        """Halt the net if it has no room for one of the new rounds. Hold the run's lock."""
        if not self._new_rounds:
            return
        # A step that is resumed was admitted before, and has since spent some of what it was forecast to.
        budget = limits.for_loops_only(net.budget) if self._is_resumed else net.budget
        run, spent = self._graph.run, Amount(*self._mark)
        for node, rounds, _ in self._new_rounds:
            needed = last = spent.beyond(Amount(*self._earlier_visits.get(node, self._visits[node])["mark"]))
            if run.parent and limits.limits_spend(budget):
                needed = last.plus(forecast.other_subgraphs(run, last))
            is_stuck = repeats.is_stuck(self._visits[node], budget.repeats)
            next_round = limits.Forecast(rounds, needed, tool_calls=0, stuck=is_stuck, spare_steps=None)
            if reason := limits.round_reason(budget, net.used(), clock.now(), next_round):
                net.halt(reason, self._graph.path_of(node))
            if run.parent:
                run.promise(None if reason else spent.plus(last))

    def count(self, step: NextStep, *, is_admitted: bool) -> None:
        """Add the new rounds to the report's attempts."""
        run = self._graph.run
        loops = run.tally.get("loops", {})
        for node, rounds, body in self._new_rounds:
            if not any(has_router(loops.get(name, {})) for name in body):  # Otherwise its own router reports it.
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
