"""Puts services together in one process, and stops them in order."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import replace

from orchestrator.bus.base import Bus
from orchestrator.jobs.app import App
from orchestrator.runtime import Health, Runtime, alongside, patiently
from orchestrator.settings import Settings
from orchestrator.store.database import Database
from orchestrator.store.migrate import check_schema
lazy from orchestrator.bus.kafka import KafkaBus
lazy from orchestrator.bus.local import LocalBus
lazy from orchestrator.store.journal import Journal
lazy from orchestrator.worker.service import DEFAULT_CONCURRENCY, Worker

Service = Callable[[Runtime], Awaitable[None]]


def worker_service(app: App, context: object, concurrency: int | None = None) -> Service:
    return lambda runtime: Worker(runtime, app, context, concurrency or DEFAULT_CONCURRENCY).run()


@contextlib.asynccontextmanager
async def open_bus(database: Database) -> AsyncIterator[Bus]:
    """Kafka if it is configured, else the local bus, which reaches no other process."""
    if database.settings.kafka_servers:
        async with KafkaBus(database.settings) as bus:
            yield bus
    else:
        yield LocalBus(Journal(database))


@contextlib.asynccontextmanager
async def open_runtime(settings: Settings, name: str, health: Health | None = None) -> AsyncIterator[Runtime]:
    """Connects to nothing yet. The random name lets core find a frozen worker's connections."""
    async with (
        Database(settings, name=f"orchestrator {name} {secrets.token_hex(6)}") as database,
        open_bus(database) as bus,
    ):
        yield Runtime(settings, database, bus, health or Health())


async def serve(runtime: Runtime, services: Sequence[Service]) -> None:
    """Waits for the schema, and runs the services until `runtime.stopping` is set.

    They stop one after another, so list core last: it then relays what the others committed while stopping.
    """
    ready = asyncio.Event()

    async def wait_for_schema() -> None:
        await patiently(runtime.health, "schema", lambda: check_schema(runtime.database))
        ready.set()

    async def ready_or_stopped() -> None:
        waits = [asyncio.ensure_future(event.wait()) for event in (ready, runtime.stopping)]
        try:
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for wait in waits:
                wait.cancel()

    await alongside(ready_or_stopped(), wait_for_schema())
    if not ready.is_set():
        return
    own = [replace(runtime, stopping=asyncio.Event()) for _ in services]
    ended = [asyncio.Event() for _ in services]

    async def run(number: int) -> None:
        await services[number](own[number])
        ended[number].set()

    async def stop_in_order() -> None:
        await runtime.stopping.wait()
        for service_runtime, end in zip(own, ended, strict=True):
            service_runtime.stopping.set()
            await end.wait()

    await alongside(stop_in_order(), *map(run, range(len(services))))


@contextlib.asynccontextmanager
async def serving(runtime: Runtime, services: Sequence[Service]) -> AsyncIterator[None]:
    """`serve`, for as long as the block runs. A fault in a service interrupts the block."""
    try:
        async with asyncio.TaskGroup() as group:
            group.create_task(serve(runtime, services))
            try:
                yield
            finally:
                runtime.stopping.set()
    except BaseExceptionGroup as faults:
        raise faults.exceptions[0] from faults.exceptions[0].__cause__
