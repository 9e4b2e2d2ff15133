"""Notes: copies of accounts among a checkpoint's pending writes, so that a resume finds what its step had spent.

A task that has finished stores its own note with its writes. When an interrupt or an error ends an invocation in
mid-step, one note for all of its accounts is kept under no task.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from .._budget import tally as tallies
from .._budget.tally import KEY, VERSION, CountedBatch, Tally
from .._langgraph.invocation import Invocation, Step
from .._langgraph.task import Task
from .run import Account, Run


def note_of(account: Account, more: Tally | None = None) -> dict[str, Any] | None:
    """The note to store with the task's writes, if there is anything to store and anywhere to store it."""
    run = account.run
    if not (run.invocation.is_checkpointed and (account.entry or account.subgraphs or more)):
        return None
    with run.wide.lock:
        entry = account.entry_with_subgraphs() | (more or {}) | {"seconds": run.wide.stored_seconds()}
    return {"version": VERSION, "task": account.task_id, "entry": entry}


def save(account: Account, task: Task | None, more: Tally | None = None) -> None:
    """Make the account outlive a crash, with `more` for whoever resumes. Call it once the task cannot run again."""
    if task and (note := note_of(account, more)):
        task.attach(note)


def keep_unfinished_step(run: Run, invocation: Invocation, earlier_exits: int) -> None:
    """Store what was spent in a step that an interrupt or an error has cut short."""
    if not (run.accounts and invocation.is_checkpointed):
        return
    finished = invocation.step().finished_task_ids()
    accounts, in_subgraphs = {}, {}
    with run.wide.lock:
        for task_id, account in run.accounts.items():
            if task_id in finished:
                entry = account.entry_with_subgraphs()
            else:
                entry = tallies.combined(account.lasting_spend(), _spend_of_subgraphs(account, rejoining=False))
                in_subgraphs[task_id] = _spend_of_subgraphs(account, rejoining=True)
            entry = entry | {"seconds": run.wide.stored_seconds()}
            accounts[task_id] = [entry, account.parked_step or account.sub_agent_rounds or None]
        note = {"version": VERSION, "exits": earlier_exits + 1, "accounts": accounts}
        # A resumed subgraph brings its spend along from its own checkpoint, so only `get_state` reads that part.
        note["in_subgraphs"] = {task_id: spend for task_id, spend in in_subgraphs.items() if spend}
        note["open_writes"] = dict(run.wide.open_writes)
    invocation.keep(note)


def _spend_of_subgraphs(account: Account, *, rejoining: bool) -> Tally:
    """What the task's subgraphs have spent: those that will bring it along when they are resumed, or the others."""
    spend: Tally = {}
    for subgraph in account.subgraphs.values():
        if subgraph.rejoins_on_resume == rejoining:
            entry = account.entry_of(subgraph)
            part = tallies.spend_of(entry) | {"tool_calls": entry.get("tool_calls", 0)}
            spend = tallies.combined(spend, part | {"loops": entry["loops"]} if "ended" in subgraph.tally else part)
    return spend


def _latest(kept: Iterable[Any]) -> Mapping[str, Any] | None:
    notes = [note for note in kept if isinstance(note, dict) and "accounts" in note]
    if latest := max(notes, key=lambda note: note["exits"], default=None):
        tallies.opened(latest)
    return latest


def resume_step(run: Run, invocation: Invocation) -> int:
    """Take up the accounts of a step that earlier invocations left unfinished, and return how many of them did."""
    step, latest = invocation.step(), _latest(invocation.kept_notes())
    if latest:
        nodes = {task.id: task.name for task in step.tasks}
        run.wide.open_writes.update(latest.get("open_writes", ()))
        for task_id, (entry, for_resume) in latest["accounts"].items():
            if task_id in nodes:
                account = _load(run, task_id, nodes[task_id], entry)
                if for_resume and "questions" in for_resume:
                    account.parked_step = for_resume
                else:
                    account.sub_agent_rounds = dict(for_resume or ())
    load_finished_tasks(run, step)
    return latest["exits"] if latest else 0


class NotesByTask:
    """The notes of an unfinished step, for its `@task` calls, which are not known until a resume makes them again."""

    def __init__(self, run: Run, invocation: Invocation, of_finished_tasks: Mapping[str, Any]) -> None:
        self._run = run
        latest = _latest(invocation.kept_notes())
        self._entries = {task_id: entry for task_id, (entry, _) in (latest["accounts"] if latest else {}).items()}
        for task_id, note in of_finished_tasks.items():
            if _is_note_of(task_id, note):
                self._entries[task_id] = note["entry"]

    def resume(self, task_id: str, node: str) -> None:
        with self._run.wide.lock:
            if task_id in self._entries and task_id not in self._run.accounts:
                _load(self._run, task_id, node, self._entries[task_id])


def show_unfinished_step(run: Run, kept: Iterable[Any]) -> None:
    """For `get_state`: add what the tasks of an unfinished step have spent."""
    if latest := _latest(kept):
        for task_id, (entry, _) in latest["accounts"].items():
            spend = tallies.combined(tallies.spend_of(entry), latest.get("in_subgraphs", {}).get(task_id, {}))
            # A step that only asked a person leaves the thread's report equal to that of the run's result.
            if spend.get("metered") or spend.get("tool_calls"):
                _load(run, task_id, "", spend | {"seconds": entry["seconds"]})


def load_finished_tasks(run: Run, step: Step) -> None:
    for task_id, node, note in step.notes(KEY):
        if _is_note_of(task_id, note):
            _load(run, task_id, node, note["entry"])


def _is_note_of(task_id: str, note: Any) -> bool:
    """Under another task's id, a note is a replay from the node cache, or a state that was passed through."""
    return isinstance(note, dict) and note.get("task") == task_id and "entry" in note and bool(tallies.opened(note))


def _load(run: Run, task_id: str, node: str, entry: Tally) -> Account:
    account = run.account(task_id, node)
    account.replace(entry)
    if "batch" in entry:
        batch = CountedBatch(*entry["batch"])
        run.batches[batch.key] = batch, task_id
    run.wide.catch_up(entry.get("seconds", 0.0))
    return account
