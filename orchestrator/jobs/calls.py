"""Calls the author's functions, whether they are `async def` or plain."""

import annotationlib
import asyncio
import contextlib
import inspect
import math
from collections.abc import Awaitable, Callable
from typing import Any

import anyio
import anyio.to_thread


def signature(fn: Callable[..., Any]) -> inspect.Signature:
    """Its annotations may name what is defined further down, or only for a type checker."""
    return inspect.signature(fn, annotation_format=annotationlib.Format.FORWARDREF)


class ThreadCall:
    """A plain function's call. A thread cannot be stopped, so `ended` stays pending until it returns."""

    def __init__(self, fn: Callable[..., Any], *arguments: Any) -> None:
        self.ended = asyncio.create_task(self._run(fn, arguments))

    @staticmethod
    async def _run(fn: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[Any, BaseException | None]:
        unbounded = anyio.CapacityLimiter(math.inf)  # Slots and `each` already bound the threads.
        try:
            return await anyio.to_thread.run_sync(fn, *arguments, abandon_on_cancel=True, limiter=unbounded), None
        except (Exception, SystemExit) as error:  # A task that raised SystemExit would stop the whole loop.
            return None, error

    async def result(self) -> Any:
        value, error = await asyncio.shield(self.ended)
        if error is not None:
            raise error
        return await value if inspect.isawaitable(value) else value


def as_async(fn: Callable[[Any], Any]) -> Callable[[Any], Awaitable[Any]]:
    """A plain function runs in a thread, and cancelling waits until it returns."""
    if inspect.iscoroutinefunction(fn):
        return fn

    async def call(argument: Any) -> Any:
        thread = ThreadCall(fn, argument)
        try:
            return await thread.result()
        finally:
            while not thread.ended.done():
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.wait([thread.ended])

    return call
