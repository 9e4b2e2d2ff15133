"""Takes out of a reply what providers reject once its turn is over, or once the prompt before it has changed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from langchain_core.messages import AIMessage

from .._shared.fields import field_of
from .blocks import Block, blocks_of, is_signed_thinking, is_thinking, with_text, without_blocks
from .calls import batches_backwards, kind_of
from .unfinished import ended_early

# What stands for a reply of which nothing can be sent back.
NO_CONTENT = "(This reply was not completed.)"

# Calls that are no `tool_calls`, and that a provider rejects without a result, with the field that holds their id.
# The first three are Anthropic's, which runs them itself, and the others are OpenAI's.
_ID_FIELD_BY_BUILT_IN_CALL = {
    "server_tool_use": "id",
    "mcp_tool_use": "id",
    "server_tool_call": "id",
    "computer_call": "call_id",
    "apply_patch_call": "call_id",
}
# Where LiteLLM and OpenRouter keep signed thinking, in `additional_kwargs`.
_THINKING_KEYS = ("thinking_blocks", "reasoning_details")


def awaits_built_in_result(messages: Sequence[Any]) -> bool:
    """Whether this turn has a built-in call without a result. A user's message would end the turn, and be rejected."""
    answered_ids: set[Any] = set()
    for batch in batches_backwards(messages, across_turns=False):
        answered_ids.update(batch.results, ids_answered_by(batch.reply))
        if any(_is_open_built_in_call(block, batch.reply, answered_ids) for block in blocks_of(batch.reply)):
            return True
    return False


def ids_answered_by(message: Any) -> list[Any]:
    """The ids of the calls, built-in ones included, whose results are in `message`."""
    results = [block for block in blocks_of(message) if str(block.get("type")).endswith(("_result", "_output"))]
    ids = [block.get("tool_use_id") or block.get("tool_call_id") or block.get("call_id") for block in results]
    return [*ids, field_of(message, "tool_call_id")] if kind_of(message) == "tool" else ids


def without_loose_ends(reply: AIMessage, answered_ids: set[Any]) -> AIMessage:
    """`reply` without what can no longer be finished: calls that nothing can answer, and reasoning that led nowhere."""
    unwanted: list[int] = []
    for position, block in enumerate(blocks_of(reply)):
        # Thinking that follows a call was signed with that call before it.
        if _is_open_built_in_call(block, reply, answered_ids) or (unwanted and is_signed_thinking(block)):
            unwanted.append(position)
    closed = without_blocks(reply, unwanted)
    if any(call["id"] is None for call in reply.invalid_tool_calls):
        answerable = [call for call in reply.invalid_tool_calls if call["id"] is not None]
        closed = closed.model_copy(update={"invalid_tool_calls": answerable})
    if closed.tool_calls or closed.invalid_tool_calls:
        return closed
    blocks = blocks_of(closed)
    loose = [i for i, block in enumerate(blocks) if is_thinking(block) and not any(map(_says_something, blocks[i:]))]
    mended = _never_empty(without_blocks(closed, loose))
    # A provider accepts a reply that it called finished, however odd that looks.
    return reply if closed is reply and mended is not reply and not ended_early(reply) else mended


def _is_open_built_in_call(block: Block, reply: AIMessage, answered_ids: set[Any]) -> bool:
    kind = str(block.get("type")).removesuffix("_chunk")
    # In LangChain's standard form, other providers' calls may go without a result, and come to no harm.
    if kind == "server_tool_call" and reply.response_metadata.get("model_provider") != "anthropic":
        return False
    return kind in _ID_FIELD_BY_BUILT_IN_CALL and block.get(_ID_FIELD_BY_BUILT_IN_CALL[kind]) not in answered_ids


def without_lost_callers(messages: list[Any]) -> list[Any]:
    """A call that Claude's code made names that run of code as its `caller`, which must then be in the history."""
    ids = {None, *(block.get("id") for message in messages for block in blocks_of(message))}

    def mended(item: Any) -> Any:
        if field_of(field_of(item, "caller"), "tool_id") not in ids:
            return {key: value for key, value in item.items() if key != "caller"}
        extras = field_of(item, "extras")
        return item | {"extras": new} if extras and (new := mended(extras)) is not extras else item

    def mended_message(message: Any) -> Any:
        if kind_of(message) != "ai" or not blocks_of(message):
            return message
        content = [mended(item) for item in message.content]
        return message if content == message.content else message.model_copy(update={"content": content})

    return [mended_message(message) for message in messages]


def _says_something(block: Block) -> bool:
    if block.get("type") == "text":
        return bool(str(block.get("text") or "").strip())
    # Most clients leave out a refusal, and an invalid call that is not among the reply's calls.
    return not is_thinking(block) and block.get("type") not in ("refusal", "invalid_tool_call")


def _never_empty(reply: AIMessage) -> AIMessage:
    """`reply`, or a few words in its place if it has nothing that a client would send."""
    has_calls = reply.tool_calls or reply.invalid_tool_calls
    if has_calls or reply.text.strip() or any(map(_says_something, blocks_of(reply))):
        return reply
    refusals = [reply.additional_kwargs.get("refusal"), *(block.get("refusal") for block in blocks_of(reply))]
    return with_text(reply, next(filter(None, refusals), NO_CONTENT))


def without_signed_thinking(messages: Sequence[Any]) -> list[Any]:
    """The messages, for a request with other tools, instructions or earlier messages than their replies had."""
    return [_without_signed_thinking(message) if isinstance(message, AIMessage) else message for message in messages]


def _without_signed_thinking(reply: AIMessage) -> AIMessage:
    if any(key in reply.additional_kwargs for key in _THINKING_KEYS):
        kept = {key: value for key, value in reply.additional_kwargs.items() if key not in _THINKING_KEYS}
        reply = reply.model_copy(update={"additional_kwargs": kept})
    signed = [position for position, block in enumerate(blocks_of(reply)) if is_signed_thinking(block)]
    return _never_empty(without_blocks(reply, signed)) if signed else reply
