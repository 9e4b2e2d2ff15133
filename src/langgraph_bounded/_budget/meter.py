"""The meter: charges every model call made inside it to the running task, and holds them to a budget."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler, BaseCallbackManager
from langchain_core.outputs import LLMResult
from langchain_core.tracers.context import register_configure_hook

from .. import _clock
from .._errors import BudgetExceeded, UsageError
from .._langgraph import Task, current_task, function_of
from . import limits, prices
from .budget import Budget
from .channel import account_of, metered_account, missing_mixin
from .run import Account, Run, Totals
from .stops import mark_stopped
from .tally import Tally, fresh
from .usage import ModelCall, Usage

current_meter: ContextVar[Meter | None] = ContextVar("bounded_meter", default=None)

# Registered once: LangChain never removes a hook.
register_configure_hook(current_meter, inheritable=True)


def task_and_account(user: str) -> tuple[Task | None, Account]:
    """Outside a graph, or in a plain graph that a metered node called, an account that nothing stores."""
    task = current_task()
    account = account_of(task) if task else None
    if task and account is None and current_meter.get() is None:
        raise UsageError(missing_mixin(user, task.name))
    return task, account or Run(fresh()).account("", task.name if task else user)


def standing(account: Account, meter: Meter | None) -> tuple[Totals, int]:
    """What the account's run has used, and the tokens reserved by others than `meter` and those around it.

    Read as one, or tokens that move from the second to the first in between would count twice.
    """
    root = account.run.root
    with root.lock:
        reserved = root.reserved
        if reserved and meter:
            reserved -= sum(m._reserved for m in meter.chain() if m.account.run.root is root)
        return account.used(), reserved


class ModelListener(BaseCallbackHandler):
    """Hears only of model calls, in the caller's own thread and context, and can refuse them."""

    run_inline = True
    raise_error = True
    ignore_chain = ignore_agent = ignore_retriever = ignore_retry = ignore_custom_event = True


