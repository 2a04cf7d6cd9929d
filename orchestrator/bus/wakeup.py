"""A wake-up for waiting tasks, with a timeout that costs no task and no cancellation."""

import asyncio


class Wakeup:
    def __init__(self) -> None:
        self._waiters: set[asyncio.Future[None]] = set()

    def notify(self) -> None:
        """Wakes those who wait now. It is not remembered, so check the condition before waiting."""
        for waiter in self._waiters:
            _wake(waiter)

    async def wait(self, timeout: float) -> None:
        loop = asyncio.get_running_loop()
        waiter: asyncio.Future[None] = loop.create_future()
        # uvloop rounds timers to milliseconds, and a shorter one would spin.
        timer = loop.call_later(max(timeout, 0.001), _wake, waiter)
        self._waiters.add(waiter)
        try:
            await waiter
        finally:
            self._waiters.discard(waiter)
            timer.cancel()


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)
