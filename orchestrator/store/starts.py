"""Creating runs. Commands, the client, schedules and `page.start` all come through here."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from uuid_utils import uuid7

from orchestrator.errors import InvalidInput
from orchestrator.jobs.keys import sorted_ids
from orchestrator.jobs.staging import Start
from orchestrator.store.catalog import JobInfo
from orchestrator.store.database import Queries
from orchestrator.store.items import store_items

BATCH = 500
"""The most runs to give `insert_runs` at once, so that workers can begin while the rest is stored."""


def new_id() -> str:
    """Ordered by time, so that the newest runs are the end of the primary key."""
    return str(uuid7())


class RunRow(NamedTuple):
    """The SQL type `new_run`."""

    id: str
    job: str
    params: str
    plan: str | None
    total: int | None
    page_size: int | None
    command_id: str | None
    fingerprint: str | None
    unique_key: str | None
    start_at: datetime | None
    delay: float | None
    parent_id: str | None
    depth: int
    schedule: str | None
    scheduled_for: datetime | None
    traceparent: str | None


@dataclass(slots=True)
class NewRun:
    row: RunRow
    ids: list[object] | None


def prepare(start: Start, job: JobInfo, **origin: Any) -> NewRun:
    """Raises `InvalidInput` if the start cannot run."""
    return new_run(start, check(start, job), **origin)


def check(start: Start, job: JobInfo) -> list[object] | None:
    """Returns the ids as they will be stored. Raises `InvalidInput` if the start cannot run."""
    _check_options(start)
    job.check_params(start.params)
    rule = job.definition["ids"]
    if start.ids is None:
        if rule == "required":
            raise InvalidInput(f"The job {job.job} works on the ids it is given. Start it with ids.")
        return None
    if rule == "refused":
        raise InvalidInput(f"The job {job.job} takes no ids, as its source is not a Table or Ids. Use params.")
    return sorted_ids(start.ids, job.definition["key"], job.definition["key_types"])[: start.limit]


def new_run(
    start: Start,
    ids: list[object] | None,
    *,
    parent_id: str | None = None,
    depth: int = 0,
    schedule: str | None = None,
    scheduled_for: datetime | None = None,
    traceparent: str | None = None,
) -> NewRun:
    """For a start that has passed its `check`."""
    run_id, plan = new_id(), None
    if ids is not None:
        plan = json.dumps({"list": run_id, "start": 0, "stop": len(ids)})
    elif start.limit is not None:
        plan = json.dumps({"limit": start.limit})
    total = None if ids is None else len(ids)
    row = RunRow(
        run_id, start.job, start.params, plan, total, start.page_size, start.id, start.id and fingerprint(start),
        start.unique_key, start.start_at, start.delay, parent_id, depth, schedule, scheduled_for, traceparent,
    )  # fmt: skip
    return NewRun(row, ids)


def fingerprint(start: Start) -> str:
    start_at = start.start_at and start.start_at.timestamp()
    payload = [start.job, json.loads(start.params), start.ids, start.limit, start.page_size, start_at, start.delay]
    return hashlib.sha256(_canonical([*payload, start.unique_key]).encode()).hexdigest()[:32]


_canonical = json.JSONEncoder(sort_keys=True, default=str).encode


def _check_options(start: Start) -> None:
    if start.limit is not None and not (isinstance(start.limit, int) and 0 <= start.limit < 2**63):
        raise InvalidInput("limit must be a whole number of records, 0 or more.")
    if start.page_size is not None and not (isinstance(start.page_size, int) and 1 <= start.page_size <= 100_000):
        raise InvalidInput("page_size must be from 1 to 100,000.")
    if start.start_at is not None and (start.start_at.tzinfo is None or start.delay is not None):
        raise InvalidInput("start_at needs a time zone, and cannot be combined with delay.")
    if start.start_at is not None and not 1970 <= start.start_at.year <= 9000:
        raise InvalidInput("start_at must be between the years 1970 and 9000.")
    for name, text in (("id", start.id), ("unique_key", start.unique_key)):
        if text is not None and not (isinstance(text, str) and 0 < len(text) <= 200 and text.isprintable()):
            raise InvalidInput(f"{name} must be printable text of 1 to 200 characters.")


async def insert_runs(queries: Queries, runs: Sequence[NewRun]) -> tuple[datetime, set[str]]:
    """Returns the time, and the runs left out because their command id or uniqueness key is taken.

    If any run has ids, `queries` must be in a transaction.
    """
    at, left_out = (
        await queries.fetch("SELECT at, refused::text[] FROM ns.start_runs($1)", [run.row for run in runs])
    )[0]
    refused = set(left_out or ())
    if lists := {run.row.id: run.ids for run in runs if run.ids and run.row.id not in refused}:
        await store_items(queries, lists)
    return at, refused


class Holder(NamedTuple):
    """The run that stood in a start's way."""

    run_id: str
    by_command: bool
    same_payload: bool


async def holder_of(
    queries: Queries, command_id: str | None, fingerprint: str | None, job: str, unique_key: str | None
) -> Holder | None:
    """None if the live run that held the key has ended meanwhile."""
    row = await queries.fetchrow(
        """
        SELECT id::text, true AS by_command, fingerprint IS NOT DISTINCT FROM $2 FROM ns.runs WHERE command_id = $1
        UNION ALL
        SELECT id::text, false, false FROM ns.runs WHERE job = $3 AND unique_key = $4 AND finished_at IS NULL
        ORDER BY by_command DESC LIMIT 1
        """,
        command_id,
        fingerprint,
        job,
        unique_key,
    )
    return Holder(*row) if row else None


async def insert_failed_run(
    queries: Queries, job: str, command_id: str, fingerprint: str | None, reason: str, traceparent: str | None
) -> str | None:
    """The answer to a command that cannot start: a run that is born `Failed`. None if the command id is taken."""
    run_id: str | None = await queries.fetchval(
        """
        WITH run AS (
            INSERT INTO ns.runs AS r (id, created_at, updated_at, finished_at, open_lanes, job, state, phase, message,
                                      last_error, params, command_id, fingerprint, traceparent)
            SELECT $1, at, at, at, 0, $2, 'failed', 'Failed', $5, $5, '{}', $3, $4, $6 FROM ns.clock() at
            ON CONFLICT DO NOTHING RETURNING id, ns.status_of(r) AS status
        )
        SELECT id::text, ns.announce(ARRAY[status]) FROM run
        """,
        new_id(),
        job,
        command_id,
        fingerprint,
        reason,
        traceparent,
    )
    return run_id
