"""The one rule for `tool_calls`: a reply's calls are counted when admitted, and given back if they never start.

The tally remembers which calls it has counted, so any number of routers, gates and tools may ask about one batch.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from langchain_core.messages import AIMessage, RemoveMessage, ToolMessage

from .._history.calls import NOT_RUN, Batch, Call, batches_backwards, key_of
from .._history.unfinished import why_unfinished
from .._langgraph.graphs import root_key
from .._langgraph.invocation import Step
from .._langgraph.tool_nodes import tool_nodes_of
from .._langgraph.tool_runs import ToolRuns
from .run import NO_TASK, Account, Run
from .tool_limits import calls_that_fit
from .wiring import tool_runners

T = TypeVar("T")

# How many earlier replies the tally remembers. A graph may work on several histories at once.
_REMEMBERED = 4


def admitted_ids(account: Account, key: str) -> list[str] | None:
    """The reply's calls that are counted and have no answer yet, or `None` if nobody has asked about the reply."""
    found: list[str] | None = account.run.of_step.get("admitted", {}).get(key)
    if found is None:
        found = (account.view() if account.subgraphs else account.run.tally).get("admitted", {}).get(key)
    return found


def admit_batch(
    account: Account, batches: Sequence[Batch], objection: Callable[[int], T | None], *, is_starting: bool = False
) -> T | None:
    """Count the calls of these replies that are about to run, unless `objection(new_calls)` gives a reason.

    That reason is returned, and none of the calls counts then. Hold the run's lock.

    Args:
        is_starting: Whether a tool of theirs is starting, so that even the calls of a cut-off reply count.
    """
    if account.batch_calls and account.entry.get("admitted", {}).keys() - {batch.key for batch in batches}:
        _forget_last_attempt(account)
    before, wanted = {}, {}
    for batch in batches:
        before[batch.key] = _unanswered(account, batch)
        wanted[batch.key] = _calls_to_run(account, batch, is_starting=is_starting)
    counted = sum(map(len, before.values()))
    if reason := objection(sum(map(len, wanted.values())) - counted):
        started = account.run.tally.get("started", ())
        wanted = {key: [id_ for id_ in ids if id_ in started] for key, ids in before.items()}
    if wanted != before:
        _count(account, wanted, sum(map(len, wanted.values())) - counted)
    return reason


def is_admitted_whole(account: Account, batch: Batch) -> bool:
    """Whether the calls that are counted are just those that the reply has now."""
    return not batch.results and admitted_ids(account, batch.key) == [call["id"] for call in batch.reply.tool_calls]


def _unanswered(account: Account, batch: Batch) -> list[str]:
    ids = admitted_ids(account, batch.key)
    return [id_ for id_ in ids if id_ not in batch.results] if ids else []


def _calls_to_run(account: Account, batch: Batch, *, is_starting: bool) -> list[str]:
    """Calls that share an id count one by one."""
    if not is_starting and (why := why_unfinished(batch.reply)) and why.blocks_calls:
        return []
    calls: list[Call] = [call for call in batch.reply.tool_calls if call["id"] not in batch.results]
    return [call["id"] or "" for call in (calls_that_fit(account, calls) if ToolRuns.is_intercepted else calls)]


def shared_account(account: Account) -> Account:
    """An account that is no task's, so that a batch's count stands whichever of the step's tasks is interrupted."""
    return account.run.account(NO_TASK + account.node, account.node)


def give_back_call(account: Account, batch: Batch, call_id: str | None) -> None:
    """A `ToolLimit` has refused a call. It may have been counted, since its limit can be used up after that."""
    with account.run.lock:
        ids = list(admitted_ids(account, batch.key) or ())
        if is_counted := call_id in ids:
            ids.remove(call_id or "")
        # An account that has counted the batch in this step may be lost at an interrupt, and this must go with it.
        owners = (
            each for each in reversed(account.run.accounts.values()) if batch.key in each.entry.get("admitted", ())
        )
        # Even with nothing to give back, a router that follows the tools must find the reply known.
        _count(next(owners, None) or shared_account(account), {batch.key: ids}, -is_counted)


def _count(account: Account, admitted: dict[str, list[str]], calls: int) -> None:
    account.charge({"tool_calls": calls})
    account.batch_calls += calls
    account.add({"admitted": admitted})
    account.run.of_step.setdefault("admitted", {}).update(admitted)


def _forget_last_attempt(account: Account) -> None:
    """A task that is tried again has another reply, and the calls of the earlier one will never run."""
    for key in account.entry.pop("admitted"):
        account.run.of_step["admitted"].pop(key, None)
    account.charge({"tool_calls": account.batch_calls}, -1)
    account.batch_calls = 0


