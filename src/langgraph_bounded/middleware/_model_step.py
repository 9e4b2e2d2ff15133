"""One step of an agent's model node. It does what the model, the router and the stop node do in a graph."""

from __future__ import annotations

from collections.abc import Callable
from itertools import filterfalse
from typing import Any, NamedTuple, cast

from langchain.agents.middleware import ExtendedModelResponse, ModelRequest, ModelResponse
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.runnables import Runnable, RunnableLambda
from langgraph.types import Command, Overwrite

from .._budget import limits
from .._budget.budget import FEW_ATTEMPTS, BudgetSource
from .._budget.labels import Progress
from .._budget.tally import KEY, LoopRecord, Stop, reopened
from .._engine import resume
from .._engine.channel import current, is_in_tool
from .._engine.closing import Closing, Notice
from .._engine.continuing import ask_for_grant, require_checkpointer
from .._engine.enforcer import Enforcer
from .._engine.last_word import settings_without_tools, without_tools, wrap_up_enforcer
from .._engine.remaining import agent_rounds
from .._engine.replies import NO_STRUCTURED_RESPONSE, missing_answer
from .._engine.roles import AGENT_KEY
from .._engine.rounds import Round
from .._engine.run import ParkedStep
from .._engine.state import budget_for
from .._engine.stopping import failure_stop
from .._errors import UncaughtBudgetExceeded
from .._history.calls import WARNING_KEY, Batch, is_unparsed, is_warning
from .._history.in_state import update_for
from .._history.repair import repaired
from .._history.unfinished import (
    Unfinished,
    answer_to_unfinished,
    reply_that_broke_parsing,
    why_unfinished,
)
from .._langgraph.agents import TOOLS_NODE, keep_from_message_stream
from .._shared.wrapping import Around
from ._channel import AgentChannel
from ._warnings import warning_due


class Settings(NamedTuple):
    budget: BudgetSource
    message: Notice | None
    wrap_up: bool
    ask: bool
    warn_at: float | None
    progress: Progress | None


class _RefusableCall(Around):
    """One call of the model. It gives `None` if the budget refused it."""

    def __init__(self, enforcer: Enforcer) -> None:
        super().__init__(enforcer)
        self._enforcer = enforcer
        enforcer.error_class = UncaughtBudgetExceeded

    def returned(self, result: Any) -> Any:
        # After a refusal, what comes back is only other middleware's wording of it.
        return None if self._enforcer.has_refused else result

    def raised(self, error: BaseException) -> Any:
        if self._enforcer.has_raised(error):
            return None
        if reply := reply_that_broke_parsing(error):
            return ModelResponse([reply])
        raise error


