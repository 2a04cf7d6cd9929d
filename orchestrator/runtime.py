"""What every service runs on: its connections, its loops and their health."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any

from orchestrator.bus.base import Bus
from orchestrator.errors import Unavailable
from orchestrator.jobs.text import clean
from orchestrator.settings import Settings
from orchestrator.store.database import Database, is_lost_connection, is_transient

log = logging.getLogger("orchestrator")

_REMIND_EVERY = 30.0


class Alarm:
    """Wakes one loop early. A ring while the loop is busy is kept for its next wait."""

    def __init__(self) -> None:
        self._rung = False
        self._sleeper: asyncio.Future[None] | None = None

    def ring(self) -> None:
        self._rung = True
        if self._sleeper is not None and not self._sleeper.done():
            self._sleeper.set_result(None)

    async def wait(self, timeout: float) -> None:
        if not self._rung:
            loop = asyncio.get_running_loop()
            self._sleeper = loop.create_future()
            timer = loop.call_later(timeout, self.ring)
            try:
                await self._sleeper
            finally:
                timer.cancel()
        self._rung = False


@dataclass
class Health:
    """`due` is when each loop should next have finished a pass; `waiting` is why a loop cannot."""

    due: dict[str, float] = field(default_factory=dict)
    waiting: dict[str, str] = field(default_factory=dict)
    parts: list[Any] = field(default_factory=list)
    """The services' own objects, from which metrics are read."""
    _logged: dict[str, float] = field(default_factory=dict)

    def trouble(self, name: str, error: BaseException) -> None:
        cause = (
            "the connection was lost" if is_lost_connection(error) else clean(str(error) or "no answer in time", 500)
        )
        reason = cause if isinstance(error, Unavailable) else f"PostgreSQL is not available: {cause}"
        self.waiting[name], now = reason, time.monotonic()
        if now - self._logged.get(reason, -_REMIND_EVERY) >= _REMIND_EVERY:  # One line for all the loops it stops.
            self._logged[reason] = now
            log.warning("Waiting. %s", reason)

    def well(self, name: str) -> None:
        if self.waiting.pop(name, None) is not None and not self.waiting:
            self._logged.clear()
            log.info("No longer waiting")


def is_passing(error: BaseException) -> bool:
    return isinstance(error, Unavailable) or is_transient(error)


async def patiently[T](health: Health, name: str, attempt: Callable[[], Awaitable[T]]) -> T:
    """Tries until PostgreSQL and Kafka let it through. Any other error is a fault, and is raised."""
    pause = 0.02
    while True:
        try:
            result = await attempt()
        except Exception as error:
            if not is_passing(error):
                raise
            health.trouble(name, error)
        else:
            health.well(name)
            return result
        await asyncio.sleep(pause)
        pause = min(pause * 2, 1)


@dataclass
class Runtime:
    """A service is an `async def` that takes this, and returns once `stopping` is set and it has wound down."""

    settings: Settings
    database: Database
    bus: Bus
    health: Health = field(default_factory=Health)
    stopping: asyncio.Event = field(default_factory=asyncio.Event)

    async def patiently[T](self, name: str, attempt: Callable[[], Awaitable[T]]) -> T:
        return await patiently(self.health, name, attempt)

    async def repeat(
        self, name: str, step: Callable[[], Awaitable[object]], interval: float, alarm: Alarm | None = None
    ) -> None:
        """Runs one bounded pass after another until cancelled. A pass returns True to go again at once."""
        alarm = alarm or Alarm()
        while True:
            self.health.due[name] = time.monotonic() + interval
            if await patiently(self.health, name, step) is not True:
                await alarm.wait(interval)

    async def until_stopped(self, *loops: Coroutine[Any, Any, None]) -> None:
        await alongside(self.stopping.wait(), *loops)


async def alongside[T](main: Coroutine[Any, Any, T], *loops: Coroutine[Any, Any, None]) -> T:
    """Runs the loops for as long as `main` runs. A fault in any of them ends them all, and is raised as itself."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(loop) for loop in loops]
            try:
                return await main
            finally:
                for task in tasks:
                    task.cancel()
    except BaseExceptionGroup as faults:
        raise faults.exceptions[0] from faults.exceptions[0].__cause__
