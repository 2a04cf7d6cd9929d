"""What the console tells about single runs. Cursors, pending records and items may hold secrets, and are never read."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from orchestrator.store.database import Queries
from orchestrator.store.runs import Run, page_limit

_ERRORS_READ = 5000
_RUNS_SEARCHED = 100_000


@dataclass(slots=True)
class Lane:
    """`due_at` is since when it is ready, or until when it waits."""

    lane: int
    state: str
    step: str
    page: int
    attempt: int
    crashes: int
    due_at: datetime
    reason: str | None
    worker: str | None


@dataclass(slots=True)
class Incident:
    """`event` is Retrying, PageFailed, Crashed, Paused or Resumed."""

    id: int
    at: datetime
    event: str
    lane: int | None
    page: int | None
    attempt: int | None
    message: str
    traceback: str | None


@dataclass(slots=True)
class Standing:
    """All that bears on whether a live run can move. `lost` lanes are held by a worker whose lease has lapsed."""

    job_paused: bool
    workers: int
    free_slots: int
    running: int
    lost: int
    running_since: datetime | None
    ready_since: datetime | None
    waiting_until: datetime | None
    waiting_reason: str | None
    waiting_attempt: int | None
    resource: str | None
    breaker_until: datetime | None
    blocked_until: datetime | None
    resource_error: str | None


async def list_lanes(queries: Queries, run_id: str) -> list[Lane]:
    rows = await queries.fetch(
        """
        SELECT lane, state, step, page, attempt, crashes, due_at, reason,
               (SELECT name FROM ns.workers WHERE id = worker)
        FROM ns.lanes WHERE run_id = $1 ORDER BY lane
        """,
        run_id,
    )
    return [Lane(*row) for row in rows]


async def list_incidents(queries: Queries, run_id: str, before: int | None, limit: int) -> list[Incident]:
    rows = await queries.fetch(
        """
        SELECT id, at, event, lane, page, attempt, message, traceback
        FROM ns.timeline WHERE run_id = $1 AND id < $2 ORDER BY id DESC LIMIT $3
        """,
        *(run_id, 2**63 - 1 if before is None else before, page_limit(limit)),
    )
    return [Incident(*row) for row in rows]


async def read_standings(queries: Queries, run_ids: Sequence[str]) -> dict[str, Standing]:
    rows = await queries.fetch(
        """
        WITH worker AS (SELECT * FROM ns.workers WHERE expires_at > clock_timestamp())
        SELECT r.id::text, coalesce(j.paused, false), w.*, l.*, next.*,
               u.name, u.open_until, u.blocked_until, u.last_error
        FROM ns.runs r
        LEFT JOIN ns.jobs j ON j.name = r.job
        LEFT JOIN ns.resources u ON u.name = j.definition ->> 'resource'
        CROSS JOIN LATERAL (
            SELECT count(*), coalesce(sum(concurrency - busy), 0) FROM worker WHERE r.job = ANY (jobs)
        ) w
        CROSS JOIN LATERAL (
            SELECT count(*) FILTER (WHERE state = 'running'),
                   count(*) FILTER (WHERE state = 'running' AND lanes.worker NOT IN (SELECT id FROM worker)),
                   min(due_at) FILTER (WHERE state = 'running'), min(due_at) FILTER (WHERE state = 'ready')
            FROM ns.lanes WHERE run_id = r.id
        ) l
        LEFT JOIN LATERAL (
            SELECT due_at, reason, attempt FROM (SELECT * FROM ns.lanes WHERE run_id = r.id OFFSET 0) own
            WHERE state = 'waiting' ORDER BY due_at LIMIT 1
        ) next ON true
        WHERE r.id = ANY ($1::uuid[])
        """,
        run_ids,
    )
    return {row[0]: Standing(*row[1:]) for row in rows}


async def running_run_at(queries: Queries, position: int) -> str | None:
    """The id of the running run that has `position` older ones."""
    # Written as a range, so that the planner does not walk the primary key through the history.
    run_id: str | None = await queries.fetchval(
        """
        SELECT r.id::text FROM ns.runs r WHERE state BETWEEN 'running' AND 'running' AND state <> 'completed'
        ORDER BY state, r.id OFFSET $1 LIMIT 1
        """,
        position,
    )
    return run_id


async def ids_ending_in(queries: Queries, ending: str) -> list[str]:
    """Up to two, among the newest runs. `ending` is hexadecimal."""
    rows = await queries.fetch(
        f"""
        SELECT id::text FROM (SELECT id FROM ns.runs ORDER BY id DESC LIMIT {_RUNS_SEARCHED}) newest
        WHERE right(id::text, length($1)) = $1 LIMIT 2
        """,
        ending,
    )
    return [row[0] for row in rows]


async def can_replay(queries: Queries, run: Run) -> bool:
    """Replays of dead pages may have taken every failed record. A very long ledger is assumed to have some left."""
    if not run.is_final or run.replay_id is not None:
        return False
    left: bool = await queries.fetchval(
        f"""
        SELECT EXISTS (SELECT FROM ns.lanes WHERE run_id = $1 AND state = 'stopped')
            OR EXISTS (SELECT FROM (SELECT replay_id FROM ns.record_errors WHERE run_id = $1
                                    ORDER BY id LIMIT {_ERRORS_READ}) e WHERE replay_id IS NULL)
        """,
        run.run_id,
    )
    return left or run.failed > _ERRORS_READ
