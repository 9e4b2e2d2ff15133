"""Quotas: what a conversation or a tenant may spend, over all runs and workers.

`count` is what the ledger stores, `line` is what one process has for a count, and `clerk` delivers that.
"""
