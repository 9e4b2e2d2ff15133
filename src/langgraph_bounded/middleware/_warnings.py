"""What the model is told shortly before a limit."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any
from uuid import uuid4

from langchain_core.messages import HumanMessage

from .._budget.budget import Budget
from .._budget.labels import Progress
from .._budget.left import Remaining, remaining_of
from .._budget.tally import LoopRecord
from .._engine import repeats
from .._engine.run import Account
from .._history.calls import WARNING_KEY
from .._history.loose_ends import awaits_built_in_result

_NEAR_LIMIT = (
    "Budget notice: this turn has {left} left. Finish the most important work, and give your answer before that runs "
    "out. The next user message brings a new budget."
)
_NEARLY_STUCK = "Budget notice: one more round {like} will end this turn. Try something different, or give your answer."
_ROUND_LIKE = {
    repeats.SAME_ROUNDS: "with the same tool calls and the same results",
    repeats.NOTHING_NEW: "of tool calls and results that you have had before",
    repeats.SAME_ERROR: "in which the tool calls fail with this same error",
}

# Eight rounds of ten must count as 0.8.
_ROUNDING = 1e-9


def warning_due(
    account: Account,
    loop: LoopRecord,
    budget: Budget,
    messages: Sequence[Any],
    *,
    given: Collection[str],
    warn_at: float,
    watched: Progress | None,
) -> HumanMessage | None:
    """The warning to add after a round's tool results, if one is due whose kind has not been `given`."""
    # A history that ends with a reply is one that the model is to go on with.
    if not (loop and messages) or messages[-1].type == "ai" or awaits_built_in_result(messages):
        return None
    texts = {}
    if "limit" not in given:
        remaining = remaining_of(budget, account.used(), loop["count"])
        if remaining.fraction is not None and 1 - remaining.fraction >= warn_at - _ROUNDING:
            texts["limit"] = _NEAR_LIMIT.format(left=_in_words(remaining))
    if budget.repeats:
        watched = watched or repeats.EVERY_CALL
        if isinstance(watched, repeats.CallWatcher):
            loop = loop | repeats.after_latest_results(loop, messages, watched, across_turns=False)
        if (rule := repeats.rule_about_to_stop(loop, budget.repeats)) and rule not in given:
            texts[rule] = _NEARLY_STUCK.format(like=_ROUND_LIKE[rule])
    if not texts:
        return None
    return HumanMessage("\n\n".join(texts.values()), id=str(uuid4()), response_metadata={WARNING_KEY: list(texts)})


def _in_words(remaining: Remaining) -> str:
    parts = [
        None if remaining.attempts is None else _with_noun(remaining.attempts, "model call"),
        None if remaining.tool_calls is None else _with_noun(remaining.tool_calls, "tool call"),
        None if remaining.tokens is None else _with_noun(remaining.tokens, "token"),
        None if remaining.cost is None else f"${remaining.cost:.4f}",
        None if remaining.seconds is None else _with_noun(int(remaining.seconds), "second"),
    ]
    return ", ".join(filter(None, parts))


def _with_noun(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
