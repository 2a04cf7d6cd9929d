"""The jobs that workers have registered, which lets core, the client and the console do without user code."""

import functools
import json
import time
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from orchestrator.errors import UnknownJob
from orchestrator.jobs.params import ParamsCheck
from orchestrator.store.database import Queries

_FRESH_FOR = 5.0


@dataclass
class JobInfo:
    """`definition` is what `Types.definition` wrote. `workers` counts the live ones that know the job."""

    job: str
    queue: str
    paused: bool
    workers: int
    registered_at: datetime
    definition: dict[str, Any]

    def check_params(self, text: str) -> None:
        if self.definition["params_schema"]:
            self._check(text)

    @functools.cached_property
    def _check(self) -> ParamsCheck:
        return ParamsCheck(self.job, self.definition["params_schema"])


async def register_job(queries: Queries, name: str, queue: str, definition: dict[str, Any]) -> None:
    """A parameter that was ever secret stays so, since old runs still hold its value."""
    former = await queries.fetchval("SELECT definition -> 'secret_params' FROM ns.jobs WHERE name = $1", name)
    definition = definition | {"secret_params": sorted({*definition.get("secret_params", ()), *(former or ())})}
    await queries.execute(
        """
        INSERT INTO ns.jobs (name, queue, definition) VALUES ($1, $2, $3::text::json)
        ON CONFLICT (name) DO UPDATE SET queue = $2, definition = excluded.definition, registered_at = now()
        """,
        name,
        queue,
        json.dumps(definition),
    )


async def list_jobs(queries: Queries) -> list[JobInfo]:
    rows = await queries.fetch(
        """
        SELECT name, queue, paused,
               (SELECT count(*) FROM ns.workers w WHERE j.name = ANY (w.jobs) AND w.expires_at > clock_timestamp()),
               registered_at, definition::text
        FROM ns.jobs j ORDER BY name
        """
    )
    return [JobInfo(row[0], row[1], row[2], row[3], row[4], json.loads(row[5])) for row in rows]


async def set_job_paused(queries: Queries, job: str, paused: bool) -> None:
    """Workers find the lanes of a resumed job in the database; the first thousand are also announced."""
    await queries.execute("UPDATE ns.jobs SET paused = $2 WHERE name = $1", job, paused)
    if not paused:
        await queries.execute(
            """
            SELECT ns.send_work(ARRAY(
                SELECT ns.continuation_of(l) FROM ns.lanes l
                WHERE job = $1 AND state = 'ready' ORDER BY due_at LIMIT 1000))
            """,
            job,
        )


class Catalog:
    """A cache that is a few seconds old at most."""

    def __init__(self, queries: Queries) -> None:
        self._queries = queries
        self._read_at = -_FRESH_FOR
        self.jobs: dict[str, JobInfo] = {}

    async def refresh(self, *, older_than: float = _FRESH_FOR, queries: Queries | None = None) -> None:
        if time.monotonic() - self._read_at >= older_than:
            known, fresh = self.jobs, {info.job: info for info in await list_jobs(queries or self._queries)}
            # Keeping an unchanged entry keeps its compiled validator.
            self.jobs = {name: known[name] if known.get(name) == info else info for name, info in fresh.items()}
            self._read_at = time.monotonic()

    async def get(self, job: str, queries: Queries | None = None) -> JobInfo:
        await self.refresh(older_than=_FRESH_FOR if job in self.jobs else 0, queries=queries)
        return self[job]

    def __getitem__(self, job: str) -> JobInfo:
        if job not in self.jobs:
            raise UnknownJob(job, self.jobs)
        return self.jobs[job]
