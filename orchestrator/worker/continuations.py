"""Publishes a page's continuation after its commit. One that is lost only delays its lane, so none is retried."""

import asyncio
from typing import Any

from orchestrator.bus.base import BusUnavailable, work_topic
from orchestrator.bus.rendering import continuation_messages
from orchestrator.runtime import Alarm, Runtime

_LINGER = 0.5
_LIMIT = 50_000


class Continuations:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._by_queue: dict[str, list[tuple[Any, ...]]] = {}
        self._any, self._urgent = Alarm(), Alarm()

    def send(self, queue: str, continuation: tuple[Any, ...]) -> None:
        """Nobody waits for one whose page is claimed already, so that one may linger for a batch."""
        if (waiting := self._by_queue.get(queue)) is None:
            waiting = self._by_queue[queue] = []
            self._any.ring()
        if len(waiting) < _LIMIT:
            waiting.append(continuation)
        if not continuation[-1]:
            self._urgent.ring()

    def hurry(self) -> None:
        """No more are coming to fill the batch."""
        if self._by_queue:
            self._urgent.ring()

    async def run(self) -> None:
        while True:
            await self._any.wait(3600)
            await self._urgent.wait(_LINGER)
            await self.flush()

    async def flush(self) -> None:
        by_queue, self._by_queue = self._by_queue, {}
        for queue, continuations in by_queue.items():
            try:
                await self._runtime.bus.publish(work_topic(queue), continuation_messages(continuations))
            except BusUnavailable as error:
                self._runtime.health.trouble("topics", error)
                await asyncio.sleep(0.1)
