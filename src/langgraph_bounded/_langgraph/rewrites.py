"""Lets a task rewrite a whole history, without losing what other tasks of its step add to it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from langchain_core.messages import RemoveMessage
from langgraph.channels import BinaryOperatorAggregate
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.types import Overwrite

from .private import fails_closed


@fails_closed
def apply_first(channel: Any, update: Any) -> None:
    """If `update` replaces the history, have the channel apply it before the step's other writes.

    LangGraph would drop those. This lasts for one step, and only for the invocation that `channel` belongs to.
    """
    if _is_rewrite(channel, update) and not hasattr(channel, "usual_class"):
        channel.__class__ = _with_rewrite_first(channel.__class__)


def apply_again(channel: Any, update: Any, writes: Sequence[Any]) -> None:
    """As `apply_first`, for a step whose `writes` the channel may have applied already."""
    if _is_rewrite(channel, update):
        apply_first(channel, update)
        channel.update(writes)
        apply_first(channel, update)


def _is_rewrite(channel: Any, update: Any) -> bool:
    first = update[0] if isinstance(update, list) and update else None
    # A `DeltaChannel` is rebuilt from its writes in their stored order, unless one is an `Overwrite`.
    removes_all = isinstance(first, RemoveMessage) and first.id == REMOVE_ALL_MESSAGES
    return isinstance(update, Overwrite) or (removes_all and isinstance(channel, BinaryOperatorAggregate))


@functools.cache
def _with_rewrite_first(usual: Any) -> type:
    def update(channel: Any, values: Sequence[Any]) -> bool:
        channel.__class__ = usual
        rewrites = [value for value in values if _is_rewrite(channel, value)]
        others = [value for value in values if not _is_rewrite(channel, value)]
        return any([channel.update(rewrites), channel.update(others)])

    return type(usual.__name__, (usual,), {"__slots__": (), "update": update, "usual_class": usual})
