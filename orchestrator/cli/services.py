"""`migrate`, `core` and `worker`."""

import asyncio
import functools
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any

import click

from orchestrator.bus.base import FIXED_TOPICS
from orchestrator.cli.apps import load_app
from orchestrator.cli.process import host_option, kafka_settings, port_option, run_process
from orchestrator.cli.supervisor import stop_with_supervisor, supervise
from orchestrator.client.base import with_database
from orchestrator.errors import InvalidInput
from orchestrator.runtime import Runtime
from orchestrator.services import Service, serve, worker_service
from orchestrator.settings import Settings
from orchestrator.store import migrate as migrations
lazy from orchestrator.core.service import run_core

concurrency_option = click.option(
    "--concurrency", type=click.IntRange(1, 10_000), metavar="N", help="Pages at once in each process.  [default: 32]"
)
schedules_option = click.option(
    "--schedules",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="A TOML file of schedules, applied now and whenever it changes.",
)


def core_service(schedules: Path | None) -> Service:
    return functools.partial(run_core, schedules=schedules)


async def unless_stopped(runtime: Runtime, work: Coroutine[Any, Any, object]) -> None:
    """Raises `Abort` if a signal comes first."""
    task, stopped = asyncio.create_task(work), asyncio.create_task(runtime.stopping.wait())
    try:
        done, _ = await asyncio.wait([task, stopped], return_when=asyncio.FIRST_COMPLETED)
    finally:
        stopped.cancel()
        task.cancel()
        await asyncio.wait([task])
    if task not in done:
        raise click.Abort
    task.result()


async def set_up(runtime: Runtime, say: Callable[[str], object] = lambda _: None) -> None:
    applied = await runtime.patiently("schema", lambda: migrations.migrate(runtime.database))
    say(f"Applied {', '.join(applied)}." if applied else "The schema is up to date.")
    if runtime.settings.kafka_servers:
        await runtime.patiently("topics", lambda: runtime.bus.create_topics(FIXED_TOPICS))
        say("The topics exist.")


@click.command()
def migrate() -> None:
    """Create or upgrade the schema and topics. It waits for PostgreSQL and Kafka, and is safe to repeat."""
    settings = with_database(Settings.from_environment())
    run_process(settings, "migrate", lambda runtime: unless_stopped(runtime, set_up(runtime, click.echo)))


@click.command()
@schedules_option
@port_option
@host_option
def core(schedules: Path | None, port: int | None, host: str) -> None:
    """Run the heartbeat, scheduler, commands, timers, rescue, relay and retention. Any number of replicas may run."""
    service = core_service(schedules)
    run_process(kafka_settings(), "core", lambda runtime: serve(runtime, [service]), host=host, port=port)


@click.command()
@click.argument("reference", metavar="APP")
@concurrency_option
@click.option(
    "--processes",
    type=click.IntRange(1, 256),
    default=1,
    metavar="N",
    help="Run this many workers, to use several cores. They serve --port, --port + 1 and so on.",
)
@port_option
@host_option
@click.option("--lifeline", type=int, hidden=True)
def worker(
    reference: str, concurrency: int | None, processes: int, port: int | None, host: str, lifeline: int | None
) -> None:
    """Run the jobs of APP, which is module:attribute."""
    app = load_app(reference)
    if not app.jobs:
        raise InvalidInput(f"{reference} has no jobs. Add one with @app.job().")
    settings = kafka_settings()

    if processes > 1:
        if port and port + processes > 65536:
            raise InvalidInput(f"{processes} processes need {processes} ports from --port. Choose a lower one.")
        command = ["worker", reference, f"--host={host}", *([f"--concurrency={concurrency}"] if concurrency else [])]
        ports = [[] if port is None else [f"--port={port and port + number}"] for number in range(processes)]
        raise click.exceptions.Exit(supervise(settings, [command + own for own in ports]))

    async def work(runtime: Runtime) -> None:
        if lifeline is not None:
            stop_with_supervisor(lifeline, runtime)
        async with app.open_context() as context:
            await serve(runtime, [worker_service(app, context, concurrency)])

    run_process(settings, "worker", work, host=host, port=port)
