import runpy
from dataclasses import replace
from pathlib import Path

from .corpus import CASES
from .corpus.case import SYSTEMIC

ROOT = Path(__file__).parents[2]


def test_the_example_recovers_and_then_fails(capsys):
    runpy.run_path(str(ROOT / "examples/flaky_node.py"), run_name="__main__")
    assert capsys.readouterr().out.splitlines() == [
        "Oslo: attempt 1",
        "Oslo: attempt 2",
        "Oslo: attempt 3",
        "Oslo: 4 °C [completed]",
        "Atlantis: attempt 1",
        "Atlantis: Sorry, the weather is not available. [failed]",
    ]


def test_the_benchmark_counts_wrong_answers_and_false_proofs(capsys):
    named = {case.name: case for case in CASES}
    mislabelled = replace(named["socket refused"], label=SYSTEMIC)

    runpy.run_path(str(ROOT / "benchmarks/classify.py"))["main"]([named["openai: no quota"], mislabelled])
    assert "| **All** | 2 | 1 | 0 | 0 | 1 |" in capsys.readouterr().out
