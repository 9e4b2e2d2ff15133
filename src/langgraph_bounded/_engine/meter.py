"""The callback handler of an invocation. It admits each model call and tool that starts, and charges what they used."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping
from typing import Any
from uuid import UUID
from weakref import WeakKeyDictionary

from langchain_core.outputs import LLMResult
from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.tracers.context import register_configure_hook

from .._langgraph.callbacks import SyncOrAsync, handler_in, hide_errors_of, withdraw_start
from .._langgraph.namespaces import namespace_in
from .limited_call import limited_uses
from .model_calls import ModelCall
from .scope import Listener, place, scopes_around
from .tools import ToolRun, is_sub_agent_of_timed_out_tool

# By LangChain's run id. It keeps that object for as long as the call can still end, so none is left behind here.
_model_calls: WeakKeyDictionary[UUID, ModelCall] = WeakKeyDictionary()
_tool_runs: WeakKeyDictionary[UUID, ToolRun] = WeakKeyDictionary()


class Meter(Listener):
    """It runs inline, so that it can refuse a call by raising. That of a nested graph takes its place there."""

    run_inline = True
    raise_error = True
    ignore_retriever = ignore_retry = ignore_custom_event = True
    ignore_chain = True
    on_chain: Callable[[Meter, Mapping[str, Any]], None] | None = None

    def hear_chains(self, on_chain: Callable[[Meter, Mapping[str, Any]], None]) -> None:
        """Have `on_chain` called with the details of each chain, graph and task that starts."""
        self.on_chain, self.ignore_chain = on_chain, False

    def on_chain_start(self, serialized: Any, inputs: Any, **details: Any) -> None:
        assert self.on_chain
        self.on_chain(self, details)

    def _start(self, serialized: Any, prompts: Any, *, run_id: UUID, **details: Any) -> None:
        if call := self._new_call(serialized, prompts, run_id, details):
            try:
                call.admit()
            except BaseException as error:
                self._withdraw(call, run_id, error)
                raise

    async def _astart(self, serialized: Any, prompts: Any, *, run_id: UUID, **details: Any) -> None:
        if call := self._new_call(serialized, prompts, run_id, details):
            try:
                await call.aadmit()
            except BaseException as error:
                self._withdraw(call, run_id, error)
                raise

    on_chat_model_start = on_llm_start = SyncOrAsync(_start, _astart)

    def _new_call(self, serialized: Any, prompts: Any, run_id: UUID, details: dict[str, Any]) -> ModelCall | None:
        """It is `None` outside any scope, and if merged configs have brought a second meter that has heard of it."""
        namespace = namespace_in(details.get("metadata"))
        if is_sub_agent_of_timed_out_tool(namespace):  # Also after its run has ended, when no budget holds it.
            withdraw_start(self, "on_llm_error", asyncio.CancelledError(), run_id=run_id)
            raise asyncio.CancelledError
        if run_id in _model_calls or not (scopes := scopes_around(self, namespace)):
            return None
        # A chat model's one prompt is a list of messages, and a plain model's is a string.
        prompt = prompts if isinstance(prompts[0], str) else prompts[0]
        call = _model_calls[run_id] = ModelCall(scopes, namespace, prompt, serialized, details)
        call.listener = self
        return call

    def _withdraw(self, call: ModelCall, run_id: UUID, error: BaseException) -> None:
        del _model_calls[run_id]
        call.end(None)
        withdraw_start(self, "on_llm_error", error, run_id=run_id)

    def _token(self, token: Any, *, run_id: UUID, chunk: Any = None, **details: Any) -> None:
        if (call := self._own_call(run_id)) and call.usage_reader.streamed(token, chunk):
            call.admit_chunk()

    async def _atoken(self, token: Any, *, run_id: UUID, chunk: Any = None, **details: Any) -> None:
        if (call := self._own_call(run_id)) and call.usage_reader.streamed(token, chunk):
            await call.aadmit_chunk()

    def _event(self, event: Any, *, run_id: UUID, **details: Any) -> None:
        if (call := self._own_call(run_id)) and call.usage_reader.streamed_event(event):
            call.admit_chunk()

    async def _aevent(self, event: Any, *, run_id: UUID, **details: Any) -> None:
        if (call := self._own_call(run_id)) and call.usage_reader.streamed_event(event):
            await call.aadmit_chunk()

    on_llm_new_token, on_stream_event = SyncOrAsync(_token, _atoken), SyncOrAsync(_event, _aevent)

    def _own_call(self, run_id: UUID) -> ModelCall | None:
        call = _model_calls.get(run_id)
        return call if call and call.listener is self else None

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **details: Any) -> None:
        if call := _model_calls.pop(run_id, None):
            call.replied(response)

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **details: Any) -> None:
        if call := _model_calls.pop(run_id, None):
            call.failed(error, details.get("response"))

    def on_tool_start(self, serialized: Any, input_str: str, *, run_id: UUID, **details: Any) -> None:
        namespace = namespace_in(details.get("metadata"))
        if run_id in _tool_runs or not (scopes := scopes_around(self, namespace)):
            return
        name = (serialized or {}).get("name", "")
        use = limited_uses.pop(run_id, None) if limited_uses else None
        tool = _tool_runs[run_id] = ToolRun(scopes, name, namespace, details, use)
        try:
            tool.admit()
        except BaseException as error:
            tool.use.withdraw()
            self.on_tool_error(error, run_id=run_id)
            withdraw_start(self, "on_tool_error", error, run_id=run_id)
            raise

    def on_tool_end(self, output: Any, *, run_id: UUID, **details: Any) -> None:
        if tool := _tool_runs.pop(run_id, None):
            tool.returned(output)

    def on_tool_error(self, error: BaseException, *, run_id: UUID, **details: Any) -> None:
        if tool := _tool_runs.pop(run_id, None):
            tool.raised(error)


class _MeterInReach:
    """Gives a meter to a call that has replaced its callbacks, or that is in a scope outside any graph."""

    _without_a_graph = Meter()

    def get(self) -> Listener | None:
        found = handler_in(var_child_runnable_config.get(), Listener)
        return found or (self._without_a_graph if place.get().scope else None)


# LangChain asks this hook for every call that has no `Meter`. It never removes a hook, so there is only this one.
register_configure_hook(_MeterInReach(), inheritable=True, handle_class=Meter)  # type: ignore[arg-type]
hide_errors_of(Meter)
