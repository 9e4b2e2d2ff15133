"""Right answers on the error corpus: this library, LangGraph's default, and LangChain's retry middleware.

Run `python -m benchmarks.classify`. It needs the `dev` extra, Postgres and Redis.
"""

from collections import Counter, defaultdict

from langchain.agents.middleware import ModelRetryMiddleware
from langgraph.types import RetryPolicy

from langgraph_bounded import classify, is_transient
from tests.retries.corpus import CASES

PREDICATES = {
    "`is_transient`": is_transient,
    "LangGraph's default": RetryPolicy().retry_on,
    "LangChain's middleware": ModelRetryMiddleware().retry_on,
}


def score(case):
    error = case.provoke()
    return {
        "Cases": 1,
        **{name: retries(error) == case.label.transient for name, retries in PREDICATES.items()},
        "False `not_applied`": classify(error).not_applied and not case.label.not_applied,
    }


def main(cases=CASES):
    groups, total = defaultdict(Counter), Counter()
    for case in cases:
        points = {column: int(point) for column, point in score(case).items()}
        groups[case.group].update(points)
        total.update(points)

    print("Errors correctly taken as transient or systemic. The cases are model-labelled, and the rules")
    print("were written against them, so this shows coverage and not accuracy on unseen errors.\n")
    print("| Errors |", " | ".join(total), "|")
    print("|---|" + "---:|" * len(total))
    for name, counts in (groups | {"**All**": total}).items():
        print(f"| {name} |", " | ".join(str(counts[column]) for column in total), "|")


if __name__ == "__main__":
    main()
