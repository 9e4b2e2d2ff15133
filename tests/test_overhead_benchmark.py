import subprocess
import sys
from pathlib import Path

# The long histories of the table of growth would take most of the time.
SMALL = """
from benchmarks import overhead
steady_loop, overhead.ROUNDS = overhead.steady_loop, 5
overhead.steady_loop = lambda rounds, is_ours: steady_loop(rounds // 25, is_ours)
overhead.main(turns=1, runs=10)
"""


def test_it_prints_every_table():
    """No time is asserted. The counts and sizes of checkpoints do not depend on the machine."""
    printed = subprocess.check_output([sys.executable, "-c", SMALL], cwd=Path(__file__).parents[1], text=True)
    _, _, checkpoints, _, _ = printed.strip().split("\n\n")
    for row in checkpoints.splitlines()[2:]:
        plain, ours, more_bytes = map(int, row.strip("|").split("|")[1:])
        assert (ours, more_bytes < 1024) == (plain, True)


def test_the_fan_out_benchmark_prints_every_shape():
    code = "from benchmarks.fan_out import main; main(sizes=[10], turns=1)"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[1], text=True)
    assert [row.count(" of ") for row in printed.splitlines()[2:]] == [2] * 8 + [0] * 5
