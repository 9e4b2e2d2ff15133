"""The soft landing of one graph: which of its nodes may still run after a stop, and on what budget."""

from __future__ import annotations

from langgraph.constants import START

from .._budget.budget import whole_of
from .._budget.tally import Walk
from .._engine import resume
from .._engine.roles import roles_of
from .._engine.wiring import may_lead_to, may_reach
from .._langgraph.invocation import Step
from . import closing, walk
from .graph_run import GraphRun, NextStep
from .net import NamedNet, Net
from .walk import Trail


class Landing:
    """Follows one invocation, before a stop and after it.

    The walk has what a resume needs: `ran`, and from the stop on `way_out`.
    """

    def __init__(self, graph: GraphRun) -> None:
        self._graph = graph
        self.net: NamedNet | None = None
        """Holds the named nodes of the current step, in place of the net that names them."""
        self.trails: dict[str, Trail] = {}
        """Those of the last step that was judged, which show the loop that a stop came in."""
        self._named = {net: set(self._nodes(net)) for net in graph.base_nets if not net.exits.is_empty}
        self._following: set[str] = set()
        """The nodes that named ones have led to, before any stop."""
        self.has_begun = self.has_last_word = False
        """Whether a named node has started since the stop, and whether one has ended well."""

    def _nodes(self, net: Net, reason: str | None = None) -> list[str]:
        graph = self._graph
        if graph.steps.is_entrypoint:
            return []
        return net.exits.nodes(graph.path_from(net), graph.invocation.node_names, reason)

    def has_named_node(self, net: Net) -> bool:
        return bool(self._named.get(net))

    def begin_step(self, step: NextStep, *, is_first: bool) -> None:
        """Put the step under the nets that hold it. In a landing, leave out the tasks that are no part of that."""
        graph = self._graph
        graph.nets = graph.base_nets
        if "way_out" in step.walk:
            self._keep_to_way_out(step, is_first=is_first)
        elif self._named:
            self.net = next((NamedNet(net) for net in self._named if self._is_last_word(net, step)), None)
        if self.net:
            self.net.find_budget(is_nested=self.net.parent not in graph.own_nets)
            graph.nets = [self.net if net is self.net.parent else net for net in graph.base_nets]

    def _is_last_word(self, net: Net, step: NextStep) -> bool:
        """Whether the step has only named nodes that the graph has come to by itself. They may use the reserve.

        One that is part of a loop may not, nor one that has yet to lead to a named node.
        """
        invocation, named = self._graph.invocation, self._named[net]
        if net.stop or step.is_input or not named:
            return False
        for node in step.nodes:
            is_after = node in self._following and not any(may_reach(invocation, node, each) for each in named)
            links = invocation.links()[node]
            if not (node in named or is_after) or node in walk.trail_to(step.walk, node) or not links.complete:
                return False
            if any(may_lead_to(invocation, after, node) for after in links.successors):
                return False
        return True

    def _keep_to_way_out(self, step: NextStep, *, is_first: bool) -> None:
        """After a stop, only the named node and those that it leads to may run, and each of them once."""
        graph, waiting, have_run = self._graph, step.walk.get("waiting", {}), step.walk["way_out"]
        allowed = set(waiting)
        graph.steps.heed_breakpoints()
        if is_first and waiting and allowed.isdisjoint(step.nodes):
            # A person has answered for those nodes with `update_state`, or an edit has led back into the stopped work.
            links = [
                each
                for name, each in graph.invocation.links().items()
                if name in waiting and not step.walk.get("diverted")
            ]
            allowed = {node for each in links for node in each.successors if node in step.nodes}
            if not (allowed or have_run):
                # The step closes once more, which leads to the named node again. A person has been asked there.
                graph.steps.ignore_breakpoints()
                graph.has_paused = True
                return
        if not self.net and (stopped := graph.stopped_net()):  # The landing is being resumed.
            self.net, self.has_last_word = NamedNet(stopped), bool(have_run)
        step.nodes = [node for node in step.nodes if node in allowed and node not in have_run]
        step.walk["way_out"] = [*have_run, *step.nodes]
        closing.skip(graph, [task for task in step.tasks if task.name not in step.nodes])
        graph.steps.let_run_on()
        self.has_begun = True

    def targets(self, net: Net, step: NextStep) -> list[str]:
        """The nodes to go on with after the net's stop. There are none if the graph is to end."""
        graph = self._graph
        assert net.stop
        if net not in self._named:
            return []
        if following := [node for node in step.nodes if node in self._following]:
            self.has_last_word = True
            return following
        for node in self._nodes(net, net.stop["reason"]):
            has_run = node in step.walk.get("ran", ()) and not self._is_of_stopped_loop(node, step)
            is_passed_over = has_run or node in step.walk.get("way_out", ())
            if not is_passed_over or roles_of(graph.invocation.node(node)).ready_node == "continue_node":
                return [node]
        return []

    def _is_of_stopped_loop(self, node: str, step: NextStep) -> bool:
        """Whether a node that has run did so in the loop that the stop came in."""
        invocation, visits = self._graph.invocation, step.walk.get("visits", {})
        for at, trail in (self.trails or {each: walk.trail_to(step.walk, each) for each in step.nodes}).items():
            loops = [
                since
                for head, (since, count) in trail.items()
                if count > 1 and (at in visits.get(head, {}).get("body", ()) or may_reach(invocation, at, head))
            ]
            if loops:
                is_in_body = node in trail or any(node in visits.get(head, {}).get("body", ()) for head in trail)
                if step.walk["ran"][node] >= max(loops) and (is_in_body or may_lead_to(invocation, node, at)):
                    return True
            else:  # Until a loop has gone round, only the wiring shows it.
                links = invocation.links()[at]
                if any(may_reach(invocation, after, node) for after in links.successors):
                    return True
        return False

    def begin(self, net: Net, targets: list[str], before: Walk) -> Walk:
        """Begin to land on these nodes, and return the walk for that."""
        self.net, self._following = NamedNet(net), set()
        self._tell_callers(net)
        kept: Walk = {key: before[key] for key in ("ran", "input", "grant") if key in before}  # type: ignore[assignment]
        return kept | {"way_out": before.get("way_out", []), "waiting": {node: {} for node in targets}}

    def _tell_callers(self, net: Net) -> None:
        """Store that the tasks around this graph are waiting for its landing, so that a resume runs them again."""
        for caller in self._graph.callers():
            if net not in caller.graph.nets:
                return
            if net.stop and not caller.nesting.is_stored:
                caller.nesting.is_stored = True
                resume.keep_landing(caller.account, net.stop)

    def step_ended(self, step: Step, after: Walk) -> None:
        graph, net = self._graph, self.net
        if not self._named:
            return
        is_well = not (net and net.stop)
        # A named node that the whole budget had no room for would fare no better in a landing.
        is_final = bool(net and net.stop and whole_of(net.main.budget).reserve)
        named = set().union(*self._named.values())
        ended = [task for task in step.tasks if task.id not in graph.steps.hidden and task.name != START]
        if ran := [task.name for task in (step.tasks if is_final else ended) if task.name in named]:
            after["ran"] = after.get("ran", {}) | dict.fromkeys(ran, graph.run.step_count - 1)
            self.has_begun |= is_final
        if "way_out" in after:
            self.has_last_word |= bool(ended) and is_well
        else:
            led_to = {node for task in ended for node in graph.steps.nodes_triggered(task.writes)}
            if not net or is_final:
                self._following = set()
            elif is_well:  # One that has led here before is a loop, which must not go on after a stop.
                self._following = {node for node in led_to if node not in walk.trail_to(after, node)}
            else:  # Without a reserve they were held as ordinary work is, and a landing lets them finish.
                self._following &= {task.name for task in step.tasks if task.id in graph.steps.hidden}
            self.trails = {} if is_final else self.trails

    def end(self) -> None:
        """A person has granted the budget again."""
        self.net = None
        self.has_begun = self.has_last_word = False
