"""Starting runs."""

import contextlib
import itertools
from collections.abc import AsyncIterator, Iterable, Sequence
from datetime import datetime
from typing import Any

from orchestrator.client.jobs import JobOperations
from orchestrator.durations import Duration
from orchestrator.errors import Conflict, InvalidInput
from orchestrator.jobs.params import encode_params
from orchestrator.jobs.staging import Start
from orchestrator.store import starts
from orchestrator.store.database import Queries
from orchestrator.store.runs import Run, get_run
from orchestrator.tracing import start_span
lazy from orchestrator.jobs.job import Job


class StartOperations(JobOperations):
    async def start(
        self,
        job: str | Job[..., Any],
        params: Any = None,
        *,
        ids: Iterable[Any] | None = None,
        id: str | None = None,
        limit: int | None = None,
        page_size: int | None = None,
        start_at: datetime | None = None,
        delay: Duration | None = None,
        unique_key: str | None = None,
        traceparent: str | None = None,
        connection: Any = None,
    ) -> Run:
        """Returns once the run is stored. With an asyncpg `connection`, that is when its transaction commits.

        A repeated `id`, or a `unique_key` that a live run of the job holds, starts nothing and returns that run.
        """
        options = {"id": id, "limit": limit, "page_size": page_size, "start_at": start_at, "unique_key": unique_key}
        return (await self._start([Start.of(job, params, ids=ids, delay=delay, **options)], connection, traceparent))[0]

    async def start_many(
        self, job: str | Job[..., Any], params: Iterable[Any], *, id: str | None = None, connection: Any = None
    ) -> list[Run]:
        """One run for each set of parameters. All are checked first, and then stored 500 at a time.

        To make it all or nothing, pass a `connection` that is in a transaction. To make it safe to repeat, pass
        an `id`: the runs get the command ids `<id>:0`, `<id>:1` and so on.
        """
        name = job if isinstance(job, str) else job.name
        requests = [Start(name, encode_params(one), None, id and f"{id}:{n}") for n, one in enumerate(params)]
        return await self._start(requests, connection, None) if requests else []

    async def _start(self, requests: Sequence[Start], connection: Any, traceparent: str | None) -> list[Run]:
        if not self.settings.tracing:
            return await self._check_and_store(requests, connection, traceparent)
        with start_span(requests[0].job, traceparent) as traceparent:
            return await self._check_and_store(requests, connection, traceparent)

    async def _check_and_store(self, requests: Sequence[Start], connection: Any, traceparent: str | None) -> list[Run]:
        job = await self.job(requests[0].job)
        try:
            ids = [starts.check(request, job) for request in requests]
        except InvalidInput:
            await self._catalog.refresh(older_than=0)  # A deploy may just have changed the job.
            if (fresh := self._catalog[job.job]).definition == job.definition:
                raise
            ids = [starts.check(request, fresh) for request in requests]
        runs: list[Run] = []
        async with self._queries(connection, atomic=ids[0] is not None) as queries:
            for batch in itertools.batched(zip(requests, ids, strict=True), starts.BATCH, strict=False):
                runs += await _store(queries, [starts.new_run(*start, traceparent=traceparent) for start in batch])
        return runs

    @contextlib.asynccontextmanager
    async def _queries(self, connection: Any, *, atomic: bool) -> AsyncIterator[Queries]:
        if connection is not None:
            async with connection.transaction() if atomic else contextlib.nullcontext():
                yield Queries(connection, self.settings.namespace)
        elif atomic:
            async with self.database.transaction() as queries:
                yield queries
        else:
            yield self.database


async def _store(queries: Queries, batch: Sequence[starts.NewRun]) -> list[Run]:
    at, refused = await starts.insert_runs(queries, batch)
    runs = []
    for new in batch:
        row = new.row
        if row.id not in refused:
            runs.append(Run(row.id, row.job, at, at, row.total, row.command_id, row.unique_key))
        elif (
            holder := await starts.holder_of(queries, row.command_id, row.fingerprint, row.job, row.unique_key)
        ) is None:
            runs += await _store(queries, [new])
        elif holder.by_command and not holder.same_payload:
            raise Conflict(
                f"The id {row.command_id!r} was used for another start, the run {holder.run_id}. Use a new id."
            )
        else:
            runs.append(await get_run(queries, holder.run_id))
    return runs
