"""Hears what a `RemoteGraph` receives. It tells no callback of its runs, so its two streaming methods are wrapped."""

from __future__ import annotations

import functools
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing, closing
from typing import Any, Protocol


class RemoteCall(Protocol):
    def received(self, chunk: Any) -> None: ...
    def ended(self) -> None: ...


def hear_remote_graphs(begin: Callable[[Any, Any, Any], RemoteCall]) -> None:
    """Have `begin(graph, input, config)` called as any remote graph is run. `invoke` goes by way of these methods."""
    from langgraph.pregel.remote import RemoteGraph

    remote: Any = RemoteGraph
    stream, astream = remote.stream, remote.astream

    @functools.wraps(stream)
    def heard_stream(graph: Any, input: Any, config: Any = None, **options: Any) -> Iterator[Any]:
        call = begin(graph, input, config)
        with closing(stream(graph, input, config, **options)) as chunks:
            for chunk in chunks:
                call.received(chunk)
                yield chunk
        call.ended()

    @functools.wraps(astream)
    async def heard_astream(graph: Any, input: Any, config: Any = None, **options: Any) -> AsyncIterator[Any]:
        call = begin(graph, input, config)
        async with aclosing(astream(graph, input, config, **options)) as chunks:
            async for chunk in chunks:
                call.received(chunk)
                yield chunk
        call.ended()

    remote.stream, remote.astream = heard_stream, heard_astream
