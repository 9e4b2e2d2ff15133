"""Reads the content blocks of a message, in a provider's own form or in LangChain's standard one."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from langchain_core.messages import AIMessage

from .._shared.fields import field_of

Block = dict[str, Any]


def _unwrapped(block: Any) -> Block:
    """The provider's block, which LangChain wraps where it has no standard form for it."""
    if not isinstance(block, dict):
        return {"type": "text", "text": block}
    inner = block.get("value") if block.get("type") == "non_standard" else None
    return inner if isinstance(inner, dict) else block


def blocks_of(message: Any) -> list[Block]:
    """One block for each item of the message's content, and none if that is plain text."""
    content = getattr(message, "content", None)
    return [_unwrapped(block) for block in content] if isinstance(content, list) else []


def is_thinking(block: Block) -> bool:
    """Whether the block holds the model's reasoning."""
    return block.get("type") in ("reasoning", "thinking", "redacted_thinking", "reasoning_content")


def is_signed_thinking(block: Block) -> bool:
    """Whether the block is signed or sealed reasoning. Claude's is valid only after the prompt that led to it."""
    holders = (block, block.get("extras"), block.get("reasoning_content")) if is_thinking(block) else ()
    return any(field_of(holder, key) for holder in holders for key in ("signature", "data", "redacted_content"))


def without_blocks(reply: AIMessage, positions: Collection[int]) -> AIMessage:
    """A copy of `reply` without the blocks at `positions`, or `reply` itself if there are none."""
    if not positions:
        return reply
    return reply.model_copy(update={"content": [item for i, item in enumerate(reply.content) if i not in positions]})


def with_text(reply: AIMessage, text: str) -> AIMessage:
    """A reply with the same id, name, usage and metadata, that holds nothing but `text`."""
    # Clients read the content of a message that is marked "v1" as a list of blocks.
    metadata = {key: value for key, value in reply.response_metadata.items() if key != "output_version"}
    return AIMessage(
        text, id=reply.id, name=reply.name, usage_metadata=reply.usage_metadata, response_metadata=metadata
    )
