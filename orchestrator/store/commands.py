"""Commands that are held until their job or run appears, and those already obeyed."""

import contextlib
from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple

from orchestrator.store.database import Queries, is_transient

_START_IS_DUE = "h.job IS NOT NULL AND (h.expires_at <= (SELECT ns.clock()) OR h.job IN (SELECT name FROM ns.jobs))"
# One that names a held start waits for as long as that start does.
_CONTROL_IS_DUE = """
    h.job IS NULL AND (
        (SELECT true FROM ns.runs r WHERE r.id = h.run_id)
        OR (SELECT true FROM ns.runs r WHERE r.command_id = h.command_id)
        OR h.expires_at <= (SELECT ns.clock()) AND NOT EXISTS (
            SELECT FROM ns.held_commands s WHERE s.job IS NOT NULL AND s.command_id = h.command_id))
"""
# Waiting for another replica's locks, instead of skipping them, keeps a resume behind its pause.
_TAKE = """
    WITH due AS (
        SELECT id, position, octet_length(received) AS size FROM ns.held_commands h
        WHERE {} ORDER BY position LIMIT $1 FOR UPDATE
    ), taken AS (
        DELETE FROM ns.held_commands WHERE id = ANY (ARRAY(
            SELECT id FROM (SELECT id, sum(size) OVER (ORDER BY position) - size AS before FROM due) d
            WHERE $2::bigint IS NULL OR before < $2))
        RETURNING position, received
    )
    SELECT received FROM taken ORDER BY position
"""


class Held(NamedTuple):
    """A start has its `job` and its own `command_id`. Any other command has the id by which it names its run."""

    id: str
    received: str
    job: str | None
    run_id: str | None
    command_id: str | None


async def hold_commands(queries: Queries, held: Sequence[Held], seconds: float) -> None:
    await queries.execute(
        """
        INSERT INTO ns.held_commands (id, received, job, run_id, command_id, expires_at)
        SELECT *, ns.clock() + $6 * interval '1 second'
        FROM unnest($1::text[], $2::text[], $3::text[], $4::uuid[], $5::text[])
        ON CONFLICT DO NOTHING
        """,
        *zip(*held, strict=True),
        seconds,
    )


async def any_held_is_due(queries: Queries) -> bool:
    sql = f"SELECT true FROM ns.held_commands h WHERE {_START_IS_DUE} OR {_CONTROL_IS_DUE} LIMIT 1"
    return bool(await queries.fetchval(sql))


async def take_due_starts(queries: Queries, most: int, most_bytes: int) -> list[str]:
    """Needs a transaction. Those whose job is there or whose grace is over, in order of arrival."""
    return [row[0] for row in await queries.fetch(_TAKE.format(_START_IS_DUE), most, most_bytes)]


async def take_due_controls(queries: Queries) -> list[str]:
    """Needs a transaction. All whose run is there or whose grace is over, in order of arrival."""
    return [row[0] for row in await queries.fetch(_TAKE.format(_CONTROL_IS_DUE), None, None)]


async def run_of(queries: Queries, run_id: str | None, command_id: str | None) -> str | None:
    sql = "SELECT id::text FROM ns.runs WHERE id = $1 UNION ALL SELECT id::text FROM ns.runs WHERE command_id = $2"
    found: str | None = await queries.fetchval(sql, run_id, command_id)
    return found


async def holds_control_for(queries: Queries, run_id: str) -> bool:
    return bool(
        await queries.fetchval(
            """
            SELECT true FROM ns.held_commands
            WHERE job IS NULL AND (run_id = $1 OR command_id = (SELECT command_id FROM ns.runs WHERE id = $1)) LIMIT 1
            """,
            run_id,
        )
    )


async def holds_start(queries: Queries, command_id: str) -> bool:
    sql = "SELECT true FROM ns.held_commands WHERE job IS NOT NULL AND command_id = $1 LIMIT 1"
    return bool(await queries.fetchval(sql, command_id))


async def free_command_id(queries: Queries, run_id: str) -> None:
    await queries.execute("UPDATE ns.runs SET command_id = NULL WHERE id = $1", run_id)


async def is_first_time(queries: Queries, command_id: str) -> bool:
    sql = "INSERT INTO ns.obeyed_commands (id) VALUES ($1) ON CONFLICT DO NOTHING RETURNING true"
    return bool(await queries.fetchval(sql, command_id))


@contextlib.asynccontextmanager
async def savepoint(queries: Queries) -> AsyncIterator[None]:
    """An error undoes the block, and leaves the transaction usable."""
    await queries.connection.execute("SAVEPOINT command")
    try:
        yield
    except Exception as error:
        if not is_transient(error):
            await queries.connection.execute("ROLLBACK TO command; RELEASE command")
        raise
    await queries.connection.execute("RELEASE command")
