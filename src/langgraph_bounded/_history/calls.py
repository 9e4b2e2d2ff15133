"""Tool calls in a message history: which are open, and the error that answers one."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from langchain_core.messages import AIMessage, ToolMessage

from .._shared.fields import field_of
from .blocks import blocks_of

NOT_RUN = "Not run: the run was stopped before this tool call."
UNKNOWN = (
    "Result unknown: the run ended before this tool call's result was recorded. "
    "It may or may not have taken effect. Check before repeating it."
)
CUT_SHORT = "Result unknown: the budget ran out during this tool call. Part of it may have taken effect."
INVALID = "Not run: the arguments of this tool call could not be parsed."

# The key of `response_metadata` that marks a user message as the library's warning, and so as no new turn.
WARNING_KEY = "bounded_warning"

Call = Mapping[str, Any]


class Batch:
    """The tool calls of one reply, with the results that follow it.

    Attributes:
        position: The reply's place in the history.
        calls: All of its calls. Providers want an answer to those that did not parse, too.
        open: The calls without an answer, one for each id.
        key: A short name for the batch, to be stored. It stays the same when the reply is edited.
    """

    __slots__ = ("calls", "key", "open", "position", "reply", "results")

    def __init__(self, reply: AIMessage, position: int = 0, results: dict[str, ToolMessage] | None = None) -> None:
        results = results or {}
        self.reply, self.position, self.results = reply, position, results
        self.calls: list[Call] = [*reply.tool_calls, *reply.invalid_tool_calls]
        # Some hosts give several calls one id, even an empty one. An id takes one answer.
        unanswered: dict[str, Call] = {}
        for call in self.calls:
            if call["id"] is not None and call["id"] not in results:
                unanswered.setdefault(call["id"], call)
        self.open = list(unanswered.values())
        self.key = key_of(reply.id or f"#{position}")


def key_of(reply_id: str) -> str:
    return reply_id[-16:]


def kind_of(message: Any) -> str:
    """`"ai"`, `"tool"`, `"human"` or another of LangChain's types, also for what a plain list may hold instead."""
    bases = type(message).__mro__  # `isinstance` is slow on a Pydantic class.
    if AIMessage in bases:
        return "ai"
    if ToolMessage in bases or (dict in bases and "tool_call_id" in message):
        return "tool"
    return getattr(message, "type", "human")


def latest_batch(messages: Sequence[Any], *, across_turns: bool = False, before: Batch | None = None) -> Batch | None:
    """The batch of the latest reply, with or without tool calls.

    Args:
        across_turns: Whether to go on past a user's message.
        before: A batch to start before.
    """
    results: dict[str, ToolMessage] = {}
    for position in range((before.position if before else len(messages)) - 1, -1, -1):
        message = messages[position]
        kind = kind_of(message)
        if kind == "tool":
            if isinstance(message, dict):
                message = ToolMessage(message.get("content") or "", tool_call_id=message["tool_call_id"])
            results[message.tool_call_id] = message
        elif kind == "ai":
            return Batch(message, position, results)
        elif kind == "human" and not across_turns and not is_warning(message):
            break
    return None


def batches_backwards(messages: Sequence[Any], *, across_turns: bool) -> Iterator[Batch]:
    """A batch for each reply, from the latest to the first."""
    batch = None
    while batch := latest_batch(messages, across_turns=across_turns, before=batch):
        yield batch


def is_warning(message: Any) -> bool:
    """Whether `message` is the library's warning to a model, and not the user's."""
    return WARNING_KEY in getattr(message, "response_metadata", ())


def is_unparsed(call: Call) -> bool:
    """Whether `call` is one of a reply's `invalid_tool_calls`."""
    return call.get("type") == "invalid_tool_call" or "error" in call


def error_answer(call: Call, text: str, reply: AIMessage | None = None) -> ToolMessage:
    """The error `text` as the answer to `call`. Its `reply` tells whether it is a call of an OpenAI custom tool."""
    answer = ToolMessage(text, tool_call_id=call["id"], name=call["name"], status="error")
    custom_calls = [block.get("call_id") for block in blocks_of(reply) if block.get("type") == "custom_tool_call"]
    return as_custom_output(answer) if call["id"] in custom_calls else answer


def as_custom_output(answer: ToolMessage) -> ToolMessage:
    """`answer` in the form that a call of a custom tool takes. OpenAI rejects a function's answer to it."""
    if not isinstance(answer.content, str):
        return answer
    # OpenAI's client sends only the second block. The first is what `message.text` reads.
    content = [{"type": "text", "text": answer.content}, {"type": "custom_tool_call_output", "output": answer.content}]
    return answer.model_copy(update={"content": content})


def last_batch(state: Any, key: str) -> Batch | None:
    """The batch of the last reply in the state's history, if it has any."""
    return latest_batch(field_of(state, key) or (), across_turns=True)
