"""What each job's pages cost, by the minute."""

from dataclasses import astuple, dataclass

from orchestrator.store.database import Queries


@dataclass(slots=True)
class Usage:
    """`pages` counts handler calls."""

    pages: int = 0
    success: int = 0
    failed: int = 0
    skipped: int = 0
    retries: int = 0
    seconds: float = 0
    max_seconds: float = 0
    queries: int = 0
    rows_written: int = 0


async def add_usage(queries: Queries, job: str, usage: Usage) -> None:
    await queries.execute(
        """
        INSERT INTO ns.job_stats AS s VALUES (date_trunc('minute', ns.clock()), $1, $2, $3, $4, $5, $6, $7, $8, $9, $10)
        ON CONFLICT (minute, job) DO UPDATE
        SET pages = s.pages + $2, success = s.success + $3, failed = s.failed + $4, skipped = s.skipped + $5,
            retries = s.retries + $6, seconds = s.seconds + $7, max_seconds = greatest(s.max_seconds, $8),
            queries = s.queries + $9, rows_written = s.rows_written + $10
        """,
        job,
        *astuple(usage),
    )
