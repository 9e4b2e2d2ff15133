"""The README and the docs say what the code does."""

import importlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from langgraph_bounded._budget.tally import Tally

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
NAMED_FILE = re.compile(r'^```python title="(\w+\.py)"\n(.*?)^```', re.DOTALL | re.MULTILINE)
PAGES = [page for page in (README, *sorted(ROOT.glob("docs/*.md"))) if BLOCK.search(page.read_text())]
MANUAL = re.findall(r"\w+\.md", (ROOT / "mkdocs.yml").read_text().partition("- Contributing:")[0])
ARK = "https://ark.cn-beijing.volces.com/api/v3"


def read(page):
    return (ROOT / "docs" / page).read_text()


def without_times(text):
    return re.sub(r"\d+\.\d s\b", "some time", text)


def keep_asking(request):
    """The reply of a model that makes the same call whenever it has a tool."""
    tools = [tool["function"] for tool in request.get("tools", ())]
    calls = [(tool["name"], json.dumps(dict.fromkeys(tool["parameters"]["properties"], "X"))) for tool in tools]
    return {"calls": calls, "text": None if calls else "It is not known.", "fields": {"model": request["model"]}}


@pytest.fixture
def run(provider, tmp_path):
    """Runs samples as a program, and gives what it prints. Their real models are served on loopback."""
    provider.reply = keep_asking
    variables = {name: value for name, value in os.environ.items() if not name.startswith("OPENAI_")}
    variables |= {"OPENAI_BASE_URL": provider.url, "ARK_API_KEY": "unused"}

    def run(code, *, has_key=True):
        (tmp_path / "sample.py").write_text(code.replace(ARK, provider.url))
        env = variables | ({"OPENAI_API_KEY": "unused"} if has_key else {})
        ran = subprocess.run([sys.executable, "sample.py"], cwd=tmp_path, env=env, capture_output=True, text=True)
        assert ran.returncode == 0, ran.stderr
        return without_times(ran.stdout).splitlines()

    return run


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_samples_run_and_print_what_they_say(page, run, tmp_path):
    for name, code in NAMED_FILE.findall(page.read_text()):
        (tmp_path / name).write_text(code)
    code = "\n".join(BLOCK.findall(page.read_text()))
    printed = run(code, has_key=page != README)
    unread = iter(printed)
    for comments in re.findall(r"^ *print\(.*\n((?: *# .*\n)+)", without_times(code), re.MULTILINE):
        for promised in re.findall(r"# (.*)", comments):
            assert promised in unread, printed


def test_the_quickstarts_real_models_are_stopped_priced_and_get_the_last_word(run, provider):
    openai, ark, _ = BLOCK.findall(read("index.md"))
    # Four calls, each of 80 tokens in and 20 out: at OpenAI's list price, and then at the one that the sample sets.
    assert run(f"{openai}\n{ark}") == [
        "It is not known.",
        "limit_reached: no_progress, after 3 attempts, 400 tokens, $0.0003, some time",
        "limit_reached: no_progress, after 3 attempts, 400 tokens, $0.0001, some time",
    ]
    assert [request["model"] for request in provider.requests] == ["gpt-4.1-mini"] * 4 + ["doubao-seed-1-6-251015"] * 4


def test_the_readmes_agent_pays_once_with_a_real_model_also_after_a_restart(run):
    _, agent = BLOCK.findall(README.read_text())
    assert run(agent) == ["Paying X", "It is not known. no_progress 400"]
    assert run(agent) == ["It is not known. no_progress 800"]


@pytest.mark.parametrize("page", MANUAL)
def test_a_page_of_the_manual_is_led_by_a_sample(page):
    before, fence, _ = read(page).partition("```")
    assert fence
    assert len(before.split()) <= 60


def test_the_readme_lists_every_page():
    assert set(re.findall(r"\(docs/(\w+\.md)\)", README.read_text())) == {page.name for page in ROOT.glob("docs/*.md")}


def test_the_guarantees_give_the_admitted_versions():
    admitted = dict(re.findall(r'"(lang(?:graph|chain|chain-core))(>=.*?)"', (ROOT / "pyproject.toml").read_text()))
    stated = dict(re.findall(r"^\| `(lang.*)` \| `(.*)` \|$", read("guarantees.md"), re.MULTILINE))
    assert (len(stated), stated) == (3, admitted)


def test_the_formats_name_every_field_of_the_tally():
    tally = read("formats.md").partition("## The tally")[2].partition("\n## ")[0]
    assert set(Tally.__annotations__) <= set(re.findall(r"`(\w+)`", tally))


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
    assert public <= set(re.findall(r"^::: (\S+)", read("reference.md"), re.MULTILINE))


def test_ci_runs_the_readmes_test_command():
    [command] = [line for line in README.read_text().splitlines() if "bin/pytest" in line]
    assert command in (ROOT / ".ci/run").read_text()
