"""Threads that earlier releases parked, with their writes and quotas, end as those releases would have ended them."""

import json
import lzma
import re
from functools import cache
from pathlib import Path

import pytest

from langgraph_bounded import open_ledger

from ..support.loops import is_valid
from ..support.pairs import in_pairs
from .threads import Thread, restore

HERE = Path(__file__).parent
ENDINGS = {
    (path.name.removesuffix(".endings.json"), name): ending
    for path in sorted(HERE.glob("*.endings.json"))
    for name, ending in json.loads(path.read_text()).items()
}
# The figures that now differ from the release's.
CHANGED = {
    # The releases counted a sub-agent's interrupted tool again at each resume.
    "router/in a bounded sub-agent/attempts": "11 tool calls",
    "middleware/in a bounded sub-agent/repeats": "11 tool calls",
    # They did not count a sub-agent under a stock `ToolNode`.
    "stock router/in a sub-agent/attempts": "700 tokens, 8 tool calls",
    "stock router/in a bounded sub-agent/tokens": "4 attempts, 700 tokens, 8 tool calls, 5 replies, 2 looks, 2 resumes",
    # A stopped sub-agent now returns to its caller, which finishes.
    "middleware/in a sub-agent/tool_calls": "1 looks",
    # 0.2.0's `with_budget` had digests of its own, so a streak that it stored begins again.
    "wrapped agent/after tools/repeats": "4 attempts, 400 tokens, 8 tool calls, 2 replies, 2 looks, 3 resumes",
    "wrapped agent/in a sub-agent/repeats": "12 attempts, 1200 tokens, 12 tool calls, 7 replies, 3 looks, 3 resumes",
    "wrapped graph/after tools/repeats": "4 attempts, 400 tokens, 8 tool calls, 2 replies, 2 looks, 3 resumes",
    "wrapped graph/in a tool/repeats": "4 attempts, 480 tokens, 8 tool calls, 2 replies, 3 looks, 3 resumes",
    "wrapped graph/killed after a write/repeats": "4 attempts, 400 tokens, 8 tool calls, 2 replies, 3 looks",
    # A bounded sub-agent's tool that was interrupted under 0.2.0's `with_budget` counts once more.
    "wrapped agent/in a bounded sub-agent/quotas": "7 tool calls",
    "wrapped graph/in a bounded sub-agent/attempts": "13 tool calls",
}


@cache
def dumps_of(release):
    return json.loads(lzma.decompress((HERE / f"{release}.threads.xz").read_bytes()))


@in_pairs
@pytest.mark.parametrize(("release", "name"), ENDINGS, ids=" ".join)
def test_a_parked_thread_resumes(mode, release, name, tmp_path):
    expected = ENDINGS[release, name]
    for figure, unit in re.findall(r"(\d+) ([a-z ]+)", CHANGED.get(name, "")):
        expected = re.sub(rf"\d+ {unit}", f"{figure} {unit}", expected)
    restore(dumps_of(release)[name], path := tmp_path / "parked.db")
    with open_ledger(f"sqlite:///{path}") as ledger:
        thread = Thread(name, path, ledger)
        assert thread.finish(mode.is_async) == expected
        assert is_valid(thread.state().values["messages"])
