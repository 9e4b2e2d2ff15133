"""Mends a history that a stop, a crash or an unfinished reply left in a state that providers reject."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from langchain_core.messages import AIMessage, ToolMessage

from .._shared.fields import field_of
from .blocks import blocks_of
from .calls import INVALID, NOT_RUN, UNKNOWN, Call, batches_backwards, error_answer, is_unparsed, kind_of
from .loose_ends import ids_answered_by, without_loose_ends, without_lost_callers, without_signed_thinking
from .unfinished import answer_to_unfinished, why_unfinished


def repaired(messages: Sequence[Any], text_for_last: str = UNKNOWN, *, ends_turn: bool = False) -> list[Any] | None:
    """The history as a provider accepts it, or `None` if it is so already.

    Each tool call is answered right after its reply. Once a reply's turn is over, what it left half done is taken out.

    Args:
        text_for_last: The answer to the open calls of the last reply. Earlier ones get "result unknown".
        ends_turn: Whether the last turn is over too, although no user's message follows it yet.
    """
    mended = list(messages)
    end = first_change = len(messages)
    is_over = ends_turn
    answered_ids: set[Any] = set()
    for batch in batches_backwards(messages, across_turns=True):
        old = messages[batch.position : end]
        is_over = is_over or any(kind_of(message) == "human" for message in old)
        answered_ids.update(id_ for message in old for id_ in ids_answered_by(message))
        is_last = end == len(messages)
        # A host that has replied since has accepted the shared ids.
        new = _with_distinct_ids(old) if is_last or ends_turn else list(old)
        new = _with_answers(new, text_for_last if is_last else UNKNOWN)
        if is_over:
            new[0] = without_loose_ends(new[0], answered_ids)
        if len(new) != len(old) or any(a is not b for a, b in zip(new, old, strict=True)):
            mended[batch.position : end] = new
            first_change = batch.position
        end = batch.position
    if first_change == len(messages):
        return None
    # Signed thinking is valid only after the very messages that led to it.
    return without_lost_callers([*mended[: first_change + 1], *without_signed_thinking(mended[first_change + 1 :])])


def _with_answers(messages: list[Any], text: str) -> list[Any]:
    """For a reply and what follows it: the reply, an answer to each of its calls, and then the other messages."""
    reply, *following = messages
    if not (reply.tool_calls or reply.invalid_tool_calls):
        return messages
    open_calls = next(batches_backwards(messages, across_turns=True)).open
    results = [message for message in following if kind_of(message) == "tool"]
    others = [message for message in following if kind_of(message) != "tool"]
    return [reply, *results, *(_answer(call, reply, text) for call in open_calls), *others]


def _with_distinct_ids(messages: Sequence[Any]) -> list[Any]:
    """For a reply and what follows it: if calls ran under one id, each with its result gets an id of its own."""
    reply, *following = messages
    answered = [message.tool_call_id for message in following if isinstance(message, ToolMessage)]
    called = [call["id"] for call in reply.tool_calls]
    if len(set(answered)) == len(answered) or len(set(called)) == len(called):
        return list(messages)
    result_ids = _numbered(answered)
    results = [
        m.model_copy(update={"tool_call_id": next(result_ids)}) if isinstance(m, ToolMessage) else m for m in following
    ]
    calls = [call | {"id": id_} for call, id_ in zip(reply.tool_calls, _numbered(called), strict=True)]
    changes = {"tool_calls": calls}
    if blocks_of(reply):
        block_ids = _numbered(block["id"] for block in reply.content if _is_call(block))
        changes["content"] = [block | {"id": next(block_ids)} if _is_call(block) else block for block in reply.content]
    return [reply.model_copy(update=changes), *results]


def _is_call(block: Any) -> bool:
    return field_of(block, "type") in ("tool_call", "tool_use")


def _numbered(ids: Iterable[str]) -> Iterator[str]:
    """The ids, with a number after each repeat."""
    seen: Counter[str] = Counter()
    for id_ in ids:
        seen[id_] += 1
        yield id_ if seen[id_] == 1 else f"{id_}_{seen[id_]}"


def _answer(call: Call, reply: AIMessage, text: str) -> ToolMessage:
    why = why_unfinished(reply)
    if why and why.blocks_calls and (text == NOT_RUN or is_unparsed(call)):
        return answer_to_unfinished(call, why, reply)
    return error_answer(call, INVALID if is_unparsed(call) else text, reply)
