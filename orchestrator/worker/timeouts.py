"""One timer for all of a job's pages, which spares each page starting and stopping its own."""

import asyncio
from collections.abc import Callable
from contextvars import Context


class Timeouts:
    """All last equally long, so they fall due in the order in which they were started."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._running: dict[object, tuple[float, Callable[[], None]]] = {}
        self._is_armed = False

    def start(self, owner: object, expire: Callable[[], None]) -> None:
        loop = asyncio.get_running_loop()
        self._running[owner] = loop.time() + self._seconds, expire
        if not self._is_armed:
            self._is_armed = True
            loop.call_later(self._seconds, self._expire_due, context=Context())  # It belongs to no one page.

    def stop(self, owner: object) -> None:
        self._running.pop(owner, None)

    def _expire_due(self) -> None:
        loop = asyncio.get_running_loop()
        for owner, (due, expire) in list(self._running.items()):
            if due > loop.time():
                loop.call_at(due + 0.001, self._expire_due)  # uvloop rounds timers to milliseconds.
                return
            del self._running[owner]
            expire()
        self._is_armed = False
