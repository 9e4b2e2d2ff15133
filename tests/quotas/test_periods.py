"""Periods follow the calendar of their time zone, by the ledger's clock."""

import time
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from langgraph_bounded._shared import clock
from langgraph_bounded.testing import ScriptedModel

from ..support.pairs import in_pairs
from ..writes.support import DURABLE_STORES
from .conftest import each_form
from .support import COMPLETED, FORMS, STOPPED, answering, daily, ending, spent

OSLO = ZoneInfo("Europe/Oslo")


@pytest.fixture
def go_to(advance):
    """Sets the clock of the memory ledger. The machine's stays as it is."""
    return lambda text: advance(datetime.fromisoformat(text).timestamp() - clock.now())


@in_pairs(service=FORMS)
@pytest.mark.parametrize(
    ("zone", "per", "now", "end"),
    [
        ("UTC", "month", "2031-12-31T23:00Z", "2032-01-01T00:00Z"),
        ("UTC", "month", "2032-02-01T00:00Z", "2032-03-01T00:00Z"),
        # Days of 23 and 25 hours, and months whose last day is one of them.
        ("Europe/Oslo", "day", "2030-03-31T00:00+01:00", "2030-04-01T00:00+02:00"),
        ("Europe/Oslo", "day", "2032-10-31T00:00+02:00", "2032-11-01T00:00+01:00"),
        ("Europe/Oslo", "month", "2030-03-01T00:00+01:00", "2030-04-01T00:00+02:00"),
        ("Europe/Oslo", "month", "2032-10-01T00:00+02:00", "2032-11-01T00:00+01:00"),
        # The hour that comes twice is two periods, and the one that is skipped is none.
        ("Europe/Oslo", "hour", "2032-10-31T02:30+02:00", "2032-10-31T02:00+01:00"),
        ("Europe/Oslo", "hour", "2032-10-31T02:30+01:00", "2032-10-31T03:00+01:00"),
        ("Europe/Oslo", "hour", "2030-03-31T01:30+01:00", "2030-03-31T03:00+02:00"),
        ("Asia/Kathmandu", "hour", "2030-06-01T10:10+05:45", "2030-06-01T11:00+05:45"),
        # Midnight is skipped in the first, and comes twice in the second.
        ("America/Santiago", "day", "2024-09-07T12:00-04:00", "2024-09-08T01:00-03:00"),
        ("America/Havana", "day", "2024-11-02T12:00-04:00", "2024-11-03T00:00-04:00"),
        ("America/Havana", "day", "2024-11-03T00:30-04:00", "2024-11-04T00:00-05:00"),
    ],
)
def test_a_period_ends_when_the_calendar_says(service, mode, ledger, go_to, advance, zone, per, now, end):
    quota, end = daily(ledger, per=per, timezone=ZoneInfo(zone), calls=1), datetime.fromisoformat(end)
    graph = service.graph(answering(), [quota])
    go_to(now)
    advance(0.001)
    assert quota.status().resets_at.isoformat() == end.isoformat()
    assert ending(service.ask(graph)) == COMPLETED
    go_to((end - timedelta(seconds=30)).isoformat())
    assert (ending(service.ask(graph)), quota.status().resets_at.isoformat()) == (STOPPED, end.isoformat())
    advance(30.001)
    assert spent(quota) == (0, 0)
    assert quota.status().resets_at.astimezone(UTC) > end
    assert [ending(service.ask(graph)) for _ in range(2)] == [COMPLETED, STOPPED]


@each_form
def test_a_call_that_spans_midnight_is_charged_to_the_day_on_which_it_ends(service, mode, ledger, go_to):
    def reply(messages):
        go_to("2030-06-02T00:00:01+02:00")
        return "Sunny."

    quota = daily(ledger, timezone=OSLO, calls=2)
    go_to("2030-06-01T23:59:00+02:00")
    service.ask(service.graph(answering(), [quota]))
    service.ask(service.graph(ScriptedModel(reply), [quota]))
    assert spent(quota) == (100, 1)
    assert [ending(service.ask(service.graph(answering(), [quota]))) for _ in range(2)] == [COMPLETED, STOPPED]


@each_form
def test_old_periods_expire_and_a_count_without_one_does_not(service, mode, ledger, advance):
    for per in ("hour", "day", "month", None):
        service.ask(service.graph(answering(), [daily(ledger, per=per, calls=1)]))
    assert len(ledger._rows) == 4
    advance(32 * 86_400)
    assert spent(daily(ledger, per=None, calls=1)) == (100, 1)
    assert len(ledger._rows) == 1


@in_pairs(service=FORMS, url=DURABLE_STORES)
def test_a_workers_own_clock_does_not_begin_a_period(service, mode, url, durable_ledger, advance):
    quota = daily(durable_ledger, per="month", calls=1)
    graph = service.graph(answering(), [quota])
    service.ask(graph)
    advance(90 * 86_400)
    assert ending(service.ask(graph)) == STOPPED
    assert 0 < quota.status().resets_at.timestamp() - time.time() <= 31 * 86_400


@each_form
def test_a_new_time_zone_takes_over_when_the_period_ends(service, mode, ledger, go_to):
    go_to("2030-06-01T12:00Z")
    service.ask(service.graph(answering(), [daily(ledger, calls=1)]))
    moved = daily(ledger, calls=1, timezone=OSLO)
    assert (spent(moved), moved.status().resets_at.isoformat()) == ((100, 1), "2030-06-02T02:00:00+02:00")
    go_to("2030-06-02T00:01Z")
    assert (spent(moved), moved.status().resets_at.isoformat()) == ((0, 0), "2030-06-03T00:00:00+02:00")
