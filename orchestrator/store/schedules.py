"""The schedules' rows, and the one lock under which they are written."""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from orchestrator.store.database import Queries

BATCH = 500

# Registering a job always moves its `registered_at`.
_JOBS_STAMP = "(SELECT concat(count(*), ' ', sum(extract(epoch FROM registered_at))) FROM ns.jobs)"
_LIVE_RUNS = "ns.runs WHERE schedule IS NOT NULL AND finished_at IS NULL"


class ScheduleRow(NamedTuple):
    """A row of `schedules`, whose definition explains the columns."""

    name: str
    job: str
    every: str | None
    cron: str | None
    timezone: str | None
    params: str
    overlap: str
    jitter: float
    configured: bool
    source: str
    words: str = ""
    removed: bool = False
    switched: bool | None = None
    cadence: str | None = None
    anchor: datetime | None = None
    due_at: datetime | None = None
    fire_at: datetime | None = None
    error: str | None = None
    missed: int = 0
    skipped: int = 0
    last_skipped_at: datetime | None = None

    @property
    def enabled(self) -> bool:
        return not self.removed and (self.configured if self.switched is None else self.switched)


class Glance(NamedTuple):
    now: datetime
    any_due: bool
    jobs_changed: bool


async def glance(queries: Queries) -> Glance:
    """All that a heartbeat costs when nothing is due."""
    rows = await queries.fetch(
        f"""
        SELECT at, coalesce((SELECT min(fire_at) FROM ns.schedules) <= at, false),
               reviewed_jobs IS DISTINCT FROM {_JOBS_STAMP}
        FROM (SELECT * FROM ns.scheduler LIMIT 1) one, ns.clock() at
        """
    )
    return Glance(*rows[0])


async def lock(queries: Queries) -> None:
    """Until the transaction ends."""
    await queries.execute("SELECT FROM ns.scheduler FOR UPDATE")


async def try_lock(queries: Queries) -> bool:
    return bool(await queries.fetchval("SELECT true FROM ns.scheduler FOR UPDATE SKIP LOCKED"))


async def clock_and_heartbeat(queries: Queries) -> tuple[datetime, float | None, bool]:
    """The time, the heartbeat of the core that started last, and whether a core is up."""
    rows = await queries.fetch(
        """
        SELECT ns.clock(), (SELECT heartbeat FROM ns.scheduler), (SELECT expires_at > clock_timestamp() FROM ns.leader)
        """
    )
    return rows[0][0], rows[0][1], rows[0][2]


async def announce_heartbeat(queries: Queries, heartbeat: float) -> None:
    """Also asks for a review, since a cadence that was too fine may now fit."""
    await queries.execute("UPDATE ns.scheduler SET heartbeat = $1, reviewed_jobs = NULL", heartbeat)


async def claim_review(queries: Queries) -> bool:
    """False if another replica has reviewed these jobs. Read the catalog after this, so that no change is missed."""
    return bool(
        await queries.fetchval(
            f"""
            UPDATE ns.scheduler SET reviewed_jobs = {_JOBS_STAMP}
            WHERE reviewed_jobs IS DISTINCT FROM {_JOBS_STAMP} RETURNING true
            """
        )
    )


async def _rows(queries: Queries, sql: str, *args: object) -> list[ScheduleRow]:
    return [ScheduleRow(*row) for row in await queries.fetch(sql, *args)]


async def named(queries: Queries, names: Sequence[str]) -> list[ScheduleRow]:
    return await _rows(
        queries,
        "SELECT s.* FROM unnest($1::text[]) n, LATERAL (SELECT * FROM ns.schedules WHERE name = n OFFSET 0) s",
        names,
    )


async def names_from_file(queries: Queries) -> list[str]:
    rows = await queries.fetch("SELECT name FROM ns.schedules WHERE source = 'file' AND NOT removed ORDER BY name")
    return [row[0] for row in rows]


async def in_error(queries: Queries, after: str) -> list[ScheduleRow]:
    return await _rows(
        queries, f"SELECT * FROM ns.schedules WHERE error IS NOT NULL AND name > $1 ORDER BY name LIMIT {BATCH}", after
    )


async def plan_by_index(queries: Queries) -> None:
    """For this transaction. A plan made while the tables were small would read all of them once they are large."""
    await queries.execute(
        """
        SELECT set_config(name, 'off', true)
        FROM unnest(ARRAY['enable_seqscan', 'enable_bitmapscan', 'enable_sort', 'jit']) name
        """
    )


async def running_by_job(queries: Queries) -> dict[str, int]:
    """How many scheduled runs each job has that are neither paused nor over."""
    rows = await queries.fetch(f"SELECT job, count(*) FILTER (WHERE state = 'running') FROM {_LIVE_RUNS} GROUP BY job")
    return {row[0]: row[1] for row in rows}


async def due_to_skip(queries: Queries, until: datetime) -> list[ScheduleRow]:
    """Due, with `overlap = "skip"` and a run that has not ended."""
    return await _rows(
        queries,
        f"""
        SELECT s.* FROM (SELECT DISTINCT schedule FROM {_LIVE_RUNS}) live,
             LATERAL (SELECT * FROM ns.schedules WHERE name = live.schedule COLLATE "C" OFFSET 0) s
        WHERE s.fire_at <= $1 AND s.overlap = 'skip' LIMIT {BATCH}
        """,
        until,
    )


async def due_to_run(
    queries: Queries, until: datetime, jobs: Sequence[str], *, among: bool, limit: int
) -> list[ScheduleRow]:
    """Longest due first: those that no run of their own holds back, and whose job is or is not among `jobs`."""
    return await _rows(
        queries,
        f"""
        SELECT * FROM ns.schedules s
        WHERE fire_at <= $1 AND (job = ANY ($2)) = $3
          AND (overlap = 'allow'
               OR (SELECT true FROM {_LIVE_RUNS} AND schedule = s.name COLLATE "default" LIMIT 1) IS NULL)
        ORDER BY fire_at LIMIT $4
        """,
        *(until, jobs, among, limit),
    )


async def any_due(queries: Queries, until: datetime) -> bool:
    return bool(await queries.fetchval("SELECT min(fire_at) <= $1 FROM ns.schedules", until))


_SAVE = f"""
    INSERT INTO ns.schedules SELECT * FROM unnest($1::ns.schedules[])
    ON CONFLICT (name) DO UPDATE SET {", ".join(f"{column} = excluded.{column}" for column in ScheduleRow._fields[1:])}
"""


async def save(queries: Queries, rows: Sequence[ScheduleRow]) -> None:
    """The caller has held the lock since it read them."""
    if rows:
        await queries.execute(_SAVE, rows)
