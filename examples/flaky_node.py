"""A flaky node that recovers, and a lasting failure that ends the run as `failed`.

Run `python examples/flaky_node.py`. It needs no key and no server.
"""

from email.message import Message
from urllib.error import HTTPError

from langgraph.graph import START, StateGraph
from langgraph.runtime import Runtime

from langgraph_bounded import BoundedState, failure_handler, report, retry_policy


class State(BoundedState):
    city: str
    answer: str


def weather_service(city: str, attempt: int) -> str:
    """Stands in for an HTTP API that knows one city, and is overloaded at first."""
    if city != "Oslo":
        raise HTTPError("https://example.com/weather", 404, "Not Found", Message(), None)
    if attempt < 3:
        raise HTTPError("https://example.com/weather", 503, "Service Unavailable", Message(), None)
    return "4 °C"


def look_up(state: State, runtime: Runtime):
    attempt = runtime.execution_info.node_attempt
    print(f"{state['city']}: attempt {attempt}")
    return {"answer": weather_service(state["city"], attempt)}


def apologise(state: State):
    return {"answer": "Sorry, the weather is not available."}


builder = StateGraph(State)
builder.add_node(
    look_up,
    retry_policy=retry_policy(max_attempts=3, initial_interval=0.05, jitter=False),
    error_handler=failure_handler(goto="apologise"),
    destinations=("apologise",),
)
builder.add_node(apologise)
builder.add_edge(START, "look_up")
graph = builder.compile()

if __name__ == "__main__":
    for city in ("Oslo", "Atlantis"):
        result = graph.invoke({"city": city})
        print(f"{city}: {result['answer']} [{report(result).outcome}]")