class ModelStep:
    """Call `begin`. While `wants_reply`, make a `model_call` and `judge` what it gives. Then take the `result`.

    A step calls the model again after an unfinished reply, which the agent's own edges would take for an answer, and
    after a person has granted the budget again.
    """

    def __init__(self, settings: Settings, request: ModelRequest[Any]) -> None:
        task, account = self._task, self._account = current("BoundedMiddleware")
        if settings.ask:
            require_checkpointer("ask=True", account)
        self._settings, self._given = settings, request
        self._budget = budget_for(settings.budget, task, request.state)
        self._stored = request.state["messages"]
        # At the start of a turn, the calls that an abandoned one left open are answered.
        self._repaired = None if account.loop else repaired(self._stored)
        if self._repaired:
            self._given = request.override(messages=repaired(request.messages) or request.messages)
        self._earlier: list[Any] = []
        """This step's messages before the latest reply: a warning, and unfinished replies with their answers."""
        self._last_round: LoopRecord | None = None
        """The record of this step's last unfinished reply."""
        self._reply: ModelResponse[Any] | None = None
        self._questions = 0
        self._wrap_up_enforcer: Enforcer | None = None
        self.wants_reply = False
        self.closing: Closing | None = None

    @property
    def request(self) -> ModelRequest[Any]:
        given = self._given
        return given.override(messages=[*given.messages, *self._earlier]) if self._earlier else given

    def begin(self) -> None:
        """Find out whether the model is to be called. This may record a round, and interrupt to ask "continue?"."""
        if parked := self._account.parked_step:
            self._stop_or_ask(self._resume(parked))
        elif stop := self._stop_before_reply():
            self._stop_or_ask(stop)
        else:
            self._warn_if_due()
            self.wants_reply = True

    def _stop_before_reply(self) -> Stop | None:
        """The stop that forbids this step's model call. A run that failed in a tool still gets one, as in a graph."""
        loop = self._account.loop
        if loop and loop["outcome"] in ("limit_reached", "failed") and loop["reason"] != "no_answer":
            # Other middleware has sent a stopped agent back to the model.
            raise UncaughtBudgetExceeded(self._account.report())
        if (stop := self._account.stop) and stop["outcome"] == "limit_reached":
            return self._round().stop(stop)
        if loop and (loop["outcome"] != "running" or not loop["next"]):
            # Other middleware has sent back an agent that had finished, so no one has judged this round yet.
            return self._go_round(self._round())
        return None

    def _warn_if_due(self) -> None:
        if (warn_at := self._settings.warn_at) is None:
            return
        account = self._account
        in_this_step = [
            kind for each in filter(is_warning, self._earlier) for kind in each.response_metadata[WARNING_KEY]
        ]
        if warning := warning_due(
            account,
            self._last_round or account.loop,
            self._budget,
            self._messages(),
            given=[*account.run.tally.get("warned", ()), *in_this_step],
            warn_at=warn_at,
            watched=self._settings.progress,
        ):
            self._earlier.append(warning)

    def model_call(self) -> _RefusableCall:
        account = self._account
        return _RefusableCall(
            Enforcer(self._task, account, self._budget, lambda: agent_rounds(account), is_caught=True)
        )

    def judge(self, reply: ModelResponse[Any] | None) -> None:
        """Record the round that ends with `reply`, and decide what follows. This may interrupt to ask "continue?"."""
        self._reply, self.wants_reply = reply, False
        message = next((m for m in reversed(reply.result) if isinstance(m, AIMessage)), None) if reply else None
        why = why_unfinished(message) if message else None
        if stop := self._account.stop:
            if not reply and stop["reason"] != "deadline" and self._earlier and is_warning(self._earlier[-1]):
                self._earlier.pop()  # The call was refused, so it was never sent, and a grant would make it untrue.
            stop = self._round().stop(stop)
        elif message and why and missing_answer(message):
            stop = self._after_unfinished(message, why)
        else:
            stop = self._after_finished(message, why)
        if stop:
            self._stop_or_ask(stop)

    def _after_unfinished(self, message: AIMessage, why: Unfinished) -> Stop | None:
        """Answer the reply's calls without running them, and go round inside this step if that can help."""
        calls = Batch(message).open
        self._reply = ModelResponse([message, *(answer_to_unfinished(call, why, message) for call in calls)])
        this = self._round()
        stop: Stop | None
        # A budget that is only tried asks again for nothing but cut-off calls, and has no attempts to end that.
        is_left_alone = not (self._budget.enforce or calls)
        if not why.may_retry or is_left_alone or (not self._budget.enforce and this.record["rounds"] >= FEW_ATTEMPTS):
            stop = this.stop(failure_stop("no_answer", why.cause))
            if is_left_alone or (message.text.strip() and not calls):
                return None  # The model's own refusal is the last message.
        else:
            stop = self._go_round(this)
        # Providers reject an empty reply, and a history that ends with a reply which they have not paused.
        if calls or why.is_paused:
            self._earlier += self._reply.result
        self._reply, self._last_round, self.wants_reply = None, this.record, stop is None
        if calls and self.wants_reply:
            self._warn_if_due()
        return stop

    def _after_finished(self, message: AIMessage | None, why: Unfinished | None) -> Stop | None:
        """End the loop if the reply is the last one, and otherwise ask the budget for its tool calls and a round."""
        assert self._reply
        is_structured = self._reply.structured_response is not None
        owes_structure = self._given.response_format is not None and not is_structured
        if message and (why or owes_structure):
            self._reply = _with_errors_marked(self._reply, message, why)
        self._owe(NO_STRUCTURED_RESPONSE if owes_structure else None)
        this = self._round()
        calls = message.tool_calls if message else []
        if cause := missing_answer(message or AIMessage(""), owes_structure=True) if owes_structure else None:
            this.stop(failure_stop("no_answer", cause))
            return None
        if not calls or (is_structured and not this.has_open_calls):
            this.leave("completed")
            return None
        direct = [tool.name for tool in self._given.tools if not isinstance(tool, dict) and tool.return_direct]
        if is_structured or (direct and all(call["name"] in direct for call in calls)):
            return this.run_last_batch()
        return self._go_round(this)

    def _owe(self, what: str | None) -> None:
        """Say what the run lacks if it ends before the next reply, as when a tool or another middleware ends it."""
        self._account.discard("owed")
        if what != self._account.run.tally.get("owed"):
            self._account.add({"owed": what})

    def _messages(self) -> list[Any]:
        return [*(self._repaired or self._stored), *self._new_messages()]

    def _new_messages(self) -> list[Any]:
        return [*self._earlier, *(self._reply.result if self._reply else ())]

    def _round(self) -> Round:
        return Round(
            self._task,
            self._account,
            self._budget,
            self._messages(),
            is_new=self._reply is not None,
            is_agent=True,
            earlier=self._last_round,
        )

    def _go_round(self, this: Round) -> Stop | None:
        hooks = cast("AgentChannel", self._task.channels[AGENT_KEY]).hook_steps
        return this.go_round(
            [TOOLS_NODE],
            self._settings.progress,
            lambda: {**self._given.state, "messages": list(filterfalse(is_warning, self._messages()))},
            shortest=2 + hooks.each_round,
            exit_steps=hooks.to_leave,
        )

    def _stop_or_ask(self, stop: Stop) -> None:
        """Close the run, unless a person is asked and grants the budget again."""
        if not self._ask_to_continue(stop):
            self.closing = Closing(
                self._account, self._messages(), self._settings.message, is_in_tool=is_in_tool(self._task)
            )
            return
        if self._last_round:
            self._last_round = reopened(self._last_round) | {"open": True}
        if self._reply:
            self._round().let_through([TOOLS_NODE])
        self.wants_reply = self._reply is None

    def _ask_to_continue(self, stop: Stop) -> bool:
        """Interrupt, and return whether a person lets the run go on. The step is parked meanwhile."""
        if not (self._settings.ask and limits.may_ask_to_continue(stop["reason"], stop["detail"])):
            return False
        self._account.parked_step = {
            "reply": [self._reply.result, self._reply.structured_response] if self._reply else None,
            "stop": stop,
            "questions": self._questions,
            "earlier": self._earlier,
            "last_round": self._last_round,
        }
        is_granted = ask_for_grant(self._account)
        self._account.parked_step = None
        self._questions += 1
        return is_granted

    def _resume(self, parked: ParkedStep) -> Stop:
        """Put the step back as it was when it asked "continue?", and return the stop that it asked about."""
        # LangGraph hands out the answers in order, so those that were acted on already are taken first.
        for _ in range(parked["questions"]):
            ask_for_grant(self._account)
        self._questions = parked["questions"]
        self._earlier, self._last_round = list(parked.get("earlier", ())), parked.get("last_round")
        if parked["reply"]:
            self._reply = ModelResponse(*parked["reply"])
            if self._given.response_format is not None and self._reply.structured_response is None:
                self._owe(NO_STRUCTURED_RESPONSE)
        return self._round().stop(parked["stop"], logs=False)

    @property
    def wraps_up(self) -> bool:
        return self._settings.wrap_up and limits.may_wrap_up(self._account.report().reason)

    def wrap_up_scope(self) -> Enforcer:
        self._wrap_up_enforcer = wrap_up_enforcer(self._task, self._account, self._budget)
        return self._wrap_up_enforcer

    def wrap_up(self, handler: Callable[[ModelRequest[Any]], Any]) -> Runnable[None, ModelResponse[Any]]:
        """The last call, without tools. It passes through the other middleware, which may redact what is sent."""
        assert self.closing
        request = self._given.override(
            model=without_tools(self._given.model),
            messages=self.closing.prompt([*self._given.messages, *self._new_messages()]),
            tools=[],
            tool_choice=None,
            response_format=None,
            model_settings=settings_without_tools(self._given.model_settings),
        )

        async def acall(_: None) -> Any:
            return await handler(request)

        return RunnableLambda(lambda _: handler(request), acall, name="wrap_up")

    def take_wrap_up(self, response: ModelResponse[Any]) -> None:
        assert self.closing and self._wrap_up_enforcer
        if not self._wrap_up_enforcer.has_refused:
            self.closing.answer = response.result[0]

    def result(self) -> ModelResponse[Any] | ExtendedModelResponse[Any]:
        """What the agent's model node returns: the step's messages, and the note of its account."""
        for warning in filter(is_warning, self._earlier):
            self._account.add({"warned": warning.response_metadata[WARNING_KEY]})
            keep_from_message_stream(self._task.config, warning.id)
        update: dict[str, Any] = {}
        if self.closing or self._repaired:
            history = self.closing.history() if self.closing else self._messages()
            # The agent answers unparsed calls by rewriting the history, so only a later rewrite can replace that.
            is_rewritten = self._repaired is not None or repaired(self._stored) is not None
            messages = update_for(self._task, "messages", self._stored, history, replaces_all=is_rewritten)
            if isinstance(messages, Overwrite):
                # A response can hold only a list. It keeps the new messages, for other middleware and the stream.
                update["messages"], messages = messages, history[len(self._repaired or self._stored) :]
        else:
            messages = self._new_messages()
        structured = self._reply.structured_response if self._reply and not self.closing else None
        response: ModelResponse[Any] = ModelResponse(messages, structured)
        if note := resume.note_of(self._account):
            update[KEY] = note
        return ExtendedModelResponse(response, Command(update=update)) if update else response


def _with_errors_marked(reply: ModelResponse[Any], message: AIMessage, why: Unfinished | None) -> ModelResponse[Any]:
    """The reply with an answer to each call that did not parse, and with a failed structured output as an error.

    Beside an ordinary call, the agent would take that failure for the structured response, and end after the tools.
    """
    answers = {answer.tool_call_id: answer for answer in reply.result if isinstance(answer, ToolMessage)}
    still_open = Batch(message, results=answers).open
    result = list(reply.result)
    if still_open and reply.structured_response is None:
        result = [m.model_copy(update={"status": "error"}) if isinstance(m, ToolMessage) else m for m in result]
    if why:
        result += [answer_to_unfinished(call, why, message) for call in still_open if is_unparsed(call)]
    return ModelResponse(result, reply.structured_response)
