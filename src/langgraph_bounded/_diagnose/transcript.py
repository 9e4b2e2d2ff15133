"""A run's messages, reduced to what is safe to show: who spoke, which tools were asked for, what was answered."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, is_dataclass
from json import JSONDecodeError
from typing import Any

from langchain_core.messages import (
    AIMessage,
    BaseMessage,
    HumanMessage,
    ToolMessage,
    convert_to_messages,
    messages_from_dict,
)
from pydantic import BaseModel

from .._history.calls import is_warning
from .._shared.fields import fields_of
from .._shared.log import printable

_LONGEST_NAME = 80
_KINDS = ("human", "ai", "tool")


def safe_name(name: object) -> str:
    """`name`, shortened and escaped. Names and ids come from a model, and may hold anything."""
    text = str(name)
    return printable(text if len(text) <= _LONGEST_NAME else f"{text[:_LONGEST_NAME]}...")


def _plain(given: Any) -> Any:
    """`given` as plain data. A history may hold a provider's own reply objects and blocks."""
    data = given.model_dump(exclude_none=True) if isinstance(given, BaseModel) else given
    if not (isinstance(data, Mapping) and "role" in data):
        return data
    content = data.get("content") or ""
    return {
        **data,
        "content": [fields_or_none(block) or block for block in content] if isinstance(content, list) else content,
    }


def _message(given: Any, position: int) -> BaseMessage:
    try:
        data = _plain(given)
        if isinstance(data, Mapping) and data.keys() == {"type", "data"}:
            return messages_from_dict([dict(data)])[0]
        try:
            return convert_to_messages([data])[0]
        except JSONDecodeError:  # OpenAI's form, with arguments that are not JSON. This keeps the call as invalid.
            return AIMessage("", additional_kwargs={"tool_calls": data["tool_calls"]})
    except (ValueError, TypeError, KeyError, AttributeError, NotImplementedError):
        pass  # Its text quotes the message, so it must not be the context of the error below.
    raise TypeError(
        f"Item {position} of the history, a {type(given).__name__}, is not a message that LangChain can read. "
        "Pass a list of messages, a state, or a graph and its config."
    )


def fields_or_none(state: object) -> Mapping[str, Any] | None:
    """The fields of `state`, or `None` if it is not the kind of value that has any."""
    return fields_of(state) if isinstance(state, Mapping | BaseModel) or is_dataclass(state) else None


def _is_history(value: object) -> bool:
    last = value[-1] if isinstance(value, list | tuple) and value else None
    return isinstance(last, BaseMessage) or (
        isinstance(last, Mapping) and "content" in last and ("role" in last or last.get("type") in _KINDS)
    )


def history_of(state: object) -> list[BaseMessage]:
    """The history of a list or a state: `messages`, or else the first key that holds messages."""
    history: Any = state
    if (keys := fields_or_none(state)) is not None:
        history = keys.get("messages") or next(filter(_is_history, keys.values()), ())
    if not isinstance(history, list | tuple):
        history = [history]
    messages = [m if isinstance(m, BaseMessage) else _message(m, at) for at, m in enumerate(history, 1)]
    return [part for message in messages for part in _with_blocks_read(message)]


def _blocks(message: BaseMessage, kind: str) -> list[dict[str, Any]]:
    blocks = message.content if isinstance(message.content, list) else ()
    return [block for block in blocks if isinstance(block, dict) and block.get("type") == kind]


def _with_blocks_read(message: BaseMessage) -> list[BaseMessage]:
    """`message` in LangChain's form. In Anthropic's, calls are blocks of a reply, and results of a user's message."""
    if isinstance(message, HumanMessage) and (results := _blocks(message, "tool_result")):
        return [
            ToolMessage(
                str(block.get("content")),
                tool_call_id=str(block.get("tool_use_id")),
                status="error" if block.get("is_error") else "success",
            )
            for block in results
        ]
    if isinstance(message, AIMessage) and not (message.tool_calls or message.invalid_tool_calls):
        calls = [
            {"name": b.get("name"), "id": b.get("id"), "args": b.get("input")} for b in _blocks(message, "tool_use")
        ]
        return [message.model_copy(update={"tool_calls": calls})]
    return [message]


@dataclass
class RequestedCall:
    """A tool call that the model asked for, and the results that answer it."""

    name: str
    id: str | None
    is_parsed: bool
    arguments: object = field(repr=False)
    """They are compared, and never shown."""
    answers: list[ToolMessage] = field(default_factory=list, repr=False)

    @property
    def fate(self) -> str:
        times = len(self.answers)
        fate = "not answered" if not times else "answered" if times == 1 else f"answered {times} times"
        return fate if self.is_parsed else f"could not be parsed, {fate}"

    def __str__(self) -> str:
        return f"{safe_name(self.name)} (id {safe_name(self.id)})"


@dataclass
class Item:
    """One message of the transcript."""

    message: BaseMessage = field(repr=False)
    calls: list[RequestedCall]
    """What a reply asks for."""
    answered: RequestedCall | None
    """What a result answers."""

    @property
    def is_reply(self) -> bool:
        return isinstance(self.message, AIMessage) and "bounded" not in self.message.response_metadata

    @property
    def is_input(self) -> bool:
        return isinstance(self.message, HumanMessage) and not is_warning(self.message)

    @property
    def unanswered(self) -> list[RequestedCall]:
        return [call for call in self.calls if not call.answers]

    def __str__(self) -> str:
        message = self.message
        if self.calls:
            return "model asks for " + "; ".join(f"{call}: {call.fate}" for call in self.calls)
        if isinstance(message, ToolMessage):
            result = "error result" if message.status == "error" else "result"
            stray = f"id {safe_name(message.tool_call_id)}, which matches no call"
            return f"{result} for {self.answered or stray}"
        if isinstance(message, AIMessage):
            return "model replies, with no tool call" if self.is_reply else "last message of a stopped run"
        return "budget warning" if is_warning(message) else f"{safe_name(message.type)} message"


def transcript(messages: Sequence[BaseMessage]) -> list[Item]:
    """Pair results with their calls. A result answers the latest call with its id, since some providers reuse ids."""
    latest: dict[str | None, RequestedCall] = {}
    items = []
    for message in messages:
        item = Item(message, [], None)
        if isinstance(message, AIMessage):
            item.calls += [RequestedCall(c["name"], c["id"], True, c["args"]) for c in message.tool_calls]
            item.calls += [
                RequestedCall(c["name"] or "?", c["id"], False, c["args"]) for c in message.invalid_tool_calls
            ]
            latest.update((call.id, call) for call in item.calls)
        elif isinstance(message, ToolMessage) and (call := latest.get(message.tool_call_id)):
            call.answers.append(message)
            item.answered = call
        items.append(item)
    return items


def last_turn(items: Sequence[Item]) -> Sequence[Item]:
    """What follows the last input that the model replied to."""
    last_reply = max((at for at, item in enumerate(items) if item.is_reply), default=0)
    inputs = [at for at, item in enumerate(items[:last_reply]) if item.is_input]
    return items[max(inputs, default=0) :]
