"""One run of a tool that has a `ToolLimit`: it is refused, or run within its timeout."""

from __future__ import annotations

import asyncio
import contextvars
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from typing import Any, cast
from uuid import UUID
from weakref import WeakKeyDictionary

from langchain_core.utils.uuid import uuid7

from .._history.calls import error_answer
from .._langgraph.namespaces import namespace_in
from .._langgraph.tool_bodies import noting_handled_errors
from .._langgraph.tool_runs import ToolRuns
from .._shared import context
from .._shared.threads import BriefLock
from .batches import give_back_call
from .enforcer import enforcers_of
from .routers_around import routers_around
from .scope import scopes_of_config
from .tool_limits import ToolUse, limits_for, refusal_by
from .tools import running_tool

_TIMED_OUT = (
    "Result unknown: {name} timed out after {seconds:g} s. "
    "The call may have taken effect, so check before you repeat it."
)

limited_uses: WeakKeyDictionary[UUID, ToolUse] = WeakKeyDictionary()
"""By LangChain's run id, the calls that have been counted here. The meter hears how they end."""

# A verdict and its count are one step, and may concern several runs. It is never taken under a run's lock.
_deciding = BriefLock()


class LimitedCall:
    """Makes the run with `call` or `acall`, given `BaseTool.run` or `arun`."""

    def __init__(self, tool: Any, use: ToolUse, *, may_be_of_batch: bool) -> None:
        self._tool, self._use, self._call_id, self._may_be_of_batch = tool, use, use.call_id, may_be_of_batch
        self._seconds = min((cast("float", t) for each in use.limits if (t := each.limit.timeout)), default=None)
        self._writes: dict[str, str] = {}
        if use.call_id is None and tool.handle_tool_error:  # Its result is then bare text, also after an error.
            self._tool = noting_handled_errors(tool, lambda error: use.end(has_failed=True))

    def call(self, run: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        if refusal := self._admit(options):
            return self._answer(refusal)
        if self._seconds is None:
            return run(self._tool, *args, **options)
        result = Future[Any]()

        def work() -> None:
            context.running_writes.set((*context.running_writes.get(), self._writes))
            try:
                result.set_result(run(self._tool, *args, **options))
            except BaseException as error:
                result.set_exception(error)

        # A pool would wait for a tool that hangs, at the latest when the process exits.
        threading.Thread(target=contextvars.copy_context().run, args=(work,), name="bounded-tool", daemon=True).start()
        return result.result() if wait([result], min(self._seconds, threading.TIMEOUT_MAX)).done else self._time_out()

    async def acall(self, arun: Callable[..., Awaitable[Any]], /, *args: Any, **options: Any) -> Any:
        if refusal := self._admit(options):
            return self._answer(refusal)
        token = context.running_writes.set((*context.running_writes.get(), self._writes))
        try:
            async with (timeout := asyncio.timeout(self._seconds)):
                return await arun(self._tool, *args, **options)
        except Exception:
            if not timeout.expired():  # Otherwise the error is only what a client has made of the cancellation.
                raise
        finally:
            context.running_writes.reset(token)
        return self._time_out()

    def _admit(self, options: dict[str, Any]) -> str | None:
        """Count the call, and return its answer if it must not run."""
        use = self._use
        batch = use.find_batch() if self._may_be_of_batch else None
        with _deciding:
            waiting = use.waiting_in(batch)
            if use.call_id is None and waiting:  # A node that runs calls by hand may pass on only their arguments.
                use.call_id = waiting[0]
            if use.is_repeat():
                refusal = use.attempts.get("answer")
            elif refusal := refusal_by(use.limits, waiting.index(use.call_id) if use.call_id in waiting else 0):
                use.refuse(refusal)
                if batch and use.is_in_own_task:
                    give_back_call(use.account, batch, use.call_id)
            if not refusal:
                use.start()
                options["run_id"] = options.get("run_id") or uuid7()
                limited_uses[options["run_id"]] = use
        return refusal

    def _time_out(self) -> Any:
        text = _TIMED_OUT.format(name=self._use.name, seconds=self._seconds)
        self._use.time_out(text)
        for identity, name in self._writes.copy().items():
            # The write may still land in its thread, and settle its own id. Nobody will get its result.
            context.note_write(f"{identity} cut short", name, "unknown")
        return self._answer(text)

    def _answer(self, text: str) -> Any:
        """A tool that is given no call's id returns its content alone."""
        return text if self._call_id is None else error_answer({"id": self._call_id, "name": self._use.name}, text)


def _limited_call(tool: Any, options: dict[str, Any]) -> LimitedCall | None:
    scopes, namespace = scopes_of_config(options), namespace_in(options.get("metadata"))
    holders = [(each.budget, each.account.run) for each in enforcers_of(scopes)]
    holders += [(router.budget, router.scope.account.run) for router in routers_around(scopes)]
    # A tool that another one calls in the same task is a part of that call, unless it has a limit by name.
    caller = running_tool()
    part_of = caller.name if caller and namespace in ("", caller.namespace) else None
    if part_of == tool.name or not (limits := limits_for(tool.name, holders, or_any=part_of is None)):
        return None
    use = ToolUse(scopes, tool.name, namespace, options, limits)
    return LimitedCall(tool, use, may_be_of_batch=part_of is None)


ToolRuns.maker_for = _limited_call
