"""Waiting on a condition instead of sleeping."""

import asyncio
import inspect
import time
from collections.abc import Callable
from typing import Any


async def until(condition: Callable[[], Any], timeout: float = 20, message: str = "") -> Any:
    """Polls a sync or async callable and returns its first truthy value."""
    deadline = time.monotonic() + timeout
    pause = 0.005
    while True:
        value = condition()
        if inspect.isawaitable(value):
            # The extra second lets the last poll finish, while a hung one still fails the test.
            value = await asyncio.wait_for(value, max(0, deadline - time.monotonic()) + 1)
        if value:
            return value
        if time.monotonic() > deadline:
            what = message or getattr(condition, "__qualname__", repr(condition))
            raise AssertionError(f"Gave up after {timeout} s: {what} (last value: {value!r})")
        await asyncio.sleep(pause)
        pause = min(pause * 1.5, 0.05)
