"""Keeps the local bus's durable topics and group offsets. A batch is opaque here."""

from typing import Any

import asyncpg

from orchestrator.errors import Unavailable
from orchestrator.store.database import Queries, Row, is_transient

_READ_BATCHES = 200
_READ_BYTES = 4 * 1024 * 1024
_PRUNE_BATCHES = 200

_APPEND = """
WITH head AS (
    INSERT INTO ns.journal_topics AS t VALUES ($1, $2::int)
    ON CONFLICT (topic) DO UPDATE SET end_offset = t.end_offset + $2::int
    RETURNING end_offset
)
INSERT INTO ns.journal_batches (topic, end_offset, records, payload)
SELECT $1, end_offset, $2::int, $3 FROM head
RETURNING end_offset - records, (extract(epoch FROM created_at) * 1000)::bigint
"""

_READ = """
SELECT end_offset - records, (extract(epoch FROM created_at) * 1000)::bigint, payload
FROM (
    SELECT *, sum(octet_length(payload)) OVER (ORDER BY end_offset) - octet_length(payload) AS bytes_before
    FROM (
        SELECT * FROM ns.journal_batches WHERE topic = $1 AND end_offset > $2 ORDER BY end_offset LIMIT $3
    ) AS next
) AS sized
WHERE bytes_before < $4
ORDER BY end_offset
"""

# Only each topic's oldest batches are looked at, so a prune with nothing to do reads almost nothing.
_PRUNE = """
WITH gone AS (
    DELETE FROM ns.journal_batches b
    USING ns.journal_topics t, LATERAL (
        SELECT end_offset, created_at FROM ns.journal_batches WHERE topic = t.topic ORDER BY end_offset LIMIT $2
    ) AS oldest
    WHERE b.topic = t.topic AND b.end_offset = oldest.end_offset
      AND oldest.created_at < now() - make_interval(secs => $1)
    RETURNING b.records
)
SELECT coalesce(sum(records), 0) FROM gone
"""


class Journal:
    """Every method raises `Unavailable` during an outage."""

    def __init__(self, database: Queries) -> None:
        self._database = database

    async def append(self, topic: str, records: int, payload: bytes) -> tuple[int, int]:
        """Returns the batch's first offset and its time in milliseconds."""
        [(first, time_ms)] = await self._fetch(_APPEND, topic, records, payload)
        return first, time_ms

    async def read(self, topic: str, offset: int) -> list[tuple[int, int, bytes]]:
        """A bounded run of batches from the one that holds `offset`, as first offset, time and payload."""
        return [(row[0], row[1], row[2]) for row in await self._fetch(_READ, topic, offset, _READ_BATCHES, _READ_BYTES)]

    async def end(self, topic: str) -> int:
        rows = await self._fetch("SELECT end_offset FROM ns.journal_topics WHERE topic = $1", topic)
        return int(rows[0][0]) if rows else 0

    async def stored_offset(self, topic: str, group: str) -> int | None:
        rows = await self._fetch(
            "SELECT next_offset FROM ns.journal_offsets WHERE topic = $1 AND group_name = $2", topic, group
        )
        return int(rows[0][0]) if rows else None

    async def store_offset(self, topic: str, group: str, offset: int) -> None:
        await self._fetch(
            "INSERT INTO ns.journal_offsets VALUES ($1, $2, $3)"
            " ON CONFLICT (topic, group_name) DO UPDATE SET next_offset = excluded.next_offset",
            topic,
            group,
            offset,
        )

    async def prune(self, older_than_seconds: float) -> int:
        """Deletes old batches, a few in each transaction, and returns how many records they held."""
        total = 0
        while records := (await self._fetch(_PRUNE, older_than_seconds, _PRUNE_BATCHES))[0][0]:
            total += records
        return total

    async def _fetch(self, sql: str, *args: Any) -> list[Row]:
        try:
            return await self._database.fetch(sql, *args)
        except asyncpg.UndefinedTableError:
            raise Unavailable("The local bus's tables do not exist. Run `orchestrator migrate`.") from None
        except Exception as error:
            if is_transient(error):
                raise Unavailable(f"PostgreSQL, which stores the local bus, is not answering: {error!r}") from error
            raise
