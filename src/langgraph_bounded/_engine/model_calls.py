"""A model call from its start to its end: it is admitted by the scopes around it, and then charged to their runs."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from langchain_core.messages import AIMessage
from langchain_core.outputs import LLMResult

from .._budget.tally import LastCall, ModelRecord, Tally, Totals
from .._history.unfinished import ended_early
from .._langgraph.namespaces import node_path
from .._metering import prices
from .._metering.estimates import text_tokens
from .._metering.usage import Usage
from .._metering.usage_reader import UsageReader
from .._shared.log import log_event, logger
from .enforcer import Enforcer, enforcers_of
from .quotas import QuotaCall, charge_spend_to_quotas
from .scope import Place, Scope, one_for_each_run, place
from .stopping import keep_from_caches

_NOTHING: ModelRecord = {"calls": 0, "input_tokens": 0, "output_tokens": 0, "cached_tokens": 0, "cost": 0.0}


class ModelCall:
    """A model call that is about to start, or under way.

    Args:
        scopes: Those around it, innermost first.
        details: The keywords that LangChain gives a callback at the start of the call.
    """

    quotas: QuotaCall | None = None
    listener: object = None
    """The handler that reads its stream, should the call have several."""
    owner: asyncio.Task[Any] | None = None
    """The task that awaits it, if it is async."""
    is_open = True
    has_streamed = False
    _prompt_tokens: int | None = None
    _charged = _NOTHING

    def __init__(
        self, scopes: list[Scope], namespace: str, prompt: Sequence[Any], serialized: Any, details: Mapping[str, Any]
    ) -> None:
        self.scopes, self.enforcers = scopes, enforcers_of(scopes)
        self.namespace, self._prompt = namespace, prompt
        self.usage_reader = UsageReader(prompt, serialized, details)
        self.node_path = node_path(namespace)
        self._inner_replies: list[tuple[str | None, Usage]] = []
        """The id and usage of each reply that this call's model has had from other models."""
        scope, tool, begun = place.get()
        self.begun_here: list[ModelCall] = [call for call in begun if call.is_open]
        """The open calls that the calling code has begun or is a part of, which cannot end before this one."""
        place.set(Place(scope, tool, (*self.begun_here, self)))
        # A stream's reader gets to make a call only after the first chunk, and a batch starts all its calls at once.
        callers = [call for call in self.begun_here if not call.has_streamed]
        self._caller = callers[-1] if callers and details.get("batch_size", 1) == 1 else None

    @property
    def prompt_tokens(self) -> int:
        """An estimate of the prompt's text."""
        if self._prompt_tokens is None:
            self._prompt_tokens = text_tokens(self._prompt)
        return self._prompt_tokens

    def as_input(self, tokens: int) -> Totals:
        """So many tokens of input to this call's model, with their price if it has one."""
        return Totals(tokens, prices.cost_of(Usage(tokens, 0), self.usage_reader) or 0.0)

    def admit(self) -> None:
        """Raise unless every budget and quota around the call lets it start."""
        if quotas := self._ask_budgets():
            quotas.admit()

    async def aadmit(self) -> None:
        if quotas := self._ask_budgets():
            await quotas.aadmit()

    def _ask_budgets(self) -> QuotaCall | None:
        self.scopes[0].calls_under_way.add(self)
        for enforcer in self.enforcers:
            enforcer.admit_model_call(self, self.enforcers)
        self.quotas = QuotaCall.around(self)
        return self.quotas

    def admit_chunk(self) -> None:
        """Cut a stream short at the deadline. Nothing else can stop a sync call."""
        self.has_streamed = True
        for enforcer in self.enforcers:
            if enforcer.is_past_deadline():
                raise enforcer.refuse("deadline")

    def replied(self, response: LLMResult) -> None:
        reply = getattr(next(iter(response.generations and response.generations[0]), None), "message", None)
        usage, reply_id = self.usage_reader.replied(response), getattr(reply, "id", None)
        if self._caller and usage:
            self._caller._inner_replies.append((reply_id, usage))
        self.scopes[0].account.last_call_failed = False
        self.end(usage, reply_id)
        if isinstance(reply, AIMessage):
            # The node may return only its text, in which a cache could not see that it was unfinished.
            if ended_early(reply):
                keep_from_caches(self.scopes[0].account, "no_answer")
            for scope in self.scopes if reply.tool_calls else ():
                scope.heard_reply(reply)

    def failed(self, error: BaseException, response: LLMResult | None) -> None:
        usage = self.usage_reader.failed(error, response)
        if self._caller and usage:
            self._caller._inner_replies.append((None, usage))
        self.scopes[0].account.last_call_failed = True
        self.end(usage)

    def abandon(self) -> None:
        """Charge what has been streamed so far. If the end is heard after all, the rest is charged then."""
        owner = self.owner
        if owner and not (owner.done() or owner.cancelling() or owner is asyncio.current_task(owner.get_loop())):
            owner.add_done_callback(lambda _: self.abandon())  # It is a background task, and is still at work.
        elif self.is_open:
            self.end(self.usage_reader.failed(None, None))

    def end(self, usage: Usage | None, reply_id: str | None = None) -> None:
        """Charge what the call used, if anything, and give back what was set aside for it."""
        self.is_open, self.begun_here, self.owner = False, [], None
        self.scopes[0].calls_under_way.discard(self)
        if usage and not (self._inner_replies and self._has_relayed(usage, reply_id)):
            self._charge(usage)
        elif self.quotas:
            self.quotas.settle(None)

    def _has_relayed(self, usage: Usage, reply_id: str | None) -> bool:
        """Whether the model has only passed on what other models gave it, as a router or a guard does."""
        ids, inner = zip(*self._inner_replies, strict=True)
        if usage.estimated:
            return usage.output <= 2 * sum(each.output for each in inner)
        sizes = [each.tokens for each in inner]
        served, *requested = self.usage_reader.models
        is_under_its_own_name = [served] == requested
        return (reply_id is not None and reply_id in ids) or (
            usage.tokens in (*sizes, sum(sizes)) and not is_under_its_own_name
        )

    def _charge(self, usage: Usage) -> None:
        model, price = self.usage_reader.models[0], prices.cost_of(usage, self.usage_reader)
        before, whole = self._charged, price or 0.0
        figures = self._charged = {
            "calls": 1,
            "input_tokens": usage.input,
            "output_tokens": usage.output,
            "cached_tokens": usage.cache_read,
            "cost": whole,
        }
        if before is not _NOTHING:
            figures = {name: count - before[name] for name, count in figures.items()}  # type: ignore[assignment,literal-required]
        more: Tally = {"models": {model: figures}}
        if usage.estimated:
            more["estimated"] = True
        if price is None:
            more["unpriced"] = [model]
        forecasts: Tally = {"last_spend": [usage.tokens, whole]} if self.quotas else {}
        if self._prompt_tokens is not None:  # A budget has asked for it, and will compare the next prompt with it.
            forecasts["last_calls"] = {self.node_path: list(LastCall(self._prompt_tokens, usage.tokens, whole))}
        for account in {scope.account for scope in self.scopes} if forecasts else ():
            account.add(forecasts)
        spent = Totals(figures["input_tokens"] + figures["output_tokens"], figures["cost"])
        _charge_runs(self.scopes, self.enforcers, spent, more)
        if self.quotas:
            self.quotas.settle(spent, figures["calls"])
        _log(self.scopes, model, spent.tokens, figures, self.quotas.scopes if self.quotas else {})


