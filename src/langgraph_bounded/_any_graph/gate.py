"""Decides, before each step of one invocation, whether the step may run."""

from __future__ import annotations

from functools import partial
from typing import Any

from langgraph.constants import END, START
from langgraph.errors import ParentCommand

from .._budget import limits
from .._budget.tally import KEY, LoopRecord, Tally, Walk
from .._engine import resume
from .._engine.batches import admit_batch
from .._engine.channel import TallyChannel
from .._engine.enforcer import require_prices
from .._engine.scope import Scope
from .._errors import BudgetExceeded
from .._history.calls import Batch
from .._history.in_state import reply_among
from .._langgraph.graphs import root_key
from .._langgraph.invocation import Invocation, Step
from .._langgraph.steps import add_channel, channel_of, paths_of_task_call
from .._langgraph.tool_nodes import with_calls_made_by
from .._shared.fields import fields_of
from . import closing, replies, subgraphs
from .batches import open_batches
from .graph_run import GraphRun, NextStep, caller_among
from .guard import Admission, Guard, hook_nested_graph
from .net import Net
from .rounds import Rounds
from .tools import HeldToolCall


def before_step(loop: Any, around: list[Scope]) -> None:
    """The hook. A nested graph gets its gate here, and a tally for this invocation if it has none."""
    channel = channel_of(loop, KEY)
    if isinstance(gate := getattr(channel, "observer", None), Gate):
        gate.before_step()
    elif caller := caller_among(around):
        if not isinstance(channel, TallyChannel):
            channel = TallyChannel(dict, KEY)
            stored = add_channel(loop, KEY, channel)
            channel.join_unasked(stored, Invocation(loop), caller.task, caller.account, around[0])
        assert channel.invocation
        gate = channel.observer = Gate(GraphRun(channel, channel.invocation, (), caller))
        gate.before_step()


