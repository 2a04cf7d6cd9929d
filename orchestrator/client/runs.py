"""Following and steering runs. Each takes a `Run`, a run id or a command id."""

import asyncio
from collections.abc import AsyncIterator

from orchestrator.client.starts import StartOperations
from orchestrator.durations import Duration, in_words, to_seconds
from orchestrator.store import record_errors, runs
from orchestrator.store.control import Action, control_run
from orchestrator.store.database import is_outage
from orchestrator.store.record_errors import Cause, RecordError
from orchestrator.store.replay import replay_run
from orchestrator.store.runs import Run


class RunOperations(StartOperations):
    async def get(self, run: Run | str) -> Run:
        return await runs.get_run(self.database, run.run_id if isinstance(run, Run) else str(run))

    async def runs(
        self,
        *,
        job: str | None = None,
        state: str | None = None,
        schedule: str | None = None,
        parent_id: str | None = None,
        before: str | None = None,
        limit: int = 50,
    ) -> list[Run]:
        """Newest first. For the next list, pass the last run id as `before`."""
        return await runs.list_runs(
            self.database, job=job, state=state, schedule=schedule, parent_id=parent_id, before=before, limit=limit
        )

    async def follow(self, run: Run | str) -> AsyncIterator[Run]:
        """The run now, and again whenever it is seen to have changed, up to its end. It outlasts an outage."""
        seen, pause = await self.get(run), 0.005
        yield seen
        while not seen.is_final:
            await asyncio.sleep(pause)
            pause = min(pause * 1.5, 0.2)
            try:
                latest = await self.get(seen)
            except Exception as error:
                if is_outage(error):
                    continue
                raise
            if latest != seen:
                yield (seen := latest)

    async def wait(self, run: Run | str, *, timeout: Duration | None = None) -> Run:
        """Returns the run once it has ended, however it ended. On `TimeoutError` the run goes on."""
        seconds = None if timeout is None else to_seconds(timeout, "timeout")
        latest = await self.get(run)
        try:
            async with asyncio.timeout(seconds):
                async for latest in self.follow(run):  # noqa: B007
                    pass
        except TimeoutError:
            raise TimeoutError(
                f"The run {latest.run_id} has not ended after {in_words(seconds or 0)}: {latest.message}"
            ) from None
        return latest

    async def pause(self, run: Run | str) -> Run:
        """Pages under way commit, and no other begins."""
        return await self._control(run, "pause")

    async def resume(self, run: Run | str) -> Run:
        return await self._control(run, "resume")

    async def cancel(self, run: Run | str) -> Run:
        """Pages under way are rolled back. `replay` takes up what is left."""
        return await self._control(run, "cancel")

    async def replay(self, run: Run | str) -> Run:
        """Starts a linked run over the failed records and the unread remainder. Asked again, it returns that run."""
        run_id = await self._id(run)
        async with self.database.transaction() as queries:
            replay_id = await replay_run(queries, run_id)
        return await self.get(replay_id)

    async def causes(self, run: Run | str, *, limit: int = 100) -> list[Cause]:
        """The record errors grouped by cause, commonest first."""
        return await record_errors.list_causes(self.database, await self._id(run), limit)

    async def errors(self, run: Run | str, *, after: int = 0, limit: int = 1000) -> list[RecordError]:
        """One for each failed record. For the next list, pass the last one's id as `after`."""
        return await record_errors.list_record_errors(self.database, await self._id(run), after=after, limit=limit)

    async def _id(self, run: Run | str) -> str:
        return (await self.get(run)).run_id

    async def _control(self, run: Run | str, action: Action) -> Run:
        run_id = await self._id(run)
        async with self.database.transaction() as queries:
            await control_run(queries, run_id, action)
            return await runs.get_run(queries, run_id)
