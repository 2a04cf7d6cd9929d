"""What the console tells about a whole deployment, beyond its vital signs. No query here grows with the history."""

from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from orchestrator.store.database import Queries

BUCKETS = 60
# Written as a range, so that the planner does not walk the primary key through the runs that did not fail.
_LATEST_FAILURES = """
    SELECT id, job, message, finished_at, replay_id FROM ns.runs
    WHERE state BETWEEN 'failed' AND 'failed' AND state <> 'completed' ORDER BY state DESC, id DESC LIMIT 2000
"""


class Pulse(NamedTuple):
    now: datetime
    core_is_up: bool


@dataclass(slots=True)
class WorkerInfo:
    name: str
    queues: list[str]
    jobs: list[str]
    busy: int
    concurrency: int
    started_at: datetime
    alive: bool


@dataclass(slots=True)
class ResourceInfo:
    """`rate` is in calls a second. `open_until` is set while the breaker is open, and is when the next probe may go."""

    name: str
    rate: float | None
    concurrency: int | None
    in_use: int
    open_until: datetime | None
    last_error: str | None


@dataclass(slots=True)
class Bucket:
    """`success`, `failed` and `skipped` count records, of which a job with no source has none."""

    at: datetime
    success: int
    failed: int
    skipped: int
    retries: int
    pages: int
    failed_runs: int


@dataclass(slots=True)
class JobUsage:
    """Sums over a window, but for `max_seconds`, which is the longest page's. `pages` counts handler calls."""

    job: str
    pages: int
    success: int
    failed: int
    retries: int
    seconds: float
    max_seconds: float
    queries: int
    rows_written: int


class RecentFailure(NamedTuple):
    job: str
    runs: int
    run_id: str
    message: str


async def read_pulse(queries: Queries, patience: float) -> Pulse:
    """Core is up if it consumed a heartbeat within three of them, or within `patience` seconds."""
    rows = await queries.fetch(
        """
        SELECT ns.clock(),
               coalesce(heartbeat_at > clock_timestamp() - greatest($1, 3 * heartbeat) * interval '1 second', false)
        FROM ns.leader, ns.scheduler
        """,
        patience,
    )
    return Pulse(*rows[0])


async def list_workers(queries: Queries) -> list[WorkerInfo]:
    rows = await queries.fetch(
        """
        SELECT name, queues, jobs, busy, concurrency, started_at, expires_at > clock_timestamp()
        FROM ns.workers ORDER BY name, started_at
        """
    )
    return [WorkerInfo(*row) for row in rows]


async def list_resources(queries: Queries) -> list[ResourceInfo]:
    rows = await queries.fetch(
        """
        SELECT name, rate, concurrency, (SELECT coalesce(sum(held), 0) FROM ns.permits WHERE resource = name),
               open_until, last_error
        FROM ns.resources ORDER BY name
        """
    )
    return [ResourceInfo(*row) for row in rows]


async def read_throughput(queries: Queries, hours: int, job: str | None) -> list[Bucket]:
    """Sixty buckets of `hours` minutes each. The last is still filling."""
    rows = await queries.fetch(
        f"""
        WITH span AS MATERIALIZED (
            SELECT step, date_bin(step, ns.clock(), 'epoch') - {BUCKETS - 1} * step AS first
            FROM make_interval(mins => $1) step
        ), sums AS (
            SELECT date_bin(make_interval(mins => $1), minute, 'epoch') AS at, sum(success) AS success,
                   sum(failed) AS failed, sum(skipped) AS skipped, sum(retries) AS retries, sum(pages) AS pages
            FROM ns.job_stats WHERE minute >= (SELECT first FROM span) AND ($2::text IS NULL OR job = $2) GROUP BY 1
        ), failures AS (
            SELECT date_bin(make_interval(mins => $1), finished_at, 'epoch') AS at, count(*) AS runs
            FROM ({_LATEST_FAILURES}) r WHERE $2::text IS NULL OR job = $2 GROUP BY 1
        )
        SELECT at, coalesce(success, 0)::bigint, coalesce(failed, 0)::bigint, coalesce(skipped, 0)::bigint,
               coalesce(retries, 0)::bigint, coalesce(pages, 0)::bigint, coalesce(runs, 0)
        FROM (SELECT first + n * step AS at FROM span, generate_series(0, {BUCKETS - 1}) n) bucket
        LEFT JOIN sums USING (at) LEFT JOIN failures USING (at) ORDER BY at
        """,
        hours,
        job,
    )
    return [Bucket(*row) for row in rows]


async def read_usage(queries: Queries, hours: int) -> list[JobUsage]:
    rows = await queries.fetch(
        """
        SELECT job, sum(pages)::bigint, sum(success)::bigint, sum(failed)::bigint, sum(retries)::bigint, sum(seconds),
               max(max_seconds), sum(queries)::bigint, sum(rows_written)::bigint
        FROM ns.job_stats WHERE minute > (SELECT ns.clock() - make_interval(hours => $1)) GROUP BY job ORDER BY job
        """,
        hours,
    )
    return [JobUsage(*row) for row in rows]


async def recent_failures(queries: Queries) -> list[RecentFailure]:
    """For each job, its runs that failed within a day and have not been replayed, and the latest of them."""
    rows = await queries.fetch(
        f"""
        SELECT * FROM (
            SELECT DISTINCT ON (job) job, count(*) OVER (PARTITION BY job), id::text AS run_id, message
            FROM ({_LATEST_FAILURES}) r
            WHERE finished_at > (SELECT ns.clock() - interval '1 day') AND replay_id IS NULL ORDER BY job, id DESC
        ) latest ORDER BY run_id DESC
        """
    )
    return [RecentFailure(*row) for row in rows]


async def broken_schedules(queries: Queries, limit: int) -> list[tuple[str, str]]:
    """The names and errors of those that should run and cannot."""
    rows = await queries.fetch(
        """
        SELECT name, error FROM ns.schedules
        WHERE error IS NOT NULL AND NOT removed AND coalesce(switched, configured) ORDER BY name LIMIT $1
        """,
        limit,
    )
    return [(row[0], row[1]) for row in rows]
