"""Errors from real clients, each with the verdict that it should get. The verdicts are model-labelled.

The tests and `benchmarks/classify.py` both run this list.
"""

from . import databases, models, providers, services, standard_library, transport

CASES = [*standard_library.CASES, *transport.CASES, *providers.CASES, *models.CASES, *databases.CASES, *services.CASES]
