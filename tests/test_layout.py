"""Imports run one way and stay light, and only one folder touches LangGraph's internals."""

import ast
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

SOURCE = Path(__file__).parents[1] / "src"
# Each part uses only those before it.
ORDER = [
    *("_errors", "_langgraph", "_shared", "_history", "_budget"),
    *("_retry", "ledgers", "_writes", "_cache", "_quotas"),
    *("_metering", "_engine", "_any_graph", "_nodes", "_routers"),
    *("middleware", "_diagnose", "_cli", "testing", "_self_test", "__init__", "__main__"),
]


def is_for_type_checking(node):
    return isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"


def imports():
    """Pairs of a top-level part of the package, and the parts of a name that it imports when it runs."""
    for path in SOURCE.rglob("*.py"):
        package = ".".join(path.relative_to(SOURCE).parts[:-1])
        part = path.relative_to(SOURCE).with_suffix("").parts[1]
        tree = ast.parse(path.read_text())
        tree.body = [node for node in tree.body if not is_for_type_checking(node)]
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), package)
                yield from ((part, [*module.split("."), alias.name]) for alias in node.names)
            elif isinstance(node, ast.Import):
                yield from ((part, alias.name.split(".")) for alias in node.names)


def test_each_folder_uses_only_those_before_it():
    used = {(part, name[1]) for part, name in imports() if name[0] == "langgraph_bounded"}
    assert {(part, other) for part, other in used if ORDER.index(other) > ORDER.index(part)} == set()


def test_nothing_private_to_langgraph_is_imported_before_its_first_use():
    private = {
        part
        for part, name in imports()
        if name[0].startswith(("langgraph", "langchain")) and name[0] != "langgraph_bounded"
        if any(piece.startswith("_") for piece in name)
    }
    assert private == set()


def test_importing_the_package_loads_little_that_langgraph_does_not():
    code = "import sys, langgraph.graph; had = {*sys.modules}; import langgraph_bounded; print(*{*sys.modules} - had)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    ours_or_small = ("langgraph_bounded", "langchain_core.tracers.", "langgraph.cache.")
    others = [name for name in loaded if not name.startswith(ours_or_small)]
    assert "langgraph_bounded" in loaded
    assert {name.partition(".")[0] for name in others} <= sys.stdlib_module_names
