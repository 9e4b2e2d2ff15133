"""One tool call under `tool_node` or the middleware: what the model is told of its errors, and which stop the run."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool
from langgraph.errors import GraphBubbleUp, GraphRecursionError

from .._errors import BadToolCall, KeyConflict, OutcomeUnknown
from .._history.calls import CUT_SHORT, NOT_RUN, Call, as_custom_output, error_answer
from .._shared import context
from .._shared.wrapping import Around
from .scope import Meter, enforcers_of, open_meters
from .stopping import failure_stop, mark_stopped

_WRITE_UNKNOWN = "Result unknown: this action may or may not have taken effect. Do not repeat it."
_OUT_OF_STEPS = "Error: this tool ran out of steps before it had a result. Part of its work may have taken effect."


class ToolCall(Around):
    """Runs the tool inside `meter`. The function that does so is given LangGraph's request as its first argument."""

    def __init__(self, meter: Meter, call: Call, tool: BaseTool | None = None) -> None:
        super().__init__(meter)
        self._meter, self._call = meter, call
        self._is_custom = tool is not None and (tool.metadata or {}).get("type") == "custom_tool"
        self._unknown_writes: dict[str, str] = {}

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self._watching_writes(request=args[0]):
            return self._in_its_form(super().call(function, *args, **kwargs))

    async def acall(self, function: Callable[..., Awaitable[Any]], /, *args: Any, **kwargs: Any) -> Any:
        with self._watching_writes(request=args[0]):
            return self._in_its_form(await super().acall(function, *args, **kwargs))

    def _in_its_form(self, result: Any) -> Any:
        """An OpenAI custom tool gives its results the form that they need, but an error is plain text."""
        return as_custom_output(result) if self._is_custom and isinstance(result, ToolMessage) else result

    @contextmanager
    def _watching_writes(self, request: Any) -> Iterator[None]:
        of_caller = context.unknown_writes.get()
        token = context.unknown_writes.set(self._unknown_writes)
        request_token = context.tool_request.set(request)
        try:
            yield
        finally:
            context.tool_request.reset(request_token)
            context.unknown_writes.reset(token)
            if of_caller is not None:  # A sub-agent's unknown write is its caller's too.
                of_caller.update(self._unknown_writes)

    def returned(self, result: Any) -> Any:
        if not self._unknown_writes:
            return result
        # The error may have been handled already, with words that invite the model to try again.
        answer = self._stop_for_unknown_write()
        return answer if isinstance(result, ToolMessage) else result

    def raised(self, error: BaseException) -> Any:
        if isinstance(error, GraphBubbleUp):
            raise error
        if self._unknown_writes or isinstance(error, OutcomeUnknown):
            answer = self._stop_for_unknown_write()
            if isinstance(error, Exception):  # A cancellation, as by another middleware's timeout, has to go on.
                return answer
        elif isinstance(error, KeyConflict | BadToolCall):
            return error_answer(self._call, f"Error: {error}")
        elif isinstance(error, GraphRecursionError):
            return error_answer(self._call, _OUT_OF_STEPS)
        elif self._is_refusal_to_answer(error):
            has_started = not self._meter.enforcer or self._meter.enforcer.has_started
            return error_answer(self._call, CUT_SHORT if has_started else NOT_RUN)
        raise error

    def _stop_for_unknown_write(self) -> ToolMessage:
        name = next(iter(self._unknown_writes.values()), self._call["name"])
        mark_stopped(self._meter.task, self._meter.account, failure_stop("write_unknown", name))
        return error_answer(self._call, _WRITE_UNKNOWN)

    def _is_refusal_to_answer(self, error: BaseException) -> bool:
        """Whether a budget of this task has refused, and wants the task to end with a result all the same."""
        return any(
            enforcer.is_caught and enforcer.account is self._meter.account and enforcer.has_raised(error)
            for enforcer in enforcers_of([self._meter, *open_meters()])
        )
