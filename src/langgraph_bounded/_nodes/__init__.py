"""The ready nodes, and the messages that close a stopped run."""
