"""Commands that are held for a while, and those already obeyed."""

from orchestrator.store.database import Queries


async def hold_command(queries: Queries, id: str, received: str, seconds: float) -> None:
    await queries.execute(
        """
        INSERT INTO ns.held_commands (id, received, expires_at) VALUES ($1, $2, ns.clock() + $3 * interval '1 second')
        ON CONFLICT DO NOTHING
        """,
        id,
        received,
        seconds,
    )


async def held_commands(queries: Queries, after: int, limit: int) -> list[tuple[int, str, bool]]:
    """Needs a transaction. The position and text of each, in order of arrival, and whether its grace has run out."""
    rows = await queries.fetch(
        """
        SELECT position, received, expires_at <= ns.clock() FROM ns.held_commands
        WHERE position > $1 ORDER BY position LIMIT $2 FOR UPDATE
        """,
        after,
        limit,
    )
    return [(row[0], row[1], row[2]) for row in rows]


async def holds_commands(queries: Queries) -> bool:
    return bool(await queries.fetchval("SELECT true FROM ns.held_commands LIMIT 1"))


async def forget_held_commands(queries: Queries, positions: list[int]) -> None:
    await queries.execute("DELETE FROM ns.held_commands WHERE position = ANY ($1::bigint[])", positions)


async def run_of(queries: Queries, run_id: str | None, command_id: str | None) -> str | None:
    sql = "SELECT id::text FROM ns.runs WHERE id = $1 UNION ALL SELECT id::text FROM ns.runs WHERE command_id = $2"
    found: str | None = await queries.fetchval(sql, run_id, command_id)
    return found


async def is_first_time(queries: Queries, command_id: str) -> bool:
    sql = "INSERT INTO ns.obeyed_commands (id) VALUES ($1) ON CONFLICT DO NOTHING RETURNING true"
    return bool(await queries.fetchval(sql, command_id))
