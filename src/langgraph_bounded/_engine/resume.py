"""Notes: copies of accounts among a checkpoint's pending writes, so that a resume finds what its step had spent.

A task that has finished stores its own note with its writes. When an interrupt or an error ends an invocation in
mid-step, one note is kept under no task, with each account that has changed since the last such note.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from typing import Any, cast

from .._budget import tally as tallies
from .._budget.tally import KEY, SPEND, VERSION, Stop, Tally, add_spend
from .._langgraph.invocation import Invocation, Step
from .._langgraph.rewrites import apply_again
from .._langgraph.task import Task
from .roles import roles_of
from .run import NO_TASK, Account, Run
from .stopping import failure_stop

# The verdicts that still hold if their task runs again.
_LASTING = ("last_calls", "longest_loop", "would_stop")


def _spend_with(account: Account, subgraphs: Iterable[Run], *, own: bool = True) -> Tally:
    spend = account.spent.copy() if own else {}
    for subgraph in subgraphs:
        add_spend(spend, tallies.under(account.node, subgraph.spent))
    return spend


def _entry_of_finished(account: Account) -> Tally:
    return _spend_with(account, account.subgraphs.values()) | account.verdicts()


def _entry_of_unfinished(account: Account) -> Tally:
    """What stays true if the task runs again. It leaves out the subgraphs that have checkpoints of their own."""
    lost = [subgraph for subgraph in account.subgraphs.values() if not subgraph.rejoins_on_resume]
    entry = _spend_with(account, lost) | tallies.only(account.entry, _LASTING)
    if account.batch_calls:
        add_spend(entry, {"tool_calls": account.batch_calls}, -1)
    for subgraph in lost:
        if "ended" in subgraph.tally:
            tallies.join(entry, {"loops": account.verdicts_of(subgraph)["loops"]})
    return entry


def note_of(account: Account, more: Tally | None = None) -> dict[str, Any] | None:
    """The note to store with the task's writes, if there is anything to store and anywhere to store it."""
    run = account.run
    if not (run.invocation.is_checkpointed and (account.spent or account.entry or account.subgraphs or more)):
        return None
    with run.lock:
        entry = _entry_of_finished(account) | (more or {}) | {"seconds": run.stored_seconds()}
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
    accounts, in_subgraphs, known = {}, {}, _latest(invocation.kept_notes())
    stored = known["accounts"] if known.get("step") == invocation.step_number() else {}
    with run.lock:
        for task_id, account in run.accounts.items():
            if task_id in finished or task_id.startswith(NO_TASK):
                entry = _entry_of_finished(account)
            else:
                entry = _entry_of_unfinished(account)
                if rejoining := [subgraph for subgraph in account.subgraphs.values() if subgraph.rejoins_on_resume]:
                    in_subgraphs[task_id] = _spend_with(account, rejoining, own=False)
            if (kept := [entry, account.parked_step or account.memory or None]) != stored.get(task_id, [{}, None]):
                accounts[task_id] = kept
        note = {
            "version": VERSION,
            "exits": earlier_exits + 1,
            "step": invocation.step_number(),
            "seconds": run.stored_seconds(),
            "accounts": accounts,
            # A resumed subgraph brings its spend along from its own checkpoint, so a resume does not read that part.
            "in_subgraphs": in_subgraphs,
            "open_writes": dict(run.open_writes),
        }
    invocation.keep(note)


def keep_landing(account: Account, stop: Stop) -> None:
    """Store that the task is waiting for a graph which is landing after `stop`."""
    invocation = account.run.invocation
    if invocation.is_checkpointed:
        with account.run.lock:
            invocation.keep({"version": VERSION, "landing": account.task_id, "stop": stop})


def kept_landings(invocation: Invocation) -> dict[str, Stop | None]:
    """By id, the tasks of this step that an earlier invocation left in a nested graph, with its stop if it had one."""
    notes = invocation.kept_notes()
    found = dict.fromkeys(_latest(notes).get("in_subgraphs", ()))
    found |= {note["landing"]: note["stop"] for note in notes if isinstance(note, dict) and "landing" in note}
    return {task_id: stop for task_id, stop in found.items() if task_id in invocation.tasks()}


def _latest(kept: Iterable[Any]) -> Mapping[str, Any]:
    """The last note that was kept under no task, with the accounts of the earlier ones of its step."""
    notes = [note for note in kept if isinstance(note, dict) and "accounts" in note and tallies.opened(note)]
    notes.sort(key=lambda note: note["exits"])
    last = notes[-1] if notes else {"exits": 0}
    of_step = [note["accounts"] for note in notes if note.get("step") == last.get("step")]
    return last | {"accounts": {task_id: each for accounts in of_step for task_id, each in accounts.items()}}


def resume_step(run: Run, invocation: Invocation) -> int:
    """Take up the accounts of a step that earlier invocations left unfinished, and return how many of them did."""
    step, latest = invocation.step(), _latest(invocation.kept_notes())
    nodes = {task.id: task.name for task in step.tasks}
    run.open_writes.update(latest.get("open_writes", ()))
    # New input for an `@entrypoint` finds the notes of the run before it.
    is_same_step = latest.get("step") == invocation.step_number()
    run.catch_up(latest.get("seconds", 0.0) if is_same_step else 0.0)
    for task_id, (entry, for_resume) in latest["accounts"].items():
        if task_id in nodes or (is_same_step and task_id.startswith(NO_TASK)):
            account = _load(run, task_id, nodes.get(task_id, task_id.removeprefix(NO_TASK)), entry)
            if for_resume and "questions" in for_resume:
                account.parked_step = for_resume
            else:
                account.memory = copy.deepcopy(for_resume or {})
                run.of_step.setdefault("attempts", {}).update(account.memory)
    load_finished_tasks(run, step)
    _fail_if_route_was_lost(run, step)
    return int(latest["exits"])