class Gate:
    """The gate of one invocation. Nothing of a step is stored until it ends, so a resume may ask about it again."""

    def __init__(self, graph: GraphRun) -> None:
        self._graph = graph
        self._is_first_step = True
        self._notes_of_calls: resume.NotesByTask | None = None
        # These are about the current step.
        self._walk: Walk = {}
        self._rounds: Rounds | None = None
        self._task_lineages: dict[object, tuple[str, ...]] = {}
        if caller := graph.caller:
            caller.nested_graphs.add(graph)
        if graph.channel.meter:
            graph.channel.meter.hear_chains(partial(hook_nested_graph, before_step))
        graph.invocation.on_exit(self._exit)

    def before_step(self) -> None:
        """Put a guard around each of the step's tasks, or replace them all by the closing."""
        graph = self._graph
        step = NextStep(graph, is_resumed=self._is_first_step and self._open())
        self._walk, self._rounds, graph.has_closing_step = step.walk, None, False
        graph.nets = [net for net in graph.nets if net in graph.own_nets or net.is_open]
        # Writing the input needs a guard only if a router may call a model, or if there are calls to answer.
        if step.is_input and not (graph.invocation.branches(START) or replies.abandoned_histories(graph, step.reader)):
            graph.steps.wrap_tasks(_unguarded)
            return
        for net in graph.own_nets:
            net.begin_step(step.account, step.walk, partial(self._state_for, net, step), step.reader.runtime)
        graph.deadline.find(graph.nets)
        if "way_out" in step.walk:
            self._keep_to_way_out(step)
        if step.nodes and not step.is_input and not graph.stopped_net():
            self._judge(step)
        if not step.is_input and (stopped := graph.stopped_net()):
            self._close(stopped, step)
            graph.steps.wrap_tasks(_unguarded)
        else:
            graph.tasks_to_end = len(step.to_run())
            graph.steps.wrap_tasks(self._guard)

    def _open(self) -> bool:
        """Begin a run or take up the stored one, and return whether its step had been begun before."""
        graph, self._is_first_step = self._graph, False
        is_resumed = graph.steps.was_begun_before()
        # Work after the end of the stored run was begun by a `Command`, or by the graph without its budget.
        follows_the_end = "ended" in graph.run.tally and not (graph.channel.is_in_schema or graph.caller)
        if graph.steps.has_new_input() or follows_the_end:
            self._refuse_needless_graph()
            graph.channel.begin()
            if grant := graph.channel.run.tally.get("grant"):  # It comes from a parent whose run this graph shares.
                graph.channel.run.tally["walk"] = {"grant": grant}
        graph.channel.resume()
        graph.run = graph.channel.run
        subgraphs.recover_spend(graph)
        graph.run.root.is_under_with_budget = True
        if graph.invocation.is_checkpointed:
            self._notes_of_calls = resume.NotesByTask(graph.run, graph.invocation, graph.steps.pending_notes())
        stop = graph.run.current_tally().get("stop")
        for net in graph.own_nets:
            if stop and stop.get("net") == net.depth:
                net.is_leaving = "way_out" in graph.run.tally.get("walk", {})
                net.stop = None if net.is_leaving else stop
        return is_resumed

    def _refuse_needless_graph(self) -> None:
        """A loop inside a node must not go on calling graphs in a stopped run, nor a graph call itself without end."""
        graph = self._graph
        if not graph.caller:
            return
        depth = sum(caller.graph.steps.graph_key == graph.steps.graph_key for caller in graph.callers())
        for net in graph.caller.graph.nets:
            if limits.is_too_deep(net.budget, depth + 1):
                net.halt("attempts", graph.calling_tool() or graph.caller.task.name)
            if net.stop:
                raise net.refusal(graph.caller.task, graph.caller.account)

    def _state_for(self, net: Net, step: NextStep) -> Any:
        """What a budget function is called with. Before the input is written, that is the state which it will make."""
        given = step.tasks[0].input
        if self._graph.steps.is_entrypoint:
            return given
        writes = {root_key(): given} if root_key() in step.reader.channels else fields_of(given)
        return net.terms.read_state(step.reader, list(writes.items()) if step.is_input else ())

    def _keep_to_way_out(self, step: NextStep) -> None:
        """After a stop, only `on_exhausted` and the nodes that it leads to may run, and each of them once."""
        waiting, have_run = step.walk.get("waiting", {}), step.walk["way_out"]
        step.nodes = [node for node in step.nodes if node in waiting and node not in have_run]
        step.walk["way_out"] = [*have_run, *step.nodes]
        closing.skip(self._graph, [task for task in step.tasks if task.name not in step.nodes])
        self._graph.steps.let_run_on()

    def _judge(self, step: NextStep) -> None:
        """Halt each net that has no room for the step, and count what the step does."""
        graph = self._graph
        rounds = self._rounds = Rounds(graph, step)
        batches, graph.early_results = open_batches(graph, step), {}
        for net in graph.nets:
            require_prices(net.budget, net.account.run)
        with graph.run.lock:
            rounds.judge()
            if not step.is_resumed:
                graph.deadline.halt_if_past()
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

        def objection(new_calls: int) -> str | None:
            for net in () if step.is_resumed else graph.nets:
                # A sub-agent with a budget of its own has its own run. The others count its tools as they start.
                is_same_run = net.account.run.root is graph.run.root
                calls = new_calls if is_same_run else sum(len(batch.open) for batch in batches)
                if reason := limits.batch_reason(net.budget, net.used(), calls):
                    net.halt(reason, graph.path_of(step.nodes[0]))
            return next((net.stop["reason"] for net in graph.nets if net.stop), None)

        admit_batch(step.account, batches, objection)

    def _ends_on_steps(self, net: Net) -> bool:
        """A nested graph is left to raise `GraphRecursionError` if a function or a handler may be expecting that."""
        graph, caller = self._graph, self._graph.caller
        if graph.own_nets or not caller:
            return net in graph.own_nets
        return graph.is_node and not caller.graph.steps.error_handler_of(caller.task.name) and net is graph.nets[-1]

    def _close(self, net: Net, step: NextStep) -> None:
        graph, self._rounds = self._graph, None
        assert net.stop
        net.mark(step.reader, step.account)
        if graph.steps.is_entrypoint:
            raise BudgetExceeded(step.account.report())
        if not step.to_run():  # All had finished before a resume. One has led to a step that will close.
            graph.steps.let_run_on()
            return
        exits = net.terms.on_exhausted if net in graph.own_nets and not net.is_leaving else {}
        way_out = str(exits.get(net.stop["reason"], exits.get("default", END)))
        closing.close(graph, step, net, None if way_out == END else way_out)
        if way_out != END:
            net.stop, net.is_leaving = None, True
            self._walk = {"way_out": [], "waiting": {way_out: {}}}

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
        return Guard(runnable, Admission(graph, partial(rounds.used_by, task.name) if rounds else int, lineage))

    def step_ended(self, step: Step, tally: Tally) -> None:
        """Store the walk in the tally."""
        graph = self._graph
        graph.wrote_messages = type(dict(next(iter(step.tasks)).writes).get("messages")) is list
        after = self._rounds.end(step, self._walk) if self._rounds else self._walk
        if tally.get("unfinished_at") == tally["steps"]:
            after["replier"] = next(task.name for task in step.tasks if reply_among(task.writes))
        if "way_out" in after and "stop" not in tally:  # A `continue_node` on the way out has granted the budget again.
            after = {"grant": tally["grant"]}
            for net in graph.own_nets:
                net.is_leaving = False
        tally["walk"] = after

    def run_ended(self, tally: Tally) -> Tally:
        """The last tally, before its open loops are taken to be completed. It needs no walk any more."""
        tally = tally.copy()
        tally.pop("walk", None)
        if (stop := tally.get("stop")) and "net" in stop and "loops" in tally:
            ended: LoopRecord = {"outcome": stop["outcome"], "reason": stop["reason"]}
            loops = tally["loops"].items()
            tally["loops"] = {name: loop | ended if loop["outcome"] == "running" else loop for name, loop in loops}
        return tally

    def judges_ending(self) -> bool:
        return bool(self._graph.own_nets) and not self._graph.steps.is_entrypoint

    def _exit(self, error: BaseException | None) -> None:
        self._graph.deadline.cancel_timer()
        if caller := self._graph.caller:
            caller.nested_graphs.discard(self._graph)
            if error is None or isinstance(error, ParentCommand):
                subgraphs.hand_over_verdict(self._graph)
        self._graph.channel.observer = None  # The two refer to each other.


def _unguarded(task: Any) -> Any:
    return task.proc


def _holding_tool_calls(tool_node: Any) -> Any:
    return with_calls_made_by(tool_node, HeldToolCall)
