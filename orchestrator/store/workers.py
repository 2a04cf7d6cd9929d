"""Workers' leases, and taking lanes back from those that let them lapse. Leases run on the real clock."""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from orchestrator.store.database import Queries

LISTENER = " claims"
"""Ends the name of the session on which a worker listens. Unread notices would hold back vacuum."""

_BATCH = 1000

# `{}` picks the lanes. Whether a crashed page runs again is for the next worker to say, since it knows the job.
_TAKE_BACK = f"""
    WITH lane AS (
        UPDATE ns.lanes l
        SET state = 'ready', token = NULL, worker = NULL, crashes = crashes + 1, due_at = ns.clock()
        WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM ns.lanes WHERE state = 'running' AND {{}} LIMIT {_BATCH} FOR NO KEY UPDATE SKIP LOCKED))
        RETURNING run_id, lane, page, attempt, ns.continuation_of(l) AS continuation
    ), noted AS (
        INSERT INTO ns.timeline (run_id, lane, page, attempt, event, message)
        SELECT run_id, lane, page, attempt, 'Crashed', 'The worker was lost during this page' FROM lane
    )
    SELECT ns.send_work(array_agg(continuation)) FROM lane
"""


class Identity(NamedTuple):
    name: str
    application_name: str
    jobs: list[str]
    queues: list[str]
    concurrency: int


async def add_worker(queries: Queries, id: str, identity: Identity, lease: float) -> None:
    await queries.execute(
        """
        INSERT INTO ns.workers (id, name, application_name, jobs, queues, concurrency, expires_at)
        VALUES ($1, $2, $3, $4, $5, $6, clock_timestamp() + $7 * interval '1 second') ON CONFLICT DO NOTHING
        """,
        id,
        *identity,
        lease,
    )


class Renewal(NamedTuple):
    newest_peer: datetime | None
    """When the newest other worker started, of those that have had time to join the consumer group."""
    has_strays: bool


async def renew_lease(queries: Queries, id: str, lease: float, held: Sequence[int], last_token: int) -> Renewal | None:
    """None if the lease lapsed and core has ended it."""
    row = await queries.fetchrow(
        """
        UPDATE ns.workers me
        SET expires_at = clock_timestamp() + $2 * interval '1 second', busy = cardinality($3::bigint[])
        WHERE id = $1
        RETURNING (SELECT max(started_at) FROM ns.workers w
                   WHERE w.id <> $1 AND w.jobs && me.jobs AND w.started_at < clock_timestamp() - interval '1 second'),
                  EXISTS (SELECT FROM ns.lanes
                          WHERE state = 'running' AND worker = $1 AND token <= $4 AND token <> ALL ($3))
        """,
        id,
        lease,
        held,
        last_token,
    )
    return Renewal(*row) if row else None


async def release_strays(queries: Queries, id: str, held: Sequence[int], last_token: int) -> None:
    """Lanes that the database takes for this worker's, and that no task of its holds."""
    await queries.execute(_TAKE_BACK.format("worker = $1 AND token <= $3 AND token <> ALL ($2)"), id, held, last_token)


async def remove_worker(queries: Queries, id: str) -> None:
    await queries.execute(_TAKE_BACK.format("worker = $1"), id)
    await queries.execute("DELETE FROM ns.workers WHERE id = $1", id)


async def end_lapsed_workers(queries: Queries, *, everyone: bool = False, their_transactions: bool = True) -> list[str]:
    """Returns their names. A frozen process keeps its locks, so its transactions are ended too.

    That is one statement, because once a worker's row is gone nobody would look for its transactions again.
    Of another role's sessions, `backend_xid` can be seen and `xact_start` cannot.
    """
    rows = await queries.fetch(
        """
        DELETE FROM ns.workers w WHERE expires_at < clock_timestamp() OR $1
        RETURNING name, (
            SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity a
            WHERE $2 AND pid <> pg_backend_pid() AND (
                a.application_name = w.application_name AND (backend_xid IS NOT NULL OR xact_start IS NOT NULL)
                OR a.application_name = w.application_name || $3))
        """,
        everyone,
        their_transactions,
        LISTENER,
    )
    return [row[0] for row in rows]


async def rescue_lanes(queries: Queries) -> int:
    count: int = await queries.fetchval(_TAKE_BACK.format("worker <> ALL (ARRAY(SELECT id FROM ns.workers))"))
    return count