def _fail_if_route_was_lost(run: Run, step: Step) -> None:
    """If a task is cancelled between its node and its router, LangGraph keeps the node's writes, and takes no route."""
    for task_id in run.invocation.cancelled_task_ids() & step.finished_task_ids():
        account = run.account(task_id, node := run.invocation.tasks()[task_id].name)
        has_router = any(roles_of(each.path).routing for each in run.invocation.branches(node))
        if has_router and node not in account.entry.get("loops", ()) and not account.stop:
            account.add({"stop": failure_stop("error", f"CancelledError in the router after {node}")})


def keep_writes_beside_mending(invocation: Invocation, step: Step) -> None:
    """For a resumed step: a node that rewrote a history before the pause must not drop what others wrote after it."""
    for task in step.tasks:
        if len(step.tasks) > 1 and roles_of(invocation.node(task.name)).ready_node in ("stop_node", "start_node"):
            for key, update in task.writes:
                writes = [value for each in step.tasks for written, value in each.writes if written == key]
                apply_again(Task(task.config).channels.get(key), update, writes)


class NotesByTask:
    """The notes of an unfinished step, for its `@task` calls, which are not known until a resume makes them again."""

    def __init__(self, run: Run, invocation: Invocation, of_finished_tasks: Mapping[str, Any]) -> None:
        self._run = run
        kept = _latest(invocation.kept_notes())["accounts"]
        self._entries = {task_id: entry for task_id, (entry, _) in kept.items()}
        for task_id, note in of_finished_tasks.items():
            if _is_note_of(task_id, note):
                self._entries[task_id] = note["entry"]

    def resume(self, task_id: str, node: str) -> None:
        if task_id in self._entries:
            with self._run.lock:
                if task_id not in self._run.accounts:
                    _load(self._run, task_id, node, self._entries[task_id])


def load_spend_of_calls(run: Run, invocation: Invocation) -> None:
    """At the end of a resumed step: add the `@task` calls that were not made again, since their caller had finished."""
    latest = _latest(invocation.kept_notes())
    for task_id, (entry, _) in latest["accounts"].items() if latest.get("step") == invocation.step_number() else ():
        if task_id not in run.accounts:
            _load(run, task_id, "", tallies.only(entry, SPEND))


def load_spend_of_step(run: Run, kept: Iterable[Any]) -> None:
    """For `get_state` and `update_state`: add what the tasks of an unfinished step have spent."""
    latest = _latest(kept)
    in_subgraphs = latest.get("in_subgraphs", {})
    for task_id in latest["accounts"] | in_subgraphs:
        entry = latest["accounts"].get(task_id, [{}])[0]
        add_spend(spend := tallies.only(entry, SPEND), in_subgraphs.get(task_id, {}))
        # A step that only asked a person leaves the thread's report equal to that of the run's result.
        if spend.get("nodes") or spend.get("tool_calls"):
            spend["seconds"] = latest.get("seconds", 0.0)
            _load(run, task_id, "", spend | tallies.only(tallies.migrated(entry), ("seconds", "admitted")))
        if "tools" in spend:  # Calls that have started stay counted, even if an edit takes their reply away.
            run.account(task_id, "").add({"started": [""]})
    run.open_writes.update(latest.get("open_writes", ()))


def load_finished_tasks(run: Run, step: Step) -> None:
    for task_id, node, note in step.notes(KEY):
        if _is_note_of(task_id, note):
            _load(run, task_id, node, note["entry"])


def _is_note_of(task_id: str, note: Any) -> bool:
    """Under another task's id, a note is a replay from the node cache, or a state that was passed through."""
    return isinstance(note, dict) and note.get("task") == task_id and "entry" in note and bool(tallies.opened(note))


def _load(run: Run, task_id: str, node: str, entry: Tally) -> Account:
    """Take a stored entry in place of what the task's account has."""
    account, entry = run.account(task_id, node), tallies.migrated(entry)
    replace_spend(account, entry)
    account.entry = cast("Tally", {field: value for field, value in entry.items() if field not in SPEND})
    run.of_step.setdefault("admitted", {}).update(entry.get("admitted", ()))
    run.of_step.setdefault("started", set()).update(entry.get("started", ()))
    for key, call in entry.get("last_calls", {}).items():
        # Of the step's tasks, the one that has seen the most counts.
        known = run.last_calls.get(key, [])
        if known == run.tally.get("last_calls", {}).get(key) or (call[4:], call[1:3]) > (known[4:], known[1:3]):
            run.last_calls[key] = call
    run.catch_up(entry.get("seconds", 0.0))
    return account


def replace_spend(account: Account, spend: Tally) -> None:
    account.charge(account.spent.copy(), -1)
    account.charge(tallies.only(spend, SPEND))
