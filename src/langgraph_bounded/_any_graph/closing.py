"""The step in which a stopped graph closes. It takes place, so that nothing stays pending, but without its nodes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any
from uuid import uuid4

from langchain_core.messages import AIMessage, BaseMessage

from .._budget import limits
from .._budget.tally import KEY, STOP_UPDATE, Tally, only
from .._engine import resume
from .._engine.closing import PARTIAL, UNSTREAMED, Closing, partial_result
from .._engine.last_word import HeldWrapUp, for_landing
from .._engine.stopping import as_last_report
from .._history.calls import latest_batch
from .._history.in_state import makes_messages, update_for
from .._langgraph.nodes import Write
from .._langgraph.task import Task
from .._shared.fields import field_of
from .._shared.reach import reachable
from .graph_run import GraphRun, NextStep
from .net import Net
from .walk import without_walk


def skip(graph: GraphRun, tasks: Sequence[Any]) -> None:
    for task in tasks:
        graph.steps.replace(task, lambda _: None, keeps_edges=False)
        graph.steps.hide(task.id)


def hide_those_cut_short(graph: GraphRun, step: NextStep) -> None:
    """A resume streams each finished task again, also one that the stop left without an update."""
    keys = step.reader.state_keys()
    for task in step.tasks:
        if task.writes and not any(key in keys for key, _ in task.writes):
            graph.steps.hide(task.id)


def show_stop(graph: GraphRun, tally: Tally) -> None:
    """Send the one update that tells of the stop. It has the messages that the closing has added."""
    if graph.closing_update is not None:
        graph.steps.send_update(STOP_UPDATE, graph.closing_update | {KEY: without_walk(tally)})
        graph.closing_update = None


class ClosingStep:
    """Replaces a step's tasks. The first answers the open calls, and adds the last message or leads to `targets`.

    Args:
        has_last_word: Whether a named node has given one, or is about to.
        may_wrap_up: Whether no named node has been tried.
    """

    def __init__(
        self, graph: GraphRun, step: NextStep, net: Net, targets: list[str], *, has_last_word: bool, may_wrap_up: bool
    ) -> None:
        self._graph, self._step, self._net, self._tasks = graph, step, net.main, step.to_run()
        self._is_own = net.main in graph.own_nets
        histories = graph.histories(step.reader)
        if shown := step.reader.read(["messages"]).get("messages"):
            histories = {"messages": shown} | histories  # The notice goes where a user looks for the answer.
        self._histories = {
            key: messages
            for key, messages in histories.items()
            if isinstance(messages, list) and (messages or makes_messages(step.reader.channels[key]))
        }
        report = as_last_report(graph.run, step.account.report())
        notice, is_in_tool = net.terms.message, self._is_own and graph.channel.is_in_tool
        self._closings = {
            key: Closing(step.account, self._with_early_results(messages), notice, report, is_in_tool=is_in_tool)
            for key, messages in self._histories.items()
        }
        first = next(iter(histories), None)
        is_said = has_last_word or first not in self._closings or self._has_last_message(histories[first])
        self._last_key = None if is_said else first
        graph.has_notice |= not is_said
        may_wrap_up = (
            may_wrap_up and self._is_own and limits.may_wrap_up(report.reason) and report.detail != limits.PROMPT
        )
        self._model = net.terms.wrap_up if self._last_key and may_wrap_up else None
        self._writes, self._leads_on = self._writes_that_lead_on(targets), bool(targets)

    def replace_tasks(self) -> None:
        graph, (first, *others) = self._graph, self._tasks
        graph.steps.replace(first, self._close, self._aclose, keeps_edges=False)
        graph.steps.hide(first.id)
        skip(graph, others)
        graph.steps.let_run_on()

    def _writes_that_lead_on(self, targets: list[str]) -> list[Write]:
        graph = self._graph
        still_to_run = reachable(targets, lambda node: graph.invocation.links()[node].always)
        writes = graph.steps.writes_to_fill_joins(still_to_run)
        if self._step.reader.read(["structured_response"]).get("structured_response") is not None:
            writes.append(("structured_response", None))
        for node in targets:
            writes += graph.steps.writes_to_run(node, [task for task in self._tasks if task.name == node])
        if not targets:
            graph.steps.ignore_breakpoints()
        return writes

    def _close(self, _: Any) -> list[Any]:
        if self._model and self._last_key:
            with (closing := self._closings[self._last_key]):
                closing.answer = self._wrap_up_scope().call(self._model.invoke, closing.prompt(), UNSTREAMED)
        return self._write()

    async def _aclose(self, _: Any) -> list[Any]:
        if self._model and self._last_key:
            with (closing := self._closings[self._last_key]):
                closing.answer = await self._wrap_up_scope().acall(self._model.ainvoke, closing.prompt(), UNSTREAMED)
        return self._write()

    def _wrap_up_scope(self) -> HeldWrapUp:
        task = Task(self._tasks[0].config)
        return HeldWrapUp(task, self._graph.run.account(task.id, STOP_UPDATE), for_landing(self._net.budget))

    def _write(self) -> list[Any]:
        """Add the task's writes. The `messages` stream sends what a node returns."""
        graph, writes = self._graph, self._tasks[0].writes
        added: list[Any] = []
        for key, messages in self._histories.items():
            closed, known = self._closed_history(key), set(map(id, messages))
            new = [message for message in closed if id(message) not in known]
            for message in new:
                message.id = message.id or str(uuid4())
            added += new
            if new and (plain := _plain_form(messages, new[-1])) is not None:
                closed, new = [*messages, *plain], plain
            if list(map(id, closed)) != list(map(id, messages)):
                writes.append((key, update_for(self._step.reader, key, messages, closed)))
            if new and graph.closing_update is not None:
                graph.closing_update[key] = [*graph.closing_update.get(key, ()), *new]
        writes.extend(self._writes)
        # The gate's own account is made anew at a resume, which would find the notice and no stop.
        task = Task(self._tasks[0].config)
        (account := graph.run.account(task.id, STOP_UPDATE)).add(only(self._step.account.entry, ["stop"]))
        resume.save(account, task)
        # Not sooner, or the closing step would pause under the name of a node that does not run.
        if self._leads_on and not graph.has_paused:
            graph.steps.heed_breakpoints()
        graph.has_paused = False
        del self._tasks, self._step  # The task holds this object, and a cycle would keep the whole history.
        return added

    def _with_early_results(self, messages: list[Any]) -> list[Any]:
        """A `ToolNode` that is cut short returns nothing, not even for the tools that had finished."""
        batch = latest_batch(messages, across_turns=True)
        results = (self._graph.early_results.get(call["id"]) for call in (batch.open if batch else ()))
        return [*messages, *filter(None, results)]

    def _closed_history(self, key: str) -> list[Any]:
        """The history with its calls answered. A run has one notice, at the end of the wrapped graph's history."""
        closing = self._closings[key]
        if key != self._last_key or (self._graph.is_node and not self._is_own):
            return closing.answered()
        if self._is_own:
            return closing.history()
        # A tool or a function takes the last message as the answer. It must say that it is none, and be no tool result.
        messages, last_given = self._with_early_results(self._histories[key]), self._step.walk.get("input")
        ids = [field_of(message, "id") or str(position) for position, message in enumerate(messages)]
        own = messages[ids.index(last_given) + 1 :] if last_given in ids else None
        return [*closing.answered(), AIMessage(partial_result(messages, own))]

    def _has_last_message(self, messages: Sequence[Any]) -> bool:
        """A deferred node or a join can bring a second closing step, and a budget inside may have told of the stop."""
        net = self._net
        if self._graph.has_notice or not messages:
            return self._graph.has_notice
        mark = getattr(messages[-1], "response_metadata", {}).get("bounded")
        if not self._is_own:
            is_given = field_of(messages[-1], "id") == self._step.walk.get("input")
            return not is_given and (bool(mark) or str(field_of(messages[-1], "content")).startswith(PARTIAL))
        has_own_words = net.terms.message is not None or net.terms.wrap_up is not None
        return bool(mark and net.stop and mark["reason"] == net.stop["reason"] and not has_own_words)


def _plain_form(history: list[Any], last: BaseMessage) -> list[Any] | None:
    """The last message for a history that the graph keeps without LangChain's classes, or `None` for any other.

    Such a list may go straight to a provider's own client, or be checked by the state's schema.
    """
    if any(isinstance(message, BaseMessage) for message in history) or not history:
        return None
    if isinstance(history[-1], str):
        return [str(last.text)]
    if any(field_of(message, "role") == "assistant" for message in history if isinstance(message, dict)):
        return [{"role": "assistant", "content": str(last.text)}]
    # Only input has come so far, in one of the forms that LangChain reads.
    is_input = isinstance(history[-1], tuple) or (isinstance(history[-1], dict) and "content" in history[-1])
    return None if is_input else []
