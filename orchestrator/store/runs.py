"""Reading runs."""

import json
import re
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from orchestrator.errors import InvalidInput, NotFound, suggest
from orchestrator.jobs.params import masked
from orchestrator.jobs.text import clean
from orchestrator.store.database import Queries, Row

STATES = ("running", "paused", "completed", "failed", "cancelled")
UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)


@dataclass(slots=True)
class Run:
    """A run as it stood when read. `phase` is that of its latest status event, or `Paused` while it is.

    `state` is running, paused, completed, failed or cancelled. Secret parameters are masked.
    """

    run_id: str
    job: str
    created_at: datetime
    updated_at: datetime
    total: int | None = None
    command_id: str | None = None
    unique_key: str | None = None
    phase: str = "Started"
    state: str = "running"
    sequence: int = 1
    message: str = "Started"
    success: int = 0
    failed: int = 0
    skipped: int = 0
    pages: int = 0
    last_error: str | None = None
    finished_at: datetime | None = None
    parent_id: str | None = None
    replay_id: str | None = None
    schedule: str | None = None
    scheduled_for: datetime | None = None
    params: dict[str, Any] = field(default_factory=dict)

    @property
    def id(self) -> str:
        return self.run_id

    @property
    def is_final(self) -> bool:
        return self.finished_at is not None


_SELECT = """
    SELECT r.id::text, job, created_at, updated_at, total, command_id, unique_key,
           CASE state WHEN 'paused' THEN 'Paused' ELSE phase END, state, sequence, message, success, failed, skipped,
           pages, last_error, finished_at, parent_id::text, replay_id::text, schedule, scheduled_for, params,
           (SELECT (definition -> 'secret_params')::text FROM ns.jobs WHERE name = job)
    FROM ns.runs r
"""


def _run(row: Row) -> Run:
    *values, params, secrets = row
    run = Run(*values)
    run.params = masked(json.loads(params), frozenset(json.loads(secrets or "[]")))
    return run


async def get_run(queries: Queries, reference: str) -> Run:
    """By run id, or else by command id."""
    row = await queries.fetchrow(f"{_SELECT} WHERE id = $1", reference) if UUID.fullmatch(reference) else None
    if run := _run(row) if row else await find_by_command(queries, reference):
        return run
    raise NotFound(f"No run has the id or command id {clean(reference, 200)!r}. `orchestrator runs list` shows them.")


async def find_by_command(queries: Queries, command_id: str) -> Run | None:
    row = await queries.fetchrow(f"{_SELECT} WHERE command_id = $1", command_id) if command_id.isprintable() else None
    return _run(row) if row else None


async def list_runs(
    queries: Queries,
    *,
    job: str | None = None,
    state: str | None = None,
    schedule: str | None = None,
    parent_id: str | None = None,
    before: str | None = None,
    limit: int = 50,
) -> list[Run]:
    """Newest first. `before` is the last run id of the list before."""
    for run_id in (parent_id, before):
        if run_id is not None and not UUID.fullmatch(run_id):
            raise InvalidInput(f"{clean(run_id, 200)!r} is not a run id.")
    if state is not None and state.lower() not in STATES:
        raise InvalidInput(f"A run's state is one of {', '.join(STATES)}.{suggest(state, STATES)}")
    filters = {"parent_id": parent_id, "state": state and state.lower(), "schedule": schedule, "job": job}
    given = {column: clean(value) for column, value in filters.items() if value is not None}
    indexed = [column for column in given if (column, given[column]) != ("state", "completed")]
    tests = {column: f"{column} = ${number}" for number, column in enumerate(given, 3)}
    conditions, order = ["r.id < $2"], "r.id DESC"
    if indexed:
        # Given `=`, the planner would walk the primary key, through every newer run that does not match.
        column, value = indexed[0], tests.pop(indexed[0]).rpartition(" ")[2]
        conditions, order = [f"{column} >= {value} AND ({column}, r.id) < ({value}, $2)"], f"r.{column} DESC, r.id DESC"
    if "state" in indexed:
        conditions.append("state <> 'completed'")  # A literal, so that every plan can use the partial index.
    sql = f"{_SELECT} WHERE {' AND '.join([*conditions, *tests.values()])} ORDER BY {order} LIMIT $1"
    return [_run(row) for row in await queries.fetch(sql, page_limit(limit), before or "f" * 32, *given.values())]


def page_limit(limit: int) -> int:
    if not 1 <= limit <= 10_000:
        raise InvalidInput("limit must be from 1 to 10,000. Page through longer lists.")
    return limit
