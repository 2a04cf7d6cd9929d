"""Parked events: those a subscriber must try again, and the later events of their runs, which wait behind them."""

import json
from collections.abc import Collection, Sequence
from typing import NamedTuple

from orchestrator.store.database import Queries


class Parked(NamedTuple):
    sequence: int
    event: str
    attempt: int = 1
    delay: float = 0
    reason: str | None = None


class Claim(NamedTuple):
    subscriber: str
    run_id: str
    token: str


async def parked_among(queries: Queries, subscriber: str, run_ids: Collection[str]) -> set[str]:
    rows = await queries.fetch(
        """
        SELECT id FROM unnest($2::text[]) id,
             LATERAL (SELECT FROM ns.parked_runs WHERE subscriber = $1 AND run_id = id::uuid OFFSET 0) parked
        WHERE EXISTS (SELECT FROM ns.parked_runs WHERE subscriber = $1)
        """,
        subscriber,
        list(run_ids),
    )
    return {row[0] for row in rows}


async def park(queries: Queries, subscriber: str, run_id: str, events: Sequence[Parked]) -> None:
    """An event that is parked already keeps its attempts and its due time."""
    await queries.execute(
        """
        WITH run AS (
            INSERT INTO ns.parked_runs AS r (subscriber, run_id, due_at)
            VALUES ($1, $2, ns.clock() + ($6::float8[])[1] * interval '1 second')
            ON CONFLICT (subscriber, run_id) DO UPDATE SET due_at = r.due_at RETURNING ns.clock() AS at
        )
        INSERT INTO ns.parked_events (subscriber, run_id, sequence, event, attempt, due_at, reason)
        SELECT $1, $2, sequence, event, attempt, at + delay * interval '1 second', reason
        FROM run, unnest($3::bigint[], $4::text[], $5::int[], $6, $7::text[])
             AS e (sequence, event, attempt, delay, reason)
        ON CONFLICT DO NOTHING
        """,
        *(subscriber, run_id, *zip(*events, strict=True)),
    )


async def park_replay(queries: Queries, subscriber: str, event: str, letter_id: str) -> None:
    """Due now, with all its attempts."""
    fields = json.loads(event)
    await queries.execute(
        """
        WITH run AS (
            INSERT INTO ns.parked_runs (subscriber, run_id, due_at) VALUES ($1, $2, ns.clock())
            ON CONFLICT (subscriber, run_id) DO UPDATE SET due_at = excluded.due_at RETURNING due_at
        )
        INSERT INTO ns.parked_events (subscriber, run_id, sequence, event, attempt, due_at, replay_of)
        SELECT $1, $2, $3, $4, 1, due_at, $5 FROM run
        ON CONFLICT (subscriber, run_id, sequence) DO UPDATE SET attempt = 1, due_at = excluded.due_at, replay_of = $5
        """,
        *(subscriber, fields["run_id"], int(fields["sequence"]), event, letter_id),
    )


async def claim_due(
    queries: Queries, subscriber: str, token: str, limit: int, lease: float, held: Collection[str]
) -> list[Claim]:
    """`held` are the runs that the caller is delivering. Any other with its token is a claim whose reply was lost."""
    rows = await queries.fetch(
        """
        UPDATE ns.parked_runs SET token = $2, held_until = clock_timestamp() + $4 * interval '1 second'
        WHERE subscriber = $1 AND run_id = ANY (ARRAY(
            SELECT run_id FROM ns.parked_runs
            WHERE subscriber = $1 AND due_at <= (SELECT ns.clock()) AND run_id::text <> ALL ($5)
              AND (token IS NULL OR token = $2 OR held_until < clock_timestamp())
            ORDER BY due_at LIMIT $3 FOR NO KEY UPDATE SKIP LOCKED))
        RETURNING run_id::text
        """,
        *(subscriber, token, limit, lease, list(held)),
    )
    return [Claim(subscriber, row[0], token) for row in rows]


async def renew_claims(queries: Queries, subscriber: str, token: str, run_ids: Collection[str], lease: float) -> None:
    await queries.execute(
        """
        UPDATE ns.parked_runs SET held_until = clock_timestamp() + $4 * interval '1 second'
        WHERE subscriber = $1 AND token = $2 AND run_id = ANY ($3::text[]::uuid[])
        """,
        *(subscriber, token, list(run_ids), lease),
    )


_HELD = "EXISTS (SELECT FROM ns.parked_runs WHERE subscriber = $1 AND run_id = $2 AND token = $3)"
_FIRST = "SELECT * FROM ns.parked_events WHERE subscriber = $1 AND run_id = $2 ORDER BY sequence LIMIT 1"


async def next_due(queries: Queries, claim: Claim) -> Parked | None:
    """The run's first event, if it is due and the claim still holds."""
    row = await queries.fetchrow(
        f"SELECT sequence, event, attempt FROM ({_FIRST}) first WHERE due_at <= ns.clock() AND {_HELD}", *claim
    )
    return Parked(*row) if row else None


async def postpone(queries: Queries, claim: Claim, event: Parked) -> None:
    await queries.execute(
        f"""
        UPDATE ns.parked_events SET attempt = $5, due_at = ns.clock() + $6 * interval '1 second', reason = $7
        WHERE subscriber = $1 AND run_id = $2 AND sequence = $4 AND {_HELD}
        """,
        *(*claim, event.sequence, event.attempt, event.delay, event.reason),
    )


async def unpark(queries: Queries, claim: Claim, sequence: int) -> tuple[bool, str | None]:
    """Whether this removed it, and the dead letter that it was a replay of."""
    row = await queries.fetchrow(
        f"""
        DELETE FROM ns.parked_events WHERE subscriber = $1 AND run_id = $2 AND sequence = $4 AND {_HELD}
        RETURNING replay_of::text
        """,
        *(*claim, sequence),
    )
    return row is not None, row[0] if row else None


async def release(queries: Queries, claim: Claim) -> None:
    """Needs a transaction: only a statement that begins after the lock is sure to see every event parked meanwhile."""
    own = "subscriber = $1 AND run_id = $2 AND token = $3"
    if await queries.fetch(f"SELECT FROM ns.parked_runs WHERE {own} FOR UPDATE", *claim):
        await queries.execute(
            f"""
            WITH first AS ({_FIRST}), waiting AS (
                UPDATE ns.parked_runs SET token = NULL, held_until = NULL,
                                          due_at = greatest((SELECT due_at FROM first), ns.clock())
                WHERE {own} AND EXISTS (SELECT FROM first)
            )
            DELETE FROM ns.parked_runs WHERE {own} AND NOT EXISTS (SELECT FROM first)
            """,
            *claim,
        )
