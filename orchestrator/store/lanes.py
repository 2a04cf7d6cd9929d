"""What a worker does to lanes. The statements that every page needs are functions in the migrations."""

from collections.abc import Callable, Collection, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import asyncpg

from orchestrator.store.database import Queries, Row

_CHECKPOINT = (
    "run_id", "lane", "token", "version", "state", "step", "page", "attempt", "crashes", "cursor", "memo", "pending",
    "page_state", "delay", "reason", "success", "failed", "skipped", "pages", "phase", "message", "fatal",
    "max_failed", "has_finish",
)  # fmt: skip


def _fields(*names: str) -> Callable[[tuple[Any, ...]], Any]:
    """Checkpoints are plain tuples, since every page makes one."""
    return itemgetter(*map(_CHECKPOINT.index, names))


token_of = _fields("token")
_run_id = _fields("run_id")
_verdict = _fields("state", "failed", "pages", "phase", "fatal", "has_finish")
_last_page = _fields("run_id", "lane", "token", "version", "success", "skipped", "message")


class Wanted(NamedTuple):
    """A page that is said to be ready."""

    run_id: str
    lane: int
    page: int
    attempt: int
    job: str


async def claim_lanes(queries: Queries, worker: str, wanted: Sequence[Wanted], first_token: int) -> list[Row]:
    """Rows of the SQL type `claimed_lane`. The nth wanted lane is claimed under `first_token + n`."""
    claims = sorted((w[0], w[1], w[2], w[3], token) for token, w in enumerate(wanted, first_token))
    return await queries.fetch("SELECT * FROM ns.claim_lanes($1, $2)", worker, claims)


class Fenced(Exception):
    """Nothing was committed, because these tokens no longer hold their lanes at that version."""

    def __init__(self, tokens: Collection[int] = ()) -> None:
        self.tokens = tokens


async def commit_pages(queries: Queries, checkpoints: Sequence[tuple[Any, ...]]) -> Collection[str]:
    """Each is an SQL `checkpoint` without its round. Returns the runs that must halt."""
    rounds: dict[str, int] = {}
    numbered, sizes = [], [0]
    for checkpoint in sorted(checkpoints, key=_run_id):
        rounds[checkpoint[0]] = number = rounds.get(checkpoint[0], 0) + 1
        numbered.append((number, *checkpoint))
        if number > len(sizes):
            sizes.append(0)
        sizes[number - 1] += 1
    halted = await _fenced(queries, "SELECT ns.commit_pages($1, $2)", numbered, sizes)
    return set(map(str, halted)) if halted else ()


def may_complete(checkpoint: tuple[Any, ...]) -> bool:
    """Whether it ends its lane with a page that went well, in a job with no finish step."""
    return bool(_verdict(checkpoint) == ("done", 0, 1, "Progress", None, False))


async def complete_runs(queries: Queries, checkpoints: Sequence[tuple[Any, ...]]) -> Collection[int]:
    """Takes checkpoints that `may_complete`. Returns the tokens of those that need `commit_pages` after all."""
    return set(await _fenced(queries, "SELECT ns.complete_runs($1)", sorted(map(_last_page, checkpoints))))


async def _fenced(queries: Queries, sql: str, *args: Any) -> Any:
    try:
        return (await queries.fetch(sql, *args))[0][0]
    except asyncpg.PostgresError as error:
        if error.sqlstate == "OF001":
            raise Fenced({int(token) for token in str(error.detail).strip("{}").split(",")}) from None
        raise


async def overdue_lanes(queries: Queries, jobs: Sequence[str], age: float, limit: int) -> list[Wanted]:
    """For each job, the lanes that have been ready for longer than `age` seconds."""
    rows = await queries.fetch(
        """
        SELECT l.run_id::text, l.lane, l.page, l.attempt, l.job
        FROM ns.jobs j, LATERAL (
            SELECT run_id, lane, page, attempt, job FROM ns.lanes
            WHERE state = 'ready' AND job = j.name AND due_at <= (SELECT ns.clock() - $2 * interval '1 second')
              AND (SELECT state FROM ns.runs WHERE id = run_id) = 'running'
            ORDER BY due_at LIMIT $3
        ) l
        WHERE j.name = ANY ($1::text[]) AND NOT j.paused
        """,
        jobs,
        age,
        limit,
    )
    return [Wanted(*row) for row in rows]