def forget_replaced_reply(account: Account, histories: Sequence[Sequence[Any]]) -> None:
    """As a `ToolNode` starts on a new reply: give back the last admitted calls if theirs has left the histories.

    Hold the run's lock.
    """
    tally = account.run.tally
    key, ids = next(reversed(tally.get("admitted", {}).items()), ("", []))
    if not ids or "started" in tally:
        return
    if all(batch.key != key for messages in histories for batch in batches_backwards(messages, across_turns=True)):
        _count(account, {key: []}, -len(ids))
        account.batch_calls = 0


def count_batch_that_ran(account: Account, batch: Batch, *, is_new_reply: bool) -> int:
    """Count the calls of a reply that is first seen with its results, and return how many they were.

    A node has run them by hand. Hold the run's lock.
    """
    known = admitted_ids(account, batch.key)
    is_known = known is not None and (known or not is_new_reply or batch.key in account.run.of_step.get("admitted", ()))
    if is_known or not batch.reply.tool_calls or ((why := why_unfinished(batch.reply)) and why.blocks_calls):
        return 0
    if account.batch_calls:
        _forget_last_attempt(account)
    calls = sum(
        getattr(batch.results.get(call["id"] or ""), "content", "") != NOT_RUN for call in batch.reply.tool_calls
    )
    _count(account, {batch.key: []}, max(calls - account.tools_by_hand, 0))
    return calls


def settle_batches(run: Run, step: Step, earlier: dict[str, list[str]]) -> None:
    """After a step: forget the calls that it answered, and give back those that were answered without starting.

    Args:
        earlier: What was `admitted` before the step.
    """
    tally = run.tally
    admitted, started = dict(tally["admitted"]), set(tally.pop("started", ()))
    keys = {id_: key for key, ids in admitted.items() for id_ in ids}
    answered: dict[str, str] = {}
    for task in step.tasks if keys else ():
        for answer in answers_in(task.writes):
            if (id_ := answer.tool_call_id) in keys and id_ not in answered:
                key = answered[id_] = keys[id_]
                if id_ not in started and _was_turned_down(run, step, task, answer, key):
                    run.charge({"tool_calls": admitted[key].count(id_)}, -1)
                    tally["tool_calls"] = run.spent["tool_calls"]
        for key in () if started else _replies_withdrawn_by(run, step, task):
            never_run = [id_ for id_ in admitted.get(key, ()) if id_ not in answered]
            answered |= dict.fromkeys(never_run, key)
            run.charge({"tool_calls": len(never_run)}, -1)
            tally["tool_calls"] = run.spent["tool_calls"]
    for key in dict.fromkeys(answered.values()):
        admitted[key] = [id_ for id_ in admitted.pop(key) if id_ not in answered]
    for key in list(admitted)[:-_REMEMBERED]:
        if key in earlier or not admitted[key]:
            del admitted[key]
    tally["admitted"] = admitted
    if started and (still_open := sorted(started.intersection(keys).difference(answered))):
        tally["started"] = still_open


def answers_in(writes: Sequence[tuple[str, Any]]) -> Iterator[ToolMessage]:
    """The tool results among a task's writes, back to the latest reply that asked for some."""
    for _, value in writes:
        value = getattr(value, "value", value)  # An `Overwrite` holds the whole history.
        for message in reversed(value) if type(value) is list else (value,):
            bases = type(message).__mro__  # `isinstance` is slow on a Pydantic class.
            if ToolMessage in bases:
                yield message
            elif dict in bases and "tool_call_id" in message:
                yield ToolMessage("", tool_call_id=message["tool_call_id"], status=message.get("status", "success"))
            elif not hasattr(message, "content") or (AIMessage in bases and message.tool_calls):
                break


def _replies_withdrawn_by(run: Run, step: Step, task: Any) -> list[str]:
    """The keys of the replies that a person has had the task remove, or leave without calls.

    In a graph without a `ToolNode`, the task may have run those calls itself.
    """
    if not step.is_a_persons(task) or (step.ran and not tool_runners(run.invocation)):
        return []
    messages = [each for _, value in task.writes for each in (value if type(value) is list else [value])]
    replies = [each for each in messages if isinstance(each, RemoveMessage | AIMessage)]
    return [key_of(each.id) for each in replies if each.id and not getattr(each, "tool_calls", None)]


def _was_turned_down(run: Run, step: Step, task: Any, answer: ToolMessage, key: str) -> bool:
    """Whether a call that was not heard to start never ran, as opposed to being run by hand or by a wrapper."""
    if not step.ran:
        return True  # A person has answered it, with `update_state`.
    if not run.is_open:
        return False
    if answer.content == NOT_RUN:
        return True
    if run.parent and admitted_ids(run.parent, key):
        return False
    tool_nodes = run.invocation.remembered(tool_nodes_of)
    if task.name in tool_nodes.names:
        return answer.status == "error" and answer.name in tool_nodes.tools
    is_of_their_history = any(name in tool_nodes.history_keys or name == root_key() for name, _ in task.writes)
    return is_of_their_history and (answer.name in tool_nodes.tools if answer.name else bool(tool_nodes.names))
