import re
import subprocess
import sys

from ..test_examples import EXAMPLES, outcomes


def test_the_example_caps_a_conversation_and_a_day():
    printed, found = outcomes("tenants")
    done, stopped = "completed", "limit_reached: quota"
    assert found == [*[done] * 3, stopped, *[done] * 5, stopped, stopped, done]
    assert re.findall(r"quota \((\w+)\)", printed) == ["conversation", "daily", "daily"]
    assert "globex: 600 tokens spent, 49400 left" in printed


def test_the_example_runs_against_an_endpoint(provider):
    _, found = outcomes("tenants", OPENAI_BASE_URL=provider.url, OPENAI_API_KEY="unused", OPENAI_MODEL="ours")
    assert found.count("completed") == len(provider.requests) == 9


def test_the_benchmark_runs():
    code = "from benchmarks.quotas import main; main(shapes=[(2, 2)], turns=1, seconds=0.01)"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=EXAMPLES.parent, text=True)
    assert len(re.findall(r"\| 2 \| 2 \|.*\| \d+\.\d\d \|", printed)) == 4