async def release_lane(queries: Queries, run_id: str, lane: int, token: int) -> None:
    """Gives back a page that was claimed but not begun."""
    await queries.execute(
        """
        WITH lane AS (
            UPDATE ns.lanes l SET state = 'ready', token = NULL, worker = NULL, due_at = ns.clock()
            WHERE run_id = $1 AND lane = $2 AND token = $3 RETURNING ns.continuation_of(l) AS continuation
        )
        SELECT ns.send_work(array_agg(continuation)) FROM lane
        """,
        run_id,
        lane,
        token,
    )


async def holds_lane(queries: Queries, run_id: str, lane: int, token: int, version: int) -> bool:
    sql = "SELECT true FROM ns.lanes WHERE run_id = $1 AND lane = $2 AND token = $3 AND version = $4"
    return bool(await queries.fetchval(sql, run_id, lane, token, version))


async def lost_tokens(queries: Queries, holds: Sequence[tuple[str, int, int]]) -> list[int]:
    """Of these run ids, lanes and tokens, the tokens that no longer hold their lane."""
    rows = await queries.fetch(
        """
        SELECT token FROM unnest($1::uuid[], $2::int[], $3::bigint[]) h(run_id, lane, token)
        WHERE token IS DISTINCT FROM (SELECT token FROM ns.lanes l WHERE l.run_id = h.run_id AND l.lane = h.lane)
        """,
        *zip(*holds, strict=True),
    )
    return [row[0] for row in rows]


async def update_run(
    queries: Queries,
    run_id: str,
    *,
    last_error: str | None,
    total: int | None,
    new_lanes: int,
    watermark: tuple[str, str] | None,
) -> None:
    """What few commits have to say about their run. A replay's watermark would speak for records it never read."""
    await queries.execute(
        """
        UPDATE ns.runs
        SET last_error = coalesce($2, last_error), total = coalesce(total, $3), open_lanes = open_lanes + $4,
            watermark_key = coalesce($5, watermark_key),
            watermark = CASE WHEN original_id IS NULL THEN coalesce($6, watermark) END
        WHERE id = $1
        """,
        *(run_id, last_error, total, new_lanes, *(watermark or (None, None))),
    )


async def store_plans(queries: Queries, run_id: str, lane: int, plans: Sequence[str]) -> None:
    """The first plan is for `lane` itself. Each further one gets a new lane. The caller holds the run's lock."""
    await queries.execute(
        """
        WITH own AS (
            UPDATE ns.lanes SET plan = ($3::text[])[1] WHERE run_id = $1 AND lane = $2 RETURNING job
        ), lane AS (
            INSERT INTO ns.lanes AS l (run_id, lane, job, due_at, state, step, plan)
            SELECT $1, (SELECT max(lane) FROM ns.lanes WHERE run_id = $1) + n, job, ns.clock(), 'ready', 'page', plan
            FROM own, unnest(($3::text[])[2:]) WITH ORDINALITY p(plan, n)
            RETURNING ns.continuation_of(l) AS continuation
        )
        SELECT ns.send_work(array_agg(continuation)) FROM lane
        """,
        run_id,
        lane,
        plans,
    )


async def read_watermark(queries: Queries, job: str, params_key: str) -> str | None:
    sql = "SELECT watermark FROM ns.watermarks WHERE job = $1 AND params_key = $2"
    watermark: str | None = await queries.fetchval(sql, job, params_key)
    return watermark


async def read_finish(queries: Queries, run_id: str) -> Row:
    """The counts and the lanes' states. A replay's counts include the runs whose remainder it took."""
    rows = await queries.fetch(
        """
        WITH RECURSIVE line AS (
            SELECT id, parent_id, success, failed, skipped FROM ns.runs WHERE id = $1
            UNION ALL
            SELECT r.id, r.parent_id, r.success, 0, r.skipped
            FROM ns.runs r JOIN line ON r.id = line.parent_id AND r.replay_id = line.id
        )
        SELECT sum(success)::bigint AS success, sum(failed)::bigint AS failed, sum(skipped)::bigint AS skipped,
               ARRAY(SELECT page_state FROM ns.lanes WHERE run_id = $1 ORDER BY lane) AS states
        FROM line
        """,
        run_id,
    )
    return rows[0]
