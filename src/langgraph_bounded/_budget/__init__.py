"""Limits, the tally, routers, metering and node factories."""
