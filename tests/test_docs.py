"""The README and the docs say what the code does."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

from langgraph_bounded._budget.tally import Tally

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
NAMED_FILE = re.compile(r'^```python title="(\w+\.py)"\n(.*?)^```', re.DOTALL | re.MULTILINE)
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if BLOCK.search(page.read_text())]


def without_times(text):
    return re.sub(r"\d+\.\d s\b", "some time", text)


def assert_prints_what_it_says(code, directory):
    (directory / "sample.py").write_text(code)
    ran = subprocess.run([sys.executable, "sample.py"], cwd=directory, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    printed = iter(without_times(ran.stdout).splitlines())
    for comments in re.findall(r"^ *print\(.*\n((?: *# .*\n)+)", without_times(code), re.MULTILINE):
        for promised in re.findall(r"# (.*)", comments):
            assert promised in printed, ran.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_samples_run_and_print_what_they_say(page, tmp_path):
    for name, code in NAMED_FILE.findall(page.read_text()):
        (tmp_path / name).write_text(code)
    assert_prints_what_it_says("\n".join(BLOCK.findall(page.read_text())), tmp_path)


def test_the_readmes_one_line_stops_the_examples_graph(tmp_path):
    [sample] = re.findall(r'```python title="Around your graph"\n(.*?)```', (ROOT / "README.md").read_text(), re.DOTALL)
    example = (ROOT / "examples/handoffs.py").read_text().partition("graph = with_budget")[0]
    given = 'graph, question = builder.compile(), {"messages": "Help."}\n'
    assert_prints_what_it_says(example + given + sample, tmp_path)


def test_the_guarantees_give_the_admitted_versions():
    admitted = dict(re.findall(r'"(lang(?:graph|chain|chain-core))(>=.*?)"', (ROOT / "pyproject.toml").read_text()))
    stated = dict(re.findall(r"^\| `(lang.*)` \| `(.*)` \|$", (ROOT / "docs/guarantees.md").read_text(), re.MULTILINE))
    assert (len(stated), stated) == (3, admitted)


def test_the_guarantees_name_every_field_of_the_tally():
    formats = (ROOT / "docs/guarantees.md").read_text().partition("## Stored formats")[2]
    assert set(Tally.__annotations__) <= set(re.findall(r"`(\w+)`", formats))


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
