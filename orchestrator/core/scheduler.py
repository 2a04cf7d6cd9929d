"""Turns due schedules into runs.

A heartbeat only says "look now": the database's clock decides what is due, and a schedule moves on in the transaction
that stores its run. Every replica looks, and the one that gets the lock does the work.
"""

import logging
from datetime import datetime, timedelta
from pathlib import Path

from orchestrator.core.heartbeat import slot_of
from orchestrator.core.schedule_watcher import ScheduleWatcher
from orchestrator.errors import InvalidInput, UnknownJob
from orchestrator.runtime import Alarm, Runtime, alongside
from orchestrator.store import schedules, starts
from orchestrator.store.catalog import Catalog
from orchestrator.store.database import Queries
from orchestrator.store.schedules import ScheduleRow
from orchestrator.store.schedules_rules import Rules

log = logging.getLogger("orchestrator.core")
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0


class Scheduler:
    """It has a loop of its own, so that a large file or a flood of firings holds back no retry timer."""

    def __init__(self, runtime: Runtime, catalog: Catalog, file: Path | None = None) -> None:
        self._runtime, self._database, self._catalog = runtime, runtime.database, catalog
        self._watcher = ScheduleWatcher(runtime, catalog, file) if file else None
        self._alarm = Alarm()
        self._beats = self._beats_seen = 0
        self._review_wanted = False
        self._due_until: datetime | None = None  # The tick of the last heartbeat, while it has left work to do.
        self._pause = _SHORTEST_PAUSE

    async def on_heartbeat(self) -> bool:
        self._beats += 1
        self._alarm.ring()
        return False

    async def start(self) -> None:
        await schedules.announce_heartbeat(self._database, self._runtime.settings.heartbeat)
        if self._watcher:
            await self._watcher.check()

    async def run(self) -> None:
        await self._runtime.patiently("scheduler", self.start)
        renewals = [self._watcher.keep_renewing()] if self._watcher else []
        await alongside(self._runtime.repeat("scheduler", self._step, _LONGEST_PAUSE, self._alarm), *renewals)

    async def _step(self) -> bool:
        if await self.run_once():
            self._pause = _SHORTEST_PAUSE
            return True
        if self._due_until is None:
            return False
        # Held back by the cap, a queue or the lock. The next heartbeat may be minutes away, so do not wait for it.
        await self._alarm.wait(self._pause)
        self._pause = min(self._pause * 2, _LONGEST_PAUSE)
        return True

    async def run_once(self) -> bool:
        """One bounded pass over what the heartbeats so far have made due. True if it moved a schedule on."""
        if (beats := self._beats) != self._beats_seen:
            if self._watcher:
                await self._watcher.check()
            glance = await schedules.glance(self._database)
            self._beats_seen, self._review_wanted = beats, glance.jobs_changed
            self._due_until = self._tick_at(glance.now) if glance.any_due or glance.jobs_changed else None
        if self._due_until is None:
            return False
        async with self._database.transaction() as queries:
            if not await schedules.try_lock(queries):
                return False
            await schedules.plan_by_index(queries)
            must_review = self._review_wanted and await schedules.claim_review(queries)
            rules = await Rules.read(queries, self._catalog)
            if must_review:
                await _review(queries, rules)
            until = min(self._due_until, rules.now)  # The clock may have been set back.
            moved = await self._fire(queries, rules, until)
            more = await schedules.any_due(queries, until)
        self._review_wanted, self._due_until = False, until if more else None
        return moved

    def _tick_at(self, moment: datetime) -> datetime:
        """Each heartbeat serves the slots up to its tick. Its delay varies, and must not decide which those are."""
        return slot_of(moment.timestamp(), self._runtime.settings.heartbeat)

    async def _fire(self, queries: Queries, rules: Rules, until: datetime) -> bool:
        # A run that ends between these two reads puts its schedule in both.
        to_skip = {row.name: row for row in await schedules.due_to_skip(queries, until)}
        to_run = [row for row in await self._within_cap(queries, rules, until) if row.name not in to_skip]
        previous_tick = self._tick_at(rules.now) - timedelta(seconds=self._runtime.settings.heartbeat)
        rows, runs = [], []
        for row in [*to_skip.values(), *to_run]:
            try:
                moved, slot = rules.advance(row, previous_tick)
                if row.name in to_skip:
                    moved = moved._replace(skipped=row.skipped + 1, last_skipped_at=slot)
                else:
                    runs.append(rules.new_run(row, slot))
            except InvalidInput, UnknownJob:
                moved = rules.settle(row)
                log.warning("The schedule %r cannot run. %s", row.name, moved.error)
            rows.append(moved)
        await schedules.save(queries, rows)
        if runs:
            await starts.insert_runs(queries, runs)
        return bool(rows)

    async def _within_cap(self, queries: Queries, rules: Rules, until: datetime) -> list[ScheduleRow]:
        """Jobs that are paused or have no worker share a cap of their own, or their runs would block all others."""
        stalled = {job.job for job in rules.jobs.values() if job.paused or not job.workers}
        running, rows = await schedules.running_by_job(queries), list[ScheduleRow]()
        for among in (False, True) if stalled else (False,):
            taken = sum(count for job, count in running.items() if (job in stalled) == among)
            if (room := min(self._runtime.settings.max_scheduled_runs - taken, schedules.BATCH - len(rows))) > 0:
                rows += await schedules.due_to_run(queries, until, list(stalled), among=among, limit=room)
        return rows


async def _review(queries: Queries, rules: Rules) -> None:
    """Gives the schedules with an error another chance, now that a job or the heartbeat has changed."""
    after, recovered = "", 0
    while rows := await schedules.in_error(queries, after):
        changed = [settled for row in rows if (settled := rules.settle(row)) != row]
        await schedules.save(queries, changed)
        after, recovered = rows[-1].name, recovered + sum(row.error is None for row in changed)
    if recovered:
        log.info("Schedules that had an error and can now run: %d", recovered)
