"""Tells a whole result, which may be stored, from one that must not answer for anyone else."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage
from langchain_core.outputs import LLMResult
from langchain_core.runnables import RunnableConfig
from langchain_core.tracers.context import register_configure_hook

from .._history.fresh_ids import messages_in
from .._history.unfinished import ended_early
from .._langgraph.questions import may_have_used_resume
from .._retry.facts import is_mcp_error
from .._shared.context import tell_stop_watchers, watching_stops
from .._shared.fields import field_of


class _ReplyListener(BaseCallbackHandler):
    """Hears a reply that ended early. A function may return only its text, which does not show that."""

    run_inline = True
    ignore_chain = ignore_agent = ignore_retriever = ignore_custom_event = True

    def on_llm_end(self, response: LLMResult, **details: Any) -> None:
        for generation in (each for choices in response.generations for each in choices):
            reply = getattr(generation, "message", None)
            if not isinstance(reply, AIMessage):  # A model that completes text.
                reply = AIMessage(generation.text, response_metadata=generation.generation_info or {})
            if ended_early(reply):
                tell_stop_watchers("no_answer")


_LISTENER = _ReplyListener()
# LangChain adds this variable's handler to every call that starts in the context.
_listener: ContextVar[_ReplyListener | None] = ContextVar("bounded_cache_listener", default=None)
register_configure_hook(_listener, inheritable=True)


class Watch:
    """Watches the attempts of one call."""

    _stops: Sequence[str] = ()
    """A reason for each stop, and each reply that ended early, in the last attempt."""

    @contextmanager
    def attempt(self) -> Iterator[None]:
        token = _listener.set(_LISTENER)
        try:
            with watching_stops() as self._stops:
                yield
        finally:
            _listener.reset(token)

    def is_whole(self, result: object, config: RunnableConfig) -> bool:
        """Whether `result`, which the last attempt gave under `config`, may be stored."""
        # One caller's spent budget, or one person's approval, must not answer for everyone who comes after.
        if self._stops or may_have_used_resume(config) or is_mcp_error(result):
            return False
        messages = messages_in(result)
        while messages and field_of(messages[-1], "tool_call_id"):  # Tool results before these are history.
            if field_of(messages.pop(), "status") == "error":
                return False
        return not ended_early(next((each for each in reversed(messages) if isinstance(each, AIMessage)), None))
