"""A run in progress: its accounts, its channel, the stop mark, and what the wiring says."""
