"""Finds the loops of a running graph, by following which nodes led to which. These are pure functions of plain JSON.

Each node that waits to run has a trail: the nodes that led to it. A node goes round when it is in its own trail. The
trail then forgets what came after that node, so that an inner loop starts afresh with each outer round.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from .._budget.tally import LoopRecord, Tally, Walk

Trail = dict[str, list[int]]
"""For each node that led here, its `Entry` as a list."""


class Entry(NamedTuple):
    since: int
    """The step at which the node was first entered on this trail."""
    count: int  # type: ignore[assignment]
    """How often it has been entered since."""


class NewRound(NamedTuple):
    """A node that is about to run, and is among its own ancestors."""

    node: str
    rounds: int
    """The rounds that its loop has had."""
    body: list[str]
    """The nodes of the last one."""


def enter(walk: Walk, nodes: Iterable[str], step: int) -> tuple[dict[str, Trail], list[NewRound]]:
    """The trail of each node of a step, with the node itself in it, and the rounds that the step would begin."""
    trails, rounds = {}, []
    for node in nodes:
        trail = trail_to(walk, node)
        if node not in trail:
            trails[node] = trail | {node: [step, 1]}
            continue
        entry = Entry(*trail[node])
        # A node that was entered after this one is in its loop's body, and is forgotten.
        trails[node] = {name: [since, count] for name, (since, count) in trail.items() if since <= entry.since}
        trails[node][node] = [entry.since, entry.count + 1]
        body = [name for name, (since, _) in trail.items() if since >= entry.since]
        rounds.append(NewRound(node, entry.count, body))
    return trails, rounds


def trail_to(walk: Walk, node: str) -> Trail:
    """A node that no task led to was chosen by `update_state` or a `Command`, and goes on from the last step."""
    trail = walk.get("waiting", {}).get(node)
    return walk.get("last", {}) if trail is None else trail


def waiting_after(
    waiting: Mapping[str, Trail], ran: Iterable[str], led_to: Iterable[tuple[Trail, Iterable[str]]]
) -> dict[str, Trail]:
    """The trails of the waiting nodes, after a step in which each trail of `led_to` has triggered some nodes."""
    waiting = {node: trail for node, trail in waiting.items() if node not in ran}
    for trail, nodes in led_to:
        for node in nodes:
            waiting[node] = _merged(waiting[node], trail) if node in waiting else trail
    return waiting


def _merged(first: Trail, second: Trail) -> Trail:
    """Where branches meet, a node that is on both counts from its earlier entry, with its higher count."""
    if first is second:
        return first
    merged = first | second
    for node in first.keys() & second:
        one, other = Entry(*first[node]), Entry(*second[node])
        merged[node] = [min(one.since, other.since), max(one.count, other.count)]
    return merged


def record_of(rounds: int, is_admitted: bool, step: int) -> LoopRecord:
    """What a loop that has had `rounds` adds to the report, when it is let go round or is refused."""
    # The first round is counted with the second, since until then there was no loop.
    return {"outcome": "running", "reason": None, "rounds": (rounds == 1) + is_admitted, "step": step}


def without_walk(tally: Tally) -> Tally:
    """A copy for users to see, or for a run that has ended."""
    tally = tally.copy()
    tally.pop("walk", None)
    return tally
