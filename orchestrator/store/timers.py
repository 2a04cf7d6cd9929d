"""What core does on a heartbeat, and which replica leads."""

from orchestrator.store.database import Queries

BATCH = 1000


async def release_due_lanes(queries: Queries) -> int:
    """Makes up to `BATCH` waiting lanes ready, and says how many."""
    count: int = await queries.fetchval(
        f"""
        WITH lane AS (
            UPDATE ns.lanes l SET state = 'ready', due_at = ns.clock()
            WHERE ctid = ANY (ARRAY(
                SELECT ctid FROM ns.lanes WHERE state = 'waiting' AND due_at <= (SELECT ns.clock())
                ORDER BY due_at LIMIT {BATCH} FOR NO KEY UPDATE SKIP LOCKED))
            RETURNING ns.continuation_of(l) AS continuation
        )
        SELECT ns.send_work(array_agg(continuation)) FROM lane
        """
    )
    return count


async def database_time(queries: Queries) -> float:
    """In seconds since 1970."""
    seconds: float = await queries.fetchval("SELECT extract(epoch FROM ns.clock())::float8")
    return seconds


async def note_heartbeat(queries: Queries) -> None:
    await queries.execute("UPDATE ns.leader SET heartbeat_at = clock_timestamp()")


async def try_to_lead(queries: Queries, holder: str, term: float) -> bool:
    return bool(
        await queries.fetchval(
            """
            UPDATE ns.leader SET holder = $1, expires_at = clock_timestamp() + $2 * interval '1 second'
            WHERE holder = $1 OR expires_at < clock_timestamp() RETURNING true
            """,
            holder,
            term,
        )
    )


async def resign(queries: Queries, holder: str) -> None:
    await queries.execute("UPDATE ns.leader SET holder = NULL, expires_at = 'epoch' WHERE holder = $1", holder)
