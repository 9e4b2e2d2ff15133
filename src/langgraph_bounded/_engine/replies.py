"""The one rule for a missing answer, and what else a run's last reply can say of how it ended."""

from __future__ import annotations

import re
from typing import Any

from langchain_core.messages import AIMessage

from .._budget.tally import KEY, Stop, Tally
from .._history.calls import Batch, latest_batch
from .._history.in_state import history_of, reply_among
from .._history.unfinished import ended_early, is_cut_off_text, why_unfinished
from .._langgraph.agents import MODEL_NODE
from .._langgraph.graphs import asks_for_structured_response
from .._langgraph.invocation import Invocation, Step
from .._langgraph.nodes import function_of, inner_nodes, is_from_create_agent
from .._langgraph.task import Task
from .._langgraph.tool_nodes import tool_nodes_of
from .._shared.fields import fields_of
from .roles import AGENT_KEY
from .run import Run
from .stopping import failure_stop, keep_from_caches, limit_stop

NO_STRUCTURED_RESPONSE = "no structured response"

# The key of `response_metadata` that marks a reply which stands in for a model's error.
_GAVE_UP = "bounded_gave_up"
_GIVING_UP = failure_stop("error", "the model's call failed")

# How the replies begin with which LangChain's own middleware ends an agent.
_MADE_UP = {
    re.compile(r"Model call limits exceeded: "): limit_stop("attempts", "ModelCallLimitMiddleware"),
    re.compile(r"(Tool|'.+' tool) call limit reached: "): limit_stop("tool_calls", "ToolCallLimitMiddleware"),
    re.compile(r"Model call failed after \d+ attempt"): _GIVING_UP,
}


def missing_answer(reply: AIMessage, *, owes_structure: bool = False) -> str | None:
    """Why a run that ended on this reply would have no answer. It is the report's `detail`."""
    if (why := why_unfinished(reply)) and (why.blocks_calls or not reply.tool_calls):
        return why.cause
    if owes_structure and not reply.tool_calls:
        return "length" if is_cut_off_text(reply) else NO_STRUCTURED_RESPONSE
    return None


def missing_at_the_end(run: Run, state: Task, *, judges_reply: bool) -> str | None:
    """Why a run that ends in this state, and that nothing has stopped, has no answer.

    Args:
        judges_reply: Whether to look at its last reply. A router or the middleware has done so in its own round.
    """
    tally, is_agent = run.tally, AGENT_KEY in state.channels
    if "stop" in tally or not (judges_reply or is_agent):
        return None
    batch = latest_batch(history_of(state)[1])
    if batch and (failed := _failed_direct_tool(run.invocation, batch)):
        return f"error in {failed}"
    if batch and _made_up_ending(batch.reply):
        return None
    if is_agent:
        return tally.get("owed")
    has_response = state.read(["structured_response"]).get("structured_response") is not None
    owes_structure = not has_response and asks_for_structured_response(run.invocation)
    # A reply that came with the input, or in an earlier turn, is not this run's.
    is_own = batch and ("unfinished_at" in tally or reply_among(state.writes))
    cause = missing_answer(batch.reply, owes_structure=owes_structure) if batch and is_own else None
    return cause or (NO_STRUCTURED_RESPONSE if owes_structure else None)


def label_at_the_end(run: Run, state: Task) -> Stop | None:
    """How the run ended, if its last reply was cut off or was made up by other middleware. That stops nothing."""
    tally = run.tally
    if "unfinished_at" not in tally and "cut_length" not in tally:
        return None
    batch = latest_batch(history_of(state)[1])
    reply = batch.reply if batch else AIMessage("")
    # A node may keep only a reply's text. One that is shorter than the history's answer is a by-product, like a title.
    is_cut = tally.get("cut_length", -1) >= len(reply.text.strip())
    label = limit_stop("length") if is_cut or is_cut_off_text(reply) else _made_up_ending(reply)
    if label:
        keep_from_caches(run.parent, label["reason"])
    return label


def note_replies(run: Run, step: Step) -> Tally:
    """What the tally must keep of the step's replies, for the run's end to look at. Hold the run's lock."""
    found: Tally = {}
    cut_length, writer = run.tally.get("cut_length", 0), None
    for task in step.tasks:
        account, reply = run.accounts.get(task.id), reply_among(task.writes)
        cut_text = account.cut_text if account else None
        if cut_text and any(cut_text in text for text in _texts_of(task)):
            cut_length, writer = len(cut_text), task
        elif not writer and (reply or cut_text is not None):
            cut_length = 0
        if reply and account and account.last_call_failed and _stands_in_for_error(run.invocation, task.name, reply):
            reply.response_metadata[_GAVE_UP] = True
        if reply and (ended_early(reply) or _made_up_ending(reply)):
            found["unfinished_at"] = run.step_count + 1
    # A longer text from another task is the answer, whether a model, a cache or an SDK gave it.
    if cut_length and all(len(text) <= cut_length for t in step.tasks if t is not writer for text in _texts_of(t)):
        found["cut_length"] = cut_length
    return found


def _texts_of(task: Any) -> list[str]:
    """The texts that a task has written to the user's state."""
    return [text for key, value in task.writes if key != KEY and key[:2] != "__" for text in _texts_in(value)]


def _texts_in(value: Any, depth: int = 4) -> list[str]:
    """The texts in a value, in its fields, and at the end of its lists."""
    if isinstance(value, str) or not depth:
        return [value] if isinstance(value, str) else []
    parts = value[-1:] if isinstance(value, list | tuple) else fields_of(value).values()
    return [text for part in parts for text in _texts_in(part, depth - 1)]


def _stands_in_for_error(invocation: Invocation, node: str, reply: AIMessage) -> bool:
    """Whether an agent's middleware wrote this reply in its own words, after the model's call had failed."""
    nodes = inner_nodes(invocation.node(node)) or [invocation.node(node) if node == MODEL_NODE else None]
    return _is_from_no_model(reply) and any(is_from_create_agent(function_of(each)) for each in nodes)


def _is_from_no_model(reply: AIMessage) -> bool:
    return not (reply.usage_metadata or reply.response_metadata or reply.tool_calls)


def _made_up_ending(reply: AIMessage) -> Stop | None:
    if _GAVE_UP in reply.response_metadata:
        return _GIVING_UP
    if not (_is_from_no_model(reply) and isinstance(reply.content, str)):
        return None
    return next((stop for words, stop in _MADE_UP.items() if words.match(reply.content)), None)


def _failed_direct_tool(invocation: Invocation, batch: Batch) -> str | None:
    """The name of a `return_direct` tool whose error would pass for the answer."""
    for result in batch.results.values():
        tool = invocation.remembered(tool_nodes_of).tools.get(result.name or "") if result.status == "error" else None
        if tool and tool.return_direct:
            return result.name
    return None
