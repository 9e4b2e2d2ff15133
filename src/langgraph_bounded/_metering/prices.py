"""What a model call costs: the user's prices first, then genai-prices' bundled data."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import re
from collections.abc import Iterable
from typing import Any

from .._errors import UsageError
from .._history.unfinished import said_once
from .._shared.checks import amount
from .usage import Usage
from .usage_reader import UsageReader

# The names of LangChain's providers and LiteLLM's routes that run a model on the user's own machines.
_SELF_HOSTED = ("ollama", "ollama_chat", "llamacpp", "llamafile", "lm_studio", "gpt4all")
# The settings of a request by which genai-prices chooses between a model's prices.
_PRICE_TIERS = ("service_tier", "speed")
# The prices of `set_price`, by model: of input, of output, and of cached input.
_own: dict[str, tuple[float, ...]] = {}
# For each name of a model that had no price: the one in its reply, and the one that it was requested by.
_names_of_unpriced: dict[str, tuple[str, ...]] = {}


def _normal(model: str) -> str:
    return model.strip().lower().removeprefix("models/")


def set_price(model: str, *, input: float, output: float, cached_input: float | None = None) -> None:
    """Set a model's price for this process, in USD per million tokens. It wins over genai-prices.

    Args:
        model: The name that the model was requested by, or the one in its replies.
        input: The price of input tokens.
        output: The price of output tokens, reasoning included.
        cached_input: The price of input tokens read from the provider's cache. By default, `input`.

    Example:
        ```python
        set_price("our-fine-tune", input=0.30, output=1.20)
        ```
    """
    if not isinstance(model, str):
        raise TypeError(f"model must be the model's name, not {type(model).__name__}")
    if not model.strip():
        raise ValueError("model must be the model's name, not empty text")
    given = {"input": input, "output": output, "cached_input": input if cached_input is None else cached_input}
    _own[_normal(model)] = tuple(amount(name, value, "USD per million tokens") for name, value in given.items())


@functools.cache
def load_catalogue() -> bool:
    """Whether genai-prices is installed. Called at decoration, so that no run waits for it to load."""
    if importlib.util.find_spec("genai_prices") is None:
        return False
    import genai_prices

    genai_prices.calc_price(genai_prices.Usage(input_tokens=1), "gpt-4o")
    return True


def cost_of(usage: Usage, call: UsageReader) -> float | None:
    """The price of `usage` in USD, or `None` if the model has none. It never raises."""
    total = _cost_of_pass(Usage(0, 0, priced_apart=usage.priced_apart) if usage.passes else usage, call.models, call)
    if total is None:
        # A call that has not replied knows only one of the names, and must not hide the other.
        _names_of_unpriced.update(dict.fromkeys(call.models, call.models) if len(call.models) > 1 else {})
        return None
    # Passes are priced one by one: a long prompt has a higher price, and a pass may be by another model.
    for model, part in usage.passes:
        cost = _cost_of_pass(part, (model,), call) if model and model not in call.models else None
        total += cost or _cost_of_pass(part, call.models, call) or 0.0
    return total


def _cost_of_pass(usage: Usage, models: tuple[str, ...], call: UsageReader) -> float | None:
    for model in models:
        if price := _own.get(_normal(model)):
            of_input, of_output, of_cached = price
            fresh = usage.input - usage.cache_read
            return (fresh * of_input + usage.output * of_output + usage.cache_read * of_cached) / 1e6
    url = _url_of(call)
    if _is_self_hosted(call, url):
        # Ollama also relays to its own cloud, whose prices are not published by the token.
        is_cloud = "//ollama.com" in url or any(model.endswith((":cloud", "-cloud")) for model in models)
        return None if is_cloud else 0.0
    listing = _listing(models, call.provider, url)
    return _catalogue_cost(usage, *listing, call) if listing else None


def _url_of(call: UsageReader) -> str:
    """The address that the call's client was given, or empty text."""
    for name, value in call.client.get("kwargs", {}).items():
        if isinstance(value, str) and name.endswith(("api_base", "api_url", "base_url")):
            return value
    # LangChain describes Ollama's client only by its `repr`.
    found = call.provider == "ollama" and re.search(r"base_url='([^']+)'", call.client.get("repr", ""))
    return found[1] if found else ""


def _is_self_hosted(call: UsageReader, url: str) -> bool:
    """Whether the model runs on the user's own machines, under a name that its maker may also sell."""
    route = call.models[-1].partition("/")[0] if call.provider == "litellm" else call.provider
    # Ollama also speaks OpenAI's API, where it is known by its port or by its replies.
    is_ollama = ":11434" in url or str(call.reply_metadata.get("system_fingerprint")).startswith("fp_ollama")
    return route in _SELF_HOSTED or is_ollama


@functools.lru_cache(maxsize=256)
def _listing(models: tuple[str, ...], provider: str, url: str) -> tuple[str, dict[str, Any]] | None:
    """The model's name in genai-prices, and the arguments that name its host there. The most telling clue wins."""
    if not load_catalogue():
        return None
    import genai_prices

    hosts: list[dict[str, Any]] = [{"provider_api_url": url}] if url else []
    hosts.append({"provider_id": "aws" if "bedrock" in provider else provider})
    # Behind a compatible client, `maker/model` is how OpenRouter and a LiteLLM proxy name a model.
    if provider != "litellm" and any("/" in _normal(model) for model in models):
        hosts += [{"provider_id": "openrouter"}, {"provider_id": "litellm"}]
    for host in (*hosts, {}):
        for model in map(_normal, models):
            with contextlib.suppress(Exception):
                genai_prices.calc_price(genai_prices.Usage(input_tokens=1), model, **host)
                return model, host
    return None


def _catalogue_cost(usage: Usage, model: str, host: dict[str, Any], call: UsageReader) -> float | None:
    import genai_prices

    tiers: Any = {name: said_once(value) for name in _PRICE_TIERS if isinstance(value := call.setting(name), str)}
    totals = {"input_tokens": usage.input, "output_tokens": usage.output}
    cached = {"cache_read_tokens": usage.cache_read, "cache_write_tokens": usage.cache_write}
    apart = dict(usage.priced_apart)
    if "input_audio_tokens" in apart:
        # genai-prices must be told how much of the cached input is audio, and LangChain does not say.
        apart["cache_audio_read_tokens"] = 0
    # It rejects counts that contradict each other, so a host's odd breakdown is priced without its details.
    for counts in (totals | cached | apart, totals | cached, totals):
        with contextlib.suppress(Exception):
            price = genai_prices.calc_price(genai_prices.Usage(**counts), model, price_context=tiers, **host)
            return float(price.total_price)
    return None


def require_prices(unpriced: Iterable[str], owner: str = "The budget") -> None:
    """Raise `UsageError` if one of these models still has no price, since a `cost` limit cannot be held then."""
    for model in sorted(unpriced):
        names = _names_of_unpriced.get(model, (model,))
        if not any(_normal(name) in _own for name in names):
            # The requested name is the one to price, since an alias may be served by another model each time.
            served, requested = names[0], names[-1]
            alias = f" (served as {served!r})" if served != requested else ""
            extra = "" if load_catalogue() else ", or install langgraph-bounded[cost] for the prices of known models"
            raise UsageError(
                f"{owner} has a cost limit, but the model {requested!r}{alias} has no price. "
                f"Call set_price({requested!r}, input=..., output=...) with USD per million tokens{extra}."
            )
