"""Keys for LangGraph's own node and task cache."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, cast

from langgraph.types import CachePolicy

from .._arguments import MISSING
from .._errors import UsageError
from .encoder import Encoder, Unencodable
from .keys import make_key
from .settings import field_names, ttl_seconds
from .state import fields_of, without_own_keys


def cache_key(*fields: str, version: object = None) -> Callable[..., str]:
    """Make a `key_func` for a `CachePolicy`.

    Values that are equal in type and value give equal keys in every process, and no others do. The order
    of dicts and sets, message ids, response and usage metadata and the library's own state keys do not
    count. Of a tool call's id, all that counts is which result answers it.

    Args:
        *fields: The fields of the node's input that its result depends on. With none, the whole input
            counts. For a `@task`, a field is a keyword argument, else a field of the first argument.
        version: Any data, such as a prompt or a number. Change it to leave the old entries behind.

    Returns:
        A function from the input to its key. It raises `UsageError`, naming the field, if a field is
        missing or holds what cannot be encoded.
    """
    names = field_names(fields, "cache_key")
    try:
        Encoder().item(version)
    except Unencodable as problem:
        raise TypeError(f"version must be data, such as a str or an int, but {problem}") from None
    context = make_key(None, [("version", version)]).digest

    def key_func(*args: Any, **kwargs: Any) -> str:
        if names:
            values = [(name, _field(name, args, kwargs)) for name in names]
        else:
            values = [("", without_own_keys(value)) for value in args] + sorted(kwargs.items())
        return make_key(context, values).digest

    return key_func


def cache_policy(
    *fields: str, ttl: float | timedelta | None = None, version: object = None
) -> CachePolicy[Callable[..., str]]:
    """Make a `CachePolicy` whose key is `cache_key(*fields, version=version)`.

    A hit replays everything that the node's task wrote, its route and its message ids included, for
    whoever asks. For a node that has a router, returns messages or depends on the config, use `cached`.

    Args:
        *fields: As for `cache_key`.
        ttl: How long an entry lasts, in seconds or as a `timedelta`. `None` is until it is evicted.
            LangGraph's Redis cache takes whole seconds only.
        version: As for `cache_key`.
    """
    key_func = cache_key(*field_names(fields, "cache_policy"), version=version)
    return CachePolicy(key_func=key_func, ttl=cast("int | None", ttl_seconds(ttl)))


def _field(name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    if name in kwargs:
        return kwargs[name]
    first = args[0] if args else MISSING
    value = first.get(name, MISSING) if isinstance(first, Mapping) else getattr(first, name, MISSING)
    if value is MISSING:
        kind = "a field of the node's input" if fields_of(first) else "a field of the input, or a keyword"
        raise UsageError(
            f"The cache key names {name!r}, which is not {kind}. Check the spelling, that the field is in "
            "the node's input schema, and that it is set before the node runs."
        )
    return value
