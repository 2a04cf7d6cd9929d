"""`subscriber`."""

from dataclasses import replace
from pathlib import Path

import click

from orchestrator.cli.apps import load_app
from orchestrator.cli.process import host_option, kafka_settings, port_option, run_process
from orchestrator.errors import InvalidInput
from orchestrator.jobs.app import App
from orchestrator.runtime import Runtime
from orchestrator.services import serve
from orchestrator.subscribers.service import subscriber_service
from orchestrator.subscribers.webhook_file import read_webhooks

webhooks_option = click.option(
    "--webhooks", metavar="FILE", help="Post events to the webhooks in this TOML file.  [env: ORCHESTRATOR_WEBHOOKS]"
)


@click.command()
@click.argument("reference", metavar="[APP]", required=False)
@webhooks_option
@port_option
@host_option
def subscriber(reference: str | None, webhooks: str | None, port: int | None, host: str) -> None:
    """Run the subscribers of APP, which is module:attribute, and the webhooks. Replicas share the load."""
    settings = kafka_settings()
    settings = replace(settings, webhooks=webhooks or settings.webhooks)
    app = load_app(reference) if reference else App()
    # Read here as well, so that a bad file is refused without waiting for PostgreSQL.
    hooks = read_webhooks(Path(settings.webhooks)) if settings.webhooks else []
    if not app.subscribers and not hooks:
        raise InvalidInput(
            "There is nothing to run. Name an APP that has an @app.subscriber(), or a file with --webhooks that has "
            "a [webhooks.NAME] table."
        )

    async def deliver(runtime: Runtime) -> None:
        async with app.open_context() as context:
            await serve(runtime, [subscriber_service(app, context)])

    run_process(settings, "subscriber", deliver, host=host, port=port)
