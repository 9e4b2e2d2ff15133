"""The sync and the async wrapper. They do what a `Call` says, and decide nothing."""

from __future__ import annotations

import asyncio
import inspect
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from langgraph.errors import GraphInterrupt
from pydantic import ValidationError

from .._errors import LedgerError, UncaughtUsageError, UsageError
from .._langgraph.interceptors import with_request_checked
from .._shared.fields import field_of
from .call import Action, Call
from .guard import Guard


def sync_shell(guard: Guard, function: Callable[..., Any]) -> Callable[..., Any]:
    def guarded(*args: Any, **kwargs: Any) -> Any:
        call = Call(guard, args, kwargs)
        try:
            while (action := call.advance()) is not Action.RUN:
                if action is Action.RETURN:
                    return call.result
                if action is Action.PAUSE:
                    time.sleep(call.pause)
                else:
                    with call.reconciling():
                        call.result = call.reconcile()
            try:
                with call.begin_attempt():
                    result = function(*args, **kwargs)
                _refuse_unfinished(guard, result, inspect.isawaitable(result))
            except BaseException as error:
                is_harmless = call.raised(error)
                call.threads.save_in_turn(call.save)
                _refuse_interrupt(guard, error, is_harmless)
                raise
            call.returned(result)
            call.threads.save_in_turn(call.save)
            return result
        finally:
            call.stop_renewing()

    return guarded


def async_shell(guard: Guard, function: Callable[..., Any]) -> Callable[..., Any]:
    async def guarded(*args: Any, **kwargs: Any) -> Any:
        call = Call(guard, args, kwargs)
        while (action := await _advance(call)) is not Action.RUN:
            if action is Action.RETURN:
                return call.result
            if action is Action.PAUSE:
                await asyncio.sleep(call.pause)
            else:
                with call.reconciling():
                    answer = await asyncio.to_thread(call.reconcile)
                    call.result = await answer if inspect.isawaitable(answer) else answer
        body = with_request_checked(function, partial(_check_request, call)) if guard.has_interceptors else function
        try:
            with call.begin_attempt():
                result = await body(*args, **kwargs)
            _refuse_unfinished(guard, result, inspect.iscoroutine(result))
        except _HeldBack as held:
            call.refused()
            await _save(call)
            raise held.refusal from None
        except GeneratorExit:  # The coroutine was abandoned, and can await nothing more.
            call.stop_renewing()
            raise
        except BaseException as error:
            is_harmless = call.raised(error)
            await _save(call)
            _refuse_interrupt(guard, error, is_harmless)
            raise
        call.returned(result)
        await _save(call)
        return result

    return guarded


class _HeldBack(BaseException):
    """Carries a refusal out past the interceptors, which might turn an `Exception` into a result to be stored."""

    def __init__(self, refusal: Exception) -> None:
        self.refusal = refusal


async def _check_request(call: Call, arguments: Mapping[str, Any]) -> None:
    try:
        await asyncio.to_thread(call.inputs.check_request, arguments)
    except (UsageError, ValidationError) as refusal:
        raise _HeldBack(refusal) from None


async def _advance(call: Call) -> Action:
    advancing = call.threads.submit(call.advance)
    try:
        return await call.threads.result_of(advancing)
    except (asyncio.CancelledError, LedgerError):
        # The claim may still get through, for a function that will now never start.
        if not advancing.cancel():
            advancing.add_done_callback(lambda _: call.threads.submit_save(call.withdraw))
        raise
    except GeneratorExit:
        advancing.add_done_callback(lambda _: call.stop_renewing())
        raise


async def _save(call: Call) -> None:
    try:
        await call.threads.result_of(call.threads.submit_save(call.save))
    except LedgerError as error:
        call.not_saved(error)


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


def _refuse_interrupt(guard: Guard, error: BaseException, is_harmless: bool) -> None:
    if is_harmless or not isinstance(error, GraphInterrupt):
        return
    who, fix = "interrupt() was called", "Ask first, and guard only the write. Or, if it always asks before it writes"
    if any(field_of(question.value, "type") == "mcp_elicitation" for question in error.args[0]):
        who, fix = "The MCP server asked a question (an elicitation)", "If the server always asks before it writes"
    # A tool node would take any other error for the write's own, and the developer would never see the fix.
    raise UncaughtUsageError(
        f"{who} inside the guarded write {guard.options.name!r}, which is now unknown, so a resume cannot enter it "
        f"again. {fix}, pass not_applied=GraphInterrupt (from langgraph.errors), and release this record."
    ) from error
