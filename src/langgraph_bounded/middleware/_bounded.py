"""`BoundedMiddleware`."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Any, NotRequired

from langchain.agents.middleware import AgentMiddleware, AgentState, ModelRequest, ModelResponse
from langchain.agents.middleware.types import OmitFromInput, PrivateStateAttr, ToolCallRequest

from .._budget import prices
from .._budget.budget import BudgetSource, checked_source
from .._budget.channel import TallyChannel
from .._budget.closing import UNSTREAMED, Notice, checked_notice
from .._budget.routing import Progress, checked_progress
from .._budget.wrapping import acall_within, call_within
from ._hooks import AgentChannel
from ._lean import make_lean
from ._loud import StaysLoud
from ._tool_call import ToolCall
from ._turn import ModelTurn, Settings


class _State(AgentState[Any]):
    bounded_tally: NotRequired[Annotated[dict[str, Any], TallyChannel, OmitFromInput]]
    bounded_agent: NotRequired[Annotated[None, AgentChannel, PrivateStateAttr]]


class BoundedMiddleware(AgentMiddleware[_State, Any, Any]):
    """Hold a `create_agent` agent to a budget. Read the outcome with `report`.

    An attempt is a model call. Sub-agents called from tools spend, and are stopped by, the same budget.
    It does for an agent what `start_node`, `tool_node` and `stop_node` do for a graph, and adds no step.

    Args:
        budget: A `Budget`, or a function from the state to one.
        message: The text of the last message of a stopped run, or a function from the `Report` to it.
        wrap_up: Let the model write that message, in one more call without tools.
        ask: At a limit, interrupt as `continue_node` does. The agent needs a checkpointer.
        progress: A function of the state that gives what `repeats` watches, in place of tool calls and results.
    """

    state_schema = _State

    def __init__(
        self,
        budget: BudgetSource,
        *,
        message: Notice | None = None,
        wrap_up: bool = False,
        ask: bool = False,
        progress: Progress | None = None,
    ) -> None:
        for name, flag in (("wrap_up", wrap_up), ("ask", ask)):
            if not isinstance(flag, bool):
                raise TypeError(f"{name} must be True or False, not {type(flag).__name__}")
        self._settings = Settings(
            checked_source(budget), checked_notice(message), wrap_up, ask, checked_progress(progress)
        )
        prices.load_catalogue()
        make_lean(self)

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> Any:
        with StaysLoud():
            turn = ModelTurn(self._settings, request)
            while turn.needs_reply():
                turn.reply = call_within(turn.meter(), handler, turn.request)
        if self._settings.wrap_up and (closing := turn.closing):
            with turn.wrap_up_meter(), closing:
                closing.answer = turn.wrap_up(handler).invoke(None, UNSTREAMED).result[0]
        return turn.result()

    async def awrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]],
    ) -> Any:
        with StaysLoud():
            turn = ModelTurn(self._settings, request)
            while turn.needs_reply():
                turn.reply = await acall_within(turn.meter(), handler, turn.request)
        if self._settings.wrap_up and (closing := turn.closing):
            with turn.wrap_up_meter(), closing:
                closing.answer = (await turn.wrap_up(handler).ainvoke(None, UNSTREAMED)).result[0]
        return turn.result()

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Any]) -> Any:
        call = ToolCall(self._settings.budget, request)
        return call.answer(call_within(call.guard, call_within, call, handler, request))

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[Any]]
    ) -> Any:
        call = ToolCall(self._settings.budget, request)
        return call.answer(await acall_within(call.guard, acall_within, call, handler, request))
