"""The sync and the async wrapper. They do what a `Call` says, and decide nothing."""

from __future__ import annotations

import asyncio
import concurrent.futures
import inspect
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from langgraph.errors import GraphInterrupt

from .._errors import LedgerError, UsageError
from .attempt import mark_leaving_guard
from .call import Call, Guard, Step


def sync_shell(guard: Guard, function: Callable[..., Any]) -> Callable[..., Any]:
    def guarded(*args: Any, **kwargs: Any) -> Any:
        call = Call(guard, args, kwargs)
        while (step := call.advance()) is not Step.RUN:
            if step is Step.RETURN:
                return call.result
            if step is Step.PAUSE:
                time.sleep(call.pause)
            else:
                with call.reconciling():
                    call.result = call.reconcile()
        try:
            with call.attempt:
                result = function(*args, **kwargs)
            _refuse_unfinished(guard, result, inspect.isawaitable(result))
        except BaseException as error:
            call.raised(error)
            _leave(guard, error)
            raise
        else:
            call.returned(result)
            return result
        finally:
            call.stop_renewing()

    return guarded


def async_shell(guard: Guard, function: Callable[..., Any]) -> Callable[..., Any]:
    async def guarded(*args: Any, **kwargs: Any) -> Any:
        call = Call(guard, args, kwargs)
        while (step := await _advance(guard, call)) is not Step.RUN:
            if step is Step.RETURN:
                return call.result
            if step is Step.PAUSE:
                await asyncio.sleep(call.pause)
            else:
                with call.reconciling():
                    answer = await asyncio.to_thread(call.reconcile)
                    call.result = await answer if inspect.isawaitable(answer) else answer
        try:
            with call.attempt:
                result = await function(*args, **kwargs)
            _refuse_unfinished(guard, result, inspect.iscoroutine(result))
        except GeneratorExit:  # The coroutine was abandoned, and can await nothing more.
            call.stop_renewing()
            raise
        except BaseException as error:
            await _finish(guard, call.raised, error)
            _leave(guard, error)
            raise
        await _finish(guard, call.returned, result)
        return result

    return guarded


async def _advance(guard: Guard, call: Call) -> Step:
    threads = guard.options.ledger._threads.get()
    advancing = threads.submit(call.advance)

    def withdraw() -> None:
        concurrent.futures.wait([advancing])
        call.withdraw()

    try:
        return await asyncio.wrap_future(advancing)
    except asyncio.CancelledError:
        # The claim may still get through, for a function that will now never start.
        if not advancing.cancel():
            with suppress(LedgerError):
                threads.submit(withdraw)
        raise
    except GeneratorExit:
        advancing.add_done_callback(lambda _: call.stop_renewing())
        raise


async def _finish(guard: Guard, record: Callable[[Any], None], outcome: object) -> None:
    try:
        await guard.options.ledger._threads.get().run(record, outcome)
    except LedgerError:  # No worker is left, and the caller must still get its own outcome.
        record(outcome)


def _refuse_unfinished(guard: Guard, result: object, is_awaitable: bool) -> None:
    if is_awaitable or inspect.isgenerator(result) or inspect.isasyncgen(result):
        if inspect.iscoroutine(result):
            result.close()
        kind, fix = (
            ("an awaitable", "Make it an async def, and await the write inside it.")
            if is_awaitable
            else ("a generator", "Do the write inside it, and return a list.")
        )
        raise UsageError(
            f"{guard.parameters.function_name}() returned {kind}, whose work would happen outside @idempotent. {fix}"
        )


def _leave(guard: Guard, error: BaseException) -> None:
    mark_leaving_guard(error)
    if isinstance(error, GraphInterrupt):
        raise UsageError(
            f"interrupt() was called inside the guarded write {guard.options.name!r}, which a resume cannot "
            "enter again. Ask first, and guard only the write: move it into a function of its own."
        ) from error
