"""The callback handler that hears of model and tool calls, asks the meters around them, and charges what they used."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage
from langchain_core.outputs import LLMResult
from langchain_core.tracers.context import register_configure_hook

from .._history.unfinished import why_unfinished
from .._langgraph.callbacks import SyncOrAsync, hide_errors_of, withdraw_start
from .._langgraph.namespaces import namespace_in
from .._metering.usage import Usage
from .enforcer import Enforcer
from .model_calls import OpenCall
from .quotas import QuotaCall, QuotaMeter
from .stopping import keep_from_caches
from .tools import SubAgents, ToolRun


class MeterLike(QuotaMeter, Protocol):
    """What the listener uses of a `Meter`."""

    enforcer: Enforcer | None
    sub_agents: SubAgents | None
    calls_under_way: set[UUID]


class _HeardCall:
    """A model call, with the meters around it, innermost first. Of several listeners, the first reads its stream."""

    def __init__(self, call: OpenCall, first_listener: BoundedListener) -> None:
        self.call, self.first_listener = call, first_listener
        self.meters: list[MeterLike] = []
        self.enforcers: list[Enforcer] = []
        self.quotas: QuotaCall | None = None

    def neighbours(self) -> list[QuotaCall]:
        """The other calls under quotas that are under way directly in this call's meters."""
        calls = (_model_calls.get(run_id) for meter in self.meters for run_id in list(meter.calls_under_way))
        return [call.quotas for call in calls if call and call.quotas and call is not self]

    def admit_chunk(self) -> None:
        if self.quotas:
            self.quotas.has_streamed = True
        for enforcer in self.enforcers:
            enforcer.admit_chunk()


class _HeardTool(NamedTuple):
    """A tool call, with the meters that have admitted it."""

    tool: ToolRun
    meters: list[MeterLike]


# By LangChain's run id, for the whole process, since a call may be heard by several listeners.
_model_calls: dict[UUID, _HeardCall] = {}
_tool_calls: dict[UUID, _HeardTool] = {}


