"""Find the faults in the wiring of graphs."""

from __future__ import annotations

import argparse
import shutil
import sys
import textwrap
from collections.abc import Mapping
from contextlib import chdir, redirect_stdout
from dataclasses import asdict
from pathlib import Path

from .._diagnose import Problem, check_graph
from .._diagnose.problem import accepted
from .loading import Loader, split_source
from .output import FOUND_PROBLEMS, BadInput, counted, say, say_json
from .project import CONFIG, Project, prepare_around


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "graphs",
        nargs="*",
        metavar="GRAPH",
        help="module:graph, file.py:graph, or a name in langgraph.json (default: every graph in it)",
    )
    parser.add_argument("-c", "--config", type=Path, metavar="FILE", help=f"default: {CONFIG}")
    parser.add_argument(
        "--ignore",
        action="append",
        default=[],
        metavar="CODE[:NODE]",
        help="accept a finding; may be repeated",
    )
    parser.add_argument("--json", action="store_true", help="print the problems as a JSON list")
    parser.set_defaults(run=_check)


def _check(arguments: argparse.Namespace) -> int:
    ignore = [entry for given in arguments.ignore for entry in given.split(",") if entry.strip()]
    try:
        accepted(ignore)
    except ValueError as error:
        raise BadInput(str(error)) from None
    # What a module prints as it loads must not get into the JSON.
    with redirect_stdout(sys.stderr):
        graphs = _graphs([given.strip() for given in arguments.graphs], arguments.config)
    found = {name: check_graph(graph, ignore=ignore) for name, graph in graphs.items()}  # type: ignore[arg-type]
    if arguments.json:
        say_json([{"graph": name, **asdict(problem)} for name, problems in found.items() for problem in problems])
    else:
        _say_problems(found)
    return FOUND_PROBLEMS if any(found.values()) else 0


def _graphs(wanted: list[str], config: Path | None) -> dict[str, object]:
    if len(wanted) == 1 and wanted[0].endswith(".json") and not config:
        wanted, config = [], Path(wanted[0])
    names = [name for name in wanted if ":" not in name and not name.endswith(".py")]
    graphs: dict[str, object] = {}
    loader = Loader()
    if not wanted or (names and (config or CONFIG.exists())):
        project = Project(config or CONFIG)
        sources = project.sources(names)
        hint = project.prepare()
        with chdir(project.folder):
            graphs = {name: loader.graph(source, hint) for name, source in sources.items()}
    for source in wanted:
        if source not in graphs:
            hint = Project(config).prepare() if config else prepare_around(split_source(source)[0])
            graphs[source] = loader.graph(source, hint)
    return graphs


def _say_problems(found: Mapping[str, list[Problem]]) -> None:
    width = (
        min(shutil.get_terminal_size().columns, 100) if not sys.stdout.closed and sys.stdout.isatty() else sys.maxsize
    )
    for name, problems in found.items():
        say(f"{name}: {counted(len(problems), 'problem') if problems else 'ok'}")
        for problem in problems:
            more = f" and {len(problem.nodes) - 8} more" if len(problem.nodes) > 8 else ""
            say(f"  {problem.code} at {', '.join(problem.nodes[:8])}{more}")
            for line in textwrap.wrap(problem.message, max(width - 4, 40), break_on_hyphens=False):
                say(f"    {line}")
