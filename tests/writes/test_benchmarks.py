"""The benchmarks of writes run, at sizes that measure nothing."""

import pytest

from benchmarks import many_writers, writes

pytestmark = pytest.mark.usefixtures("postgres_server", "redis_server")  # These skip where a server is missing.


def test_the_cost_of_one_write_is_measured_on_each_store(capsys):
    writes.main(sizes=(3,), batches=2)
    stores = [line.split("|")[1].strip() for line in capsys.readouterr().out.splitlines() if "| 3 |" in line]
    assert stores == ["SQLite", "Postgres", "everysec", "always"]


def test_many_writers_are_measured_near_and_far(capsys):
    many_writers.main(crowds=(7,), lease=0.1)
    rows = [line.split(" | ")[:2] for line in capsys.readouterr().out.splitlines() if " ms | 7 |" in line]
    assert rows == [[f"| {store}", distance] for store in ("Postgres", "Redis") for distance in ("0 ms", "10 ms")]
