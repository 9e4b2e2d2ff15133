import subprocess
import sys
from pathlib import Path


def test_it_prints_every_table():
    """No time is asserted. The counts and sizes of checkpoints do not depend on the machine."""
    code = "from benchmarks.overhead import main; main(turns=1, runs=10)"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[1], text=True)
    _, _, checkpoints, _, _ = printed.strip().split("\n\n")
    for row in checkpoints.splitlines()[2:]:
        plain, ours, more_bytes = map(int, row.strip("|").split("|")[1:])
        assert (ours, more_bytes < 1024) == (plain, True)
