"""Lets a node end without an update in place of an error, so that its edges still run."""

from __future__ import annotations

import copy
from collections.abc import AsyncIterator, Callable
from typing import Any

from langchain_core.runnables import Runnable, RunnableConfig

from .edges import links_of
from .invocation import Invocation
from .private import fails_closed


class _Forgiving(Runnable[Any, Any]):
    def __init__(self, node: Runnable[Any, Any], is_forgiven: Callable[[BaseException], bool]) -> None:
        self._node, self._is_forgiven = node, is_forgiven

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        return error is not None and self._is_forgiven(error)

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        with self:
            return self._node.invoke(input, config, **kwargs)

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        with self:
            return await self._node.ainvoke(input, config, **kwargs)

    async def astream(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> AsyncIterator[Any]:
        with self:
            async for chunk in self._node.astream(input, config, **kwargs):
                yield chunk
            return
        yield None


@fails_closed
def nodes_just_before(invocation: Invocation, targets: set[str]) -> set[str]:
    """The nodes whose static edges all lead to `targets`. It needs no channels, which an opening invocation lacks."""
    links = links_of(invocation.loop.nodes, {})
    return {name for name, each in links.items() if each.always and each.always <= targets}


@fails_closed
def without_update_on(invocation: Invocation, name: str, is_forgiven: Callable[[BaseException], bool]) -> None:
    """For this invocation alone, have the node return `None` in place of an error that `is_forgiven`."""
    nodes = invocation.loop.nodes = dict(invocation.loop.nodes)
    # A task runs the cached property `node`, which is the node and then its edges. The wiring is read from `bound`.
    steps = copy.copy(nodes[name].node)
    steps.steps = [_Forgiving(steps.steps[0], is_forgiven), *steps.steps[1:]]
    nodes[name] = copy.copy(nodes[name])
    nodes[name].node = steps
