"""Pausing, resuming and cancelling. Each takes the run's lock first, so it falls wholly before or after a commit."""

from typing import Literal

from orchestrator.errors import Conflict, NotFound
from orchestrator.store.database import Queries

Action = Literal["pause", "resume", "cancel"]
_RESULT = {"pause": "paused", "resume": "running", "cancel": "cancelled"}


async def control_run(queries: Queries, run_id: str, action: Action) -> bool:
    """Needs a transaction. Returns False if the run was in that state already."""
    state = await queries.fetchval("SELECT state FROM ns.runs WHERE id = $1 FOR NO KEY UPDATE", run_id)
    if state is None:
        raise NotFound(f"No run has the id {run_id}.")
    if state == _RESULT[action]:
        return False
    if state not in ("running", "paused"):
        raise Conflict(f"Cannot {action} the run {run_id}: it has ended as {state}. `replay` takes up what it left.")
    if action == "cancel":
        await queries.execute("SELECT ns.end_runs(ARRAY[($1, 'Cancelled', 'Cancelled')::ns.ending])", run_id)
        return True
    await queries.execute(
        """
        WITH run AS (
            UPDATE ns.runs r SET state = $2, phase = $3, message = $3, sequence = sequence + 1, updated_at = ns.clock()
            WHERE id = $1 RETURNING ns.status_of(r) AS status
        ), noted AS (
            INSERT INTO ns.timeline (run_id, event, message) VALUES ($1, $3, $3)
        )
        SELECT ns.announce(array_agg(status)) FROM run
        """,
        run_id,
        _RESULT[action],
        "Paused" if action == "pause" else "Resumed",
    )
    if action == "resume":
        await send_ready_lanes(queries, run_id)
    return True


async def send_ready_lanes(queries: Queries, run_id: str) -> None:
    await queries.execute(
        "SELECT ns.send_work(array_agg(ns.continuation_of(l))) FROM ns.lanes l WHERE run_id = $1 AND state = 'ready'",
        run_id,
    )


async def repeat_status(queries: Queries, run_ids: list[str]) -> None:
    """Publishes each run's latest status event again, with its original id and sequence."""
    await queries.execute(
        """
        SELECT ns.announce(array_agg(status))
        FROM (SELECT ns.status_of(r) AS status FROM ns.runs r WHERE id = ANY ($1::uuid[])) latest
        """,
        run_ids,
    )
