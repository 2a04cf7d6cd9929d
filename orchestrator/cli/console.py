"""`console`."""

from dataclasses import replace

import click

from orchestrator.cli.process import run_process
from orchestrator.client.base import with_database
from orchestrator.console.service import DEFAULT_PORT, console_service
from orchestrator.settings import Settings


@click.command()
@click.option("--port", type=click.IntRange(0, 65535), default=DEFAULT_PORT, show_default=True, help="0 takes any.")
@click.option(
    "--host", default="127.0.0.1", show_default=True, help="Any other address needs ORCHESTRATOR_CONSOLE_TOKEN."
)
def console(port: int, host: str) -> None:
    """Serve the web console and the HTTP API, with health and metrics. It needs PostgreSQL, and not Kafka."""
    settings = replace(with_database(Settings.from_environment()), kafka_servers=None)
    run_process(settings, "console", console_service(host, port))
