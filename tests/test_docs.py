"""The README and the docs say what the code does."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if BLOCK.search(page.read_text())]


def without_times(text):
    return re.sub(r"\d+\.\d s\b", "some time", text)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_samples_run_and_print_what_they_say(page, tmp_path):
    code = "\n".join(BLOCK.findall(page.read_text()))
    (tmp_path / "sample.py").write_text(code)
    ran = subprocess.run([sys.executable, "sample.py"], cwd=tmp_path, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    printed = iter(without_times(ran.stdout).splitlines())
    for promised in re.findall(r"^print\(.*\n# (.*)", without_times(code), re.MULTILINE):
        assert promised in printed, ran.stdout


def test_the_reference_has_every_public_name():
    modules = [
        "langgraph_bounded",
        *(f"langgraph_bounded.{name}" for name in ("middleware", "testing", "ledgers")),
    ]
    exported = {module: importlib.import_module(module).__all__ for module in modules}
    public = {
        f"{module}.{name}"
        for module, names in exported.items()
        for name in names
        if module == modules[0] or name not in exported[modules[0]]
    }
    assert public <= set(re.findall(r"^::: (\S+)", (ROOT / "docs/reference.md").read_text(), re.MULTILINE))


def test_ci_runs_the_readmes_test_command():
    [command] = [line for line in (ROOT / "README.md").read_text().splitlines() if "bin/pytest" in line]
    assert command in (ROOT / ".ci/run").read_text()
