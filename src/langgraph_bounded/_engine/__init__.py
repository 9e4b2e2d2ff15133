"""The rules that `with_budget`, the middleware and the routers share. Each stands here once."""
