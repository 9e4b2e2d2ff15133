"""Imports run one way, and only one file touches LangGraph's internals."""

import ast
from importlib.util import resolve_name
from pathlib import Path

SOURCE = Path(__file__).parents[1] / "src"
FEATURES = {"_budget": "budgets", "_writes": "writes", "ledgers": "writes", "_retry": "retries", "_cache": "caching"}
ON_TOP = {"__init__", "__main__", "_cli", "_diagnose", "middleware", "testing"}


def imports():
    """Pairs of a top-level part of the package, and the parts of a name that it imports when it runs."""
    for path in SOURCE.rglob("*.py"):
        package = ".".join(path.relative_to(SOURCE).parts[:-1])
        part = path.relative_to(SOURCE).with_suffix("").parts[1]
        tree = ast.parse(path.read_text())
        tree.body = [node for node in tree.body if ast.unparse(getattr(node, "test", tree)) != "TYPE_CHECKING"]
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), package)
                yield from ((part, [*module.split("."), alias.name]) for alias in node.names)
            elif isinstance(node, ast.Import):
                yield from ((part, alias.name.split(".")) for alias in node.names)


def test_features_use_only_leaf_modules_and_the_classifier():
    upward = {
        (part, *name[1:3])
        for part, name in imports()
        if name[0] == "langgraph_bounded" and part not in ON_TOP
        if name[1] in ON_TOP or FEATURES.get(name[1], FEATURES.get(part)) != FEATURES.get(part)
    }
    assert upward == {("_writes", "_retry", "classifier")}


def test_only_one_file_imports_what_is_private_to_langgraph():
    private = {
        part
        for part, name in imports()
        if name[0].startswith(("langgraph", "langchain")) and name[0] != "langgraph_bounded"
        if any(piece.startswith("_") for piece in name)
    }
    assert private == {"_langgraph"}
