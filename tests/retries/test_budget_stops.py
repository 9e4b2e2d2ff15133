"""No layer retries a `BudgetExceeded`, however it is wrapped and whatever the rules say."""

import pytest
from langchain.agents import create_agent
from langchain_core.tools import tool

from langgraph_bounded import Budget, BudgetExceeded, NotApplied, report, retry_policy, retrying, with_budget
from langgraph_bounded.middleware import TransientRetryMiddleware
from langgraph_bounded.testing import ScriptedModel, tool_call

from ..support.loops import QUESTION, runaway, weather
from .helpers import Failing, caused, one_node
from .test_classify import retry_everything

OPTIONS = {"rules": [retry_everything], "initial_interval": 0}


@pytest.fixture(scope="module")
def stopped():
    return report(with_budget(create_agent(runaway(), [weather]), Budget(attempts=1)).invoke(QUESTION))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda stop: stop,
        lambda stop: caused(TimeoutError(), stop),
        lambda stop: caused(NotApplied(), caused(ConnectionResetError(), stop)),
        lambda stop: caused(TimeoutError(), ExceptionGroup("tasks", [TimeoutError(), stop])),
    ],
)
def test_a_spent_budget_is_never_retried(mode, stopped, wrap):
    error = wrap(BudgetExceeded(stopped))
    failing, model = Failing(*[error] * 9), ScriptedModel([error])
    work = mode.node(lambda state=None: failing.run())
    middleware = [TransientRetryMiddleware(tools=True, **OPTIONS)]
    for graph in (
        one_node(retrying(**OPTIONS)(work)),
        one_node(work, retry_policy=retry_policy(**OPTIONS)),
        create_agent(
            ScriptedModel([tool_call("work")]), [tool("work", description="Do.")(work)], middleware=middleware
        ),
        create_agent(model, middleware=middleware),
    ):
        with pytest.raises(type(error)):
            mode.invoke(graph, QUESTION)
    assert (failing.calls, model.calls) == (3, 1)
