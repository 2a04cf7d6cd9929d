"""`dev`."""

import contextlib
import logging
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import click

from orchestrator.cli.apps import load_app
from orchestrator.cli.process import run_process
from orchestrator.cli.services import concurrency_option, core_service, schedules_option, set_up, unless_stopped
from orchestrator.cli.subscriber import webhooks_option
from orchestrator.client.base import PRIVATE_FOLDER
from orchestrator.embedded.postgres import private_postgres
from orchestrator.errors import InvalidInput
from orchestrator.jobs.app import App
from orchestrator.monitoring.logs import configure_logs
from orchestrator.runtime import Runtime
from orchestrator.schedule_file import read_file, read_schedules
from orchestrator.services import Service, serve, worker_service
from orchestrator.settings import Settings
from orchestrator.store.workers import end_lapsed_workers
from orchestrator.subscribers.service import subscriber_service
lazy from orchestrator.console.service import DEFAULT_PORT, console_service

log = logging.getLogger("orchestrator")

console_port_option = click.option(
    "--port", type=click.IntRange(0, 65535), metavar="N", help="The console's.  [default: 8080, or any if that is busy]"
)


def app_services(app: App, context: object, concurrency: int | None = None) -> list[Service]:
    return [*([worker_service(app, context, concurrency)] if app.jobs else []), subscriber_service(app, context)]


def local_console(port: int | None, on_ready: Callable[[str], object] | None = None) -> Service:
    async def run(runtime: Runtime) -> None:
        try:
            await console_service(port=DEFAULT_PORT if port is None else port, on_ready=on_ready)(runtime)
        except InvalidInput:
            if port is not None:
                raise
            await console_service(port=0, on_ready=on_ready)(runtime)

    return run


@click.command()
@click.argument("reference", metavar="APP")
@schedules_option
@webhooks_option
@console_port_option
@concurrency_option
def dev(
    reference: str, schedules: Path | None, webhooks: str | None, port: int | None, concurrency: int | None
) -> None:
    """Run every service for APP, which is module:attribute, in one process.

    Without ORCHESTRATOR_KAFKA_SERVERS it uses the local bus. Without ORCHESTRATOR_DATABASE_URL it keeps a private
    PostgreSQL in .orchestrator/, which other commands run from this folder find.
    """
    app = load_app(reference)
    if not app.jobs and not app.subscribers:
        raise InvalidInput(f"{reference} has no jobs or subscribers. Add one with @app.job().")
    if schedules is not None:  # Core would only log a mistake, since in production it must start regardless.
        read_schedules(read_file(schedules), str(schedules))
    settings = Settings.from_environment(webhooks=webhooks)
    settings = replace(settings, log_format=settings.log_format or "text")
    configure_logs(settings)
    is_only_worker = not settings.database_url and not settings.kafka_servers

    async def run(runtime: Runtime) -> None:
        await unless_stopped(runtime, set_up(runtime))
        if is_only_worker:  # Any other was an earlier `dev` that was killed, so its lease need not run out.
            await end_lapsed_workers(runtime.database, everyone=True)
        async with app.open_context() as context:
            services = [*app_services(app, context, concurrency), local_console(port), core_service(schedules)]
            await serve(runtime, services)

    with contextlib.ExitStack() as stack:
        if not settings.database_url:
            log.info("Starting a private PostgreSQL in %s/", PRIVATE_FOLDER)
            url = stack.enter_context(private_postgres(PRIVATE_FOLDER))
            log.info('Connect to it with: psql "$(cat %s/database-url)"', PRIVATE_FOLDER)
            settings = replace(settings, database_url=url)
            os.environ["ORCHESTRATOR_DATABASE_URL"] = url  # For the app's lifespan and handlers.
        run_process(settings, "dev", run)
