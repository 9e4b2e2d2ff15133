"""Model calls: what they use and cost, and whether they may start."""
