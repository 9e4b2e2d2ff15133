"""A chat model that follows a script."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any
from uuid import uuid4

from langchain_core.language_models import BaseChatModel, LanguageModelInput
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.runnables import Runnable

Reply = str | AIMessage | BaseException | type[BaseException]

_counting = threading.Lock()


def tool_call(name: str, /, **args: Any) -> AIMessage:
    """A scripted reply that calls one tool. The call gets a new id each time it is served.

    Example:
        ```python
        stuck = ScriptedModel([tool_call("weather", city="Oslo")])
        ```
    """
    return AIMessage("", tool_calls=[{"name": name, "args": args, "id": None}])


class ScriptedModel(BaseChatModel):
    """A chat model that serves a script, with token usage, and counts what it served.

    Args:
        script: The replies in order, the last one for ever, or a function from the messages to a reply.
            A reply is text, an `AIMessage`, or an exception, or its class, to raise.
        **fields: `input_tokens`, `output_tokens`, `model_name`, and the fields of any chat model.

    Example:
        ```python
        model = ScriptedModel([tool_call("weather", city="Oslo"), TimeoutError(), "It is raining."])
        ```
    """

    script: Any
    input_tokens: int | None = 80
    """Reported for each reply that has no usage of its own. With `None`, such a reply reports no usage."""
    output_tokens: int = 20
    """Reported beside `input_tokens`."""
    model_name: str = "scripted"
    """The name that `set_price` knows this model by."""
    calls: int = 0
    """How often the model was called, failures included."""
    tokens_served: int = 0
    """The sum of the usage that it reported."""

    def __init__(self, script: Sequence[Reply] | Callable[[list[BaseMessage]], Reply], **fields: Any) -> None:
        if isinstance(script, str) or not script:
            raise ValueError("script must be a function or a list of at least one reply")
        super().__init__(**{"script": script, **fields})

    @property
    def _llm_type(self) -> str:
        return "scripted"

    def bind_tools(self, tools: Sequence[Any], **kwargs: Any) -> Runnable[LanguageModelInput, AIMessage]:
        """Accept any tools: the script decides what is called."""
        return self

    def _generate(self, messages: list[BaseMessage], *args: Any, **kwargs: Any) -> ChatResult:
        with _counting:
            turn = self.calls
            self.calls += 1
        script = self.script
        reply = script(messages) if callable(script) else script[min(turn, len(script) - 1)]
        if isinstance(reply, BaseException | type):
            raise reply
        return ChatResult(generations=[ChatGeneration(message=self._serve(reply))])

    async def _agenerate(self, messages: list[BaseMessage], *args: Any, **kwargs: Any) -> ChatResult:
        return self._generate(messages)

    def _serve(self, reply: str | AIMessage) -> AIMessage:
        message = AIMessage(reply) if isinstance(reply, str) else reply.model_copy(deep=True)
        message.response_metadata.setdefault("model_name", self.model_name)
        for call in message.tool_calls:
            call["id"] = call["id"] or f"call_{uuid4().hex[:16]}"
        if message.usage_metadata is None and self.input_tokens is not None:
            message.usage_metadata = {
                "input_tokens": self.input_tokens,
                "output_tokens": self.output_tokens,
                "total_tokens": self.input_tokens + self.output_tokens,
            }
        if message.usage_metadata:
            with _counting:
                self.tokens_served += message.usage_metadata["total_tokens"]
        return message