class BoundedListener(BaseCallbackHandler):
    """Tells the meters of each model and tool call. It runs inline, so that it can refuse a call by raising.

    Args:
        find_meters: Gives the meters around a call, innermost first, from the namespace of the task that makes it.
    """

    run_inline = True
    raise_error = True
    ignore_retriever = ignore_retry = ignore_custom_event = True

    def __init__(
        self,
        find_meters: Callable[[str], Sequence[MeterLike]],
        on_chain_start: Callable[[Mapping[str, Any]], None] | None = None,
    ) -> None:
        self._find_meters, self._on_chain_start = find_meters, on_chain_start

    @property
    def ignore_chain(self) -> bool:
        return self._on_chain_start is None

    def on_chain_start(self, serialized: Any, inputs: Any, **details: Any) -> None:
        assert self._on_chain_start
        self._on_chain_start(details)

    def _start(self, serialized: Any, prompts: Any, *, run_id: UUID, **details: Any) -> None:
        try:
            if (heard := self._admit(serialized, prompts, run_id, details)) and heard.quotas:
                heard.quotas.admit(heard.neighbours())
        except BaseException as error:
            self._withdraw(run_id, "on_llm_error", error)
            raise

    async def _astart(self, serialized: Any, prompts: Any, *, run_id: UUID, **details: Any) -> None:
        try:
            if (heard := self._admit(serialized, prompts, run_id, details)) and heard.quotas:
                await heard.quotas.aadmit(heard.neighbours())
        except BaseException as error:
            self._withdraw(run_id, "on_llm_error", error)
            raise

    on_chat_model_start = on_llm_start = SyncOrAsync(_start, _astart)

    def _admit(self, serialized: Any, prompts: Any, run_id: UUID, details: dict[str, Any]) -> _HeardCall | None:
        """Ask the meters that no other listener has asked. Return the call, if there were any, for its quotas."""
        if (heard := _model_calls.get(run_id)) is None:
            # A chat model's one prompt is a list of messages, and a plain model's is a string.
            prompt = prompts if isinstance(prompts[0], str) else prompts[0]
            heard = _HeardCall(OpenCall(prompt, serialized, details), self)
        meters = [meter for meter in self._find_meters(heard.call.namespace) if meter not in heard.meters]
        if not meters:
            return None
        _model_calls[run_id] = heard
        heard.meters += meters
        heard.enforcers += [meter.enforcer for meter in meters if meter.enforcer]
        heard.meters[0].calls_under_way.add(run_id)
        for meter in meters:
            if meter.enforcer:
                meter.enforcer.admit_model_call(heard.call, heard.enforcers)
            if meter.sub_agents:
                meter.sub_agents.admit_model_call(heard.call)
        if heard.quotas:
            heard.quotas.settle(None)  # The new meters may name its quotas too, so all holds are taken anew.
        heard.quotas = QuotaCall.around(heard.call, heard.meters)
        return heard

    def _withdraw(self, run_id: UUID, error_event: str, error: BaseException) -> None:
        """Forget a call that will not start."""
        _settle(run_id, lambda call: None)
        _end_tool_call(run_id)
        withdraw_start(self, error_event, error, run_id=run_id)

    def on_llm_new_token(self, token: Any, *, run_id: UUID, chunk: Any = None, **details: Any) -> None:
        if (heard := _model_calls.get(run_id)) and heard.first_listener is self:
            heard.call.usage_reader.streamed(token, chunk)
            heard.admit_chunk()

    def on_stream_event(self, event: Any, *, run_id: UUID, **details: Any) -> None:
        if (heard := _model_calls.get(run_id)) and heard.first_listener is self:
            heard.call.usage_reader.streamed_event(event)
            heard.admit_chunk()

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **details: Any) -> None:
        if heard := _settle(run_id, lambda call: call.usage_reader.replied(response)):
            reply = getattr(next(iter(response.generations and response.generations[0]), None), "message", None)
            if not isinstance(reply, AIMessage):
                return
            # The node may return only its text, in which a cache could not see that it was unfinished.
            if why_unfinished(reply):
                keep_from_caches(heard.meters[0].account, "no_answer")
            for meter in heard.meters if reply.tool_calls else ():
                if meter.sub_agents:
                    meter.sub_agents.heard_reply(reply)

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **details: Any) -> None:
        _settle(run_id, lambda call: call.usage_reader.failed(error, details.get("response")))

    def on_tool_start(self, serialized: Any, input_str: str, *, run_id: UUID, **details: Any) -> None:
        if run_id not in _tool_calls:
            name, namespace = (serialized or {}).get("name", ""), namespace_in(details.get("metadata"))
            tool = ToolRun(name, namespace, details.get("tool_call_id"), details.get("inputs"))
            tool.enter()
            _tool_calls[run_id] = _HeardTool(tool, [])
        tool, asked = _tool_calls[run_id]
        try:
            for meter in self._find_meters(tool.namespace):
                if meter.sub_agents and meter not in asked:
                    asked.append(meter)
                    meter.calls_under_way.add(run_id)
                    meter.sub_agents.admit_tool_call(tool)
        except BaseException as error:
            self._withdraw(run_id, "on_tool_error", error)
            raise
        if not asked:
            self.on_tool_end(None, run_id=run_id)

    def on_tool_end(self, output: Any, *, run_id: UUID, **details: Any) -> None:
        for meter in _tool_calls[run_id].meters if run_id in _tool_calls else ():
            if meter.sub_agents:
                meter.sub_agents.heard_result(output)
        _end_tool_call(run_id)

    def on_tool_error(self, error: BaseException, *, run_id: UUID, **details: Any) -> None:
        _end_tool_call(run_id)


def _end_tool_call(run_id: UUID) -> None:
    if ended := _tool_calls.pop(run_id, None):
        tool, meters = ended
        tool.has_ended = True
        for meter in meters:
            meter.calls_under_way.discard(run_id)


def _settle(run_id: UUID, read_usage: Callable[[OpenCall], Usage | None]) -> _HeardCall | None:
    """Charge a model call that has ended, unless another listener has."""
    if (heard := _model_calls.pop(run_id, None)) is None:
        return None
    heard.meters[0].calls_under_way.discard(run_id)
    try:
        if usage := read_usage(heard.call):
            scopes = heard.quotas.scopes if heard.quotas else {}
            with heard.meters[0].account.run.wide.lock:
                heard.call.charge(usage, [meter.account for meter in heard.meters], scopes)
                release_reservations(heard.enforcers, usage.tokens)
    finally:
        if heard.quotas:
            heard.quotas.settle(heard.call.spent)
    return heard


def release_reservations(enforcers: Sequence[Enforcer], tokens: int) -> None:
    for enforcer in enforcers:
        if enforcer.reserved:
            with enforcer.account.run.wide.lock:
                enforcer.release(tokens)


def abandon(run_id: UUID) -> None:
    """End a call whose end was never heard, as after a cancellation. What it had streamed is charged."""
    _end_tool_call(run_id)
    _settle(run_id, lambda call: call.usage_reader.failed(None, None))


current_listener: ContextVar[BoundedListener | None] = ContextVar("bounded_listener", default=None)

# LangChain adds this variable's handler to every call. It never removes a hook, so there is only this one.
register_configure_hook(current_listener, inheritable=True)
hide_errors_of(BoundedListener)
