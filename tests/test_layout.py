"""Imports run one way and stay light, and only one file touches LangGraph's internals."""

import ast
import subprocess
import sys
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


def test_importing_the_package_loads_little_that_langgraph_does_not():
    code = "import sys, langgraph.graph; had = {*sys.modules}; import langgraph_bounded; print(*{*sys.modules} - had)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    ours_or_small = ("langgraph_bounded", "langchain_core.tracers.", "langgraph.cache.")
    others = [name for name in loaded if not name.startswith(ours_or_small)]
    assert "langgraph_bounded" in loaded
    assert {name.partition(".")[0] for name in others} <= sys.stdlib_module_names
