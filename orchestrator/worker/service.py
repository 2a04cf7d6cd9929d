"""The worker: claims lanes for its free slots, drives each in a task, and stops in order."""

import asyncio
import contextlib
import functools
import logging
import os
import secrets
import socket
from collections.abc import Coroutine
from dataclasses import replace
from typing import Any

from orchestrator.jobs.app import App
from orchestrator.jobs.job import Types
from orchestrator.jobs.outcomes import NOT_REACHED, Outcome
from orchestrator.jobs.sources import Table
from orchestrator.runtime import Alarm, Runtime, alongside, is_passing
from orchestrator.store import workers
from orchestrator.store.catalog import Catalog, register_job
from orchestrator.store.database import Database, Session
from orchestrator.store.lanes import claim_lanes, lost_tokens
from orchestrator.store.resources import register_resource
from orchestrator.store.shapes import Shapes
from orchestrator.worker.backlog import Backlog
from orchestrator.worker.continuations import Continuations
from orchestrator.worker.gate import Gate
from orchestrator.worker.hold import Hold
from orchestrator.worker.intake import Intake
from orchestrator.worker.lease import Lease
from orchestrator.worker.notices import Notices
from orchestrator.worker.reading import Reader
from orchestrator.worker.shared_commits import SharedCommits
from orchestrator.worker.station import Station

log = logging.getLogger("orchestrator.worker")

DEFAULT_CONCURRENCY = 32
_LARGEST_CLAIM = 256
_LAST_COMMITS = 6.0
_GOODBYE = 2.0


