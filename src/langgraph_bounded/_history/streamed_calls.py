"""Notices a tool call whose JSON broke off in a stream, and marks the reply.

LangChain completes such JSON and then drops the chunks, so the stored reply alone would look whole.
"""

from __future__ import annotations

from typing import Any

from langchain_core.messages import AIMessage
from langchain_core.utils.json import parse_partial_json

from .unfinished import FINISH_KEYS, INCOMPLETE_JSON, is_incomplete_json


class StreamedCalls:
    """The arguments of one reply's tool calls, as they arrive, and whether the provider has said why it stopped."""

    def __init__(self) -> None:
        self._arguments: list[list[str]] = []
        self._latest_by_index: dict[Any, tuple[str | None, list[str]]] = {}
        self.has_finished = False

    def add(self, chunk: Any) -> None:
        """Take in a `ChatGenerationChunk`. The last one is marked, so that any sum of the chunks has the mark."""
        message = chunk.message
        for part in getattr(message, "tool_call_chunks", ()):
            self._pieces_of(part).append(part.get("args") or "")
        said = {**(chunk.generation_info or {}), **message.response_metadata}
        self.has_finished = self.has_finished or any(map(said.get, FINISH_KEYS))
        if getattr(message, "chunk_position", None) == "last" and self._broke_off():
            message.response_metadata[INCOMPLETE_JSON] = True

    def mark(self, reply: AIMessage) -> None:
        """Mark the whole reply of a stream, if a call broke off."""
        # LangChain's event protocol does not complete JSON, but keeps such a call among the invalid ones.
        if self._broke_off() or any(_is_start_of_object(call["args"] or "") for call in reply.invalid_tool_calls):
            reply.response_metadata[INCOMPLETE_JSON] = True

    def _pieces_of(self, part: Any) -> list[str]:
        """The pieces so far of the call that `part` belongs to. As in LangChain, a new index or id is a new call."""
        index, new_id = part.get("index"), part.get("id")
        known_id, pieces = self._latest_by_index.get(index, (None, None))
        if pieces is None or index is None or (new_id and known_id and new_id != known_id):
            pieces = []
            self._arguments.append(pieces)
        self._latest_by_index[index] = new_id or known_id, pieces
        return pieces

    def _broke_off(self) -> bool:
        texts = ["".join(pieces) for pieces in self._arguments]
        # A call without arguments is streamed as no text, but then the provider goes on to say why it stopped.
        ended_at_the_name = bool(texts) and not texts[-1].strip() and not self.has_finished
        return ended_at_the_name or any(map(_is_start_of_object, texts))


def _is_start_of_object(text: str) -> bool:
    """Whether `text` is incomplete JSON that LangChain would complete. Other bad text makes an invalid call."""
    try:
        return is_incomplete_json(text) and isinstance(parse_partial_json(text), dict)
    except (ValueError, RecursionError):
        return False
