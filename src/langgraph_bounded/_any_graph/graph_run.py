"""What the gate, the guards and the closing know of one invocation, and of its next step."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from langchain_core.messages import ToolMessage
from langgraph.constants import START

from .._budget.tally import Walk
from .._engine.channel import TallyChannel
from .._engine.run import Account
from .._engine.scope import Scope
from .._engine.tools import running_tool
from .._engine.trial import is_too_deep
from .._history.in_state import history_of
from .._langgraph.invocation import Invocation
from .._langgraph.steps import Steps
from .._langgraph.task import Task
from .._langgraph.tool_nodes import tool_nodes_of
from .._shared.reach import reachable
from .net import Net, Terms


class Nesting:
    """What a task knows of the graphs that it calls."""

    returned_at = landed_at = -math.inf
    """When one of them last returned, and when one last did so from a stopped run."""
    passes_errors = False
    """Whether one has paused, or its named node has raised. Its error must not pass for a result of the stop."""
    is_stored = False
    """Whether it has been stored that the task is waiting for a landing."""
    late_graphs, late_seconds = 0, 0.0
    """How many it has started since the stop, and for how long it has had none running between those."""

    def __init__(self) -> None:
        self.graphs: set[GraphRun] = set()
        """Those that are running."""


class Caller:
    """The running task in which a nested graph is called.

    Args:
        shares_run: Whether such a graph takes part in the task's run, if it has no tally of its own.
    """

    def __init__(self, graph: GraphRun, task: Task, account: Account, nesting: Nesting, *, shares_run: bool) -> None:
        self.graph, self.task, self.account, self.nesting, self.shares_run = graph, task, account, nesting, shares_run

    def halt_if_too_deep(self, depth: int, detail: str) -> None:
        """Stop each net that does not let a graph or a `@task` be inside itself so many times."""
        for net in self.graph.nets:
            account = self.graph.account_under(net, self.account)
            if not net.is_of_middleware and is_too_deep(net.budget, account, depth):
                net.halt("attempts", detail)


def caller_among(scopes: Sequence[Scope]) -> Caller | None:
    """The innermost task under `with_budget` that these scopes are in."""
    return next(filter(None, (scope.running for scope in scopes)), None)


class GraphRun:
    """One invocation of a graph under `with_budget`: the wrapped graph itself, or one that is nested in it."""

    def __init__(
        self, channel: TallyChannel, invocation: Invocation, terms: Sequence[Terms], caller: Caller | None
    ) -> None:
        self.channel, self.invocation, self.caller = channel, invocation, caller
        self.steps = Steps(invocation)
        self.run = channel.run
        outer_nets = caller.graph.nets if caller else []
        self.own_nets = [Net(each, depth) for depth, each in enumerate(terms, len(outer_nets))]
        """Those of the `with_budget` calls that wrapped this very graph."""
        self.base_nets: list[Net] = outer_nets + self.own_nets
        """All that hold it, outermost first."""
        self.nets: list[Net] = self.base_nets
        """The same for the current step, in which one may have given way to that of the named nodes."""
        self.state_keys: list[str] = []
        """The keys of the user's state, once `repeats` has needed them."""
        self.is_node = bool(caller and caller.graph.invocation.is_subgraph(caller.task.name))
        """Whether this graph is itself a node of its caller, as opposed to being called by a function or a tool."""
        self.tool_nodes = invocation.remembered(tool_nodes_of)
        self.early_results: dict[str, ToolMessage] = {}
        """By call id, what tools have returned to a `ToolNode` in the last step that ran."""
        self.tasks_to_end = 0
        """How many of the current step's tasks have yet to end well."""
        self.has_notice = False
        self.has_paused = False
        """Whether the named node that the closing leads to has had its breakpoint."""
        self.closing_update: dict[str, Any] | None = None
        """By history, what the closing has added, until the `updates` stream has been told."""
        self.wrote_messages = False
        """Whether the last step wrote a list to `messages`, which makes that the history without a search."""
        self.has_closing_step = False
        """Whether a task of this step has made sure that there is a next one, in which a stopped run can close."""

    def stopped_net(self) -> Net | None:
        """The outermost net that has been stopped."""
        for net in self.nets:
            if net.stop:
                return net
        return None

    def innermost_net(self) -> Net | None:
        """That of the nearest `with_budget` call."""
        return next((net for net in reversed(self.nets) if not net.is_of_middleware), None)

    def callers(self) -> Iterator[Caller]:
        """The task that called this graph, the one that called that task's graph, and so on."""
        caller = self.caller
        while caller:
            yield caller
            caller = caller.graph.caller

    def account_under(self, net: Net, own: Account) -> Account:
        """The innermost account, from `own` outwards, that is part of the net's run."""
        if own.run.root is (root := net.account.run.root):
            return own
        return next((caller.account for caller in self.callers() if caller.account.run.root is root), net.account)

    def calling_tool(self) -> str | None:
        """The name of the tool that this graph runs in, if that is inside a graph under `with_budget`."""
        tool = running_tool()
        is_inside = tool and any(tool.namespace.endswith(caller.task.id) for caller in self.callers())
        return tool.name if tool and is_inside else None

    def path_of(self, node: str) -> str | None:
        """For a stop's detail: the tool that runs a nested graph, or else where its node is."""
        outer = [caller.task.name for caller in self.callers()]
        return None if self.own_nets else self.calling_tool() or "/".join([*reversed(outer), node])

    def path_from(self, net: Net) -> str:
        """The nodes that this graph was called in, down from the net's own graph, with a slash after each."""
        inside = [caller.task.name for caller in self.callers() if len(caller.graph.nets) > net.depth]
        return "".join(f"{name}/" for name in reversed(inside))

    def leads_to_tools(self, node: str) -> bool:
        """Whether the node is a `ToolNode`, or its edges can lead to one."""
        links = self.invocation.links()
        return not self.tool_nodes.names.isdisjoint(reachable([node], lambda at: links[at].successors))

    def history(self, task: Task) -> tuple[str | None, Sequence[Any]]:
        """The key and the messages of the graph's history, after the task's writes. The key is `None` without one."""
        if self.wrote_messages and not task.writes and type(messages := task.channels["messages"].get()) is list:
            return "messages", messages
        return history_of(task)

    def histories(self, task: Task) -> dict[str, Sequence[Any]]:
        """By key, the graph's history and then any other on which one of its `ToolNode`s works."""
        key, messages = self.history(task)
        found = {key: messages} if key else {}
        if others := self.tool_nodes.history_keys - found.keys():
            found |= {key: value for key, value in task.read(sorted(others)).items() if isinstance(value, list)}
        return found


class NextStep:
    """The step that a graph is about to run, as its gate sees it.

    Args:
        is_resumed: Whether an earlier invocation has begun it.
    """

    def __init__(self, graph: GraphRun, *, is_resumed: bool) -> None:
        self.is_resumed = is_resumed
        self.tasks = list(graph.invocation.tasks().values())
        self.nodes = list({task.name: None for task in self.tasks})
        self.is_input = self.nodes[0] == START
        self.reader = Task(self.tasks[0].config, sees_own_writes=False)
        """Reads the state before the step."""
        self.account = graph.run.account("gate", self.nodes[0])
        """Where the gate records the step's rounds and tool calls. It is no task's, so a resume makes it anew."""
        self.walk: Walk = {**graph.run.tally.get("walk", {})}

    def to_run(self) -> list[Any]:
        """The tasks that will run. On a resume, those that had finished have their writes again, and do not."""
        return [task for task in self.tasks if not task.writes]
