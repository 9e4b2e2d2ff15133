"""Notices whether a sub-agent ran a tool inside a tool call, whose retry would then run that tool again."""

from __future__ import annotations

from contextvars import ContextVar
from traceback import walk_tb
from typing import Any, Self

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import BaseMessage, ToolMessage
from langchain_core.runnables.config import ensure_config
from langchain_core.tracers.context import register_configure_hook
from langgraph.pregel import Pregel

from .._langgraph.questions import may_have_used_resume
from .classifier import causes_of, classify

# LangChain adds this handler to every run that starts in the context, even to one that is given its own callbacks.
_current: ContextVar[SubAgentWatch | None] = ContextVar("bounded_sub_agent_watch", default=None)
register_configure_hook(_current, inheritable=True)


class SubAgentWatch(BaseCallbackHandler):
    """Listens, inside its `with` block, to one call of the tool `name`.

    A sub-agent is any graph that the tool runs, or a loop in the tool itself that calls a model and then tools.
    A tool that merely calls another tool has none.
    """

    run_inline = True
    ignore_retriever = ignore_custom_event = True

    def __init__(self, name: str) -> None:
        self._name = name
        self._task = _task_of(ensure_config().get("metadata"))
        self._outer = _current.get()
        self._has_called_model = self._has_heard_a_graph = False
        self._started: list[str] = []
        self._in_history: list[str] = []

    def __enter__(self) -> Self:
        self._token = _current.set(self)
        return self

    def __exit__(self, *error: object) -> None:
        _current.reset(self._token)

    def tools_run(self) -> list[str]:
        """The names of the tools that sub-agents have started in this call."""
        # A sub-agent that was resumed may have run tools before the interrupt. Only its history shows those.
        earlier = self._in_history if self._in_history and may_have_used_resume(ensure_config()) else []
        return sorted({*self._started, *earlier})

    def may_have_missed_tools(self, error: BaseException) -> bool:
        """Whether `error` came out of a graph that could not be heard: on a server, or in a thread with no context."""
        frames = [frame for cause in causes_of(error) for frame, _ in walk_tb(cause.__traceback__)]
        classes = {frame.f_code.co_qualname.partition(".")[0] for frame in frames}
        if "RemoteGraph" in classes:
            return not classify(error).not_applied
        return Pregel.__name__ in classes and not self._has_heard_a_graph

    def on_chain_start(self, serialized: Any, inputs: Any, **kwargs: Any) -> None:
        self._has_heard_a_graph |= _task_of(kwargs.get("metadata")) != self._task

    def on_chat_model_start(self, serialized: Any, messages: list[list[BaseMessage]], **kwargs: Any) -> None:
        self._has_called_model = True
        self._in_history = [m.name or "a tool" for prompt in messages for m in prompt if isinstance(m, ToolMessage)]

    def on_tool_start(self, serialized: dict[str, Any], input_str: str, **kwargs: Any) -> None:
        name = serialized["name"]
        if _task_of(kwargs.get("metadata")) != self._task or (self._has_called_model and name != self._name):
            self._started.append(name)
        if self._outer:  # This watch has taken its place in the context.
            self._outer.on_tool_start(serialized, input_str, **kwargs)


def _task_of(metadata: dict[str, Any] | None) -> object:
    """What tells one running node from another. It differs inside a graph that the node runs."""
    return (metadata or {}).get("langgraph_checkpoint_ns")
