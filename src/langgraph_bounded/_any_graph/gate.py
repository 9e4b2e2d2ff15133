"""Decides, before each step of one invocation, whether the step may run."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

from langgraph.constants import START
from langgraph.errors import ParentCommand

from .._budget import limits
from .._budget.budget import Budget, for_work, resolved
from .._budget.tally import KEY, LoopRecord, Stop, Tally, Totals, Walk
from .._engine import resume
from .._engine.batches import admit_batch
from .._engine.channel import TallyChannel
from .._engine.enforcer import require_prices
from .._engine.meter import Meter
from .._engine.quotas import allowances_of
from .._engine.scope import Scope, place, scopes_around
from .._engine.state import runtime_of
from .._engine.tool_limits import calls_that_fit
from .._engine.trial import held_to
from .._errors import BudgetExceeded
from .._history.calls import Batch
from .._history.in_state import reply_among
from .._langgraph import private
from .._langgraph.graphs import root_key
from .._langgraph.invocation import Invocation, Step
from .._langgraph.namespaces import namespace_in
from .._langgraph.steps import Steps, add_channel, channel_of, hook_starting_graph, is_task_start, paths_of_task_call
from .._langgraph.tool_nodes import with_calls_made_by
from .._shared import clock
from .._shared.fields import field_of, fields_of
from . import closing, deadline, replies, subgraphs
from .batches import open_batches
from .graph_run import GraphRun, NextStep, caller_among
from .guard import Guard
from .landing import Landing
from .net import Net
from .rounds import Rounds
from .tools import HeldToolCall
from .walk import without_walk

# A task may start so many graphs after a stop, and spend so long between them. Each runs no node.
_LATE_GRAPHS, _LATE_SECONDS = 1000, 2.0


def hook_nested_graphs(channel: Any) -> None:
    """Give a gate to each graph that starts in a task of this channel's invocation, where a scope holds it."""
    if channel.meter and not channel.meter.on_chain:
        channel.meter.hear_chains(_chain_started)


def _chain_started(meter: Meter, details: Mapping[str, Any]) -> None:
    """If the chain is a graph, hook it. If it is a task, see that it has a guard."""
    if not is_task_start(details.get("tags")):
        hook_starting_graph(before_step, lambda: scopes_around(meter, namespace_in(details.get("metadata"))))
        return
    scope = place.get().scope  # A thread that was handed only the config has none.
    caller = scope and (scope.running or caller_among(scopes_around(meter)))
    if not caller or caller.nesting.graphs or details["metadata"]["langgraph_checkpoint_ns"].endswith(caller.task.id):
        return
    if caller.graph.innermost_net():
        raise private.unsupported(
            f"a graph in the node {caller.task.name!r} began a step that the budget had not been asked about. "
            "If that graph is given a control= of its own, leave it out"
        )


def before_step(loop: Any, around: list[Scope]) -> None:
    """The hook. A nested graph gets its gate here, and a tally for this invocation if it has none."""
    channel = channel_of(loop, KEY)
    if isinstance(gate := getattr(channel, "observer", None), Gate):
        gate.before_step()
    elif caller := caller_among(around):
        if not isinstance(channel, TallyChannel):
            channel = TallyChannel(dict, KEY)
            stored = add_channel(loop, KEY, channel)
            invocation, parent = Invocation(loop), caller.account if caller.shares_run else None
            is_resumed = not Steps(invocation).has_new_input()
            channel.join_unasked(stored, invocation, caller.task, parent, around[0], is_resumed)
        assert channel.invocation
        gate = channel.observer = Gate(GraphRun(channel, channel.invocation, (), caller))
        gate.before_step()


