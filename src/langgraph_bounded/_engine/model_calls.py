"""A model call from its start to its end: it is admitted by the scopes around it, and then charged to their runs."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Mapping, Sequence
from contextvars import Context
from functools import partial
from typing import Any

from langchain_core.messages import AIMessage
from langchain_core.outputs import LLMResult

from .._budget import limits
from .._budget.budget import counted
from .._budget.quota import NOTHING, Quantity
from .._budget.tally import Tally, Totals
from .._errors import LedgerError, UncaughtLedgerError
from .._history.unfinished import ended_early, is_cut_off_text
from .._langgraph.namespaces import node_path
from .._metering import prices
from .._metering.estimates import text_tokens
from .._metering.usage import Usage
from .._metering.usage_reader import UsageReader
from .charging import NO_USAGE, charge_runs, log_charge
from .enforcer import Enforcer, enforcers_of, is_cancelled
from .forecasts import LARGE_CHANGE, Forecast, note_unheld_spend
from .quotas import Quotas, quotas_around
from .roles import AGENT_KEY
from .run import Run
from .run_holds import CallHold, RunHold
from .scope import Place, Scope, place
from .stopping import keep_from_caches
from .stuck_calls import StreamWatch, refuse_stuck_sub_agent
from .tools import admit_sub_agent_round, running_tool
from .waiting import HoldOfWork, Holds, Refusal

# A classifier is given so small a `max_tokens` that each of its replies reaches the length limit.
_LABEL_TOKENS = 5


class ModelCall:
    """A model call that is about to start, or under way.

    Args:
        scopes: Those around it, innermost first.
        details: The keywords that LangChain gives a callback at the start of the call.
    """

    listener: object = None
    """The handler that reads its stream, should the call have several."""
    owner: asyncio.Task[Any] | None = None
    """The task that awaits it, if it is async."""
    is_open = True
    has_streamed = _was_cut = False
    holds: Sequence[HoldOfWork] = ()
    _quotas: Quotas | None = None
    _forecast: Forecast | None = None
    """A call has one if a budget or a quota limits what it spends."""
    _watch: StreamWatch | None = None
    _streamed_prompt: Totals | None = None
    _usage: Usage | None = None
    _reply_id: str | None = None
    _charged = NO_USAGE

    def __init__(
        self, scopes: list[Scope], namespace: str, prompt: Sequence[Any], serialized: Any, details: Mapping[str, Any]
    ) -> None:
        self.scopes, self.enforcers = scopes, enforcers_of(scopes)
        self.namespace, self._prompt, self._details = namespace, prompt, details
        self._thread = threading.get_ident()
        self.usage_reader = UsageReader(prompt, serialized, details)
        self._inner_calls: list[ModelCall] = []
        """Those that this call's model has made to other models."""
        scope, tool, begun = place.get()
        self.begun_here: list[ModelCall] = [call for call in begun if call.is_open]
        """The open calls that the calling code has begun or is a part of, which cannot end before this one."""
        place.set(Place(scope, tool, (*self.begun_here, self)))
        # A stream's reader gets to make a call only after the first chunk, and a batch starts all its calls at once.
        callers = [call for call in self.begun_here if not call.has_streamed]
        if callers and details.get("batch_size", 1) == 1:
            callers[-1]._inner_calls.append(self)

    def admit(self) -> None:
        """Take the call's holds, or raise if a budget or a quota around it does not let it start."""
        if holds := self._ask_budgets():
            try:
                holds.take()
            except LedgerError as error:
                raise self._ledger_failure(error) from error.__cause__
            self._start(holds)

    async def aadmit(self) -> None:
        self.owner = asyncio.current_task()
        if holds := self._ask_budgets():
            try:
                await holds.atake()
            except LedgerError as error:
                raise self._ledger_failure(error) from error.__cause__
            except asyncio.CancelledError:
                # If the deadline has cancelled its wait, the run gets the reason, and the error goes on.
                if holds.refusal:
                    holds.refusal.error()
                raise
            self._start(holds)
            if self.owner:  # LangChain tells nobody of a cancellation, and others may be waiting for these holds.
                self.owner.add_done_callback(self._owner_ended, context=Context())

    def _ask_budgets(self) -> Holds | None:
        """Raise if the call may not even ask for room. Otherwise return the holds that it needs, if any."""
        if self.namespace and not self.namespace.endswith(self.scopes[-1].account.task_id):
            admit_sub_agent_round(self.enforcers, self.namespace, self._details)
            refuse_stuck_sub_agent(self.scopes, self.namespace, self._prompt)
        self.scopes[0].calls_under_way.add(self)
        limiting = [each for each in self.enforcers if limits.limits_spend(counted(each.budget))]
        quotas = self._quotas = quotas_around(self.scopes)
        if limiting or quotas:
            path, tool = node_path(self.namespace), running_tool()
            self._forecast = Forecast(self.usage_reader, self._prompt, path, tool.name if tool else "", self._details)
            if (quotas and quotas.on_cost) or any(counted(each.budget).cost is not None for each in limiting):
                self._forecast.limit_cost()
        for enforcer in self.enforcers:
            self._act_on(enforcer.objection_to(self._forecast))
        if not (forecast := self._forecast):
            return None
        # A fallback would pass as a first call, since forecasts go by model.
        if self.enforcers and (refused := self.enforcers[0].last_refused) and refused[0] == self._prompt_key():
            self._act_on(refused[1])
        by_run: dict[Run, list[Enforcer]] = {}
        for enforcer in limiting:
            if enforcer.budget._tried:
                _try_room(enforcer, CallHold([enforcer], forecast).claim().needed.or_least())
            elif enforcer.holds_calls:
                by_run.setdefault(enforcer.account.run.root, []).append(enforcer)
        makers: list[Callable[[], HoldOfWork]] = [partial(CallHold, each, forecast) for each in by_run.values()]
        if quotas:
            quotas.begin_call(forecast)
            quotas.require_price(self.usage_reader.models[-1], forecast)
            makers += quotas.hold_makers(forecast)
        return self._holds_of(makers)

    def _holds_of(self, makers: Sequence[Callable[[], HoldOfWork]]) -> Holds:
        # A stream that has begun goes on only when its reader does, which may be the code that makes this call.
        own = [hold for call in (*self._streams_nearby(), *self.begun_here) for hold in call.holds]
        own += [each.reservation for each in self.enforcers if each.reservation]
        runs = [scope.account.run.root for scope in self.scopes]
        holders = [*self.enforcers, *(self._quotas.holders() if self._quotas else ())]
        return Holds(makers, own, self.enforcers, runs, partial(is_cancelled, holders), partial(self._idle_streams, {}))

    def _streams_nearby(self) -> list[ModelCall]:
        return [call for scope in self.scopes for call in scope.account.streams.copy()]

    def _idle_streams(self, seen: dict[ModelCall, int]) -> list[HoldOfWork]:
        """The holds of streams that began while this call was waiting, and whose reader may be waiting for it."""
        now = {call: call.usage_reader.output.tokens for call in self._streams_nearby()}
        idle = [hold for call, tokens in now.items() if seen.get(call) == tokens for hold in call.holds]
        seen.update(now)
        return idle

    def _ledger_failure(self, error: LedgerError) -> BaseException:
        assert self._quotas
        return self._quotas.fail(UncaughtLedgerError(*error.args))

    def _start(self, holds: Holds) -> None:
        self.holds = holds.granted
        if holds.refusal and self.enforcers:
            self.enforcers[0].last_refused = self._prompt_key(), holds.refusal
        self._act_on(holds.refusal)

    def _prompt_key(self) -> tuple[str, int]:
        return self.namespace, self._forecast.estimate if self._forecast else 0

    def _act_on(self, refusal: Refusal | None) -> None:
        if refusal:
            raise refusal.error()

    def admit_chunk(self) -> None:
        """Cut a stream at the deadline, or at the chunk that passes a limit. It waits if only holds are in its way."""
        self._hear_chunk()
        while blocked := self._judge_chunk():
            (holds := self._holds_of(())).pause(blocked)
            self._cut(holds.refusal)

    async def aadmit_chunk(self) -> None:
        self._hear_chunk()
        while blocked := self._judge_chunk():
            await (holds := self._holds_of(())).apause(blocked)
            self._cut(holds.refusal)

    def _hear_chunk(self) -> None:
        if not self._watch:
            self._watch, self.has_streamed = StreamWatch(self.scopes, self.namespace), True
            if self._forecast:
                self._forecast.is_streamed = True
            if self.holds and self.is_open:
                self.scopes[0].account.streams.add(self)
        self._cut(self._watch.objection(self.usage_reader.last_prose))

    def _cut(self, refusal: Refusal | None) -> None:
        """Charge what was served before the run is stopped, so that the stop's report and its log record have it."""
        if refusal:
            self.failed(None, None)
            self._was_cut = True
            raise refusal.error()

    def _judge_chunk(self) -> HoldOfWork | None:
        """Raise if the stream must be cut. Otherwise return the hold that is blocked, if any."""
        for enforcer in self.enforcers:
            if enforcer.is_past_deadline():
                self._cut(Refusal(enforcer.refuse, "deadline"))
        if not (self.holds and (forecast := self._forecast)):
            return None
        if self._inner_calls and self._is_like_inner_output(self.usage_reader.output.tokens):
            return None  # The stream that it passes on is held already.
        if not self._streamed_prompt:
            # It is what a cut would charge, unless the provider has counted more for the last prompt like it.
            sent = usage.input if (usage := self.usage_reader.failed(None, None)) else 0
            last = forecast.last_in(self.scopes[-1].account.run)
            prompt = forecast.prompt(last)
            more = max(sent - prompt.tokens, 0)
            self._streamed_prompt = Totals(prompt.tokens + more, prompt.cost + forecast.price(more, 0))
        prompt, output, charged = self._streamed_prompt, self.usage_reader.output.tokens, self._charged
        tokens = prompt.tokens + output - charged["input_tokens"] - charged["output_tokens"]
        served = Quantity.of(tokens, prompt.cost + forecast.price(0, output) - charged["cost"], 1)
        for hold in self.holds:
            if (verdict := hold.streamed(served)) == "refused":
                self._cut(hold.refusal())
            if verdict == "blocked":
                return hold
        return None

    def replied(self, response: LLMResult) -> None:
        reply = getattr(next(iter(response.generations and response.generations[0]), None), "message", None)
        usage, reply_id = self.usage_reader.replied(response), getattr(reply, "id", None)
        self.scopes[0].account.last_call_failed = False
        self.end(usage, reply_id)
        if isinstance(reply, AIMessage):
            cut_text = ""
            if ended_early(reply):
                # The node may return only its text, in which a cache could not see that it was unfinished.
                keep_from_caches(self.scopes[0].account, "no_answer")
                if is_cut_off_text(reply) and not (usage and usage.output <= _LABEL_TOKENS):
                    cut_text = str(reply.text).strip()
            for scope in self.scopes:
                scope.account.cut_text = cut_text
                if reply.tool_calls:
                    scope.heard_reply(reply)

    def failed(self, error: BaseException | None, response: LLMResult | None) -> None:
        self.scopes[0].account.last_call_failed = True
        if not self._was_cut:
            self.end(self.usage_reader.failed(error, response))

    def abandon(self) -> None:
        """Charge what has been streamed so far. If the end is heard after all, the rest is charged then."""
        owner = self.owner
        if owner and not (owner.done() or owner.cancelling() or owner is asyncio.current_task(owner.get_loop())):
            owner.add_done_callback(lambda _: self.abandon())  # It is a background task, and is still at work.
        elif self.is_open and (owner or self.has_streamed or self._thread == threading.get_ident()):
            self.end(self.usage_reader.failed(None, None))
        # Otherwise another thread is waiting for its turn or its reply, and will hear the end.

    def _owner_ended(self, owner: object) -> None:
        if self.is_open and not self.has_streamed:  # Another task may go on reading a stream.
            self.end(None)

    def end(self, usage: Usage | None, reply_id: str | None = None) -> None:
        """Charge what the call used, if anything, in the place of its holds."""
        if self.owner:
            self.owner.remove_done_callback(self._owner_ended)
        self.is_open, self.begun_here, self.owner = False, [], None
        self._usage, self._reply_id = usage, reply_id
        self.scopes[0].calls_under_way.discard(self)
        self.scopes[0].account.streams.discard(self)
        is_relayed = bool(usage and self._inner_calls and self._has_relayed(usage))
        if usage and not is_relayed:
            self._charge(usage)
            return
        if is_relayed:
            self._note_for_next_call(Usage(0, 0), None)
        for hold in self.holds:
            if isinstance(hold, RunHold):
                hold.release()
        if self._quotas:
            self._quotas.charge(
                Totals(), 0, self.holds, (self._forecast.key, 0) if is_relayed and self._forecast else None
            )

    def _has_relayed(self, usage: Usage) -> bool:
        """Whether the model has only passed on what other models gave it, as a router or a guard does."""
        if usage.estimated:
            passed_on = sum(text_tokens(call._prompt) for call in self._inner_calls)
            return (
                self._is_like_inner_output(usage.output) and text_tokens(self._prompt) <= 2 * passed_on + LARGE_CHANGE
            )
        if self._reply_id and any(call._reply_id == self._reply_id for call in self._inner_calls):
            return True
        sizes = [call._usage.tokens for call in self._inner_calls if call._usage]
        served, *requested = self.usage_reader.models
        return usage.tokens in (*sizes, sum(sizes)) and [served] != requested

    def _is_like_inner_output(self, estimate: int) -> bool:
        outputs = (call._usage.output if call._usage else call.usage_reader.output.tokens for call in self._inner_calls)
        return estimate <= 2 * sum(outputs)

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
        if before is not NO_USAGE:
            figures = {name: count - before[name] for name, count in figures.items()}  # type: ignore[assignment,literal-required]
        more: Tally = {"models": {model: figures}}
        if usage.estimated:
            more["estimated"] = True
        if price is None:
            more["unpriced"] = [model]
        self._note_for_next_call(usage, price)
        spent = Totals(figures["input_tokens"] + figures["output_tokens"], figures["cost"])
        account = self.scopes[0].account
        if all(each.account is not account for each in self.enforcers) and account.run.invocation.has_channel(
            AGENT_KEY
        ):
            note_unheld_spend(account, spent)  # Other middleware has made the call.
        charge_runs(self.scopes, self.enforcers, spent, more, self.holds)
        for enforcer in self.enforcers if self.has_streamed else ():
            if enforcer.budget._tried:  # A stream that has passed a limit would have been cut.
                _try_room(enforcer, NOTHING)
        if (quotas := self._quotas) and self._forecast:
            room = max(usage.tokens - self._forecast.estimate, usage.output, 1)
            quotas.charge(spent, figures["calls"], self.holds, (self._forecast.key, room))
            quotas.note_price(self.usage_reader, is_priced=price is not None)
        log_charge(self.scopes, model, spent.tokens, figures, quotas, estimated=usage.estimated, unpriced=price is None)

    def _note_for_next_call(self, usage: Usage, price: float | None) -> None:
        if forecast := self._forecast:
            for account in dict.fromkeys(scope.account for scope in self.scopes):
                with account.run.lock:
                    last = account.run.root.last_calls[forecast.key] = forecast.after(account.run, usage, price)
                    account.add({"last_calls": {forecast.key: last}})


def _try_room(enforcer: Enforcer, required: Quantity) -> None:
    enforcer.held_to(lambda budget: limits.room_reason(budget, enforcer.used(), required))
