"""Which version of the schedule file is in force, so that replicas with different versions do not take turns."""

from typing import Literal

from orchestrator.store.database import Queries

_REMEMBERED = 50


async def standing(queries: Queries, content_hash: str, modified_at: float) -> Literal["current", "outdated", "new"]:
    """Outdated: replaced since its file was last written, by a version that a live replica still watches."""
    verdict: Literal["current", "outdated", "new"] = await queries.fetchval(
        """
        SELECT CASE WHEN hash = $1 THEN 'current'
                    WHEN $1 = ANY (earlier_hashes) AND to_timestamp($2) <= applied_at
                         AND held_until > clock_timestamp() THEN 'outdated'
                    ELSE 'new' END
        FROM ns.schedule_file
        """,
        content_hash,
        modified_at,
    )
    return verdict


async def record(queries: Queries, content_hash: str, hold: float = 0) -> None:
    await queries.execute(
        f"""
        UPDATE ns.schedule_file
        SET hash = $1, earlier_hashes = (hash || array_remove(earlier_hashes, hash))[:{_REMEMBERED}],
            applied_at = clock_timestamp(), held_until = clock_timestamp() + $2 * interval '1 second'
        WHERE hash IS DISTINCT FROM $1
        """,
        content_hash,
        hold,
    )


async def hold(queries: Queries, content_hash: str, seconds: float) -> None:
    await queries.execute(
        "UPDATE ns.schedule_file SET held_until = clock_timestamp() + $2 * interval '1 second' WHERE hash = $1",
        content_hash,
        seconds,
    )


async def report_problem(queries: Queries, problem: str, seconds: float) -> None:
    """It is shown for that many seconds, so it goes when its replica does."""
    await queries.execute(
        "UPDATE ns.schedule_file SET problem = $1, problem_until = clock_timestamp() + $2 * interval '1 second'",
        problem,
        seconds,
    )


async def problem(queries: Queries) -> str | None:
    text: str | None = await queries.fetchval(
        "SELECT problem FROM ns.schedule_file WHERE problem_until > clock_timestamp()"
    )
    return text
