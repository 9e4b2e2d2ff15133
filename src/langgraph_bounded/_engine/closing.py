"""The messages that end a stopped run: answers to its open tool calls, then a last reply that says why."""

from __future__ import annotations

import logging
import textwrap
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any

from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.runnables import RunnableConfig
from langgraph.constants import TAG_NOSTREAM
from langgraph.errors import GraphBubbleUp

from .._budget.report import Report
from .._errors import LedgerError
from .._history.blocks import with_text
from .._history.calls import CUT_SHORT, NOT_RUN, UNKNOWN, is_warning, kind_of, latest_batch
from .._history.loose_ends import without_signed_thinking
from .._history.repair import repaired
from .._history.unfinished import why_unfinished
from .._shared.log import log_event
from .batches import admitted_ids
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
    "quota": "the usage quota was reached",
    "quota_busy": "the usage quota is taken up by other work just now",
    "no_answer": "the model gave no complete answer",
    "error": "a step failed",
    "write_unknown": "an action may or may not have taken effect, and needs to be checked",
}

PARTIAL = "This part of the work was not finished, so this result is partial."
_FINDINGS_CHARACTERS = 8000

_WRAP_UP = (
    "The work has been stopped because {why}. You cannot call any more tools. "
    "Answer as well as you can from what you know so far, and say what is missing or uncertain."
)


def checked_notice(message: Notice | None) -> Notice | None:
    """The user's `message=`, or an error that says what is wrong with it."""
    if message is not None and not (isinstance(message, str) or callable(message)):
        raise TypeError(f"message must be text, or a function from the report to text, not {type(message).__name__}")
    if isinstance(message, str) and not message.strip():
        raise ValueError("message must not be empty: providers reject a history with an empty reply")
    return message


def partial_result(messages: Sequence[Any], own: Sequence[Any] | None = None) -> str:
    """What a stopped sub-agent tells its caller: that it has not finished, and the newest of what it has found.

    Args:
        own: The messages of this call. By default they are those after the last user's message.
    """
    if own is None:
        own = list(takewhile(lambda m: kind_of(m) != "human" or is_warning(m), reversed(messages)))[::-1]
    parts = []
    for message in own:
        text = str(message.text).strip() if isinstance(message, AIMessage | ToolMessage) else ""
        if text and text not in (NOT_RUN, UNKNOWN, CUT_SHORT):
            parts.append(text if isinstance(message, AIMessage) else textwrap.indent(text, "> "))
    found = "\n\n".join(parts)[-_FINDINGS_CHARACTERS:]
    return f"{PARTIAL} Here is the latest of it, with the results of tools quoted:\n\n{found}" if found else PARTIAL


class Closing:
    """The end of one stopped run's history.

    For a wrap-up, enter it around the model's call on `prompt()`, and set `answer`. Then take `history()`.

    Args:
        is_in_tool: Whether the run is a sub-agent's, whose caller gets only the last message.
    """

    def __init__(
        self,
        account: Account,
        messages: Sequence[Any],
        notice: Notice | None,
        report: Report | None = None,
        *,
        is_in_tool: bool = False,
    ) -> None:
        self._account, self._notice, self._is_in_tool = account, notice, is_in_tool
        self._report = report or account.report()
        self.answer: Any = None
        # Calls that a router let through, or that a failure cut short, may have run.
        last = latest_batch(messages, across_turns=True)
        was_held_back = last and not admitted_ids(account, last.key) and self._report.reason != "error"
        self._messages, self._answer_to_last = messages, NOT_RUN if was_held_back else UNKNOWN

    def _answered(self, messages: Sequence[Any]) -> Sequence[Any]:
        return repaired(messages, self._answer_to_last, ends_turn=True) or messages

    @property
    def _why(self) -> str:
        return _WHY.get(self._report.reason or "", "the work could not be finished")

    def prompt(self, shown: Sequence[Any] = ()) -> list[Any]:
        """The messages that ask a model for a last answer. That call has no tools, which voids signed thinking.

        Args:
            shown: The history as the model may see it, where that is not the stored one.
        """
        messages = without_signed_thinking(self._answered(shown or self._messages))
        return [*messages, HumanMessage(_WRAP_UP.format(why=self._why))]

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        """Log and swallow the model's error, so that the history is still closed, with the notice for an answer."""
        is_control_flow = isinstance(error, GraphBubbleUp) and not isinstance(error, LedgerError)
        if is_control_flow or not isinstance(error, Exception):
            return False
        message = "The model gave no last answer, so the notice is used"
        log_event(logging.WARNING, "wrap_up_failed", message, node=self._account.node, error=type(error).__name__)
        return True

    def answered(self) -> list[Any]:
        """The history with every tool call answered."""
        return [*self._answered(self._messages)]

    def history(self) -> list[Any]:
        """The answered history, and then the marked last message."""
        return [*self.answered(), self._last_message()]

    def _last_message(self) -> AIMessage:
        mark = {"bounded": {"outcome": self._report.outcome, "reason": self._report.reason}}
        answer = AIMessage(self.answer) if isinstance(self.answer, str) else self.answer
        if answer is not None and _is_usable(answer):
            # Only its text is kept, since a tool call in it would be left open.
            last = with_text(answer, str(answer.text))
            last.response_metadata |= mark
            return last
        notice = self._notice(self._report) if callable(self._notice) else self._notice
        if not notice:
            notice = f"I stopped before finishing, because {self._why}."
            notice += f" {partial_result(self._messages)}" if self._is_in_tool else ""
        return AIMessage(notice, response_metadata=mark)


def _is_usable(answer: AIMessage) -> bool:
    """Whether a last answer has text that its provider neither filtered nor refused."""
    why = why_unfinished(answer)
    return bool(answer.text.strip()) and (why is None or why.may_retry)
