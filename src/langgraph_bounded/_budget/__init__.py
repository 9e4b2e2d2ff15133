"""Values and pure verdicts: the budget, its limits, the stored tally and the report."""
