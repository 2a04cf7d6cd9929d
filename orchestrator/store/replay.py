"""Starting a linked run over what an earlier one failed or left unread.

Each record error and the remainder are handed to one replay only, under the earlier run's lock.
"""

import json

from orchestrator.errors import Conflict
from orchestrator.store.control import send_ready_lanes
from orchestrator.store.database import Queries, Row, qualify
from orchestrator.store.items import CHUNK
from orchestrator.store.starts import new_id

_PATIENCE = 3600


async def replay_run(queries: Queries, run_id: str) -> str:
    """Needs a transaction. Returns the replay's id, which is that of an earlier replay if nothing else is left."""
    run = await _lock(queries, run_id)
    if run["finished_at"] is None:
        raise Conflict(f"The run {run_id} has not ended. Wait for it, or cancel it, and then replay.")
    replay_id = new_id()
    failed = await _take_failed_records(queries, run_id, replay_id)
    has_remainder = run["replay_id"] is None and await queries.fetchval(
        "SELECT true FROM ns.lanes WHERE run_id = $1 AND state = 'stopped' LIMIT 1", run_id
    )
    if not failed and not has_remainder:
        return run["replay_id"] or await _earlier_replay(queries, run_id)

    open_lanes = await _copy_lanes(queries, run_id, replay_id) if run["replay_id"] is None else 0
    unread = run["unread"] if open_lanes else 0
    may_finish = run["may_finish"] and run["state"] != "completed" and run["replay_id"] is None
    await _create(queries, run_id, replay_id, failed, open_lanes, unread, may_finish)
    await queries.execute(
        """
        WITH run AS (UPDATE ns.runs SET replay_id = $2 WHERE id = $1)
        UPDATE ns.dead_letters SET state = 'replayed', replay_id = $2, resolved_at = ns.clock()
        WHERE id IN (SELECT id FROM ns.dead_letters WHERE run_id = $1 AND kind = 'page' AND state = 'open'
                     FOR UPDATE SKIP LOCKED)
        """,
        run_id,
        replay_id,
    )
    return replay_id


async def replay_page(queries: Queries, run_id: str, lane: int, page: int) -> str:
    """Like `replay_run`, for the failed records of one page. The run may still be going."""
    await _lock(queries, run_id)
    replay_id = new_id()
    if failed := await _take_failed_records(queries, run_id, replay_id, lane, page):
        await _create(queries, run_id, replay_id, failed, 0, 0, may_finish=False)
        return replay_id
    earlier: str = await queries.fetchval(
        "SELECT replay_id::text FROM ns.record_errors WHERE run_id = $1 AND lane = $2 AND page = $3 LIMIT 1",
        *(run_id, lane, page),
    )
    return earlier


async def _lock(queries: Queries, run_id: str) -> Row:
    run = await queries.fetchrow(
        """
        SELECT state, finished_at, replay_id::text, may_finish, total - success - failed - skipped AS unread
        FROM ns.runs WHERE id = $1 FOR NO KEY UPDATE
        """,
        run_id,
    )
    if run is None:
        raise Conflict(f"The run {run_id} has been pruned, so it cannot be replayed. Start the job again.")
    return run


async def _earlier_replay(queries: Queries, run_id: str) -> str:
    earlier: str | None = await queries.fetchval(
        "SELECT replay_id::text FROM ns.record_errors WHERE run_id = $1 ORDER BY id DESC LIMIT 1", run_id
    )
    if earlier is None:
        raise Conflict(f"The run {run_id} has no failed or unread records, so there is nothing to replay.")
    return earlier


async def _take_failed_records(
    queries: Queries, run_id: str, replay_id: str, lane: int | None = None, page: int | None = None
) -> int:
    sql = f"""
        WITH taken AS (
            UPDATE ns.record_errors SET replay_id = $2
            WHERE run_id = $1 AND replay_id IS NULL AND ($3::int IS NULL OR lane = $3 AND page = $4)
            RETURNING id, item
        ), stored AS (
            INSERT INTO ns.run_items
            SELECT $2, $2, chunk, '[' || string_agg(item, ',' ORDER BY id) || ']'
            FROM (SELECT *, (row_number() OVER (ORDER BY id) - 1) / {CHUNK} AS chunk FROM taken) t GROUP BY chunk
        )
        SELECT count(*) FROM taken
    """
    count: int = await queries.connection.fetchval(
        qualify(sql, queries.namespace), run_id, replay_id, lane, page, timeout=_PATIENCE
    )
    return count


