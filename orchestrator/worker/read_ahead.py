"""Reads a table's next page while this one commits, where the commit cannot change what that read finds."""

import asyncio
import re
import time
from collections.abc import Callable, Coroutine
from operator import itemgetter
from typing import Any

from orchestrator.jobs.job import Job
from orchestrator.jobs.result import Result
from orchestrator.jobs.sources import Table
from orchestrator.worker.position import Chunk, Position
lazy from orchestrator.worker.station import Station

_FRESH_FOR = 0.05
_CALL_OR_SUBQUERY = re.compile(r"\b(?!(?:and|or|not|in|any|all)\b)\w+\"?\s*\(|\b(?:select|table)\b", re.IGNORECASE)


def may_read_ahead(job: Job[..., Any]) -> bool:
    """A `where` that looks at other rows could depend on what this page writes."""
    source = job.source
    return isinstance(source, Table) and not job.at_most_once and not _CALL_OR_SUBQUERY.search(source.where or "")


class ReadAhead:
    """For one lane. Rows that have waited for long, for a slow commit or a permit, are dropped and read again."""

    def __init__(self, station: Station, read: Callable[[Position], Coroutine[Any, Any, Chunk]]) -> None:
        self._station, self._read = station, read
        self._pending: tuple[Position, asyncio.Task[Chunk | None]] | None = None
        self._handled_at = time.monotonic()
        self._was_prompt = True

    def begin(self, at: Position, chunk: Chunk, result: Result, *, keeps_lane: bool) -> None:
        """Call it between the handler and the commit."""
        self._handled_at = time.monotonic()
        is_wanted = keeps_lane and not chunk.last and self._was_prompt  # After one slow commit, expect another.
        if is_wanted and not at.pending and self._touches_only(chunk, result):
            following = Position("page", at.page + 1, 1, chunk.cursor, chunk.memo)
            self._pending = following, asyncio.create_task(self._try_read(following))

    async def read(self, at: Position) -> Chunk:
        self._was_prompt = time.monotonic() - self._handled_at < _FRESH_FOR
        if self._pending is not None and self._pending[0] == at and self._was_prompt:
            task, self._pending = self._pending[1], None
            if chunk := await task:
                return chunk
        self.drop()
        return await self._read(at)

    def drop(self) -> None:
        if self._pending is not None:
            self._pending[1].cancel()
            self._pending = None

    async def _try_read(self, at: Position) -> Chunk | None:
        try:
            return await self._read(at)
        except Exception:  # The page's own read will meet it again, and judge it.
            return None

    def _touches_only(self, chunk: Chunk, result: Result) -> bool:
        """Whether the page went well, and writes nothing but updates of its own rows."""
        if result.error or result.outcomes:
            return False
        job = self._station.job
        assert isinstance(job.source, Table)
        shape = self._station.shapes.known(job.source.name)
        try:
            return all(
                (write.kind, write.target, write.key) == ("update", job.source.name, job.key)
                and shape is not None
                and not (shape.has_hooks or shape.has_layers)
                and (
                    (keys := list(map(itemgetter(*job.key), write.rows))) == chunk.keys or set(keys) <= set(chunk.keys)
                )
                for write in result.writes
            )
        except KeyError, TypeError:
            return False
