"""Run every benchmark: `python -m benchmarks`. Each has a process of its own, so that none warms or fills another."""

import pkgutil
import subprocess
import sys
from pathlib import Path

for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
    if not module.name.startswith("_"):
        print(f"\n## {module.name}\n", flush=True)
        subprocess.run([sys.executable, "-m", f"benchmarks.{module.name}"], check=True)
