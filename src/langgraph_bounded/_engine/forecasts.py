"""What a model call is expected to spend, by the earlier calls of its node to its model."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from .._budget.holds import Claim
from .._budget.quota import NOTHING, Limits, Quantity
from .._budget.tally import Totals
from .._metering import prices
from .._metering.estimates import text_tokens
from .._metering.usage import Usage
from .._metering.usage_reader import UsageReader
from .run import Account, Run

# A prompt whose estimate changes by no more than this is taken to be as long as the provider last counted it.
LARGE_CHANGE = 1000
_FIRST_REPLY_TOKENS = 4000
# The room in a first hold for each image or file. It is about what a large image takes.
_MEDIA_TOKENS = 1600
_MAX_TOKENS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "num_predict")
# Where `last_calls` has the sum of what a graph's own nodes have spent without a hold. No node has this name.
_UNHELD = "|unheld"

# By the name that a model is asked for, the name in its replies, where only that has a price.
_served_as: dict[str, str] = {}


class LastCall(NamedTuple):
    """A node's latest call to a model. The tally stores it as a list under "node|model|tool|agent".

    Version 0.2.0 stored the first three, under the node alone.
    """

    estimate: int = 0
    """The estimated tokens of the text that it was sent."""
    tokens: int = 0
    cost: float = 0.0
    reply: int = 0
    largest_reply: int = 0


class Forecast:
    """The forecast of one call, which changes as other calls end."""

    is_streamed = _limits_cost = False
    _rates: tuple[float, float] | None = None

    def __init__(
        self, reader: UsageReader, prompt: Sequence[Any], node_path: str, tool: str, details: Mapping[str, Any]
    ) -> None:
        settings, metadata = details.get("invocation_params") or {}, details.get("metadata") or {}
        self._reader, self.node_path, self.estimate = reader, node_path, text_tokens(prompt)
        # The nodes of all agents have the same names, so an agent's own name and the tool around it tell them apart.
        self.key = f"{node_path}|{reader.models[-1]}|{tool}|{metadata.get('lc_agent_name') or ''}".rstrip("|")
        # The prompts of one `generate` cannot wait for each other, so even short ones have to fit together.
        self._needs_its_prompt = self.estimate > LARGE_CHANGE or details.get("batch_size", 1) > 1
        given = metadata.get("ls_max_tokens") or next(filter(None, map(settings.get, _MAX_TOKENS)), None)
        self._max_tokens = given if type(given) is int and given > 0 else math.inf

    def limit_cost(self) -> None:
        """Forecast the price too. Earlier replies may give the name that has one, which a cut stream never does."""
        self._limits_cost = True
        if (served := _served_as.get(self._reader.models[-1])) and not self.is_priced():
            self._reader.assume_name(served)

    def is_priced(self) -> bool:
        return prices.cost_of(Usage(1, 1), self._reader) is not None

    def price(self, input: float, output: float) -> float:
        """What so many tokens more, or fewer, would cost. It is 0 where that does not matter or is not known."""
        if not (self._limits_cost and (input or output)):
            return 0.0
        if not self._rates:  # They are worked out once, since looking a price up is slow.
            size = max(self.estimate, LARGE_CHANGE)
            sent, both = (prices.cost_of(Usage(size, reply), self._reader) or 0.0 for reply in (0, size))
            self._rates = sent / size, (both - sent) / size
        return input * self._rates[0] + output * self._rates[1]

    def last_in(self, run: Run) -> LastCall | None:
        calls = run.root.last_calls
        stored = calls.get(self.key) or calls.get(self.node_path)
        return LastCall(*stored) if stored else None

    def prompt(self, last: LastCall | None) -> Totals:
        """The last call's prompt as the provider counted it, with any large change."""
        if not last:
            return Totals(self.estimate, self.price(self.estimate, 0))
        tokens, change = last.tokens - last.reply, self.estimate - last.estimate
        change = max(change, min(self.estimate - tokens, 0)) if abs(change) > LARGE_CHANGE else 0
        return Totals(tokens + change, max(last.cost + self.price(change, -last.reply), 0.0))

    def claim(self, last: LastCall) -> Claim:
        """It needs its prompt and a reply like the last, and holds room for the largest."""
        if not last.tokens:
            return _RELAY
        if last.reply == last.largest_reply <= self._max_tokens and abs(self.estimate - last.estimate) <= LARGE_CHANGE:
            needed = Quantity.of(last.tokens, last.cost, 1)
            return Claim(needed, Limits(*needed))
        prompt = self.prompt(last)
        replies = (int(min(reply, self._max_tokens)) for reply in (last.reply, last.largest_reply))
        needed, wanted = (Quantity.of(prompt.tokens + n, prompt.cost + self.price(0, n), 1) for n in replies)
        return Claim(needed, Limits(*wanted))

    def first_claim(self, room: int | None = None, least: Quantity | None = None) -> Claim:
        """With no last call, it needs only a large prompt, or `least`. It holds its prompt and `room` for the rest."""
        if room == 0:
            return _RELAY
        needed = Quantity.of(self.estimate, self.price(self.estimate, 0), 1) if self._needs_its_prompt else _CALL
        # A `room` that was measured has the tools and media in it already.
        size = Usage(self.estimate, room) if room else self._first_size
        price = prices.cost_of(size, self._reader) if self._limits_cost else 0.0
        wanted = Limits(size.tokens, math.inf if price is None else Quantity.of(0, price).cost, 1)
        return Claim(needed.at_least(least) if least else needed, wanted)

    @cached_property
    def _first_size(self) -> Usage:
        prompt = self.estimate + self._reader.tokens_beside_text(_MEDIA_TOKENS)
        return Usage(prompt, int(min(self._max_tokens, _FIRST_REPLY_TOKENS)))

    def after(self, run: Run, usage: Usage, price: float | None) -> list[Any]:
        """The `LastCall` that this call leaves for the next, once it has ended."""
        served, *requested = self._reader.models
        if price is not None and requested and self._reader.has_replied and served != requested[0]:
            _served_as[requested[0]] = served
        largest = max(usage.output, last.largest_reply if (last := self.last_in(run)) else 0)
        return [self.estimate, usage.tokens, price or 0.0, usage.output, largest]


