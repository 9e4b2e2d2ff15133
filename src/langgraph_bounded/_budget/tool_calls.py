"""One tool call, aware of guarded writes: what the model is told, and when the run is stopped."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from langchain_core.messages import ToolMessage
from langgraph.errors import GraphBubbleUp

from .. import _run
from .._errors import KeyConflict, OutcomeUnknown
from .._langgraph import Task
from .history import CUT_SHORT, Call, error_answer
from .run import Account
from .stops import mark_stopped

_WRITE_UNKNOWN = "Result unknown: this action may or may not have taken effect. Do not repeat it."


class ToolCallGuard:
    """Put around a tool call with `call_within`.

    Args:
        is_refusal: Whether an error is the budget's, and is to be answered rather than raised.
    """

    def __init__(
        self, task: Task | None, account: Account, call: Call, is_refusal: Callable[[BaseException], bool]
    ) -> None:
        self._task, self._account, self._call, self._is_refusal = task, account, call, is_refusal
        self._unknown: dict[str, str] = {}
        self.fallback: ToolMessage | None = None

    def __enter__(self) -> None:
        self._outer = _run.unknown_writes.get()
        self._token = _run.unknown_writes.set(self._unknown)

    def before(self) -> None:
        pass

    def awaited(self, result: Awaitable[Any]) -> Awaitable[Any]:
        return result

    def after(self, result: Any) -> Any:
        # The error may have been handled already, by words that invite the model to try again.
        if self._unknown and isinstance(result, ToolMessage):
            return error_answer(self._call, _WRITE_UNKNOWN)
        return result

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        _run.unknown_writes.reset(self._token)
        if self._outer is not None:
            # A sub-agent's unknown write is its caller's too.
            self._outer.update(self._unknown)
        if error is not None and (not isinstance(error, Exception) or isinstance(error, GraphBubbleUp)):
            return False
        if self._unknown or isinstance(error, OutcomeUnknown):
            name = next(iter(self._unknown.values()), self._call["name"])
            mark_stopped(self._task, self._account, "failed", "write_unknown", name)
            text = _WRITE_UNKNOWN
        elif isinstance(error, KeyConflict):
            text = f"Error: {error}"
        elif error and self._is_refusal(error):
            text = CUT_SHORT
        else:
            return False
        self.fallback = error_answer(self._call, text)
        return True
