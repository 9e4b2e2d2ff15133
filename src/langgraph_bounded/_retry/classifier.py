"""One verdict for an exception, its causes and, in a group, its members."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from dataclasses import replace

from langgraph.errors import GraphBubbleUp

from .._errors import BoundedError, BudgetExceeded, NotApplied
from .._shared.log import log_event
from .earlier_requests import follows_earlier_request
from .facts import Facts
from .failure import Failure, Rule
from .tables import may_hide_a_loss, recognise

_UNKNOWN = Failure(transient=False, reason="unknown")
_CONTROL_FLOW = Failure(transient=False, reason="control_flow")
_REFUSAL = Failure(transient=False, reason="refusal")
_CANCELLATIONS = {"concurrent.CancelledError", "langchain_core.ExpectedCancellation", "langgraph.NodeCancelledError"}
_CONNECTION_FAULTS = ("timeout", "connection_lost", "connect_failed", "tls")
_MAX_EXCEPTIONS = 5_000
_MAX_LINKS = 100


def classify(exc: BaseException, rules: Iterable[Rule] = ()) -> Failure:
    """Say whether an error is worth retrying, after how long, and whether its request is safe to repeat.

    It looks through wrappers to their cause, imports no SDK and never raises. An error that it does
    not know is systemic. So are interrupts, cancellations and this library's refusals, whatever the
    rules say.

    Args:
        exc: The error.
        rules: Functions from an exception to a `Failure`, or to `None` for no opinion. They are asked
            first, about the error and then about each of its causes. One that raises is logged and skipped.

    Returns:
        The verdict.

    Example:
        ```python
        classify(ConnectionRefusedError())  # Failure(transient=True, not_applied=True, ...)
        ```
    """
    try:
        # A rule that is not in a list is accepted, because this function must not raise.
        return _Classifier(tuple(rules) if isinstance(rules, Iterable) else (rules,)).verdict(exc)
    except Exception:
        return _UNKNOWN


def is_transient(exc: BaseException) -> bool:
    """Whether the same call may succeed later: `classify(exc).transient`, for any `retry_on=`.

    Example:
        ```python
        policy = RetryPolicy(retry_on=is_transient)
        ```
    """
    return classify(exc).transient


def causes_of(error: BaseException) -> list[BaseException]:
    """The error and each one that it stands for: those that `classify` takes its evidence from."""
    return [facts.error for facts in _Classifier(()).chain(error)]


def lost_its_answer(error: BaseException, before: BaseException | None) -> bool:
    """Whether a timeout or a broken connection lies behind `error`, so that a request may have landed unseen.

    An error that was being handled counts as a cause here, since much code translates errors without `from`.
    `before` is the one that the caller was handling already.
    """
    waiting: list[BaseException | None] = [error]
    seen = set() if before is error else {id(before)}
    while waiting and len(seen) < _MAX_LINKS:
        if (link := waiting.pop()) is None or id(link) in seen:
            continue
        seen.add(id(link))
        if isinstance(link, BaseExceptionGroup):
            waiting += link.exceptions
        elif may_hide_a_loss(facts := Facts(link)):
            return True
        elif (failure := classify(link)).reason not in _CONNECTION_FAULTS:
            waiting += facts.cause, link.__context__
        elif not failure.not_applied:
            return True
    return bool(waiting)  # A chain that is too long to follow leaves doubt.


class _Classifier:
    """One call of `classify`. It counts the exceptions that it looks at, so that it always ends."""

    def __init__(self, rules: tuple[Rule, ...]) -> None:
        self._rules = rules
        self._allowance = _MAX_EXCEPTIONS
        self._has_met_spent_budget = False

    def verdict(self, error: BaseException) -> Failure:
        chain = self.chain(error)
        if not chain:
            return _UNKNOWN
        # The innermost error may be a group, an interrupt or one of our refusals, which the tables do not cover.
        last = chain[-1]
        ending = self._group_verdict(last.error) if isinstance(last.error, BaseExceptionGroup) else _never_retried(last)
        if self._has_met_spent_budget:  # Whatever it is wrapped in, another attempt has no more to spend.
            return _REFUSAL
        is_final = ending in (_CONTROL_FLOW, _REFUSAL)
        known = _from_tables(chain[:-1] if ending else chain, ending)
        # No rule can overrule those two, unless an outer error decided: a timeout's cause is a cancellation.
        if is_final and known == ending:
            return known
        answers = (_ask(rule, facts.error) for facts in (chain[:-1] if is_final else chain) for rule in self._rules)
        failure = next(filter(None, answers), known)
        if isinstance(error, NotApplied):
            reason = "not_applied" if failure == _UNKNOWN else failure.reason
            return replace(failure, not_applied=True, reason=reason)
        return failure

    def chain(self, error: BaseException | None) -> list[Facts]:
        """The error and its causes, outermost first, as far as a group or what is never retried."""
        chain: dict[int, Facts] = {}
        while error is not None and id(error) not in chain and self._allowance > 0:
            self._allowance -= 1
            self._has_met_spent_budget |= isinstance(error, BudgetExceeded)
            facts = chain[id(error)] = Facts(error)
            error = None if isinstance(error, BaseExceptionGroup) or _never_retried(facts) else facts.cause
        return list(chain.values())

    def _group_verdict(self, group: BaseExceptionGroup[BaseException]) -> Failure:
        members = [self.verdict(member) for member in group.exceptions]
        if final := next((m for m in members if m in (_CONTROL_FLOW, _REFUSAL)), None):
            return final
        worst = next((m for m in members if not m.transient), members[0])
        waits = [m.retry_after for m in members if m.retry_after is not None]
        # A group holds only the tasks that failed. Their siblings may have written.
        return replace(worst, retry_after=max(waits, default=None), not_applied=False)


def _never_retried(facts: Facts) -> Failure | None:
    error = facts.error
    if isinstance(error, GraphBubbleUp) or not isinstance(error, Exception) or facts.types & _CANCELLATIONS:
        return _CONTROL_FLOW
    # NotApplied is the user's word about a request, not a refusal of ours.
    if isinstance(error, BoundedError) and not isinstance(error, NotApplied):
        return _REFUSAL
    return None


def _ask(rule: Rule, error: BaseException) -> Failure | None:
    try:
        answer = rule(error) if isinstance(error, Exception) else None
        if answer is None or isinstance(answer, Failure):
            return answer
        fault = f"returned {type(answer).__name__}"
    except Exception as raised:
        fault = f"raised {type(raised).__name__}"
    name = getattr(rule, "__qualname__", type(rule).__name__)
    message = "Skipped a retry rule, which must return a Failure or None"
    log_event(logging.WARNING, "rule_failed", message, rule=name, fault=fault)
    return None


def _from_tables(chain: list[Facts], ending: Failure | None) -> Failure:
    """The verdict of the outermost error that we know, or of its causes if it is vague.

    `ending` is the verdict on what lies beyond the chain, if there is one.
    """
    failure, not_applied = _UNKNOWN, False
    for facts in chain:
        if (known := recognise(facts)) is None:
            continue
        not_applied = not_applied or known.proves_not_applied(facts)
        failure = Failure(known.transient, None, not_applied, known.reason)
        if not known.vague:
            break
    else:
        if ending is not None and (ending != _UNKNOWN or failure == _UNKNOWN):
            failure = replace(ending, not_applied=not_applied)
    if failure.not_applied and follows_earlier_request(chain):
        failure = replace(failure, not_applied=False)
    # Some wrappers, such as Ollama's, leave the headers behind in their cause.
    wait = next((facts.retry_after for facts in chain if facts.retry_after is not None), None)
    return failure if wait is None or failure in (_CONTROL_FLOW, _REFUSAL) else replace(failure, retry_after=wait)
