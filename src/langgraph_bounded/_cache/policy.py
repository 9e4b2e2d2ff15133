"""Keys for LangGraph's own node and task cache, and the checks on the fields and `ttl` that `@cached` shares."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any, cast
from uuid import uuid4

from langgraph.types import CachePolicy

from .._errors import UsageError
from .._langgraph.caching import task_being_keyed
from .._shared import checks
from .._shared.arguments import MISSING
from .._shared.fields import field_of, fields_of
from .call import CachedCall
from .callers import Callers, seen_in_config
from .keys import Unkeyable, make_key
from .state import LIBRARY_PREFIX, is_library_key, without_library_keys

_NAME = "cache_policy"  # In log records.
# Far below the point where LangGraph's caches overflow a `datetime`.
_LONGEST_TTL = timedelta(days=36_500).total_seconds()


def cache_key(*fields: str, version: object = None) -> Callable[..., str]:
    """Make a `key_func` for a `CachePolicy`.

    Values that are equal in type and value give equal keys in every process, and no others do. The order
    of dicts and sets, message ids, response and usage metadata and the library's own state keys do not
    count. Of a tool call's id, all that counts is which result answers it.

    In a graph, the run's `context` and the caller's values under `configurable` count too, and so does the
    whole state if the node has a router. What `cached` never stores is not stored.

    Args:
        *fields: The fields of the node's input that its result depends on. With none, the whole input
            counts. For a `@task`, a field is a keyword argument, else a field of the first argument. Its arguments
            after the first always count.
        version: Any data, such as a prompt or a number. Change it to leave the old entries behind.

    Returns:
        A function from the input to its key. It raises `UsageError`, naming the field, if a field is
        missing or has what cannot be encoded.

    Example:
        ```python
        policy = CachePolicy(key_func=cache_key("question", version=2))
        ```
    """
    names = field_names(fields, "cache_key")
    try:
        context = make_key(None, [("version", version)]).digest
    except Unkeyable as error:
        raise TypeError(f"version must be data, such as a str or an int, but {error.problem}") from None
    callers = Callers(_NAME, "Use @cached instead, and say who shares results with scope=.")

    def key_func(*args: Any, **kwargs: Any) -> str:
        task = task_being_keyed()
        if task and task.loop is None:
            return uuid4().hex  # It is never looked up, and the input may be a stand-in that lacks the fields.
        if names:
            values = {name: _field(name, args, kwargs) for name in names}
        else:
            values = {str(place or ""): without_library_keys(value) for place, value in enumerate(args)}
            values |= sorted(kwargs.items())
        if not (task and task.has_cache):
            return make_key(context, values.items()).digest
        # A hit replays the route, which is right only for the state from which the router chose it.
        routed = without_library_keys(task.state_for_routers())
        seen = [*seen_in_config(task.config), *((f"state[{key!r}]", routed[key]) for key in sorted(routed))]
        if names:  # A `@task` has more arguments than the first, which stands for its state.
            seen += [(f"argument {place}", value) for place, value in enumerate(args[1:], 2)]
            seen += [(name, kwargs[name]) for name in sorted(kwargs.keys() - names)]
        caller = callers.digest(seen)
        state = args[0] if names and args else None
        call = CachedCall(_NAME, values, state=state, context=[context, caller], is_node=True, is_graph=task.runs_graph)
        task.hand_to(call if caller else None)
        return call.key.digest

    return key_func


def cache_policy(
    *fields: str, ttl: float | timedelta | None = None, version: object = None
) -> CachePolicy[Callable[..., str]]:
    """Make a `CachePolicy` whose key is `cache_key(*fields, version=version)`.

    A hit replays what the node's task wrote, with its route. For a node in a loop, or to choose who shares
    results, use `cached`.

    Args:
        *fields: As for `cache_key`.
        ttl: How long an entry lasts, in seconds or as a `timedelta`. `None` is until it is evicted.
            LangGraph's Redis cache takes whole seconds only.
        version: As for `cache_key`.

    Example:
        ```python
        builder.add_node("retrieve", retrieve, cache_policy=cache_policy("question", ttl=300))
        ```
    """
    key_func = cache_key(*field_names(fields, "cache_policy"), version=version)
    return CachePolicy(key_func=key_func, ttl=cast("int | None", ttl_seconds(ttl)))


def _field(name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    if name in kwargs:
        return kwargs[name]
    first = args[0] if args else MISSING
    value = field_of(first, name, MISSING)
    if value is MISSING:
        kind = "a field of the node's input" if fields_of(first) else "a field of the input, or a keyword"
        raise UsageError(
            f"The cache key names {name!r}, which is not {kind}. Check the spelling, that the field is in "
            "the node's input schema, and that it is set before the node runs."
        )
    return value


def field_names(fields: Sequence[object], function: str) -> tuple[str, ...]:
    """The distinct names, in an order that does not depend on how they were listed."""
    names = set()
    for field in fields:
        if not isinstance(field, str):
            raise TypeError(
                f'{function} takes field names, as in {function}("question", "language"), not a {type(field).__name__}'
            )
        if not field:
            raise ValueError(f"{function} takes field names, and one of them is empty")
        if is_library_key(field):
            raise ValueError(f"Keys that begin with {LIBRARY_PREFIX!r} never count in a cache key: leave out {field!r}")
        names.add(field)
    return tuple(sorted(names))


def ttl_seconds(ttl: float | timedelta | None) -> float | None:
    """`ttl` in seconds, as an `int` if they are whole: Redis takes nothing else."""
    if ttl is None:
        return None
    seconds = checks.seconds("ttl", ttl, may_be_infinite=True)
    if not 0 < seconds <= _LONGEST_TTL:
        raise ValueError(f"ttl must be above 0 and at most 100 years, not {ttl}. For no expiry, use None.")
    return int(seconds) if seconds == int(seconds) else seconds
