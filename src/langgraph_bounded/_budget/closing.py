"""The messages that end a stopped run: answers to its open tool calls, then a last reply that says why."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.runnables import RunnableBinding, RunnableConfig
from langgraph.constants import TAG_NOSTREAM
from langgraph.errors import GraphBubbleUp

from .._log import log_event
from . import history
from .report import Report
from .run import Account

Notice = str | Callable[[Report], str]

# A last answer streamed token by token would reach a client without its mark.
UNSTREAMED: RunnableConfig = {"tags": [TAG_NOSTREAM]}

_WHY = {
    "attempts": "the limit on attempts was reached",
    "deadline": "the time limit was reached",
    "tokens": "the token limit was reached",
    "cost": "the cost limit was reached",
    "tool_calls": "the limit on tool calls was reached",
    "no_progress": "the same steps kept giving the same results",
    "steps": "the limit on steps was reached",
    "error": "a step failed",
    "write_unknown": "an action may or may not have taken effect, and needs to be checked",
}

_WRAP_UP = (
    "The work has been stopped because {why}. You cannot call any more tools. "
    "Answer as well as you can from what you know so far, and say what is missing or uncertain."
)


def checked_notice(message: Notice | None) -> Notice | None:
    if message is not None and not (isinstance(message, str) or callable(message)):
        raise TypeError(f"message must be text, or a function from the report to text, not {type(message).__name__}")
    if isinstance(message, str) and not message.strip():
        raise ValueError("message must not be empty: providers reject a history with an empty reply")
    return message


def settings_without_tools(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if "tool" not in name}


def without_tools(model: Any) -> Any:
    if not isinstance(model, RunnableBinding):
        return model
    return model.model_copy(update={"kwargs": settings_without_tools(model.kwargs)})


class Closing:
    """The end of one stopped run. Enter it around the call that asks a model for a last answer, if any."""

    def __init__(self, account: Account, messages: Sequence[Any], notice: Notice | None) -> None:
        self._account, self._notice = account, notice
        self._report = account.report()
        self.answer: Any = None
        # Calls that a router let through, or that a failure cut short, may have run.
        last = next(history.batches_backwards(messages, across_turns=True), None)
        counted = account.view().get("batch", [None])[0]
        refused = last and last.key != counted and self._report.reason != "error"
        self._messages, self._answer_to_last = messages, history.NOT_RUN if refused else history.UNKNOWN

    def _answered(self, messages: Sequence[Any]) -> Sequence[Any]:
        return history.repaired(messages, self._answer_to_last) or messages

    @property
    def _why(self) -> str:
        return _WHY.get(self._report.reason or "", "the work could not be finished")

    def prompt(self, shown: Sequence[Any] = ()) -> list[Any]:
        """`shown` is the history as the model may see it, where that is not the stored one."""
        return [*self._answered(shown or self._messages), HumanMessage(_WRAP_UP.format(why=self._why))]

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        """The history must be closed even if the model fails, so the notice stands in for its answer."""
        if not isinstance(error, Exception) or isinstance(error, GraphBubbleUp):
            return False
        message = "The model gave no last answer, so the notice is used"
        log_event(logging.WARNING, "wrap_up_failed", message, node=self._account.node, error=type(error).__name__)
        return True

    def history(self) -> list[Any]:
        return [*self._answered(self._messages), self._last_message()]

    def _last_message(self) -> AIMessage:
        mark = {"bounded": {"outcome": self._report.outcome, "reason": self._report.reason}}
        answer = AIMessage(self.answer) if isinstance(self.answer, str) else self.answer
        if answer is not None and answer.text.strip():
            # Only its text: a tool call in it would be left open.
            return AIMessage(
                str(answer.text),
                id=answer.id,
                usage_metadata=answer.usage_metadata,
                response_metadata=answer.response_metadata | mark,
            )
        notice = self._notice(self._report) if callable(self._notice) else self._notice
        return AIMessage(notice or f"I stopped before finishing, because {self._why}.", response_metadata=mark)
