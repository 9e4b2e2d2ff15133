"""Finds the tool calls that a step is about to run."""

from __future__ import annotations

from .._budget.tally import has_router
from .._engine.tool_limits import require_batch_held
from .._history.calls import Batch, latest_batch
from .graph_run import GraphRun, NextStep


def open_batches(graph: GraphRun, step: NextStep) -> dict[str, Batch]:
    """By history, the last reply's unanswered calls, which this step or one soon after it is to run."""
    found = {}
    # The gate admits a batch outside any scope, so the rule has to be told whose `tools` hold it.
    if holders := [(net.budget, net.account.run) for net in graph.nets if net.budget.tools]:
        graph.run.of_step["holders"] = holders
    for key, messages in graph.histories(step.reader).items():
        if holders:
            require_batch_held(holders, graph.run, messages)
        batch = latest_batch(messages)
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
