"""Reads a compiled graph's edges back from the writers and triggers of its nodes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from . import private
from .private import fails_closed


class Links(NamedTuple):
    """Where a node can lead."""

    always: set[str]
    maybe: set[str]
    complete: bool
    """False if one of its routers declares no destinations."""

    @property
    def successors(self) -> set[str]:
        return self.always | self.maybe


@fails_closed
def branches_of(node: Any) -> list[Any]:
    """A node's conditional edges. Each has `.path`, its router, and `.ends`, its path map or `None`."""
    branches = []
    for writer in node.writers:
        if isinstance(writer, private.ChannelWrite):
            continue
        route = writer.func
        while isinstance(route, partial):
            route = route.func
        if not isinstance(branch := route.__self__, private.BranchSpec):
            raise private.unsupported(f"a node has a writer of the type {type(branch).__name__}")
        branches.append(branch)
    return branches


@fails_closed
def links_of(nodes: Mapping[str, Any], channels: Mapping[str, object]) -> dict[str, Links]:
    triggered = defaultdict(list)
    for name, node in nodes.items():
        for channel in node.triggers:
            triggered[channel].append(name)
    links = {}
    for name, node in nodes.items():
        always: set[str] = set()
        maybe = {node.error_handler_node} - {None}
        for writer in node.writers:
            for channel, _, _ in private.ChannelWrite.get_static_writes(writer) or ():
                maybe.update(triggered[channel])
            for entry in writer.writes if isinstance(writer, private.ChannelWrite) else ():
                if isinstance(entry, private.ChannelWriteEntry):
                    # A join also waits for its other nodes, so this one alone may not lead on.
                    (maybe if is_join(channels.get(entry.channel)) else always).update(triggered[entry.channel])
        links[name] = Links(always, maybe, all(branch.ends for branch in branches_of(node)))
    return links


def is_join(channel: object) -> bool:
    return isinstance(channel, (private.NamedBarrierValue, private.NamedBarrierValueAfterFinish))
