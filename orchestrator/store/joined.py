"""Sends a page's only write in the same statement as its checkpoint: one round trip in place of four."""

import functools
import re
from collections.abc import Sequence
from typing import Any

from orchestrator.jobs.staging import Write
from orchestrator.store.database import Database, Queries, Row, qualify
from orchestrator.store.shapes import Shapes
from orchestrator.store.table_writes import Statement, statements


class Joined(Queries):
    """Good for one SELECT with no FROM, which runs after the write and only if every row was written."""

    def __init__(self, database: Database, write: Statement) -> None:
        self._database, self._write = database, write

    async def fetch(self, sql: str, *args: Any) -> list[Row]:
        write = self._write
        joined = _join(write.sql, len(write.arguments), sql, self._database.namespace)
        async with self._database.acquire() as connection:
            return await connection.fetch(joined, *write.arguments, len(write.positions), *args)


def joined(database: Database, shapes: Shapes, writes: Sequence[Write]) -> Joined | None:
    """None if the writes need a transaction. Triggers do, since they would run last, under the run's lock."""
    if len(writes) != 1 or (write := writes[0]).kind not in ("update", "insert", "upsert"):
        return None
    shape = shapes.known(write.target)
    if shape is None or shape.has_hooks or (write.key and not shape.is_unique(write.key)):
        return None
    first = next(statements(shape, write), None)
    if first is None or first.by_row or len(first.positions) < len(write.rows) or first.sql.endswith("DO NOTHING"):
        return None
    return Joined(database, first)


@functools.lru_cache(maxsize=256)
def _join(write: str, arguments: int, select: str, namespace: str) -> str:
    select = re.sub(r"\$(\d+)", lambda number: f"${int(number[1]) + arguments + 1}", select)
    ours = f"{select} FROM (SELECT count(*) FROM written) w WHERE ns.all_written(w.count, ${arguments + 1})"
    return f"WITH written AS ({write} RETURNING 1) {qualify(ours, namespace)}"
