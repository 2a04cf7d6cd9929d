"""`demo`."""

import asyncio
import json
import os
import shlex
import signal
import tempfile
from collections import Counter
from pathlib import Path

import click
from orchestrator_events import FINAL_PHASES

from orchestrator.bus.base import STATUS
from orchestrator.cli.dev import app_services, console_port_option, local_console
from orchestrator.cli.operations import print_fields
from orchestrator.cli.process import run_process
from orchestrator.cli.progress import ending, follow
from orchestrator.cli.runs import print_causes
from orchestrator.cli.services import core_service, set_up, unless_stopped
from orchestrator.client import Client
from orchestrator.client.base import PRIVATE_FOLDER
from orchestrator.demo import app as example
from orchestrator.demo.seed import accounts_option, count_enriched, outcome_is_recorded, seed
from orchestrator.demo.vendor import vendor_on_loopback
from orchestrator.embedded.postgres import private_postgres
from orchestrator.errors import InvalidInput, OrchestratorError
from orchestrator.runtime import Runtime
from orchestrator.services import serving
from orchestrator.settings import Settings
from orchestrator.store.runs import Run

_SUBSCRIBER_PATIENCE = 60


@click.command()
@accounts_option
@click.option("--stay", is_flag=True, help="Serve the console, and keep everything running until Ctrl-C.")
@console_port_option
def demo(accounts: int, stay: bool, port: int | None) -> None:
    """Enrich accounts against a flaky vendor API, with nothing to set up.

    It ignores ORCHESTRATOR_* settings, uses a temporary PostgreSQL of its own, and leaves nothing behind.
    """
    if port is not None and not stay:
        raise InvalidInput("--port is for the console, which only --stay serves. Add --stay.")
    # Either would otherwise end the process before its folder is removed.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))
    click.echo("Starting a temporary PostgreSQL and a flaky vendor API.")
    with (
        tempfile.TemporaryDirectory(prefix="orchestrator-demo-") as folder,
        private_postgres(Path(folder) / PRIVATE_FOLDER) as database_url,
        vendor_on_loopback() as vendor_url,
    ):
        os.environ.update(VENDOR_URL=vendor_url, NO_PROXY="*", no_proxy="*")

        async def run(runtime: Runtime) -> None:
            await unless_stopped(runtime, set_up(runtime))
            await unless_stopped(runtime, seed(runtime.database, accounts))
            console = [local_console(port, lambda url: click.echo(f"The console is at {url}"))] if stay else []
            async with (
                example.app.open_context() as context,
                serving(runtime, [*app_services(example.app, context), *console, core_service(None)]),
            ):
                await unless_stopped(runtime, _enrich(runtime, accounts))
                if stay:
                    click.echo(f"Commands such as `orchestrator runs list` work after: cd {shlex.quote(folder)}")
                    click.echo("Press Ctrl-C to stop and remove it all.")
                    await runtime.stopping.wait()

        settings = Settings(database_url=database_url, heartbeat=0.2, log_level="error", log_format="text")
        run_process(settings, "demo", run)


async def _enrich(runtime: Runtime, accounts: int) -> None:
    job = example.enrich_accounts
    click.echo(f"Enriching {accounts:,} accounts, {job.page_size} a page, in up to {job.lanes} lanes.")
    async with Client(settings=runtime.settings) as client:
        run = await follow(client, await client.start(job))
        if run.state != "completed":
            raise OrchestratorError(ending(run))
        phases = await _count_phases(runtime, run)
        async with asyncio.timeout(_SUBSCRIBER_PATIENCE):
            while not await outcome_is_recorded(runtime.database, run.run_id):
                await asyncio.sleep(0.02)
        click.echo(f"\n{ending(run)}")
        print_fields(
            {
                "  Accounts that now have an industry:": await count_enriched(runtime.database),
                "  Pages committed:": run.pages,
                "  Retries after a 503:": phases["Retrying"],
                "  Status events published:": phases.total(),
            }
        )
        click.echo("A subscriber has recorded the outcome.\n")
        print_causes(await client.causes(run))
    click.echo(f"\nThe job is in {example.__file__}\nCopy it, and run your own with: orchestrator dev APP")


async def _count_phases(runtime: Runtime, run: Run) -> Counter[str]:
    phases: dict[int, str] = {}  # By sequence, since an event may come twice.
    async with runtime.bus.consume([STATUS], group=None, start="earliest") as consumer:
        while phases.get(run.sequence) not in FINAL_PHASES:
            events = (json.loads(record.value or b"") for record in await consumer.poll(1))
            phases |= {event["sequence"]: event["phase"] for event in events if event["run_id"] == run.run_id}
    return Counter(phases.values())