async def _copy_lanes(queries: Queries, run_id: str, replay_id: str) -> int:
    """Done lanes come along for their state, which the finish step reads. Returns how many are open."""
    count: int = await queries.fetchval(
        """
        WITH lane AS (
            INSERT INTO ns.lanes (run_id, lane, job, due_at, page, crashes, state, step, plan, cursor, memo, pending,
                                  page_state)
            SELECT $2, lane, job, ns.clock(), page, crashes,
                   CASE WHEN state = 'stopped' AND step <> 'finish' THEN 'ready' ELSE 'done' END, step, plan, cursor,
                   (memo::jsonb - 'dead' - 'alone')::text, pending, page_state
            FROM ns.lanes WHERE run_id = $1 RETURNING state
        ), items AS (
            INSERT INTO ns.run_items SELECT $2, list_id, chunk, items FROM ns.run_items
            WHERE run_id = $1 AND EXISTS (SELECT FROM lane WHERE state = 'ready')
        )
        SELECT count(*) FROM lane WHERE state = 'ready'
        """,
        run_id,
        replay_id,
    )
    return count


async def _create(
    queries: Queries, run_id: str, replay_id: str, failed: int, open_lanes: int, unread: int | None, may_finish: bool
) -> None:
    await _refuse_if_overtaken(queries, run_id)
    created = await queries.fetch(
        """
        WITH run AS (
            INSERT INTO ns.runs AS r (id, created_at, updated_at, open_lanes, depth, may_finish, job, state, phase,
                                      message, params, total, unique_key, page_size, parent_id, original_id,
                                      scheduled_for, traceparent)
            SELECT $2, at, at, $3, depth, $5, job, 'running', 'Started', 'Replay of ' || id, params, $4,
                   CASE WHEN finished_at IS NOT NULL THEN unique_key END, page_size, id, coalesce(original_id, id),
                   scheduled_for, traceparent
            FROM ns.runs, ns.clock() at WHERE id = $1
            ON CONFLICT DO NOTHING RETURNING ns.status_of(r) AS status
        )
        SELECT ns.announce(ARRAY[status]) FROM run
        """,
        *(
            run_id,
            replay_id,
            open_lanes + bool(failed),
            None if unread is None else failed + max(unread, 0),
            may_finish,
        ),
    )
    if not created:
        raise Conflict("A live run holds this run's uniqueness key. Replay when it has ended.")
    if failed:
        await queries.execute(
            """
            INSERT INTO ns.lanes (run_id, lane, job, due_at, state, plan)
            SELECT id, (SELECT count(*) FROM ns.lanes WHERE run_id = $1), job, created_at, 'ready', $2
            FROM ns.runs WHERE id = $1
            """,
            replay_id,
            json.dumps({"list": replay_id, "start": 0, "stop": failed}),
        )
    if failed or open_lanes:
        await send_ready_lanes(queries, replay_id)
    else:
        await queries.execute("SELECT ns.open_finish(ARRAY[$1::uuid])", replay_id)


async def _refuse_if_overtaken(queries: Queries, run_id: str) -> None:
    """A replay writes the records as they were fetched, and no later sync would put the newer ones back."""
    later = await queries.fetchval(
        """
        SELECT later.id::text FROM ns.runs r JOIN ns.runs later ON later.job = r.job AND later.id > r.id
        WHERE r.id = $1 AND EXISTS (SELECT FROM ns.watermarks WHERE job = r.job)
          AND later.state = 'completed' AND later.failed = 0 AND later.watermark IS NOT NULL
          AND later.original_id IS NULL AND (later.params = r.params OR later.watermark_key = r.watermark_key)
        LIMIT 1
        """,
        run_id,
    )
    if later:
        raise Conflict(
            f"The run {later} has since synced these records, and a replay would write older copies over them. "
            "Nothing is left to do, so discard any dead letters of this run."
        )
