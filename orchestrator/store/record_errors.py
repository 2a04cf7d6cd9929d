"""The ledger of failed records, and the timeline of what else befell a run."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from orchestrator.jobs.outcomes import Outcome
from orchestrator.jobs.text import cause_of, clean
from orchestrator.store.database import Queries
from orchestrator.store.runs import page_limit


class Failure(NamedTuple):
    key: str
    item: str
    outcome: Outcome


@dataclass(slots=True)
class RecordError:
    id: int
    key: str
    cause: str
    message: str
    lane: int
    page: int
    attempt: int
    at: datetime
    replay_id: str | None


@dataclass(slots=True)
class Cause:
    """Record errors that differ only in their values. The key, message and traceback are the first one's."""

    cause: str
    records: int
    key: str
    message: str
    traceback: str | None


async def add_record_errors(
    queries: Queries, run_id: str, lane: int, page: int, attempt: int, failures: Sequence[Failure]
) -> None:
    """The caller holds the run's lock, which also orders the writers of its causes."""
    messages = [failure.outcome.message for failure in failures]
    cause_by_message = {message: cause_of(message) for message in set(messages)}
    causes, keys = [cause_by_message[message] for message in messages], [clean(f.key, 500) for f in failures]
    counts, firsts = Counter(causes), {cause: i for i, cause in reversed(list(enumerate(causes)))}
    await queries.execute(
        """
        WITH errors AS (
            INSERT INTO ns.record_errors (run_id, lane, page, attempt, key, item, cause, message)
            SELECT $1, $2, $3, $4, * FROM unnest($5::text[], $6::text[], $7::text[], $8::text[])
        )
        INSERT INTO ns.error_causes AS c
        SELECT $1, ($7)[i], records, ($5)[i], ($8)[i], traceback
        FROM unnest($9::int[], $10::int[], $11::text[]) first(i, records, traceback)
        ON CONFLICT (run_id, cause) DO UPDATE SET records = c.records + excluded.records
        """,
        *(run_id, lane, page, attempt, keys, [failure.item for failure in failures], causes, messages),
        [i + 1 for i in firsts.values()],
        [counts[cause] for cause in firsts],
        [failures[i].outcome.traceback for i in firsts.values()],
    )


async def add_to_timeline(
    queries: Queries, run_id: str, lane: int, page: int, attempt: int, event: str, outcome: Outcome
) -> None:
    await queries.execute(
        "INSERT INTO ns.timeline (run_id, lane, page, attempt, event, message, traceback)"
        " VALUES ($1, $2, $3, $4, $5, $6, $7)",
        *(run_id, lane, page, attempt, event, outcome.message, outcome.traceback),
    )


async def list_record_errors(queries: Queries, run_id: str, *, after: int = 0, limit: int = 1000) -> list[RecordError]:
    rows = await queries.fetch(
        """
        SELECT id, key, cause, message, lane, page, attempt, at, replay_id::text
        FROM ns.record_errors WHERE run_id = $1 AND id > $2 ORDER BY id LIMIT $3
        """,
        run_id,
        after,
        page_limit(limit),
    )
    return [RecordError(*row) for row in rows]


async def list_causes(queries: Queries, run_id: str, limit: int = 100) -> list[Cause]:
    rows = await queries.fetch(
        """
        SELECT cause, records, key, message, traceback
        FROM ns.error_causes WHERE run_id = $1 ORDER BY records DESC, cause LIMIT $2
        """,
        run_id,
        page_limit(limit),
    )
    return [Cause(*row) for row in rows]
