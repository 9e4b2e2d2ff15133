"""The tool calls that a step is about to run: whether a budget has room for them, and their count."""

from __future__ import annotations

from collections.abc import Sequence

from .._budget import limits
from .._budget.tally import CountedBatch, has_router
from .._engine.loops import counted
from .._history.calls import Batch, batches_backwards
from .graph_run import GraphRun, NextStep
from .net import Net


def open_batches(graph: GraphRun, step: NextStep) -> dict[str, Batch]:
    """By history, the last reply's unanswered calls, which this step or one soon after it is to run."""
    found = {}
    for key, messages in graph.histories(step.reader).items():
        batch = next(batches_backwards(messages, across_turns=False), None)
        if batch and batch.open and not _is_final_answer(graph, step, batch):
            found[key] = batch
    if not found:
        return found
    # If the graph's own bounded router has just stopped its loop, the calls will only be answered.
    routed = [loop for loop in graph.run.tally.get("loops", {}).values() if has_router(loop)]
    is_stopped = routed and max(routed, key=lambda loop: loop["step"])["outcome"] in ("limit_reached", "failed")
    return {} if is_stopped else found


def _is_final_answer(graph: GraphRun, step: NextStep, batch: Batch) -> bool:
    """Whether the calls name none of the graph's tools, and lead away from them. Many graphs take their answer so."""
    tool_nodes = graph.tool_nodes
    if not tool_nodes.names or any(call["name"] in tool_nodes.tools for call in batch.open):
        return False
    return not any(map(graph.leads_to_tools, step.nodes))


class NewBatches:
    """The batches that are open for the first time in a step. Ask each net with `judge`, then `count` them."""

    def __init__(self, graph: GraphRun, step: NextStep, batches: Sequence[Batch]) -> None:
        self._graph, self._step, self._open = graph, step, batches
        self._new: dict[str, CountedBatch] = {}
        self._size = self._uncounted = 0
        """Their calls, and those that this graph's run does not have yet from a router or the middleware."""
        for batch in batches:
            is_known = batch.key in self._new or batch.key in step.walk.get("batches", ())
            if not (is_known or (graph.caller and self._is_of_a_caller(batch))):
                new = self._new[batch.key] = counted(batch)
                self._size += new.size
                self._uncounted += graph.run.uncounted_calls(step.account, new)

    def _is_of_a_caller(self, batch: Batch) -> bool:
        """A nested graph may have been given the history of a graph that has counted the batch."""
        theirs = (other for caller in self._graph.callers() for other in caller.graph.open_batches)
        return any(other.key == batch.key and other.calls == batch.calls for other in theirs)

    def judge(self, net: Net) -> None:
        is_same_run = net.account.run.wide is self._graph.run.wide
        calls = self._uncounted if is_same_run else self._size
        if self._size and (reason := limits.batch_reason(net.budget, net.used(), calls)):
            net.halt(reason, self._graph.path_of(self._step.nodes[0]))

    def count(self, *, is_admitted: bool) -> None:
        step = self._step
        if not is_admitted:
            # An inner router or middleware may have let the calls through, but they will not run.
            step.account.add({"tool_calls": self._uncounted - self._size})
            return
        step.walk["batches"] = [batch.key for batch in self._open]
        for batch in self._new.values() if self._uncounted else ():
            step.account.count_batch(batch, self._uncounted)
        # A sub-agent with a budget of its own has its own run. The runs around it keep their count through a resume.
        runs = [step.account.run.wide]
        for caller in self._graph.callers() if self._size and not step.is_resumed else ():
            if caller.account.run.wide not in runs:
                runs.append(caller.account.run.wide)
                caller.account.add({"tool_calls": self._size})
