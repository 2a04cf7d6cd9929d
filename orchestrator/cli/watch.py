"""`watch`."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator

import click
from orchestrator_events import FINAL_PHASES, JobStatus

from orchestrator.bus.base import STATUS, Bus
from orchestrator.cli.operations import cell
from orchestrator.client.base import with_database
from orchestrator.services import open_bus
from orchestrator.settings import Settings
from orchestrator.store.database import Database
from orchestrator.subscribers.records import NotAStatus, read_status
lazy from orchestrator.bus.kafka import KafkaBus


@click.command()
@click.option("--run", metavar="ID", help="One run, by run id or command id, from its first event to its last.")
@click.option("--job", "jobs", metavar="JOB", multiple=True, help="Only this job's runs. May be repeated.")
@click.option("--from-beginning", is_flag=True, help="Begin with the oldest event that the topic still has.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object on each line.")
def watch(run: str | None, jobs: tuple[str, ...], from_beginning: bool, as_json: bool) -> None:
    """Follow status events until Ctrl-C, on Kafka or from an `orchestrator dev` in this folder."""

    def wanted(status: JobStatus) -> bool:
        return (not jobs or status.job in jobs) and (
            run is None or run == status.command_id or run.lower() == status.run_id
        )

    async def show() -> None:
        async with _bus(Settings.from_environment()) as bus:
            ends = await bus.end_offsets(STATUS)
            offsets = None if from_beginning or run is not None else ends
            async with bus.consume([STATUS], group=None, start="earliest", offsets=offsets) as consumer:
                click.echo("Watching status events. Ctrl-C stops.", err=True)
                while True:
                    for record in await consumer.poll(1):
                        try:
                            status = read_status(record)
                        except NotAStatus as error:
                            place = f"offset {record.offset} of partition {record.partition.number}"
                            click.echo(f"Skipped {place}. {cell(error)}", err=True)
                            continue
                        if wanted(status):
                            click.echo(json.dumps(json.loads(record.value or "")) if as_json else _line(status))
                            if run is not None and status.phase in FINAL_PHASES:
                                return

    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(show())


@contextlib.asynccontextmanager
async def _bus(settings: Settings) -> AsyncIterator[Bus]:
    if settings.kafka_servers:  # Whoever can read the topic needs no access to PostgreSQL.
        async with KafkaBus(settings) as kafka:
            yield kafka
    else:
        async with Database(with_database(settings), name="orchestrator watch") as database, open_bus(database) as bus:
            yield bus


def _line(status: JobStatus) -> str:
    settled = cell(status.success + status.failed + status.skipped)
    counts = [settled if status.total is None else f"{settled}/{cell(status.total)}"]
    counts += [f"{count:,} {name}" for name, count in (("failed", status.failed), ("skipped", status.skipped)) if count]
    message = "" if status.message == status.phase else cell(status.message)
    parts = [cell(status.time), status.run_id, cell(status.job), f"{status.phase:<10}", ", ".join(counts), message]
    return "  ".join(parts).rstrip()
