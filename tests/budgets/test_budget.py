import dataclasses
import math
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest

from langgraph_bounded import (
    Budget,
    bounded,
    continue_node,
    failure_handler,
    metered,
    set_price,
    spend,
    stop_node,
)
from langgraph_bounded._budget.budget import for_work, share, whole_of

from ..support.loops import weather

LIMITS = ["attempts", "deadline", "tokens", "cost", "tool_calls", "repeats", "reserve", "reserve_steps"]


def test_defaults_and_frozen():
    defaults = {"attempts": 50, "reserve": 0, "reserve_steps": 1, "quotas": (), "tools": {}, "enforce": True}
    assert dataclasses.asdict(Budget()) == dict.fromkeys(LIMITS) | defaults
    with pytest.raises(dataclasses.FrozenInstanceError):
        Budget().attempts = 1


@pytest.mark.parametrize("limit", LIMITS)
@pytest.mark.parametrize(
    ("value", "error"),
    [(-1, ValueError), (math.nan, ValueError), (math.inf, ValueError), (True, TypeError), ("3", TypeError)],
)
def test_a_bad_limit_is_named(limit, value, error):
    with pytest.raises(error, match=limit):
        Budget(**{limit: value})


@pytest.mark.parametrize(
    ("limits", "words"),
    [
        ({"attempts": 0}, "at least 1"),
        ({"attempts": 2.5}, "whole number"),
        ({"deadline": datetime(2030, 1, 1)}, "timezone"),
        ({"deadline": timedelta(seconds=-1)}, "0 or more"),
        ({"tokens": 100, "reserve": 1}, "below 1"),
        ({"tokens": 100, "reserve": 15}, "0.15 for 15%"),
        ({"reserve": 0.1, "tool_calls": 5}, "leave reserve out"),
        ({"reserve": 0.1, "deadline": datetime(2030, 1, 1, tzinfo=UTC)}, "deadline in seconds"),
    ],
)
def test_the_fix_is_named(limits, words):
    with pytest.raises(ValueError, match=words):
        Budget(**limits)


def test_limits_as_people_write_them():
    assert Budget(tokens=2e4, cost=Decimal("0.5")) == Budget(tokens=20_000, cost=0.5)
    assert Budget(attempts=None, deadline=datetime(2030, 1, 1, tzinfo=UTC)).attempts is None


@pytest.mark.parametrize(("reserve", "tokens", "cost", "seconds"), [(0.15, 850, 1.7, 85), (0.07, 930, 1.86, 93)])
def test_ordinary_work_gets_exactly_what_is_not_reserved(reserve, tokens, cost, seconds):
    whole = Budget(tokens=1000, cost=2, deadline=timedelta(seconds=100), tool_calls=7, reserve=reserve)
    work = for_work(whole)
    assert work == Budget(tokens=tokens, cost=cost, deadline=seconds, tool_calls=7)
    assert for_work(whole) is work is for_work(work)
    assert whole_of(work) is whole is whole_of(whole)
    assert share(work, 0.5).tokens == 500


def generator(state):
    yield {}


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: bounded(5), "Budget"),
        (lambda: bounded(Budget), "Budget"),
        (lambda: bounded(Budget(), when_spent="stop"), "'raise' or 'skip'"),
        (lambda: bounded(Budget(), reserve_tokens=-1), "reserve_tokens"),
        (lambda: bounded(lambda state: None)({}), r"@bounded\(Budget"),
        (lambda: metered(weather), "under @tool"),
        (lambda: metered("llm"), "function or a Runnable"),
        (lambda: metered(generator), "generator"),
        (lambda: spend(tokens=-1), "tokens"),
        (lambda: spend(cost=math.nan), "cost"),
        (lambda: set_price("m", input=-1, output=1), "input"),
        (lambda: set_price(" ", input=1, output=1), "name"),
        (lambda: stop_node(message=" "), "empty"),
        (lambda: stop_node(model="gpt-4o"), "chat model"),
        (lambda: continue_node(goto=None, otherwise="stop"), "goto"),
        (lambda: failure_handler(goto=print), "goto"),
    ],
)
def test_bad_arguments_are_refused_at_construction(build, words):
    with pytest.raises((TypeError, ValueError), match=words):
        build()
