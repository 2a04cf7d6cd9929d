"""Operations on jobs."""

import asyncio
import time

from orchestrator.client.base import Connected
from orchestrator.errors import UnknownJob
from orchestrator.store import catalog
from orchestrator.store.catalog import JobInfo

_GRACE_BESIDE_WORKERS = 2.0


class JobOperations(Connected):
    async def jobs(self) -> list[JobInfo]:
        return await catalog.list_jobs(self.database)

    async def job(self, name: str) -> JobInfo:
        """Waits for a worker that is just starting to register it: for the whole grace only if none is up yet."""
        began = time.monotonic()
        while True:
            try:
                return await self._catalog.get(name)
            except UnknownJob:
                any_worker = any(job.workers for job in self._catalog.jobs.values())
                if time.monotonic() - began >= min(
                    self.settings.job_grace, _GRACE_BESIDE_WORKERS if any_worker else 3600
                ):
                    raise
            await asyncio.sleep(0.05)

    async def pause_job(self, name: str) -> JobInfo:
        """Pages under way commit, and no other begins. Runs can still be started, and wait."""
        return await self._set_paused(name, True)

    async def resume_job(self, name: str) -> JobInfo:
        return await self._set_paused(name, False)

    async def _set_paused(self, name: str, paused: bool) -> JobInfo:
        await self._catalog.get(name)
        await catalog.set_job_paused(self.database, name, paused)
        await self._catalog.refresh(older_than=0)
        return self._catalog[name]
