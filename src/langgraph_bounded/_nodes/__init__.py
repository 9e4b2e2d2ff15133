"""The ready nodes, and the decorators that meter or bound a node."""
