"""Reading schedules, each with what became of its runs."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from orchestrator.errors import InvalidInput, NotFound, suggest
from orchestrator.jobs.params import MASK, masked
from orchestrator.jobs.text import clean
from orchestrator.store.database import Queries, Row


@dataclass(slots=True)
class Schedule:
    """A schedule as it stood when read. `cadence` is in words, and secret parameters are masked.

    `state` is active, error (it cannot run as configured), disabled or removed. `source` is file or client.
    `last_error` is why it cannot run, or else what went wrong in its latest run, until one succeeds.
    """

    name: str
    job: str
    cadence: str
    state: str
    enabled: bool
    next_run_at: datetime | None
    last_run_id: str | None
    last_run_at: datetime | None
    last_phase: str | None
    last_error: str | None
    missed: int
    skipped: int
    last_skipped_at: datetime | None
    every: str | None
    cron: str | None
    timezone: str | None
    overlap: str
    jitter: float
    source: str
    params: dict[str, Any]


# The page of schedules is cut first, so that only its runs are looked up. Two bounds in place of `=` keep the
# planner on runs_by_schedule: for `ORDER BY id` alone it may walk the primary key.
_SELECT = """
    SELECT s.name, s.job, words,
           CASE WHEN removed THEN 'removed' WHEN NOT coalesce(switched, configured) THEN 'disabled'
                WHEN error IS NOT NULL THEN 'error' ELSE 'active' END,
           NOT removed AND coalesce(switched, configured), fire_at, latest.id::text, latest.created_at, latest.phase,
           coalesce(error, outcome.problem), missed, skipped, last_skipped_at, every, cron, timezone, overlap, jitter,
           source, params, j.secrets, error IS NULL AND NOT removed
    FROM (SELECT * FROM ns.schedules WHERE {} ORDER BY name LIMIT $1) s
    LEFT JOIN (SELECT name, (definition -> 'secret_params')::text AS secrets FROM ns.jobs OFFSET 0) j ON j.name = s.job
    LEFT JOIN LATERAL (
        SELECT id, created_at, CASE state WHEN 'paused' THEN 'Paused' ELSE phase END AS phase
        FROM ns.runs WHERE schedule >= s.name COLLATE "default" AND schedule <= s.name COLLATE "default"
        ORDER BY schedule DESC, id DESC LIMIT 1
    ) latest ON true
    LEFT JOIN LATERAL (
        SELECT problem FROM (
            SELECT state, CASE
                WHEN state = 'completed' THEN
                    CASE WHEN failed > 0 THEN concat('Failed records: ', failed, '. ' || last_error) END
                -- A killed worker reports nothing. Core notes it in the timeline.
                ELSE coalesce(last_error, (SELECT message FROM ns.timeline t WHERE t.run_id = r.id
                                           AND event = 'Crashed' ORDER BY t.id DESC LIMIT 1))
            END AS problem
            FROM ns.runs r
            WHERE latest.id IS NOT NULL
              AND schedule >= s.name COLLATE "default" AND schedule <= s.name COLLATE "default"
            ORDER BY schedule DESC, id DESC OFFSET 0
        ) history WHERE state = 'completed' OR problem IS NOT NULL LIMIT 1
    ) outcome ON true
    ORDER BY s.name
"""


def shown_params(params: str, secrets: Iterable[str], *, accepted: bool) -> dict[str, Any]:
    """Unless the job has accepted them, any value may be a secret under a misspelt key or job, so none is shown."""
    shown: dict[str, Any] = masked(json.loads(params), frozenset(secrets))
    return shown if accepted else dict.fromkeys(shown, MASK)


def _schedule(row: Row) -> Schedule:
    *values, params, secrets, accepted = row
    values.append({} if params == "{}" else shown_params(params, json.loads(secrets or "[]"), accepted=accepted))
    return Schedule(*values)


async def list_schedules(
    queries: Queries, *, job: str | None, search: str | None, after: str | None, limit: int | None
) -> list[Schedule]:
    if limit is not None and not 1 <= limit < 2**31:
        raise InvalidInput("limit must be 1 or more.")
    filters = {
        "job = {}": job,
        'strpos(lower(name COLLATE "default"), lower({})) > 0': search,
        "name > {}": after,
    }
    given = {test: _storable(value) for test, value in filters.items() if value is not None}
    conditions = " AND ".join(test.format(f"${number}") for number, test in enumerate(given, 2))
    return [_schedule(row) for row in await queries.fetch(_SELECT.format(conditions or "true"), limit, *given.values())]


async def get_schedule(queries: Queries, name: str) -> Schedule:
    if row := await queries.fetchrow(_SELECT.format("name = $2"), 1, _storable(name)):
        return _schedule(row)
    names = [row[0] for row in await queries.fetch("SELECT name FROM ns.schedules LIMIT 2000")]
    hint = suggest(name, names) or " `orchestrator schedules list` shows them."
    raise NotFound(f"No schedule is named {clean(name, 200)!r}.{hint}")


async def count_schedules(queries: Queries) -> int:
    count: int = await queries.fetchval("SELECT count(*) FROM ns.schedules")
    return count


def _storable(text: str) -> str:
    return text if text.isprintable() else clean(text)
