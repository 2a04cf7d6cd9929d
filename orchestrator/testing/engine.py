"""Every service in the test's own process, on PostgreSQL and the local bus, with a clock that jumps."""

import asyncio
import contextlib
import os
import time
from collections.abc import AsyncIterator, Callable, Mapping
from datetime import datetime, timedelta
from typing import Any, Protocol

from orchestrator_events import JobStatus

from orchestrator.bus.base import FIXED_TOPICS, STATUS
from orchestrator.client import Client
from orchestrator.core.service import run_core
from orchestrator.durations import Duration, in_words, to_seconds
from orchestrator.errors import InvalidInput
from orchestrator.jobs.app import App
from orchestrator.jobs.job import Job
from orchestrator.runtime import Runtime
from orchestrator.services import open_runtime, serving, worker_service
from orchestrator.settings import Settings
from orchestrator.store.clock import Outlook, move_clock_up_to, read_outlook
from orchestrator.store.migrate import migrate
from orchestrator.store.runs import Run
from orchestrator.store.subscribers import starting_point
from orchestrator.store.table_reads import as_dicts
from orchestrator.subscribers.service import subscriber_service
from orchestrator.testing.clock import POLL, Clock

_LIFESPAN: Any = sentinel("_LIFESPAN")
_DEFAULTS: dict[str, Any] = {"heartbeat": 0.02, "shutdown_grace": 0.5, "job_grace": 0}


class Engine:
    """Every wait here gives up with a `TimeoutError` after `timeout` seconds of real time."""

    def __init__(self, app: App, runtime: Runtime, client: Client, clock: Clock, timeout: float) -> None:
        self._app, self._runtime, self._database = app, runtime, runtime.database
        self.client, self.clock, self.timeout = client, clock, timeout

    async def execute(self, sql: str, *args: Any) -> None:
        """Without arguments, it may be several statements."""
        async with self._database.acquire() as connection:
            await connection.execute(sql, *args)

    async def fetch(self, sql: str, *args: Any) -> list[dict[str, Any]]:
        async with self._database.acquire() as connection:
            return as_dicts(await connection.fetch(sql, *args))

    async def run(self, job: str | Job[..., Any], params: Any = None, **options: Any) -> Run:
        """`client.start`, then `wait`."""
        return await self.wait(await self.client.start(job, params, **options))

    async def wait(self, run: Run | str) -> Run:
        """Returns the run once it has ended. Whenever nothing is running, the clock jumps to the next due page."""
        deadline = time.monotonic() + self.timeout
        while not (run := await self.client.get(run)).is_final:
            if (outlook := await self._outlook()).busy is None and not (await self.client.get(run)).is_final:
                await self._jump(outlook.next_wait)
            await self._pause(deadline, f"The run of {run.job} has not ended ({run.phase}: {run.message})")
        return run

    async def settle(self) -> None:
        """Jumps until no run and no subscriber has anything left to do, other than what is paused."""
        await self._step_through(lambda outlook: outlook.next_wait)

    async def advance(self, duration: Duration) -> None:
        """Lets that much time pass. The clock stops at every schedule and retry on the way, until its work is done."""
        end = await self.clock.now() + timedelta(seconds=to_seconds(duration, "The time to advance"))
        ended = False

        def next_stop(outlook: Outlook) -> datetime | None:
            nonlocal ended
            if ended:
                return None
            stop = min(filter(None, (outlook.next_wait, outlook.next_schedule, end)))
            ended = stop == end
            return stop

        await self._step_through(next_stop)

    async def statuses(self, run: Run | str) -> list[JobStatus]:
        """The run's status events so far, in order."""
        run, events, deadline = await self.client.get(run), dict[int, JobStatus](), time.monotonic() + self.timeout
        async with self._runtime.bus.consume([STATUS], group=None, start="earliest") as consumer:
            while len(events) < run.sequence:
                for record in await consumer.poll(POLL):
                    if (status := JobStatus.model_validate_json(record.value or b"")).run_id == run.run_id:
                        events[status.sequence] = status
                await self._pause(deadline, "Status events are missing")
        return list(events.values())

    async def _step_through(self, next_stop: Callable[[Outlook], datetime | None]) -> None:
        deadline = time.monotonic() + self.timeout
        while True:
            if (outlook := await self._outlook()).busy is None and not await self._jump(next_stop(outlook)):
                return
            await self._pause(deadline, f"There is still work for {outlook.busy or 'a later time'}")

    async def _outlook(self) -> Outlook:
        return await read_outlook(self._database, list(self._app.subscribers))

    async def _jump(self, moment: datetime | None) -> bool:
        if moment is not None:
            await move_clock_up_to(self._database, moment)
        return moment is not None

    async def _pause(self, deadline: float, trouble: str) -> None:
        if time.monotonic() > deadline:
            raise TimeoutError(f"{trouble} after {in_words(self.timeout)}. If it needs longer, pass `timeout=`.")
        await asyncio.sleep(POLL)

    async def _until_ready(self) -> None:
        """A subscriber hears only of what happens after it has registered."""
        deadline = time.monotonic() + self.timeout
        while not self._app.jobs.keys() <= {job.job for job in await self.client.jobs() if job.workers}:
            await self._pause(deadline, "The worker has not started")
        for name in self._app.subscribers:
            while await starting_point(self._database, name, "local") is None:
                await self._pause(deadline, f"The subscriber {name} has not started")


class StartEngine(Protocol):
    """The type of the `start_engine` fixture: `open_engine` with its database given."""

    def __call__(self, app: App, **options: Any) -> contextlib.AbstractAsyncContextManager[Engine]: ...


@contextlib.asynccontextmanager
async def open_engine(
    app: App,
    *,
    database_url: str,
    setup: str | None = None,
    schedules: str | os.PathLike[str] | Mapping[str, Mapping[str, Any]] | None = None,
    context: Any = _LIFESPAN,
    now: datetime | None = None,
    workers: int = 1,
    timeout: Duration = "60s",
    **settings: Any,
) -> AsyncIterator[Engine]:
    """The database must be one to throw away, since its clock is replaced. No `ORCHESTRATOR_*` variable is read.

    `setup` is SQL to run first. `context` stands in for the app's lifespan. `settings` are fields of `Settings`.
    """
    if settings.get("kafka_servers"):
        raise InvalidInput("The test engine runs on the local bus. Leave out kafka_servers.")
    if workers < 1:
        raise InvalidInput("The test engine needs at least one worker.")
    chosen = Settings(database_url=database_url, **_DEFAULTS | settings)
    async with contextlib.AsyncExitStack() as stack:
        runtime = await stack.enter_async_context(open_runtime(chosen, "test"))
        await migrate(runtime.database)
        await runtime.bus.create_topics(FIXED_TOPICS)
        client = await stack.enter_async_context(Client(settings=chosen))
        engine = Engine(app, runtime, client, await Clock.install(runtime.database), to_seconds(timeout, "timeout"))
        if now is not None:
            await engine.clock.set(now)
        if setup:
            await engine.execute(setup)
        if context is _LIFESPAN:
            context = await stack.enter_async_context(app.open_context())
        working = [worker_service(app, context) for _ in range(workers if app.jobs else 0)]
        await stack.enter_async_context(serving(runtime, [*working, subscriber_service(app, context), run_core]))
        await engine._until_ready()
        if schedules is not None and (errors := (await client.apply_schedules(schedules)).errors):
            raise InvalidInput(" ".join(f"The schedule {name!r} cannot run. {why}" for name, why in errors.items()))
        yield engine
