"""What a model call costs: the user's prices first, then genai-prices' bundled data."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Iterable
from typing import NamedTuple

from .._errors import UsageError
from .budget import amount
from .usage import Usage


class _Price(NamedTuple):
    input: float
    output: float
    cached_input: float


_own: dict[str, _Price] = {}


def _normal(model: str) -> str:
    return model.strip().lower().removeprefix("models/")


def set_price(model: str, *, input: float, output: float, cached_input: float | None = None) -> None:
    """Set a model's price for this process, in USD per million tokens. It wins over genai-prices.

    Args:
        model: The name that the model was requested by, or the one in its replies.
        input: The price of input tokens.
        output: The price of output tokens, reasoning included.
        cached_input: The price of input tokens read from the provider's cache. By default, `input`.
    """
    if not isinstance(model, str):
        raise TypeError(f"model must be the model's name, not {type(model).__name__}")
    if not model.strip():
        raise ValueError("model must be the model's name, not empty text")
    given = {
        "input": input,
        "output": output,
        "cached_input": input if cached_input is None else cached_input,
    }
    _own[_normal(model)] = _Price(*(amount(name, value, "USD per million tokens") for name, value in given.items()))


@functools.cache
def load_catalogue() -> bool:
    """Whether genai-prices is installed. Called at decoration, so that no run waits for it to load."""
    if importlib.util.find_spec("genai_prices") is None:
        return False
    import genai_prices

    genai_prices.calc_price(genai_prices.Usage(input_tokens=1), "gpt-4o")
    return True


@functools.lru_cache(maxsize=256)
def _catalogue_entry(models: tuple[str, ...], provider: str | None) -> tuple[str, str] | None:
    if not load_catalogue():
        return None
    import genai_prices

    # A compatible host reports the client's provider, so the model's name alone is tried as well.
    for provider_id in dict.fromkeys((provider, None)):
        for model in map(_normal, models):
            try:
                found = genai_prices.calc_price(genai_prices.Usage(input_tokens=1), model, provider_id=provider_id)
            except LookupError:
                continue
            return model, found.provider.id
    return None


def cost_of(usage: Usage, models: tuple[str, ...], provider: str | None) -> float | None:
    """In USD, or `None` if none of the model's names has a price."""
    for model in models:
        if price := _own.get(_normal(model)):
            uncached = usage.input - usage.cache_read
            return (uncached * price.input + usage.cache_read * price.cached_input + usage.output * price.output) / 1e6
    if (entry := _catalogue_entry(models, provider)) is None:
        return None
    import genai_prices

    counted = genai_prices.Usage(
        input_tokens=usage.input,
        output_tokens=usage.output,
        cache_read_tokens=usage.cache_read or None,
        cache_write_tokens=usage.cache_write or None,
    )
    return float(genai_prices.calc_price(counted, entry[0], provider_id=entry[1]).total_price)


def require_prices(unpriced: Iterable[str]) -> None:
    """A `cost` limit cannot be held while a model that was called has no price."""
    for model in sorted(unpriced):
        if _normal(model) not in _own:
            extra = "" if load_catalogue() else ", or install langgraph-bounded[cost] for the prices of known models"
            raise UsageError(
                f"The budget has a cost limit, but the model {model!r} has no price. "
                f"Call set_price({model!r}, input=..., output=...) with USD per million tokens{extra}."
            )
