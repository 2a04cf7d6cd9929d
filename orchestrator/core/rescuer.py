"""Takes lanes back from workers whose lease has lapsed, and locks from other processes that have frozen."""

import logging
import math
import time

import asyncpg

from orchestrator.runtime import Runtime, alongside
from orchestrator.store import stalls, workers

log = logging.getLogger("orchestrator.core")


class Rescuer:
    """It waits for one whole lease of unbroken contact: workers could not renew while the database was away."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._lease = runtime, runtime.settings.lease
        self._interval = min(0.5, self._lease / 6)
        self._contact_since = self._last_contact = time.monotonic()

    async def run(self) -> None:
        repeat = self._runtime.repeat
        await alongside(
            repeat("rescuer", self.run_once, self._interval), repeat("stalls", self.end_stalls, self._lease)
        )

    async def end_stalls(self) -> bool:
        """A process that was running would have given the statement up by now."""
        for name in await stalls.end_stalled_sessions(self._runtime.database, self._runtime.settings.database_timeout):
            log.warning("Ended a session of %s, which fell silent in the middle of a statement", name)
        return False

    async def run_once(self) -> bool:
        try:
            return await self._rescue()
        except Exception:
            self._last_contact = -math.inf
            raise

    async def _rescue(self) -> bool:
        if rescued := await workers.rescue_lanes(self._runtime.database):
            log.warning("Took back %d lanes from lost workers", rescued)
        now = time.monotonic()
        if now - self._last_contact > self._lease / 2:
            self._contact_since = now
        self._last_contact = now
        if now - self._contact_since < self._lease:
            return False
        lapsed = await self._end_lapsed_workers()
        for name in lapsed:
            log.warning("The lease of the worker %s has lapsed", name)
        return bool(lapsed or rescued)

    async def _end_lapsed_workers(self) -> list[str]:
        try:
            return await workers.end_lapsed_workers(self._runtime.database)
        except asyncpg.InsufficientPrivilegeError:
            log.warning("Cannot end a lost worker's transactions. Grant pg_signal_backend to core's role")
            return await workers.end_lapsed_workers(self._runtime.database, their_transactions=False)
