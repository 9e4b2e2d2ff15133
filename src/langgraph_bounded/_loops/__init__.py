"""Loops: whether another round may start, for routers, commands and agents alike."""
