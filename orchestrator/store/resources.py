"""Shared limits. The rules are in the SQL function `exchange_permits`."""

from typing import NamedTuple

from orchestrator.jobs.limits import Resource
from orchestrator.store.database import Queries


class Report(NamedTuple):
    holding: int
    wanted: int
    probing: bool
    succeeded: bool
    failures: int
    error: str | None
    block_for: float


class Standing(NamedTuple):
    granted: int
    delay: float
    is_open: bool
    failures: int
    failing_for: float


async def register_resource(queries: Queries, resource: Resource) -> None:
    await queries.execute(
        """
        INSERT INTO ns.resources AS r (name, rate, concurrency) VALUES ($1, $2, $3)
        ON CONFLICT (name) DO UPDATE
        SET rate = $2, concurrency = $3, next_at = CASE WHEN r.rate IS DISTINCT FROM $2 THEN 'epoch' ELSE r.next_at END
        """,
        resource.name,
        resource.rate,
        resource.concurrency,
    )


async def exchange_permits(queries: Queries, resource: Resource, worker: str, report: Report) -> Standing:
    sql = "SELECT * FROM ns.exchange_permits($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11)"
    rows = await queries.fetch(sql, resource.name, worker, *report, resource.breaker_failures, resource.max_outage)
    return Standing(*rows[0])