def charge_spend(scopes: list[Scope], spent: Totals) -> None:
    """Add what the user's own code has spent to the runs and the quotas around it."""
    tenants = charge_spend_to_quotas(scopes, spent)
    _charge_runs(scopes, enforcers_of(scopes), spent, {})
    _log(scopes, None, spent.tokens, _NOTHING | {"cost": spent.cost}, tenants)


def _charge_runs(scopes: list[Scope], enforcers: list[Enforcer], spent: Totals, more: Tally) -> None:
    tokens, cost = spent.tokens, spent.cost
    for account in one_for_each_run(scopes):
        with account.run.lock:  # The tokens move from a reservation to the totals as one.
            nodes: Any = {account.node: {"tokens": tokens, "cost": cost}}
            account.charge({"tokens": tokens, "cost": cost, "nodes": nodes, **more})
            for enforcer in enforcers:
                if enforcer.reserved and enforcer.account.run.root is account.run.root:
                    enforcer.release(tokens)


def _log(
    scopes: list[Scope], model: str | None, tokens: int, figures: ModelRecord, tenants: Mapping[str, object]
) -> None:
    if logger.isEnabledFor(logging.INFO):
        threads = (scope.account.run.invocation.thread_id() for scope in reversed(scopes))
        log_event(
            logging.INFO,
            "model_call",
            "Charged to the run",
            model=model,
            node=scopes[0].account.node,
            tokens=tokens,
            **figures,
            scopes=tenants,
            thread_id=next(filter(None, threads), None),
        )