class Meter(ModelListener):
    """One call of a metered function. Meters nest, and each run around a model call is charged once.

    Args:
        node: The wrapper that opens this meter, to tell whether it is the whole node.
        enforces: False if the budget is only there for `remaining` and `@retrying` to read.
        skips: Whether a refusal ends the call with no update, and does not raise.
        is_proof: Whether this meter shows that the loop's model calls are metered.
    """

    fallback: Any = None

    def __init__(
        self,
        task: Task | None,
        account: Account,
        budget: Budget | None = None,
        *,
        node: object = None,
        reserve: int = 0,
        enforces: bool = True,
        skips: bool = False,
        is_proof: bool = True,
    ) -> None:
        self.task, self.account, self.budget, self.skips = task, account, budget, skips
        self._node, self._reserve, self._is_proof = node, reserve, is_proof
        self._enforces = enforces and budget is not None
        self.refusal: BudgetExceeded | None = None
        self._outer = current_meter.get()
        self._calls: dict[UUID, tuple[Meter, ModelCall]] = self._outer._calls if self._outer else {}
        self._reserved = 0
        self._manager: BaseCallbackManager | None = None

    def __enter__(self) -> None:
        self._tokens = current_meter.set(self), metered_account.set(self.account)
        self.account.budget = self.budget or self.account.budget
        # A thread that is handed the node's config, but not its context, finds the meter here.
        if self.task and not self._outer:
            manager = self.task.config.get("callbacks")
            if isinstance(manager, BaseCallbackManager):
                self._manager = manager
                manager.add_handler(self)

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        if self._calls:
            self._settle_abandoned()
        if self._manager:
            self._manager.remove_handler(self)
        current_meter.reset(self._tokens[0])
        metered_account.reset(self._tokens[1])
        with self.account.run.lock:
            self._release(self._reserved)
            if self._is_proof:
                self.account.entry["metered"] = 1
        skipped = self.skips and self.refused_with(error)
        if error is None:
            self._require_prices()
        if (error is None or skipped) and self._is_whole_node():
            assert self.task
            self.account.save(self.task)
        return skipped

    def _settle_abandoned(self) -> None:
        for run_id, (meter, _) in list(self._calls.items()):
            if meter is self:
                self.on_llm_error(None, run_id=run_id)

    def _is_whole_node(self) -> bool:
        invocation = self.account.run.invocation
        if not (self._node and invocation and invocation.checkpointed):
            return False
        node = invocation.node(self.account.node)
        return self._node is node or self._node is function_of(node)

    def refused_with(self, error: BaseException | None) -> bool:
        if isinstance(error, BaseExceptionGroup):
            return all(map(self.refused_with, error.exceptions))
        return error is not None and error is self.refusal

    def before(self) -> None:
        """Admit the call. One at a time, so that each sees the reservations before it."""
        if self._enforces:
            run = self.account.run
            with run.lock:
                self._check(self._reserve)
                self._reserved = self._reserve
                run.root.reserved += self._reserve

    async def _until_deadline(self, result: Awaitable[Any], seconds: float) -> Any:
        timeout = asyncio.timeout(seconds)
        try:
            async with timeout:
                return await result
        except TimeoutError:
            if not timeout.expired():
                raise
        raise self.refuse("deadline")

    def awaited(self, result: Awaitable[Any]) -> Awaitable[Any]:
        seconds = self.seconds_left() if self._enforces else None
        return result if seconds is None else self._until_deadline(result, seconds)

    def after(self, result: Any) -> Any:
        return result

    def chain(self) -> Iterator[Meter]:
        meter: Meter | None = self
        while meter:
            yield meter
            meter = meter._outer

    def seconds_left(self) -> float | None:
        if not self.budget or self.budget.deadline is None:
            return None
        return limits.seconds_left(self.budget, self.account.seconds_used(), _clock.now())

    def _require_prices(self) -> None:
        if self.budget and self.budget.cost is not None and (unpriced := self.account.run.root.unpriced):
            prices.require_prices(unpriced)

    def _check(self, tokens: int = 0) -> None:
        assert self.budget
        self._require_prices()
        used, reserved = standing(self.account, current_meter.get() or self)
        if reason := limits.spent_reason(self.budget, used, _clock.now(), max(tokens, 1) + reserved):
            raise self.refuse(reason)

    def refuse(self, reason: str) -> BudgetExceeded:
        # The mark stays even if the node swallows the exception, so that its reply cannot pass for an answer.
        if self.refusal is None:
            mark_stopped(self.task, self.account, "limit_reached", reason)
            self.refusal = BudgetExceeded(self.account.report())
        return self.refusal

    def _release(self, tokens: int) -> None:
        if self._reserved:
            tokens = min(tokens, self._reserved)
            self._reserved -= tokens
            self.account.run.root.reserved -= tokens

    def charge(self, tokens: int, cost: float, more: Tally) -> None:
        charged: list[Run] = []
        for meter in self.chain():
            account = meter.account
            with account.run.lock:
                if account.run.root not in charged:
                    charged.append(account.run.root)
                    spent: Tally = {"tokens": tokens, "cost": cost, "metered": 1}
                    spent["nodes"] = {account.node: {"tokens": tokens, "cost": cost}}
                    account.add(spent | more)
                meter._release(tokens)

    def admit_model_call(self, metadata: Mapping[str, Any]) -> None:
        if self._enforces:
            self._check()

    def _start(self, serialized: Any, prompt: Sequence[Any], run_id: UUID, metadata: Any) -> None:
        # Each meter around the call is told of it. The first to hear acts for all.
        if run_id in self._calls:
            return
        innermost = current_meter.get() or self
        for meter in innermost.chain():
            meter.admit_model_call(metadata or {})
        innermost.follow(serialized, prompt, run_id, metadata)

    def follow(self, serialized: Any, prompt: Sequence[Any], run_id: UUID, metadata: Any) -> None:
        """Charge this model call here when it ends."""
        self._calls[run_id] = self, ModelCall(prompt, metadata or {}, (serialized or {}).get("name", "model"))

    def _settle(self, call: ModelCall, usage: Usage | None) -> None:
        if usage:
            cost = prices.cost_of(usage, call.models, call.provider)
            more: Tally = {"estimated": True} if usage.estimated else {}
            if cost is None:
                more["unpriced"] = [call.models[0]]
            self.charge(usage.tokens, cost or 0.0, more)

    def on_chat_model_start(self, serialized: Any, messages: Any, *, run_id: UUID, **kwargs: Any) -> None:
        self._start(serialized, messages[0], run_id, kwargs.get("metadata"))

    def on_llm_start(self, serialized: Any, prompts: Any, *, run_id: UUID, **kwargs: Any) -> None:
        self._start(serialized, prompts, run_id, kwargs.get("metadata"))

    def on_llm_new_token(self, token: Any, *, run_id: UUID, chunk: Any = None, **kwargs: Any) -> None:
        meter, call = self._calls.get(run_id, (None, None))
        if call and self is meter:
            call.streamed(token, chunk)

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **kwargs: Any) -> None:
        meter, call = self._calls.pop(run_id, (None, None))
        if meter and call:
            meter._settle(call, call.replied(response))

    def on_llm_error(self, error: BaseException | None, *, run_id: UUID, **kwargs: Any) -> None:
        meter, call = self._calls.pop(run_id, (None, None))
        if meter and call:
            meter._settle(call, call.failed(error, kwargs.get("response")))
