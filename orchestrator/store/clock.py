"""Puts an offset into `ns.clock()`, for tests. Every process that uses the schema then sees the same time."""

from datetime import datetime

from orchestrator.store.database import Queries

# A lane of a paused run or job, or of a job that no worker knows, is not going to move.
_MOVABLE_LANES = """
    SELECT l.state, l.due_at FROM ns.lanes l JOIN ns.runs r ON r.id = l.run_id JOIN ns.jobs j ON j.name = l.job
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
