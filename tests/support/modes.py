"""One test body for the sync and the async API."""

import asyncio
import functools
from dataclasses import dataclass


@dataclass(frozen=True)
class Mode:
    is_async: bool

    def node(self, function):
        """The function, as a coroutine function in async mode. Put it under the decorator being tested."""
        if not self.is_async:
            return function

        @functools.wraps(function)
        async def as_async(*args, **kwargs):
            await asyncio.sleep(0)
            return function(*args, **kwargs)

        return as_async

    def call(self, function, *args, **kwargs):
        result = function(*args, **kwargs)
        return asyncio.run(result) if self.is_async else result

    def invoke(self, runnable, *args, **kwargs):
        return self.call(runnable.ainvoke if self.is_async else runnable.invoke, *args, **kwargs)

    def stream(self, runnable, *args, **kwargs):
        """Every chunk, as a list."""
        if not self.is_async:
            return list(runnable.stream(*args, **kwargs))

        async def collect():
            return [chunk async for chunk in runnable.astream(*args, **kwargs)]

        return asyncio.run(collect())
