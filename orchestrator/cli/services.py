"""`migrate`, `core` and `worker`."""

import click

from orchestrator.bus.base import FIXED_TOPICS
from orchestrator.cli.apps import load_app
from orchestrator.cli.process import host_option, kafka_settings, port_option, run_process
from orchestrator.client.base import with_database
from orchestrator.errors import InvalidInput
from orchestrator.runtime import Runtime
from orchestrator.services import serve, worker_service
from orchestrator.settings import Settings
from orchestrator.store import migrate as migrations

concurrency_option = click.option(
    "--concurrency", type=click.IntRange(1, 10_000), help="Pages at once in each process.  [default: 32]"
)


@click.command()
def migrate() -> None:
    """Create or upgrade the schema and topics. It waits for PostgreSQL and Kafka, and is safe to repeat."""
    done = False

    async def apply(runtime: Runtime) -> None:
        nonlocal done
        applied = await runtime.patiently("schema", lambda: migrations.migrate(runtime.database))
        click.echo(f"Applied {', '.join(applied)}." if applied else "The schema is up to date.")
        if runtime.settings.kafka_servers:
            await runtime.patiently("topics", lambda: runtime.bus.create_topics(FIXED_TOPICS))
            click.echo("The topics exist.")
        done = True
        runtime.stopping.set()

    run_process(
        with_database(Settings.from_environment()), "migrate", lambda runtime: runtime.until_stopped(apply(runtime))
    )
    if not done:
        raise click.Abort


@click.command()
@port_option
@host_option
def core(port: int | None, host: str) -> None:
    """Run the heartbeat, scheduler, commands, timers, rescue, relay and retention. Any number of replicas may run."""
    from orchestrator.core.service import run_core

    run_process(kafka_settings(), "core", lambda runtime: serve(runtime, [run_core]), host=host, port=port)


@click.command()
@click.argument("reference", metavar="APP")
@concurrency_option
@port_option
@host_option
def worker(reference: str, concurrency: int | None, port: int | None, host: str) -> None:
    """Run the jobs of APP, which is module:attribute."""
    app = load_app(reference)
    if not app.jobs:
        raise InvalidInput(f"{reference} has no jobs. Add one with @app.job().")

    async def work(runtime: Runtime) -> None:
        async with app.open_context() as context:
            await serve(runtime, [worker_service(app, context, concurrency)])

    run_process(kafka_settings(), "worker", work, host=host, port=port)
