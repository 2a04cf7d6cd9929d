"""Operations on schedules. The calendar is imported only by those that change one, so that lists start quickly."""

import asyncio
import contextlib
import json
import os
import time
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import Any

from orchestrator.client.base import Connected
from orchestrator.durations import Duration, to_seconds
from orchestrator.errors import Conflict, InvalidInput
from orchestrator.jobs.params import encode_params
from orchestrator.store import schedules, schedules_versions, schedules_view, starts
from orchestrator.store.database import Queries
from orchestrator.store.runs import Run, get_run
from orchestrator.store.schedules import ScheduleRow
from orchestrator.store.schedules_view import Schedule
lazy from orchestrator.jobs.job import Job
lazy from orchestrator.schedule_file import Overlap, content_hash, read_file, read_schedules, spec_of
lazy from orchestrator.store.schedules_apply import Applied, apply_file, configure, without
lazy from orchestrator.store.schedules_rules import Rules

_GRACE_FOR_A_STARTING_WORKER = 2.0


class ScheduleOperations(Connected):
    async def schedules(
        self, *, job: str | None = None, search: str | None = None, after: str | None = None, limit: int | None = None
    ) -> list[Schedule]:
        """By name. `search` is any part of a name. For the next list, pass the last name as `after`."""
        return await schedules_view.list_schedules(self.database, job=job, search=search, after=after, limit=limit)

    async def schedule(self, name: str) -> Schedule:
        return await schedules_view.get_schedule(self.database, name)

    async def count_schedules(self) -> int:
        return await schedules_view.count_schedules(self.database)

    async def schedule_file_problem(self) -> str | None:
        """Why a core that is up cannot use the file it watches."""
        return await schedules_versions.problem(self.database)

    async def apply_schedules(
        self, configuration: str | os.PathLike[str] | Mapping[str, Mapping[str, Any]], *, dry_run: bool = False
    ) -> Applied:
        """Takes a file's path, or its `[schedules]` table. Schedules that only an earlier file had are disabled.

        A schedule that cannot run is stored with its error and named in the result's `errors`.
        """
        if isinstance(configuration, Mapping):
            specs = [spec_of(name, table) for name, table in configuration.items()]
        else:
            path = Path(configuration)
            specs = await asyncio.to_thread(lambda: read_schedules(read_file(path), str(path)))
        await self._wait_briefly_for({spec.job for spec in specs})
        if dry_run:
            return await apply_file(self.database, specs, await self._rules(self.database), dry_run=True)
        version = await asyncio.to_thread(content_hash, specs)
        async with self._changing() as (queries, rules):
            applied = await apply_file(queries, specs, rules, dry_run=False)
            await schedules_versions.record(queries, version)
        return applied

    async def set_schedule(
        self,
        name: str,
        job: str | Job[..., Any],
        *,
        every: Duration | None = None,
        cron: str | None = None,
        timezone: str | None = None,
        params: Any = None,
        overlap: Overlap = "skip",
        jitter: Duration = 0,
        enabled: bool = True,
    ) -> Schedule:
        """Creates or replaces one schedule. A file that does not name it leaves it alone.

        A bad cadence or parameter is refused. A job that is not registered yet is waited for, as its `last_error` says.
        """
        table = {
            "job": job if isinstance(job, str) else job.name,
            "every": every if every is None or isinstance(every, str) else f"{to_seconds(every, 'every'):.3f}s",
            "cron": cron,
            "timezone": timezone,
            "params": json.loads(encode_params(params)),
            "overlap": overlap,
            "jitter": f"{to_seconds(jitter, 'jitter'):.3f}",
            "enabled": enabled,
        }
        spec = spec_of(name, table)
        async with self._changing() as (queries, rules):
            row = configure(next(iter(await schedules.named(queries, [name])), None), spec, "client", rules)
            rules.cadence_of(row)
            if row.error and row.job in rules.jobs:
                raise InvalidInput(row.error)
            await schedules.save(queries, [row])
        return await self.schedule(name)

    async def remove_schedule(self, name: str) -> Schedule:
        """Retires one that `set_schedule` made. It keeps its history, and `set_schedule` brings it back."""
        async with self._changing() as (queries, _):
            row = await _stored(queries, name)
            if row.source == "file" and not row.removed:
                raise Conflict(f"The schedule {name!r} comes from a file. Remove it there, or disable it.")
            await schedules.save(queries, [without(row)])
        return await self.schedule(name)

    async def enable_schedule(self, name: str) -> Schedule:
        """It goes on from its next slot. Those that passed while it was disabled are not run."""
        return await self._switch(name, True)

    async def disable_schedule(self, name: str) -> Schedule:
        """Until `enable_schedule`, whatever is restarted or applied. A run under way goes on."""
        return await self._switch(name, False)

    async def trigger_schedule(self, name: str) -> Run:
        """Starts a run now, even if the schedule is disabled, running or held by the cap. Its next run stays."""
        row, rules = await _stored(self.database, name), await self._rules(self.database)
        run = rules.new_run(row, rules.now)
        await starts.insert_runs(self.database, [run])
        return await get_run(self.database, run.row.id)

    async def _switch(self, name: str, on: bool) -> Schedule:
        async with self._changing() as (queries, rules):
            row = await _stored(queries, name)
            if on and row.removed:
                raise Conflict(f"The schedule {name!r} was removed from its configuration. Add it there again.")
            switched = row._replace(switched=None if on and row.configured else on)
            await schedules.save(queries, [rules.settle(switched, was_enabled=row.enabled)])
        return await self.schedule(name)

    async def _rules(self, queries: Queries) -> Rules:
        return await Rules.read(queries, self._catalog, self.settings.heartbeat)

    @contextlib.asynccontextmanager
    async def _changing(self) -> AsyncIterator[tuple[Queries, Rules]]:
        async with self.database.transaction() as queries:
            await schedules.lock(queries)
            yield queries, await self._rules(queries)

    async def _wait_briefly_for(self, jobs: set[str]) -> None:
        deadline = time.monotonic() + min(self.settings.job_grace, _GRACE_FOR_A_STARTING_WORKER)
        await self._catalog.refresh()
        while not jobs <= self._catalog.jobs.keys() and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
            await self._catalog.refresh(older_than=0)


async def _stored(queries: Queries, name: str) -> ScheduleRow:
    found = await schedules_view.get_schedule(queries, name)
    return (await schedules.named(queries, [found.name]))[0]
