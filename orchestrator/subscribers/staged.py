"""Commits what a handler staged on its delivery, once for each event."""

import asyncio
from collections.abc import Sequence
from typing import Any

from orchestrator_events import JobStatus

from orchestrator.errors import InvalidInput
from orchestrator.jobs.staging import NOBODY, Write
from orchestrator.jobs.subscriber import Subscriber
from orchestrator.store.catalog import Catalog
from orchestrator.store.database import Connection, Database, Queries
from orchestrator.store.shapes import Shapes
from orchestrator.store.staged import StagedWrites
from orchestrator.store.starts import BATCH, NewRun, insert_runs, prepare
from orchestrator.store.subscribers import depth_of, take_receipt


class _AlreadyCommitted(Exception):
    pass


class StagedDeliveries:
    def __init__(self, database: Database, subscriber: Subscriber) -> None:
        self._database, self._name = database, subscriber.name
        self._patience = subscriber.timeout + database.settings.database_timeout
        self._catalog, self._shapes = Catalog(database), Shapes()

    async def commit(self, status: JobStatus, writes: Sequence[Write]) -> None:
        """Safe to repeat after an unknown outcome."""

        async def receipt(connection: Connection, _: list[Any]) -> None:
            queries = Queries(connection, self._database.namespace)
            if not await take_receipt(queries, self._name, status.run_id, status.sequence, self._patience):
                raise _AlreadyCommitted

        async def start_runs(queries: Queries) -> None:
            runs = await self._prepare(queries, status, [write for write in writes if write.kind == "start"])
            for first in range(0, len(runs), BATCH):
                await insert_runs(queries, runs[first : first + BATCH])

        # The receipt goes first, or a duplicate would break the author's unique indexes and look like a failure.
        in_order = [Write("write", receipt, [None], owners=[NOBODY]), *(w for w in writes if w.kind != "start")]
        try:
            async with asyncio.timeout(self._patience):
                await StagedWrites(self._database, self._shapes, in_order).commit(start_runs)
        except _AlreadyCommitted:
            pass

    async def _prepare(self, queries: Queries, status: JobStatus, starts: Sequence[Write]) -> list[NewRun]:
        if not starts:
            return []
        depth, deepest = await depth_of(queries, status.run_id), self._database.settings.max_depth
        if depth >= deepest:
            raise InvalidInput(f"This chain of runs is {deepest} deep. End it, or raise ORCHESTRATOR_MAX_DEPTH.")
        return [
            prepare(
                start.rows[0],
                await self._catalog.get(start.target, queries),
                parent_id=status.run_id,
                depth=depth + 1,
                traceparent=status.traceparent,
            )
            for start in starts
        ]
