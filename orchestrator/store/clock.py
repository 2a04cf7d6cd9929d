"""Puts an offset into `ns.clock()`, for tests. Every process that uses the schema then sees the same time."""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from orchestrator.store.database import Queries

# A lane of a paused run or job is not going to move.
_MOVABLE_LANES = """
    SELECT l.job, l.state, l.due_at
    FROM ns.lanes l JOIN ns.runs r ON r.id = l.run_id JOIN ns.jobs j ON j.name = l.job
    WHERE l.state = 'running' OR l.state IN ('ready', 'waiting') AND r.state = 'running' AND NOT j.paused
"""
_BUSY = "state <> 'waiting' OR due_at <= ns.clock()"


async def install_offset(queries: Queries) -> None:
    await queries.execute("CREATE TABLE IF NOT EXISTS ns.clock_offset AS SELECT 0::float8 AS seconds")
    await queries.execute(
        """
        CREATE OR REPLACE FUNCTION ns.clock() RETURNS timestamptz LANGUAGE sql VOLATILE
        AS $$ SELECT clock_timestamp() + seconds * interval '1 second' FROM ns.clock_offset $$
        """
    )


async def read_clock(queries: Queries) -> datetime:
    now: datetime = await queries.fetchval("SELECT ns.clock()")
    return now


async def add_to_clock(queries: Queries, seconds: float) -> None:
    await queries.execute("UPDATE ns.clock_offset SET seconds = seconds + $1", seconds)


async def set_clock(queries: Queries, moment: datetime) -> None:
    await queries.execute("UPDATE ns.clock_offset SET seconds = extract(epoch FROM $1 - clock_timestamp())", moment)


async def move_clock_up_to(queries: Queries, moment: datetime) -> None:
    await queries.execute(
        "UPDATE ns.clock_offset SET seconds = greatest(seconds, extract(epoch FROM $1 - clock_timestamp()))", moment
    )


class Outlook(NamedTuple):
    """`busy` says what is under way or due. The times are those at which something next falls due."""

    busy: str | None
    next_wait: datetime | None
    next_schedule: datetime | None


async def read_outlook(queries: Queries, subscribers: Sequence[str]) -> Outlook:
    """For the local bus. One snapshot, so that work which moves from one table to another is not missed."""
    rows = await queries.fetch(
        f"""
        WITH lane AS ({_MOVABLE_LANES}),
        parked AS (SELECT token, due_at FROM ns.parked_runs WHERE subscriber = ANY ($1)),
        schedule AS (
            SELECT name, fire_at FROM ns.schedules s WHERE overlap <> 'queue'
                OR NOT EXISTS (SELECT FROM ns.runs WHERE schedule = s.name COLLATE "default" AND finished_at IS NULL)
        )
        SELECT coalesce(
                   (SELECT 'the job ' || job FROM lane WHERE {_BUSY} LIMIT 1),
                   (SELECT 'the schedule ' || name FROM schedule WHERE fire_at <= ns.clock() LIMIT 1),
                   (SELECT 'a retry of a subscriber' FROM parked
                    WHERE token IS NOT NULL OR due_at <= ns.clock() LIMIT 1),
                   (SELECT 'the subscriber ' || name FROM unnest($1::text[]) name
                    WHERE EXISTS (SELECT FROM ns.outbox WHERE kind = 'status')
                       OR (SELECT end_offset FROM ns.journal_topics WHERE topic = 'status') > coalesce(
                           (SELECT next_offset FROM ns.journal_offsets
                            WHERE topic = 'status' AND group_name = 'subscriber.' || name),
                           (SELECT (offsets ->> '0')::bigint FROM ns.subscribers s
                            WHERE s.name = name.name AND bus = 'local'), 0)
                    LIMIT 1)),
               least((SELECT min(due_at) FROM lane), (SELECT min(due_at) FROM parked)),
               (SELECT min(fire_at) FROM schedule)
        """,
        subscribers,
    )
    return Outlook(*rows[0])


async def jump_to_next_lane(queries: Queries) -> bool:
    """Does nothing while a lane is running or about to."""
    return bool(
        await queries.fetchval(
            f"""
            UPDATE ns.clock_offset SET seconds = greatest(seconds, extract(epoch FROM due_at - clock_timestamp()))
            FROM (SELECT min(due_at) AS due_at FROM ({_MOVABLE_LANES}) l HAVING NOT bool_or({_BUSY})) next
            RETURNING true
            """
        )
    )