_CALL = Quantity(calls=1)
# A model that only passes on another's reply spends nothing itself.
_RELAY = Claim(NOTHING, Limits(*NOTHING))


def note_unheld_spend(account: Account, spent: Totals) -> None:
    """Nothing refuses this spend, so its loop needs room for as much again before each round."""
    with account.run.lock:
        stored = account.run.last_calls[_UNHELD] = [0, *Totals(*unheld_spend(account.run)).plus(spent)[:2]]
        account.add({"last_calls": {_UNHELD: stored}})


def unheld_spend(run: Run) -> list[Any]:
    """Its tokens and cost, as a loop's `mark` stores them. It is empty if there has been none."""
    return run.last_calls.get(_UNHELD, [])[1:]


def round_of_held_calls(run: Run, node_paths: Sequence[str], last_round: Totals, unheld: Totals) -> Totals:
    """What a round must have room for where its calls are admitted one by one: the first, and what is `unheld`."""
    first_call = _least_next_call(run, node_paths) if last_round.tokens else Totals()
    needed = first_call.plus(unheld)
    return Totals(min(needed.tokens, last_round.tokens), min(needed.cost, last_round.cost))


def _least_next_call(run: Run, node_paths: Sequence[str]) -> Totals:
    """The least that the next call will need, of the first of these nodes that has made any, at any depth."""
    calls = list(run.root.last_calls.items())
    for path in node_paths:
        inside = (f"{path}|", f"{path}/")
        lasts = [LastCall(*call) for key, call in calls if call[1] and (key == path or key.startswith(inside))]
        if lasts:
            return min(map(_least_after, lasts))
    return Totals()


def _least_after(last: LastCall) -> Totals:
    """A long prompt may have been trimmed by the time that it is sent again."""
    if last.estimate <= LARGE_CHANGE:
        return Totals(last.tokens, last.cost)
    return Totals(last.reply, last.cost * last.reply / last.tokens)
