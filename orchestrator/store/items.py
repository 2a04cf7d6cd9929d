"""Lists of ids or records that a run works through. They are stored once, in chunks, and read by position."""

from collections.abc import Mapping, Sequence
from typing import Any

from orchestrator.jobs import exact
from orchestrator.store.database import Queries

CHUNK = 256
"""Part of the stored format."""


async def store_items(queries: Queries, lists: Mapping[str, Sequence[Any]]) -> None:
    """`lists` is by run id."""
    chunks = (
        (run_id, run_id, start // CHUNK, exact.encode(items[start : start + CHUNK]))
        for run_id, items in lists.items()
        for start in range(0, len(items), CHUNK)
    )
    await queries.connection.copy_records_to_table(
        "run_items", schema_name=queries.namespace, records=chunks, timeout=600
    )


async def read_items(queries: Queries, run_id: str, list_id: str, start: int, stop: int) -> list[Any]:
    if stop <= start:
        return []
    rows = await queries.fetch(
        "SELECT items FROM ns.run_items WHERE run_id = $1 AND list_id = $2 AND chunk BETWEEN $3 AND $4 ORDER BY chunk",
        run_id,
        list_id,
        start // CHUNK,
        (stop - 1) // CHUNK,
    )
    items = [item for row in rows for item in exact.decode(row[0])]
    return items[start % CHUNK :][: stop - start]
