import time

from langgraph.graph import START, MessagesState, StateGraph

from langgraph_bounded import idempotent

DURABLE_STORES = ["sqlite", "postgres", "redis"]


def guard(ledger, name="refund", **options):
    return idempotent(name, ledger=ledger, **{"key": "order_id", "scope": "global", **options})


class Shop:
    """Counted refunds. `then` holds what the next ones do after paying: raise, or call a function."""

    def __init__(self, ledger, mode):
        self.ledger, self.mode = ledger, mode
        self.paid = []
        self.then = []

    def refund(self, **options):
        @guard(self.ledger, **options)
        @self.mode.node
        def refund(order_id, amount=10):
            self.paid.append(order_id)
            if self.then:
                if isinstance(event := self.then.pop(0), BaseException):
                    raise event
                event()
            return f"receipt {len(self.paid)}"

        return lambda *args, **kwargs: self.mode.call(refund, *args, **kwargs)


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return value


def events(caplog, event):
    return [record for record in caplog.records if getattr(record, "bounded_event", None) == event]


def one_node(node, state=MessagesState, checkpointer=None, store=None, **options):
    builder = StateGraph(state).add_node("write", node, **options).add_edge(START, "write")
    return builder.compile(checkpointer=checkpointer, store=store)


def on_thread(thread_id, **more):
    return {"configurable": {"thread_id": thread_id, **more}}