class Gate:
    """The gate of one invocation. Nothing of a step is stored until it ends, so a resume may ask about it again."""

    def __init__(self, graph: GraphRun) -> None:
        self._graph = graph
        self._landing = Landing(graph)
        self.judges_ending = bool(graph.own_nets) and not graph.steps.is_entrypoint
        self._is_first_step = True
        self._is_late = self.has_closed = False
        """Whether it began after its run was stopped, and whether it has closed."""
        self._landings_to_resume: dict[str, Stop | None] = {}
        """The tasks that were left in a nested graph. After a stop they run again all the same, so that it can land."""
        self._notes_of_calls: resume.NotesByTask | None = None
        # These are about the current step.
        self._walk: Walk = {}
        self._rounds: Rounds | None = None
        self._task_lineages: dict[object, tuple[str, ...]] = {}
        if caller := graph.caller:
            caller.nesting.graphs.add(graph)
        hook_nested_graphs(graph.channel)
        graph.invocation.on_exit(self._exit)

    def before_step(self) -> None:
        """Put a guard around each of the step's tasks, or replace them all by the closing."""
        graph = self._graph
        is_first = self._is_first_step
        step = NextStep(graph, is_resumed=is_first and self._open())
        was_cut_short, graph.has_closing_step = graph.has_closing_step, False
        self._walk, self._rounds = step.walk, None
        if graph.caller and not all(net.is_open for net in graph.base_nets if net not in graph.own_nets):
            graph.nets = graph.base_nets = graph.own_nets  # It was started in the background, and has outlived its run.
        # Writing the input needs a guard only if a router may call a model, or if there are calls to answer.
        if step.is_input and not (graph.invocation.branches(START) or replies.abandoned_histories(graph, step.reader)):
            graph.steps.wrap_tasks(_unguarded)
            return
        for net in graph.own_nets:
            net.account, net.budget = step.account, self._budget_of(net, step)
            if not graph.run.root.tenants:  # The record of a stop before any node says whose run it was, too.
                allowances_of(step.reader, step.account, net.budget)
        if graph.caller and not (graph.is_node or step.is_input or "input" in step.walk):
            self._note_input(step)
        if was_cut_short and not any(net.stop for net in graph.base_nets) and (stop := graph.run.tally.get("stop")):
            graph.base_nets[-1].end_with(stop)  # A nested graph was granted the budget again, too late for this one.
        self._landing.begin_step(step, is_first=is_first)
        if step.nodes and not step.is_input and not graph.stopped_net():
            self._judge(step)
        if step.is_input or not (stopped := graph.stopped_net()):
            self._landings_to_resume = {}
            graph.tasks_to_end = len(step.to_run())
            graph.steps.wrap_tasks(self._guard)
        elif any(task.id in self._landings_to_resume for task in step.to_run()):
            closing.skip(graph, [task for task in step.to_run() if task.id not in self._landings_to_resume])
            closing.hide_those_cut_short(graph, step)
            graph.steps.wrap_tasks(lambda task: task.proc if task.id in graph.steps.hidden else self._guard(task))
        else:
            self._close(stopped, step)
            graph.steps.wrap_tasks(_unguarded)

    def _open(self) -> bool:
        """Begin a run or take up the stored one, and return whether its step had been begun before."""
        graph, self._is_first_step = self._graph, False
        is_resumed = graph.steps.was_begun_before()
        # Work after the end of the stored run was begun by a `Command`, or by the graph without its budget.
        # A run that only an edit has ended still has its walk, and goes on, so that no edit can refill a budget.
        has_ended = "ended" in graph.run.tally and "walk" not in graph.run.tally
        follows_the_end = has_ended and not (graph.channel.is_in_schema or graph.caller)
        if is_new := graph.steps.has_new_input() or follows_the_end:
            self._refuse_needless_graph()
            graph.channel.begin()
            if grant := graph.channel.run.tally.get("grant"):  # It comes from a parent whose run this graph shares.
                graph.channel.run.tally["walk"] = {"grant": grant}
        graph.channel.resume()
        run = graph.run = graph.channel.run
        subgraphs.recover_spend(graph)
        run.root.is_under_with_budget = True
        walk = run.tally.get("walk", {})
        if graph.invocation.is_checkpointed:
            self._notes_of_calls = resume.NotesByTask(run, graph.invocation, graph.steps.pending_notes())
            self._landings_to_resume = resume.kept_landings(graph.invocation)
        stops = [] if is_new else [run.current_tally().get("stop"), *self._landings_to_resume.values()]
        for net in graph.base_nets:
            if net in graph.own_nets or "way_out" in walk:
                net.stop = net.stop or next((stop for stop in stops if stop and stop.get("net") == net.depth), None)
            if net in graph.own_nets and "grant" in walk:
                net.granted = Totals(*walk["grant"])
        return is_resumed

    def _refuse_needless_graph(self) -> None:
        """A graph must not call itself without end, nor a loop inside a node go on calling graphs in a stopped run.

        The first few of those still return, since their node may hold the results of others.
        """
        graph, caller = self._graph, self._graph.caller
        if not caller:
            return
        depth = sum(each.graph.steps.graph_key == graph.steps.graph_key for each in graph.callers())
        caller.halt_if_too_deep(depth + 1, graph.calling_tool() or caller.task.name)
        if net := caller.graph.stopped_net():
            nesting, self._is_late = caller.nesting, True
            # The graphs' own time does not count, or a busy machine would cost a batch its results.
            if nesting.late_graphs and len(nesting.graphs) == 1:
                nesting.late_seconds += clock.monotonic() - nesting.returned_at
            nesting.late_graphs += 1
            if nesting.late_graphs > _LATE_GRAPHS or nesting.late_seconds > _LATE_SECONDS or graph.steps.is_entrypoint:
                raise net.refusal(caller.task, caller.account)

    def _note_input(self, step: NextStep) -> None:
        """Remember where a sub-agent's own messages begin, for its partial result."""
        messages = self._graph.history(step.reader)[1]
        step.walk["input"] = (field_of(messages[-1], "id") or str(len(messages) - 1)) if messages else ""

    def _budget_of(self, net: Net, step: NextStep) -> Budget:
        if isinstance(source := net.terms.budget, Budget):
            return for_work(source)
        with runtime_of(step.reader):
            return resolved(source, partial(self._state_for, net, step))

    def _state_for(self, net: Net, step: NextStep) -> Any:
        """What a budget function is called with. Before the input is written, that is the state which it will make."""
        given = step.tasks[0].input
        if self._graph.steps.is_entrypoint:
            return given
        writes = {root_key(): given} if root_key() in step.reader.channels else fields_of(given)
        return net.terms.read_state(step.reader, list(writes.items()) if step.is_input else ())

    def _judge(self, step: NextStep) -> None:
        """Halt each net that has no room for the step, and count what the step does."""
        graph = self._graph
        rounds = self._rounds = Rounds(graph, step)
        self._landing.trails = rounds.trails
        batches, graph.early_results = open_batches(graph, step), {}
        for net in graph.nets:
            require_prices(net.budget, net.account.run)
        with graph.run.lock:
            rounds.judge(step)
            if not step.is_resumed:
                deadline.halt_if_late(graph.nets)
            if batches:
                self._admit(step, list(batches.values()))
            # With no steps left, LangGraph raises after this one even if it is the last.
            if graph.invocation.remaining_steps() <= 0 and not step.is_resumed:
                for net in filter(self._ends_on_steps, graph.nets):
                    net.halt("steps", graph.path_of(step.nodes[0]))
                if batches:
                    self._admit(step, list(batches.values()))
            is_admitted = graph.stopped_net() is None
            rounds.count(step, is_admitted=is_admitted)
        if batches and is_admitted and "unfinished_at" in graph.run.tally:
            replier = step.walk.get("replier")
            tasks = [task for task in step.to_run() if replier is None or replier in rounds.trail_of(task.name)]
            for key, batch in batches.items():
                replies.block_calls_if_cut_off(graph, tasks, key, batch)

    def _admit(self, step: NextStep, batches: list[Batch]) -> None:
        """Count the open calls. If the step will not run, those that an inner router let through are given back."""
        graph = self._graph

        def objection(new_calls: int) -> Stop | None:
            for net in () if step.is_resumed else graph.nets:
                # A sub-agent with a budget of its own has its own run. The others count its tools as they start.
                is_same_run = net.account.run.root is graph.run.root
                calls = new_calls if is_same_run else sum(len(calls_that_fit(step.account, b.open)) for b in batches)
                rule = partial(limits.batch_reason, used=net.used(), tool_calls=calls)
                if reason := held_to(net.budget, graph.account_under(net, step.account), rule):
                    net.halt(reason, graph.path_of(step.nodes[0]))
            return stopped.stop if (stopped := graph.stopped_net()) else None

        admit_batch(step.account, batches, objection)

    def _ends_on_steps(self, net: Net) -> bool:
        """A nested graph with no named node raises `GraphRecursionError` if a function or a handler may expect that."""
        graph, caller = self._graph, self._graph.caller
        if graph.own_nets or not caller:
            return net in graph.own_nets
        if self._landing.has_named_node(net):
            return True
        return (
            graph.is_node and not caller.graph.steps.error_handler_of(caller.task.name) and net is graph.innermost_net()
        )

    def _close(self, net: Net, step: NextStep) -> None:
        graph, self._rounds = self._graph, None
        assert net.stop
        net.mark(step.reader, step.account)
        if graph.steps.is_entrypoint:
            raise BudgetExceeded(step.account.report())
        if not step.to_run():  # All had finished before a resume. One has led to a step that will close.
            graph.steps.let_run_on()
            return
        landing, self.has_closed = self._landing, True
        if landing.net and net is landing.net and not landing.net.is_landing:
            net = landing.net.parent  # The graph had come to its named nodes by itself, and they have not started.
        targets = [] if self._is_late else landing.targets(net, step)
        if net.main in graph.own_nets and graph.closing_update is None:
            graph.closing_update = {}
        has_last_word = bool(targets) or landing.has_last_word
        closing.ClosingStep(
            graph, step, net, targets, has_last_word=has_last_word, may_wrap_up=not landing.has_begun
        ).replace_tasks()
        if targets:
            self._walk = landing.begin(net, targets, step.walk)

    def _guard(self, task: Any) -> Guard:
        """LangGraph also adds tasks in mid-step, for error handlers and for each call of a `@task`."""
        if self._notes_of_calls:
            self._notes_of_calls.resume(task.id, task.name)
        graph, rounds = self._graph, self._rounds
        lineage: tuple[str, ...] = ()
        if paths := paths_of_task_call(task):
            lineage = self._task_lineages[paths.own] = (*self._task_lineages.get(paths.caller, ()), task.name)
        runnable = task.proc
        if task.name in graph.tool_nodes.names:
            runnable = graph.steps.with_node_changed(task, _holding_tool_calls)
        rounds_used = partial(rounds.used_by, task.name) if rounds else int
        return Guard(runnable, graph, rounds_used, lineage, task.id in self._landings_to_resume)

    def step_ended(self, step: Step, tally: Tally) -> None:
        """Store the walk in the tally."""
        graph = self._graph
        graph.wrote_messages = type(dict(next(iter(step.tasks)).writes).get("messages")) is list
        after = self._rounds.end(step, self._walk) if self._rounds else self._walk
        if tally.get("unfinished_at") == tally["steps"]:
            after["replier"] = next(task.name for task in step.tasks if reply_among(task.writes))
        self._landing.step_ended(step, after)
        if "way_out" in after and "stop" not in tally and (named := self._landing.net):
            # A `continue_node` on the way out has granted the budget again.
            after = {key: value for key, value in after.items() if key in ("ran", "input")}  # type: ignore[assignment]
            named.parent.stop, named.main.stop, named.main.granted = None, None, Totals(*tally["grant"])
            self._landing.end()
        for net in graph.own_nets:
            if net.granted:
                after["grant"] = list(net.granted)
        tally["walk"] = after

    def run_ended(self, tally: Tally) -> Tally:
        """The last tally, before its open loops are taken to be completed. It needs no walk any more."""
        tally = without_walk(tally)
        if (stop := tally.get("stop")) and "net" in stop and "loops" in tally:
            ended: LoopRecord = {"outcome": stop["outcome"], "reason": stop["reason"]}
            loops = tally["loops"].items()
            tally["loops"] = {name: loop | ended if loop["outcome"] == "running" else loop for name, loop in loops}
        return tally

    def show_ending(self) -> None:
        graph = self._graph
        if graph.closing_update is None and any(net.stop for net in graph.own_nets):  # The landing was resumed.
            graph.closing_update = {}
        closing.show_stop(graph, graph.run.tally)

    def _exit(self, error: BaseException | None) -> None:
        if caller := self._graph.caller:
            caller.nesting.returned_at = clock.monotonic()
            if caller.graph.stopped_net():
                caller.nesting.landed_at = caller.nesting.returned_at
            caller.nesting.graphs.discard(self._graph)
            if error is None or isinstance(error, ParentCommand):
                subgraphs.hand_over_verdict(self._graph)
        self._graph.channel.observer = None  # The two refer to each other.


def _unguarded(task: Any) -> Any:
    return task.proc


def _holding_tool_calls(tool_node: Any) -> Any:
    return with_calls_made_by(tool_node, HeldToolCall)
