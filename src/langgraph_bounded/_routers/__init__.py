"""`bounded_router` and `@bounded_command`."""
