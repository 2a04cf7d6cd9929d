"""A clock that tests can move."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from datetime import datetime
from typing import Self

from orchestrator.durations import Duration, to_seconds
from orchestrator.errors import InvalidInput
from orchestrator.runtime import Alarm
from orchestrator.store import clock
from orchestrator.store.database import Queries

POLL = 0.01


class Clock:
    """The time of backoffs, delays, schedules and resources. It keeps ticking between jumps.

    Leases, page timeouts and Python's own clocks stay real.
    """

    def __init__(self, database: Queries) -> None:
        self._database = database

    @classmethod
    async def install(cls, database: Queries) -> Self:
        """Changes the migrated schema for good, so use it only on one that is thrown away."""
        await clock.install_offset(database)
        return cls(database)

    async def now(self) -> datetime:
        return await clock.read_clock(self._database)

    async def advance(self, duration: Duration) -> None:
        """One jump, as if every service had been down for that long. It does not wait for what falls due."""
        await clock.add_to_clock(self._database, to_seconds(duration, "The time to advance"))

    async def set(self, moment: datetime) -> None:
        """May go back, but what is already waiting keeps its due time."""
        if moment.tzinfo is None:
            raise InvalidInput("The clock needs a time with a zone, like datetime(2030, 1, 1, tzinfo=UTC).")
        await clock.set_clock(self._database, moment)

    async def jump(self) -> bool:
        """To the next lane that is due, if none is running or ready. Says whether it did."""
        return await clock.jump_to_next_lane(self._database)

    @contextlib.asynccontextmanager
    async def jumping(self) -> AsyncIterator[None]:
        """Jumps whenever it can, until the block ends."""
        alarm, ended = Alarm(), False

        async def keep_jumping() -> None:
            while not ended:
                await self.jump()
                await alarm.wait(POLL)

        task = asyncio.create_task(keep_jumping())
        try:
            yield
        finally:
            ended = True  # A cancelled jump could still land after the block.
            alarm.ring()
            await task
