"""One step of an agent's model node, as a graph has it: the model, the router, and the stop or "continue?"."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from langchain.agents.middleware import ExtendedModelResponse, ModelRequest, ModelResponse
from langchain_core.runnables import Runnable, RunnableLambda
from langgraph.types import Command

from .._budget import history
from .._budget.asking import is_granted, require_checkpointer
from .._budget.budget import BudgetSource, resolved
from .._budget.channel import current
from .._budget.closing import Closing, Notice, settings_without_tools, without_tools
from .._budget.meter import Meter
from .._budget.reading import state_for
from .._budget.rounds import Round
from .._budget.routing import Progress
from .._budget.tally import KEY, Stop
from ._hooks import hook_steps
from ._loud import AgentBudgetExceeded

_TOOLS = ("tools",)


class Settings(NamedTuple):
    budget: BudgetSource
    message: Notice | None
    wrap_up: bool
    ask: bool
    progress: Progress | None


class ModelTurn:
    """Call the model inside `meter()` and set `reply`, for as long as `needs_reply()`. Then take `result()`."""

    def __init__(self, settings: Settings, request: ModelRequest[Any]) -> None:
        self._settings = settings
        task, account = self._task, self._account = current("BoundedMiddleware")
        self._budget = resolved(settings.budget, lambda: state_for(task, request.state))
        self._loop = account.run.tally.get("loops", {}).get(account.node)
        self._stored = request.state["messages"]
        self._mended: list[Any] | None = None
        self._meter: Meter | None = None
        self._questions = 0
        self.request = request
        self.reply: ModelResponse[Any] | None = None
        self.closing: Closing | None = None
        if settings.ask:
            require_checkpointer("ask=True", account)
        if not self._loop and (mended := history.repaired(self._stored)):
            self._mended = mended
            self.request = request.override(messages=history.repaired(request.messages) or request.messages)

    def meter(self) -> Meter:
        self._meter = Meter(self._task, self._account, self._budget, skips=True)
        return self._meter

    def wrap_up_meter(self) -> Meter:
        return Meter(self._task, self._account)

    def wrap_up(self, handler: Callable[[ModelRequest[Any]], Any]) -> Runnable[None, ModelResponse[Any]]:
        """The last call, without tools. It passes through the other middleware, which may redact what is sent."""
        assert self.closing
        request = self.request.override(
            model=without_tools(self.request.model),
            messages=self.closing.prompt([*self.request.messages, *(self.reply.result if self.reply else ())]),
            tools=[],
            tool_choice=None,
            response_format=None,
            model_settings=settings_without_tools(self.request.model_settings),
        )

        async def acall(_: None) -> Any:
            return await handler(request)

        return RunnableLambda(lambda _: handler(request), acall, name="wrap_up")

    def needs_reply(self) -> bool:
        if self._account.held:
            stop: Stop | None = self._resume()
        elif self._meter:
            stop = self._after_reply(self._meter)
        elif (stop := self._before_reply()) is None:
            return True
        if stop and self._asks(stop):
            if self.reply is None:
                return True
            self._round().let_through(_TOOLS)
        elif stop:
            self.closing = Closing(self._account, self._messages(), self._settings.message)
        return False

    def _messages(self) -> list[Any]:
        return [*(self._mended or self._stored), *(self.reply.result if self.reply else ())]

    def _round(self) -> Round:
        is_new = self.reply is not None
        return Round(self._task, self._account, self._budget, self._messages(), is_new=is_new, is_agent=True)

    def _before_reply(self) -> Stop | None:
        """A run that failed gets one more reply, as in a graph. One that is out of budget does not."""
        if self._loop and self._loop["outcome"] in ("limit_reached", "failed"):
            # Other middleware has sent a stopped agent back to the model.
            raise AgentBudgetExceeded(self._account.report())
        if (stop := self._account.stop) and stop["outcome"] == "limit_reached":
            return self._round().stop(stop)
        if self._loop and (self._loop["outcome"] == "completed" or not self._loop["next"]):
            # It has sent back an agent that was let out, so this round was never held to the budget.
            return self._go_round(self._round())
        return None

    def _after_reply(self, meter: Meter) -> Stop | None:
        if meter.refusal:
            # What came back, if anything, is other middleware's wording of the refusal.
            self.reply = None
        this = self._round()
        if stop := self._account.stop:
            return this.stop(stop)
        assert self.reply
        calls = this.batch.reply.tool_calls if this.batch else []
        is_structured = self.reply.structured_response is not None
        if not calls or (is_structured and not this.pending):
            this.leave("completed")
            return None
        direct = [tool.name for tool in self.request.tools if not isinstance(tool, dict) and tool.return_direct]
        if is_structured or (direct and all(call["name"] in direct for call in calls)):
            return this.run_last_batch()
        return self._go_round(this)

    def _go_round(self, this: Round) -> Stop | None:
        invocation = self._account.run.invocation
        assert invocation
        hooks = hook_steps(tuple(invocation.node_names))
        return this.go_round(_TOOLS, self._watch(), shortest=2 + hooks.each_round, exit_steps=hooks.after_the_model)

    def _watch(self) -> Callable[[], Any] | None:
        progress, state = self._settings.progress, self.request.state
        return progress and (lambda: progress({**state, "messages": self._messages()}))

    def _asks(self, stop: Stop) -> bool:
        """Whether a person lets the run go on. The reply is held meanwhile, as this step runs again on resume."""
        if not self._settings.ask or stop["outcome"] != "limit_reached":
            return False
        reply = self.reply and [self.reply.result, self.reply.structured_response]
        self._account.held = {"reply": reply, "stop": stop, "questions": self._questions}
        granted = is_granted(self._account, self._account.report())
        self._account.held = None
        self._questions += 1
        return granted

    def _resume(self) -> Stop:
        held = self._account.held
        # LangGraph hands out the answers in order, so those already acted on are taken first.
        for _ in range(held["questions"]):
            is_granted(self._account, self._account.report())
        self._questions = held["questions"]
        self.reply = held["reply"] and ModelResponse(*held["reply"])
        return self._round().stop(held["stop"], logs=False)

    def result(self) -> ModelResponse[Any] | ExtendedModelResponse[Any]:
        if self.closing:
            closed = self.closing.history()
            # The agent answers unparsed calls by rewriting the history, so only a later rewrite can replace that.
            is_whole = history.repaired(self._stored) is None
            response: ModelResponse[Any] = ModelResponse(
                history.update_between(self._stored, closed) if is_whole else history.rewrite(closed)
            )
        else:
            assert self.reply
            response = self.reply
            if self._mended:
                response = ModelResponse(history.rewrite(self._messages()), response.structured_response)
        note = self._account.note()
        return ExtendedModelResponse(response, Command(update={KEY: note})) if note else response
