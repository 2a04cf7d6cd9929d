"""Calls the author's functions, whether they are `async def` or plain."""

import asyncio
import contextlib
import inspect
import math
from collections.abc import Awaitable, Callable
from typing import Any

import anyio
import anyio.to_thread


def as_async(fn: Callable[[Any], Any]) -> Callable[[Any], Awaitable[Any]]:
    """A plain function runs in a thread. A thread cannot be stopped, so cancelling waits until it returns."""
    if inspect.iscoroutinefunction(fn):
        return fn

    async def call(argument: Any) -> Any:
        # Slots and `each` already bound the threads.
        thread = asyncio.ensure_future(
            anyio.to_thread.run_sync(fn, argument, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(math.inf))
        )
        try:
            result = await asyncio.shield(thread)
        except asyncio.CancelledError:
            while not thread.done():
                with contextlib.suppress(asyncio.CancelledError, Exception):
                    await asyncio.shield(thread)
            raise
        return await result if inspect.isawaitable(result) else result

    return call
