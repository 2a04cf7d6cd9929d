"""Deleting old history, one bounded batch at a time. Each function runs inside `batch`."""

import contextlib
from collections.abc import AsyncIterator
from datetime import datetime, timedelta
from typing import NamedTuple

from orchestrator.store.database import Database, Queries
from orchestrator.store.diagnosis import prefer_indexes

RUNS = 500
ROWS = 5000
KEPT_PER_SCHEDULE = 10
FIRST_ID = "00000000-0000-0000-0000-000000000000"


class Cutoffs(NamedTuple):
    """What ended before `history` may go, except that a command's id is remembered back to `commands`.

    A status event from before `events` cannot be delivered again.
    """

    history: datetime
    commands: datetime
    events: datetime


class Busy(Exception):
    """Another replica is pruning."""


@contextlib.asynccontextmanager
async def batch(database: Database) -> AsyncIterator[Queries]:
    async with database.transaction() as queries:
        key = f"{database.namespace} retention"
        if not await queries.fetchval("SELECT pg_try_advisory_xact_lock(hashtext($1))", key):
            raise Busy
        await prefer_indexes(queries)
        yield queries


async def cutoffs(queries: Queries, history: float, commands: float, events: float) -> Cutoffs:
    now = await queries.fetchval("SELECT ns.clock()")
    return Cutoffs(*(now - timedelta(seconds=age) for age in (history, commands, events)))


class Window(NamedTuple):
    deleted: int
    next_after: str | None
    """None once only recent runs are left."""


async def delete_runs(queries: Queries, before: Cutoffs, after: str) -> Window:
    """Looks at the next runs in order of creation, and moves those that may go to `pruned_runs`.

    A replay holds its run's lock. So the runs are locked first, and judged by a later statement, which sees every
    replay that came before. A run outlasts its own replays, and thereby every ancestor of a live one stays.
    The `|| ''` keeps the planner on the dead letters' index by run.
    """
    [(last, has_old, locked)] = await queries.fetch(
        f"""
        WITH next AS (
            SELECT id, created_at, finished_at, command_id FROM ns.runs WHERE id > $1 ORDER BY id LIMIT {RUNS}
        )
        SELECT (SELECT id::text FROM next ORDER BY next.id DESC LIMIT 1), (SELECT min(created_at) < $2 FROM next),
               ARRAY(SELECT id FROM ns.runs WHERE id = ANY (ARRAY(
                         SELECT id FROM next WHERE finished_at < $2 AND (command_id IS NULL OR finished_at < $3)))
                     FOR UPDATE SKIP LOCKED)
        """,
        after,
        before.history,
        before.commands,
    )
    deleted = await queries.fetchval(
        f"""
        WITH gone AS (
            DELETE FROM ns.runs r WHERE id = ANY ($1::uuid[]) AND CASE
                WHEN (SELECT true FROM ns.dead_letters WHERE run_id = r.id AND state || '' = 'open' LIMIT 1) THEN false
                WHEN schedule IS NOT NULL AND (
                    SELECT id FROM ns.runs WHERE schedule = r.schedule AND id > r.id
                    ORDER BY schedule, id OFFSET {KEPT_PER_SCHEDULE - 1} LIMIT 1) IS NULL THEN false
                ELSE (SELECT true FROM ns.runs WHERE parent_id = r.id AND original_id IS NOT NULL LIMIT 1) IS NULL
            END
            RETURNING id
        ), noted AS (INSERT INTO ns.pruned_runs SELECT id FROM gone)
        SELECT count(*) FROM gone
        """,
        locked,
    )
    return Window(deleted, last if has_old else None)


async def pruned_runs(queries: Queries, after: str) -> list[str]:
    sql = f"SELECT run_id::text FROM ns.pruned_runs p WHERE run_id > $1 ORDER BY p.run_id LIMIT {RUNS}"
    return [row[0] for row in await queries.fetch(sql, after)]


async def forget_pruned_runs(queries: Queries, run_ids: list[str]) -> None:
    await queries.execute("DELETE FROM ns.pruned_runs WHERE run_id = ANY ($1::uuid[])", run_ids)


class Remains(NamedTuple):
    """A table of rows that belong to runs. `position` is the column that follows `run_id` in its key."""

    table: str
    position: str
    type: str
    lowest: object
    rows: int


REMAINS = (
    Remains("lanes", "lane", "int", 0, RUNS),
    Remains("run_items", "list_id", "uuid", FIRST_ID, 100),  # Each row holds a chunk of ids or whole records.
    Remains("record_errors", "id", "bigint", 0, ROWS),
    Remains("error_causes", "cause", "text", "", RUNS),
    Remains("timeline", "id", "bigint", 0, RUNS),
)


async def delete_remains(
    queries: Queries, remains: Remains, run_ids: list[str], position: object
) -> tuple[list[str], object]:
    """Starts at `position` in the first of the sorted runs. Returns the runs and the position to go on with.

    Starting each batch afresh would step over all the rows deleted so far, until a vacuum removed them.
    """
    table, column, type, lowest, limit = remains
    last = await queries.fetchrow(
        f"""
        WITH doomed AS (
            SELECT t.* FROM unnest($1::uuid[]) r (id), LATERAL (
                SELECT ctid AS place, run_id, {column} AS position FROM ns.{table}
                WHERE run_id = r.id AND {column} >= CASE WHEN r.id = ($1::uuid[])[1] THEN $2::{type} ELSE $3 END
                ORDER BY {column} LIMIT {limit}
            ) t LIMIT {limit}
        ), gone AS (DELETE FROM ns.{table} WHERE ctid = ANY (ARRAY(SELECT place FROM doomed)))
        SELECT run_id::text, position FROM doomed ORDER BY doomed.run_id, position OFFSET {limit - 1}
        """,
        *(run_ids, position, lowest),
    )
    return (run_ids[run_ids.index(last[0]) :], last[1]) if last else ([], lowest)


async def delete_side_tables(queries: Queries, before: Cutoffs) -> bool:
    """Resolved dead letters, obeyed commands, delivery receipts and statistics. Returns whether there may be more."""
    # A refused command is remembered by its dead letter, which a redelivery would otherwise open again.
    resolved = "created_at < $1 AND resolved_at < $1 AND (kind <> 'command' OR created_at < $2) ORDER BY created_at"
    run_is_gone = "(SELECT true FROM ns.runs WHERE id = run_id) IS NULL"  # Until then its last event can be repeated.
    more = False
    for table, rows, arguments in (
        ("dead_letters", f"state = 'replayed' AND {resolved}", [before.history, before.commands]),
        ("dead_letters", f"state = 'discarded' AND {resolved}", [before.history, before.commands]),
        ("obeyed_commands", "at < $1 ORDER BY at", [before.commands]),
        ("delivery_receipts", f"at < $1 AND {run_is_gone} ORDER BY at", [before.events]),
        ("job_stats", "minute < $1::timestamptz - interval '1 minute' ORDER BY minute", [before.history]),
    ):
        doomed = f"SELECT ctid FROM ns.{table} WHERE {rows} LIMIT {RUNS}"
        sql = f"WITH gone AS (DELETE FROM ns.{table} WHERE ctid = ANY (ARRAY({doomed})) RETURNING 1)"
        more |= await queries.fetchval(f"{sql} SELECT count(*) FROM gone", *arguments) == RUNS
    return more
