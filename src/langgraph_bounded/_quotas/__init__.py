"""Quotas: what a conversation or a tenant may spend, over all runs and workers.

`count` is what the ledger stores, `clerk` delivers a process's requests to it, and `holds` admits and
charges one model call.
"""
