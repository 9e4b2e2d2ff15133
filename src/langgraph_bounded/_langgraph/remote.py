"""Hears what a `RemoteGraph` receives. It tells no callback of its runs, so its two streaming methods are wrapped."""

from __future__ import annotations

import copy
import functools
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing
from types import SimpleNamespace
from typing import Any, Protocol


class RemoteCall(Protocol):
    def received(self, state: Any) -> None: ...

    def ended(self) -> None: ...


def hear_remote_graphs(begin: Callable[[Any, Any, Any], RemoteCall | None]) -> None:
    """Have `begin(graph, input, config)` called as any remote graph is run. `invoke` goes by way of these methods."""
    from langgraph.pregel.remote import RemoteGraph

    remote: Any = RemoteGraph
    stream, astream = remote.stream, remote.astream

    @functools.wraps(stream)
    def heard_stream(graph: Any, input: Any, config: Any = None, **options: Any) -> Iterator[Any]:
        yield from stream(_heard_by(begin(graph, input, config), graph), input, config, **options)

    @functools.wraps(astream)
    async def heard_astream(graph: Any, input: Any, config: Any = None, **options: Any) -> AsyncIterator[Any]:
        async with aclosing(astream(_heard_by(begin(graph, input, config), graph), input, config, **options)) as chunks:
            async for chunk in chunks:
                yield chunk

    remote.stream, remote.astream = heard_stream, heard_astream


def _heard_by(call: RemoteCall | None, graph: Any) -> Any:
    """A copy of the graph whose clients also ask for each state. It passes on only the modes that its caller wants."""
    if not call:
        return graph

    def with_states(options: dict[str, Any]) -> dict[str, Any]:
        return options | {"stream_mode": list(dict.fromkeys([*options["stream_mode"], "values"]))}

    def hear(part: Any) -> Any:
        if part.event == "values":
            call.received(part.data)
        return part

    def stream(**options: Any) -> Iterator[Any]:
        yield from map(hear, graph.sync_client.runs.stream(**with_states(options)))
        call.ended()

    async def astream(**options: Any) -> AsyncIterator[Any]:
        async for part in graph.client.runs.stream(**with_states(options)):
            yield hear(part)
        call.ended()

    twin = copy.copy(graph)
    twin.sync_client = graph.sync_client and SimpleNamespace(runs=SimpleNamespace(stream=stream))
    twin.client = graph.client and SimpleNamespace(runs=SimpleNamespace(stream=astream))
    return twin
