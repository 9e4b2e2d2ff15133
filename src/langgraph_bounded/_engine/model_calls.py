"""A model call from its start to its end, and how what it used is charged to the runs around it."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from .._budget.tally import Amount, LastCall, ModelRecord, Tally
from .._langgraph.namespaces import namespace_in, node_path
from .._metering import prices
from .._metering.estimates import text_tokens
from .._metering.usage import Usage
from .._metering.usage_reader import UsageReader
from .._shared.log import log_event, logger
from .run import Account


class OpenCall:
    """A model call that is about to start, or under way.

    Args:
        details: The keywords that LangChain gives a callback at the start of the call.
    """

    def __init__(self, prompt: Sequence[Any], serialized: Any, details: Mapping[str, Any]) -> None:
        self._prompt = prompt
        self.usage_reader = UsageReader(prompt, serialized, details)
        self.metadata: Mapping[str, Any] = details.get("metadata") or {}
        self.namespace = namespace_in(self.metadata)
        self.spent: Amount | None = None
        """What it was charged. It is set before the call is logged, since a log handler may raise."""

    @cached_property
    def node_path(self) -> str:
        return node_path(self.namespace)

    @cached_property
    def prompt_tokens(self) -> int:
        """An estimate of the prompt's text."""
        return text_tokens(self._prompt)

    def as_input(self, tokens: int) -> Amount:
        """So many tokens of input to this call's model, with their price if it has one."""
        return Amount(tokens, prices.cost_of(Usage(tokens, 0), self.usage_reader) or 0.0)

    def charge(self, usage: Usage, accounts: Sequence[Account], scopes: Mapping[str, object]) -> None:
        """Add what the call used to the run of each account, innermost first. `scopes` are those of its quotas."""
        model, price = self.usage_reader.models[0], prices.cost_of(usage, self.usage_reader)
        figures: ModelRecord = {
            "calls": 1,
            "input_tokens": usage.input,
            "output_tokens": usage.output,
            "cached_tokens": usage.cache_read,
            "cost": price or 0.0,
        }
        more: Tally = {"models": {model: figures}}
        if usage.estimated:
            more["estimated"] = True
        if price is None:
            more["unpriced"] = [model]
        if "prompt_tokens" in vars(self):  # A budget has asked for it, and will compare the next prompt with it.
            for account in accounts:
                last = LastCall(self.prompt_tokens, usage.tokens, figures["cost"])
                account.add({"last_calls": {self.node_path: list(last)}})
        spent = self.spent = Amount(usage.tokens, figures["cost"])
        if scopes:
            more["last_spend"] = list(spent)
        _charge(accounts, usage.tokens, spent.cost, more)
        _log(accounts, model, usage.tokens, figures, scopes)


def charge_spend(accounts: Sequence[Account], tokens: int, cost: float, scopes: Mapping[str, object]) -> None:
    """Add what the user's own code has spent to the run of each account."""
    _charge(accounts, tokens, cost, {})
    figures: ModelRecord = {"calls": 0, "input_tokens": 0, "output_tokens": 0, "cached_tokens": 0, "cost": cost}
    _log(accounts, None, tokens, figures, scopes)


def _charge(accounts: Iterable[Account], tokens: int, cost: float, more: Tally) -> None:
    charged = []
    for account in accounts:
        # A subgraph's spend reaches its parent anyway, so only the innermost account of a run is charged.
        if account.run.wide not in charged:
            charged.append(account.run.wide)
            spent: Tally = {"tokens": tokens, "cost": cost, "metered": 1}
            spent["nodes"] = {account.node: {"tokens": tokens, "cost": cost}}
            account.add(spent | more)


def _log(
    accounts: Sequence[Account], model: str | None, tokens: int, figures: ModelRecord, scopes: Mapping[str, object]
) -> None:
    if logger.isEnabledFor(logging.INFO):
        thread_id = next(filter(None, (account.run.invocation.thread_id() for account in reversed(accounts))), None)
        log_event(
            logging.INFO,
            "model_call",
            "Charged to the run",
            model=model,
            node=accounts[0].node,
            tokens=tokens,
            **figures,
            scopes=scopes,
            thread_id=thread_id,
        )