class Worker:
    """`caught_by_net` counts the pages claimed without a continuation. In a healthy system it stays near zero."""

    def __init__(self, runtime: Runtime, app: App, context: Any, concurrency: int = DEFAULT_CONCURRENCY) -> None:
        self.runtime, self.context, self.concurrency, self._jobs = runtime, context, concurrency, app.jobs
        database, queues = runtime.database, {name: job.queue for name, job in app.jobs.items()}
        name = f"{socket.gethostname()}:{os.getpid()}"
        identity = workers.Identity(
            name, database.application_name, list(queues), sorted(set(queues.values())), concurrency
        )
        self._lapse_alarm = Alarm()
        self.lease = Lease(runtime, identity, self._tokens, self._lapse_alarm.ring)
        self.catalog = Catalog(database)
        self.commits = SharedCommits(database)
        self.continuations = Continuations(runtime)
        self.backlog = Backlog({name: job.priority for name, job in app.jobs.items()})
        self.stations: dict[str, Station] = {}
        self.holds: dict[int, Hold] = {}
        self.stopping = False
        self.caught_by_net = 0
        self._alarm = Alarm()
        self._intake = Intake(runtime, queues, self.backlog, self._alarm.ring)
        self._claims = Session(database, name=database.application_name + workers.LISTENER)
        self._notices = None if runtime.settings.pgbouncer else Notices(self._claims, self._intake.overhear)
        self._gates: dict[str, Gate] = {}
        self._untyped: set[str] = set()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._last_token = secrets.randbits(62)
        self._claiming = range(0)
        self._loners: list[Hold] = []
        self._fault: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def run(self) -> None:
        self.runtime.health.parts.append(self)
        async with contextlib.AsyncExitStack() as stack:
            stack.callback(self._claims.close)
            stack.callback(self.commits.close)
            await self._set_up_stations(stack)
            support = (
                self.continuations.run(),
                self._watch_for_faults(),
                *(gate.run() for gate in self._gates.values()),
            )
            await alongside(self._work_then_stop(), *support)

    async def _set_up_stations(self, stack: contextlib.AsyncExitStack) -> None:
        ours, pools = self.runtime.database, dict[str | None, Database]()
        # Authors' statements get a pool of their own, with their timeout, so that they cannot starve ours.
        patient = replace(ours.settings, database_timeout=max(job.timeout for job in self._jobs.values()) + 1)
        for job in self._jobs.values():
            url = job.source.database if isinstance(job.source, Table) else None
            url = None if url == ours.settings.database_url else url
            if url not in pools:
                pools[url] = await stack.enter_async_context(Database(patient, url=url, name=ours.application_name))
            if job.uses and job.uses.name not in self._gates:
                self._gates[job.uses.name] = Gate(self.runtime, job.uses, self.lease)
            gate = self._gates[job.uses.name] if job.uses else None
            types, shapes = Types(job), Shapes()
            reader = Reader(job, types, ours, pools[url], shapes)
            self.stations[job.name] = Station(job, types, pools[url], url is not None, reader, gate, shapes)

    async def _work_then_stop(self) -> None:
        runtime = self.runtime
        registered = asyncio.Event()

        async def keep_lease() -> None:
            await runtime.patiently("registration", self._register)
            registered.set()
            await self.lease.keep()

        async def work() -> None:
            await registered.wait()
            log.info("Worker ready for %s", ", ".join(self._jobs))
            await alongside(
                runtime.repeat("claims", self._claim, 1, self._alarm),
                self._intake.cast_net(),
                self._intake.keep_topics(),
                runtime.repeat("lost lanes", self._interrupt_lost, 1, self._lapse_alarm),
                runtime.repeat("usage", self._save_usage, 5),
                runtime.repeat("key types", self._learn_key_types, 1),
            )

        async def serve() -> None:
            try:
                await alongside(self._drain_when_stopped(), work())
            finally:
                self.stopping = True
                self.lease.end()
                # A handler may swallow the cancellation, and nothing is left to commit with.
                for hold in self.holds.values():
                    hold.abandoned = True
                for task in self._tasks:
                    task.cancel()

        await alongside(serve(), keep_lease(), runtime.until_stopped(self._intake.consume()))
        for goodbye in (
            functools.partial(workers.remove_worker, runtime.database, self.lease.id),
            self._save_usage,
            self.continuations.flush,
        ):
            with contextlib.suppress(Exception):
                await asyncio.wait_for(goodbye(), _GOODBYE)

    async def _register(self) -> None:
        for gate in self._gates.values():
            await register_resource(self.runtime.database, gate.resource)
        for station in self.stations.values():
            await self._register_job(station, await self._key_types(station, complain=True))
        await self.lease.begin()

    async def _register_job(self, station: Station, key_types: list[str] | None) -> None:
        job = station.job
        await register_job(self.runtime.database, job.name, job.queue, station.types.definition(key_types))

    async def _key_types(self, station: Station, *, complain: bool) -> list[str] | None:
        """A table that is not there yet stops only the runs that need it."""
        try:
            async with asyncio.timeout(5):
                key_types = await station.reader.key_types()
        except Exception as error:
            if complain and (station.foreign or not is_passing(error)):
                log.warning("The source of %s cannot be read. %s", station.job.name, Outcome.of(error).message)
            self._untyped.add(station.job.name)
            return None
        self._untyped.discard(station.job.name)
        return key_types

    async def _learn_key_types(self) -> None:
        for name in list(self._untyped):
            if key_types := await self._key_types(self.stations[name], complain=False):
                await self._register_job(self.stations[name], key_types)

    async def _save_usage(self) -> None:
        for station in self.stations.values():
            await station.meter.save(self.runtime.database)

    async def _claim(self) -> bool:
        if self._notices is not None:
            await self._notices.attend()
        free = 0 if self._loners or self.stopping else min(self.concurrency - len(self.holds), _LARGEST_CLAIM)
        wanted = self.backlog.take(free)
        if not wanted:
            if free > 0:
                self._intake.ran_dry()
            return False
        first, worker = self._last_token + 1, self.lease.id
        self._claiming = range(first, first + len(wanted))
        self._last_token += len(wanted)
        rows = await self.runtime.patiently("claims", lambda: claim_lanes(self._claims, worker, wanted, first))
        from_net = self._intake.from_net
        for row in rows:
            lane = wanted[row[0] - first]
            self.holds[row[0]] = hold = Hold(self, self.stations[lane.job], lane, row)
            self.spawn(self._drive(hold))
            if from_net:
                self.caught_by_net += lane in from_net
        from_net.difference_update(wanted)
        self._claiming = range(0)
        return True

    async def _drive(self, hold: Hold) -> None:
        try:
            await hold.drive()
        finally:
            del self.holds[hold.token]
            self.end_solitude(hold)
            self._alarm.ring()
            if not self.holds:
                self.continuations.hurry()

    def spawn(self, work: Coroutine[Any, Any, Any]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._reap)

    def _reap(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()) and not self._fault.done():
            self._fault.set_exception(error)

    async def _watch_for_faults(self) -> None:
        """Authors' errors never get here, so this is a bug or a broken database, and the worker stops loudly."""
        await asyncio.shield(self._fault)

    def has_backlog(self) -> bool:
        return bool(self.backlog)

    def has_room_for(self, priority: int) -> bool:
        """Whether a lane can keep its slot without making anything wait."""
        if self.stopping or self._loners:
            return False
        return len(self.backlog) <= self.concurrency - len(self.holds) - len(self._claiming) or not self.backlog.rivals(
            priority
        )

    async def solitude(self, hold: Hold) -> None:
        """Returns when no other page is running here. None begins until `end_solitude`."""
        self._loners.append(hold)
        while not self.stopping and (
            self._claiming
            or self._loners[0] is not hold
            or any(other not in self._loners and not other.abandoned for other in self.holds.values())
        ):
            await asyncio.sleep(0.01)

    def end_solitude(self, hold: Hold) -> None:
        if hold in self._loners:
            self._loners.remove(hold)

    def _tokens(self) -> tuple[int, list[int]]:
        """Read in this order, a token that moves from a claim to a hold meanwhile is not missed."""
        last = self._last_token
        return last, list({*self._claiming, *list(self.holds)})

    async def _interrupt_lost(self) -> None:
        """Stops pages that can no longer commit, since their run has ended or their lane went to another worker."""
        holds = list(self.holds.values())
        for token in await lost_tokens(self.runtime.database, [hold.identity for hold in holds]) if holds else ():
            if token in self.holds:
                self.holds[token].execution.interrupt(NOT_REACHED)

    async def _drain_when_stopped(self) -> None:
        """Pages get the grace to finish. Those that need longer are interrupted, which spends no attempt."""
        await self.runtime.stopping.wait()
        self.stopping = True
        for hold in self.holds.values():
            hold.execution.wind_down()
        await self._idle(self.runtime.settings.shutdown_grace)
        for hold in self.holds.values():
            hold.execution.interrupt(NOT_REACHED)
        await self._idle(_LAST_COMMITS)

    async def _idle(self, timeout: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while self._tasks or self._claiming:
                    await asyncio.sleep(0.01)
