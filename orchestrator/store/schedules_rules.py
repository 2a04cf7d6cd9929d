"""Decides whether a schedule can run and when it next does. Nothing here writes."""

import zlib
from datetime import datetime, timedelta
from typing import Self

from orchestrator.cadence import Cadence, parse_cadence
from orchestrator.durations import in_words
from orchestrator.errors import InvalidInput, UnknownJob
from orchestrator.jobs.params import MAX_BYTES
from orchestrator.jobs.staging import Start
from orchestrator.jobs.text import clean
from orchestrator.store import schedules, starts
from orchestrator.store.catalog import Catalog, JobInfo
from orchestrator.store.database import Queries
from orchestrator.store.schedules import ScheduleRow


class Rules:
    """The clock, the heartbeat and the registered jobs, as one transaction sees them."""

    def __init__(self, now: datetime, heartbeat: float, jobs: dict[str, JobInfo]) -> None:
        self.now, self.heartbeat, self.jobs = now, heartbeat, jobs
        self._unknown_jobs: dict[str, str] = {}

    @classmethod
    async def read(cls, queries: Queries, catalog: Catalog, own_heartbeat: float | None = None) -> Self:
        """`own_heartbeat` is a client's setting, which counts only while no core is up to say better.

        Call this under the lock: a job registered later is then sure to be noticed by the next review.
        """
        await catalog.refresh(older_than=0, queries=queries)
        now, heartbeat, core_is_up = await schedules.clock_and_heartbeat(queries)
        return cls(now, (heartbeat if core_is_up else None) or own_heartbeat or heartbeat or 0, catalog.jobs)

    def new_run(self, row: ScheduleRow, slot: datetime) -> starts.NewRun:
        if row.job not in self.jobs:
            raise UnknownJob(row.job, self.jobs)
        return starts.prepare(Start(row.job, row.params), self.jobs[row.job], schedule=row.name, scheduled_for=slot)

    def cadence_of(self, row: ScheduleRow) -> Cadence:
        cadence = parse_cadence(row.every, row.cron, row.timezone)
        if cadence.shortest_gap < self.heartbeat:
            raise InvalidInput(
                f"The cadence, {cadence.words}, is finer than the heartbeat of {in_words(self.heartbeat)}. "
                "Run it less often, or lower ORCHESTRATOR_HEARTBEAT."
            )
        return cadence

    def settle(self, row: ScheduleRow, *, was_enabled: bool = True) -> ScheduleRow:
        """The row with its error and next run brought up to date. One that needs nothing comes back equal."""
        try:
            cadence = self.cadence_of(row)
        except InvalidInput as error:
            written = " ".join(f"{key} {text}" for key, text in (("every", row.every), ("cron", row.cron)) if text)
            problem = None if row.removed else clean(str(error))
            return row._replace(words=clean(written, 100) or "never", error=problem, fire_at=None)
        anchor, due_at = row.anchor, row.due_at
        if cadence.canonical != row.cadence or anchor is None or due_at is None:
            anchor, due_at = self.now, cadence.next_after(self.now, self.now)
        elif row.enabled and not was_enabled and due_at <= self.now:  # Time spent disabled is not caught up.
            due_at = cadence.next_after(self.now, anchor)
        problem = None if row.removed else self._job_problem(row)
        fire_at = self._with_jitter(row, cadence, due_at) if row.enabled and not problem else None
        return row._replace(
            words=cadence.words, cadence=cadence.canonical, anchor=anchor, due_at=due_at, fire_at=fire_at, error=problem
        )

    def advance(self, row: ScheduleRow, previous_tick: datetime) -> tuple[ScheduleRow, datetime]:
        """For a row that is due: the row moved on, and the slot to run.

        That is the latest slot that has come if the row is overdue, which means that an earlier tick had it due.
        """
        assert row.due_at is not None and row.anchor is not None
        cadence = self.cadence_of(row)
        overdue = row.due_at <= previous_tick
        slot, missed = cadence.catch_up(row.due_at, self.now, row.anchor) if overdue else (row.due_at, 0)
        due_at = cadence.next_after(slot, row.anchor)
        fire_at = self._with_jitter(row, cadence, due_at)
        return row._replace(due_at=due_at, fire_at=fire_at, missed=row.missed + missed), slot

    def _job_problem(self, row: ScheduleRow) -> str | None:
        if row.job in self._unknown_jobs:  # Finding the suggestion is slow, and thousands may name one job.
            return self._unknown_jobs[row.job]
        if len(row.params) > MAX_BYTES:
            return "The parameters are over 1 MB. Keep long lists in a table."
        try:
            self.new_run(row, self.now)
        except UnknownJob as error:
            return self._unknown_jobs.setdefault(row.job, clean(str(error)))
        except InvalidInput as error:
            return clean(str(error))
        return None

    def _with_jitter(self, row: ScheduleRow, cadence: Cadence, slot: datetime) -> datetime:
        """The same on every replica, and soon enough that a heartbeat still comes before the slot after."""
        if not row.jitter:
            return slot
        longest = max(min(row.jitter, cadence.shortest_gap - 2 * self.heartbeat), 0)
        share = zlib.crc32(f"{slot.timestamp()} {row.name}".encode()) / 2**32
        return slot + timedelta(seconds=longest * share)
