"""`BoundedMiddleware`."""

import inspect
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Annotated, Any, NotRequired

from langchain.agents.middleware import AgentMiddleware, AgentState, ModelRequest, ModelResponse
from langchain.agents.middleware.types import OmitFromInput, PrivateStateAttr, ToolCallRequest

from .._budget.budget import BudgetSource, checked_source
from .._budget.labels import Progress, checked_progress
from .._engine.channel import TallyChannel
from .._engine.closing import UNSTREAMED, Notice, checked_notice
from .._engine.preparing import prepare
from .._errors import UncaughtUsageError, UsageError
from .._shared import checks
from ._channel import AgentChannel
from ._model_step import ModelStep, Settings
from ._other_middleware import hold_to_quotas
from ._tool_call import AgentToolCall


class _State(AgentState[Any]):
    bounded_tally: NotRequired[Annotated[dict[str, Any], TallyChannel, OmitFromInput]]
    bounded_agent: NotRequired[Annotated[None, AgentChannel, PrivateStateAttr]]


class BoundedMiddleware(AgentMiddleware[_State, Any, Any]):
    """Apply a budget to a `create_agent` agent. Read the outcome with `report`.

    An attempt is a model call. Sub-agents called from tools spend, and are stopped by, the same budget.
    It does for an agent what `start_node`, `tool_node` and `stop_node` do for a graph, and adds no step.

    Args:
        budget: A `Budget`, or a function from the state to one.
        message: The text of the last message of a stopped run, or a function from the `Report` to it.
        wrap_up: Let the model write that message, in one more call without tools.
        ask: At a limit, interrupt as `continue_node` does. The agent needs a checkpointer.
        warn_at: Tell the model what is left once this share of any limit is used, such as 0.8, and when one more
            identical round would end the run. It is off by default, because early warnings make models give up.
        progress: A function of the state that gives what `repeats` watches, or `watch_calls(...)`.

    Example:
        ```python
        agent = create_agent(model, tools, middleware=[BoundedMiddleware(Budget(attempts=20), wrap_up=True)])
        report(agent.invoke({"messages": "Plan my trip."}))
        ```
    """

    state_schema = _State

    def __init__(
        self,
        budget: BudgetSource,
        *,
        message: Notice | None = None,
        wrap_up: bool = False,
        ask: bool = False,
        warn_at: float | None = None,
        progress: Progress | None = None,
    ) -> None:
        self._settings = Settings(
            checked_source(budget),
            checked_notice(message),
            checks.flag("wrap_up", wrap_up),
            checks.flag("ask", ask),
            _checked_share(warn_at),
            checked_progress(progress),
        )
        channel = AgentChannel(type(None), budget=budget, on_open=partial(hold_to_quotas, self._settings))

        class State(self.state_schema):  # type: ignore[name-defined,misc]
            bounded_agent: NotRequired[Annotated[None, channel, PrivateStateAttr]]  # type: ignore[valid-type]

        self.state_schema = State
        prepare()

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> Any:
        with _past_other_middleware():
            step = ModelStep(self._settings, request)
            step.begin()
            while step.wants_reply:
                step.judge(step.model_call().call(handler, step.request))
        if step.closing and step.wraps_up:
            with step.closing:
                step.take_wrap_up(step.wrap_up_scope().call(step.wrap_up(handler).invoke, None, UNSTREAMED))
        return step.result()

    async def awrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]],
    ) -> Any:
        with _past_other_middleware():
            step = ModelStep(self._settings, request)
            step.begin()
            while step.wants_reply:
                step.judge(await step.model_call().acall(handler, step.request))
        if step.closing and step.wraps_up:
            with step.closing:
                step.take_wrap_up(await step.wrap_up_scope().acall(step.wrap_up(handler).ainvoke, None, UNSTREAMED))
        return step.result()

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Any]) -> Any:
        return AgentToolCall(self._settings.budget, request, self._settings.progress).call(handler, request)

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[Any]]
    ) -> Any:
        return await AgentToolCall(self._settings.budget, request, self._settings.progress).acall(handler, request)


def _checked_share(warn_at: object) -> float | None:
    if warn_at is None:
        return None
    if (share := checks.amount("warn_at", warn_at, may_be_zero=False)) > 1:
        raise ValueError(f"warn_at is the share of a limit that is used, such as 0.8, not {warn_at}")
    return share


@contextmanager
def _past_other_middleware() -> Iterator[None]:
    """Keep a retry or fallback middleware around ours from turning a wiring mistake into a reply."""
    try:
        yield
    except UsageError as error:
        if type(error) is not UsageError:
            raise
        raise UncaughtUsageError(*error.args).with_traceback(error.__traceback__) from None


# LangSmith reads a hook's signature on every call, even with tracing off. A stored one saves most of that.
for _hook in (BoundedMiddleware.wrap_model_call, BoundedMiddleware.wrap_tool_call):
    vars(_hook)["__signature__"] = inspect.signature(_hook)
