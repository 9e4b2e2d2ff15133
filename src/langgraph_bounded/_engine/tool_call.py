"""One call of a `ToolNode`'s tool: what the model is told of its errors, and which of them stop the run."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from langchain_core.messages import ToolMessage
from langgraph.errors import GraphBubbleUp, GraphRecursionError

from .._errors import BadToolCall, KeyConflict, OutcomeUnknown
from .._history.calls import CUT_SHORT, NOT_RUN, Batch, Call, as_custom_output, error_answer, kind_of
from .._history.unfinished import answer_to_unfinished, why_unfinished
from .._langgraph.task import Task
from .._langgraph.tool_nodes import ToolNotRun
from .._shared import context
from .enforcer import Enforcer, enforcers_of
from .run import Account
from .scope import scopes_around
from .stopping import failure_stop, mark_stopped

_WRITE_UNKNOWN = "Result unknown: this action may or may not have taken effect. Do not repeat it."
_OUT_OF_STEPS = "Error: this tool ran out of steps before it had a result. Part of its work may have taken effect."


def refusal_if_cut_off(call: Call, messages: Sequence[Any]) -> ToolMessage | None:
    """The answer to a call whose reply was cut off. LangChain repairs partial JSON, so its arguments may be wrong."""
    reply = next((message for message in reversed(messages) if kind_of(message) == "ai"), None)
    why = reply and why_unfinished(reply)
    if reply and why and why.blocks_calls and any(call["id"] == other["id"] for other in Batch(reply).calls):
        return answer_to_unfinished(call, why, reply)
    return None


class ToolCall:
    """Makes one call with `call` or `acall`, under `tool_node`, the middleware or `with_budget`.

    Args:
        request: LangGraph's `ToolCallRequest`.
        enforcer: Holds this call alone.
    """

    def __init__(self, task: Task | None, account: Account, request: Any, enforcer: Enforcer | None = None) -> None:
        self._task, self._account, self._request, self._enforcer = task, account, request, enforcer
        self._call: Call = request.tool_call
        self._unknown_writes: dict[str, str] = {}

    def call(self, function: Callable[..., Any], /, *args: Any) -> Any:
        try:
            with self:
                result = self._enforcer.call(function, *args) if self._enforcer else function(*args)
        except BaseException as error:
            return self._in_its_form(self.raised(error))
        return self._in_its_form(self.returned(result))

    async def acall(self, function: Callable[..., Awaitable[Any]], /, *args: Any) -> Any:
        try:
            with self:
                result = await (self._enforcer.acall(function, *args) if self._enforcer else function(*args))
        except BaseException as error:
            return self._in_its_form(self.raised(error))
        return self._in_its_form(self.returned(result))

    def __enter__(self) -> None:
        self._tokens = context.unknown_writes.set(self._unknown_writes), context.tool_request.set(self._request)

    def __exit__(self, *error: object) -> None:
        context.tool_request.reset(self._tokens[1])
        context.unknown_writes.reset(self._tokens[0])
        if self._unknown_writes and (of_caller := context.unknown_writes.get()) is not None:
            of_caller.update(self._unknown_writes)  # A sub-agent's unknown write is its caller's too.

    def _in_its_form(self, result: Any) -> Any:
        """An OpenAI custom tool gives its results the form that they need, but an error is plain text."""
        tool = self._request.tool
        is_custom = tool is not None and tool.metadata and tool.metadata.get("type") == "custom_tool"
        return as_custom_output(result) if is_custom and isinstance(result, ToolMessage) else result

    def returned(self, result: Any) -> Any:
        if not self._unknown_writes:
            return result
        # The error may have been handled already, with words that invite the model to try again.
        answer = self._stop_for_unknown_write()
        return answer if isinstance(result, ToolMessage) else result

    def raised(self, error: BaseException) -> Any:
        """Return a result in place of the error, or raise."""
        if isinstance(error, GraphBubbleUp) and not self._is_refusal_to_answer(error):
            raise error
        if self._unknown_writes or isinstance(error, OutcomeUnknown):
            answer = self._stop_for_unknown_write()
            if isinstance(error, Exception):  # A cancellation, as by another middleware's timeout, has to go on.
                return answer
        elif isinstance(error, KeyConflict | BadToolCall):
            return error_answer(self._call, f"Error: {error}")
        elif isinstance(error, GraphRecursionError):
            return error_answer(self._call, _OUT_OF_STEPS)
        elif isinstance(error, ToolNotRun):
            return error_answer(self._call, str(error))
        elif self._is_refusal_to_answer(error):
            return error_answer(self._call, NOT_RUN if self._enforcer and not self._enforcer.has_started else CUT_SHORT)
        raise error

    def _stop_for_unknown_write(self) -> ToolMessage:
        self.stop_run(next(iter(self._unknown_writes.values()), self._call["name"]))
        return error_answer(self._call, _WRITE_UNKNOWN)

    def stop_run(self, write: str) -> None:
        mark_stopped(self._task, self._account, failure_stop("write_unknown", write))

    def _is_refusal_to_answer(self, error: BaseException) -> bool:
        """Whether a budget of this task has refused, and wants the task to end with a result all the same."""
        return any(
            enforcer.is_caught and enforcer.account is self._account and enforcer.has_raised(error)
            for enforcer in filter(None, [self._enforcer, *enforcers_of(scopes_around())])
        )
