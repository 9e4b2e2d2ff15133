"""`with_budget`: holds any compiled graph to a budget, from a hook before each of its steps.

`api` copies the graph with a tally. Each invocation, of that graph or of one nested in it, gets a `gate`. Before a step
the gate asks `rounds` and `batches` whether the budget has room for it. Then it either puts a `guard` around each task,
or lets `closing` replace them. A `net` is one budget's hold over all of that.
"""
