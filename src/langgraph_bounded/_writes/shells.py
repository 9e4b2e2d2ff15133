"""The sync and the async wrapper. They do what a `Call` says, and decide nothing."""

from __future__ import annotations

import asyncio
import inspect
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from pydantic import ValidationError

from .._errors import UsageError
from .._langgraph.interceptors import with_request_checked
from ..ledgers._record import Record
from .call import Call, Step
from .guard import Guard
from .outcome import HeldBack


def sync_shell(guard: Guard, function: Callable[..., Any]) -> Callable[..., Any]:
    def guarded(*args: Any, **kwargs: Any) -> Any:
        call = Call(guard, args, kwargs)
        try:
            while (step := call.advance()) is not None:
                if isinstance(step, Record):
                    with call.reconciling(step):
                        call.answer = call.reconcile()
                else:
                    time.sleep(step)
            if not call.write:
                return call.result
            with call.write:
                call.write.begin()
                result = function(*args, **kwargs)
                _refuse_unfinished(guard, result, inspect.isawaitable(result))
                return call.write.returned(result)
        finally:
            try:
                if call.write:
                    call.write.finish()
            finally:  # Even after a KeyboardInterrupt on the way into the save, or the key would stay taken.
                if call.write:
                    call.write.stop_renewing()

    return guarded


def async_shell(guard: Guard, function: Callable[..., Any]) -> Callable[..., Any]:
    async def guarded(*args: Any, **kwargs: Any) -> Any:
        call = Call(guard, args, kwargs)
        body = with_request_checked(function, partial(_check_request, call)) if guard.has_interceptors else function
        while (step := await _advance(call)) is not None:
            if isinstance(step, Record):
                with call.reconciling(step):
                    answer = await asyncio.to_thread(call.reconcile)
                    call.answer = await answer if inspect.isawaitable(answer) else answer
            else:
                await asyncio.sleep(step)
        if not call.write:
            return call.result
        try:
            with call.write:
                call.write.begin()
                result = await body(*args, **kwargs)
                _refuse_unfinished(guard, result, inspect.iscoroutine(result))
                return call.write.returned(result)
        finally:
            await call.write.afinish()

    return guarded


async def _check_request(call: Call, arguments: Mapping[str, Any]) -> None:
    try:
        await asyncio.to_thread(call.inputs.check_request, arguments)
    except (UsageError, ValidationError) as refusal:
        raise HeldBack(refusal) from None


async def _advance(call: Call) -> Step | None:
    advancing = call.threads.submit(call.advance)
    try:
        return await call.threads.result_of(advancing)
    except GeneratorExit:
        advancing.add_done_callback(lambda _: call.write.stop_renewing() if call.write else None)
        raise
    except BaseException:
        # The claim may still get through, for a function that will now never start.
        advancing.cancel()
        advancing.add_done_callback(lambda _: call.threads.submit_save(call.write.save) if call.write else None)
        raise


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
