import runpy
from pathlib import Path

from langgraph_bounded._shared import clock as _clock

ROOT = Path(__file__).parents[2]


def test_the_example_computes_then_hits_then_computes(capsys, monkeypatch, advance):
    monkeypatch.setattr(_clock.time, "sleep", advance)
    runpy.run_path(str(ROOT / "examples/cached_node.py"), run_name="__main__")
    lines = [line.split()[0] for line in capsys.readouterr().out.splitlines() if line.startswith(" ")]
    assert lines == ["computing...", "17,984", "17,984", "computing...", "17,984"]


def test_the_benchmark_runs(capsys):
    runpy.run_path(str(ROOT / "benchmarks/caching.py"))["main"](rounds=1, threads=4, keys=300)
    output = capsys.readouterr().out
    assert "| `CachePolicy()` | 4 | 0.0% |" in output
    assert '| `@cached("messages")` | 1 | 75.0% |' in output
