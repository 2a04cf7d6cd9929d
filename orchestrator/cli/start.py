"""`start`."""

import json
import sys
from datetime import datetime
from typing import Any

import click

from orchestrator.cli.ids_file import read_ids
from orchestrator.cli.operations import cell, json_option, with_client
from orchestrator.cli.progress import report_start, wait_option
from orchestrator.client import Client
from orchestrator.durations import to_seconds
from orchestrator.errors import InvalidInput
from orchestrator.store.catalog import JobInfo
from orchestrator.store.starts import new_id

_MAX_FILE_BYTES = 1024**3
_PARAMS_EXAMPLE = """Quote one object for the shell, like --params '{"region": "EU"}'."""


def _parse_params(_: click.Context, __: click.Parameter, text: str | None) -> Any:
    if text is None:
        return None
    try:
        params = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"--params is not JSON: {cell(error, 200)}. {_PARAMS_EXAMPLE}") from None
    if not isinstance(params, dict):
        raise InvalidInput(f"--params is not a JSON object. {_PARAMS_EXAMPLE}")
    return params


def _parse_time(_: click.Context, __: click.Parameter, text: str | None) -> datetime | None:
    try:
        return None if text is None else datetime.fromisoformat(text.strip().upper()).astimezone()
    except ValueError, OverflowError:
        raise InvalidInput(
            f"--at is {cell(text, 60)!r}. Write it like 2030-01-31T09:00, in local time, or 2030-01-31T09:00Z."
        ) from None


def _parse_delay(_: click.Context, __: click.Parameter, text: str | None) -> float | None:
    return None if text is None else to_seconds(text, "--delay")


def _read_file(_: click.Context, __: click.Parameter, path: str | None) -> bytes | None:
    if path is None:
        return None
    if path == "-" and sys.stdin is None:
        raise click.BadParameter("standard input is closed. Pipe the ids in, or name a file")
    try:
        with click.open_file(path, "rb") as file:
            data: bytes = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise click.BadParameter(f"{cell(path)!r}: {error.strerror}") from None
    if len(data) > _MAX_FILE_BYTES:
        raise InvalidInput("The ids file is over 1 GB. Keep only the key's column, or split it.")
    return data


@click.command()
@click.argument("job")
@click.option("--params", metavar="JSON", callback=_parse_params, help="The job's parameters, as a JSON object.")
@click.option(
    "--ids-file",
    "ids_data",
    type=click.Path(readable=False, allow_dash=True),
    metavar="FILE",
    callback=_read_file,
    help="Work on these records only: a list, CSV or JSON. - is standard input.",
)
@click.option("--ids-column", metavar="NAME", help="The file's column, by header or by position from 1.")
@click.option("--id", metavar="ID", help="Your own id for this start. Repeating it starts nothing.")
@click.option("--limit", type=click.IntRange(0), metavar="N", help="The most records to read.")
@click.option("--page-size", type=click.IntRange(1, 100_000), metavar="N", help="Instead of the job's own.")
@click.option("--at", "start_at", metavar="TIME", callback=_parse_time, help="Begin then, like 2030-01-31T09:00.")
@click.option("--delay", metavar="DURATION", callback=_parse_delay, help="Begin after this long, like 90m.")
@click.option("--unique-key", metavar="KEY", help="Start nothing while a live run of the job has this key.")
@wait_option
@json_option
@with_client
async def start(
    client: Client, job: str, ids_data: bytes | None, ids_column: str | None, wait: bool, as_json: bool, **options: Any
) -> None:
    """Start a run of JOB."""
    if options["start_at"] is not None and options["delay"] is not None:
        raise InvalidInput("Give --at or --delay, not both.")
    if ids_column is not None and ids_data is None:
        raise InvalidInput("--ids-column chooses a column of --ids-file. Give the file too.")
    ids = _ids_for(await client.job(job), ids_data, ids_column)
    now = new_id()
    run = await client.start(job, ids=ids, **options)
    if run.run_id > now:  # Run ids are ordered by time.
        headline = f"Started the run {run.run_id} of {run.job}."
    else:
        taken = "--id" if run.command_id is not None and run.command_id == options["id"] else "--unique-key"
        headline = f"Started nothing: the run {run.run_id} has this {taken}, and is {run.state}."
    await report_start(client, run, headline, wait=wait, as_json=as_json)


def _ids_for(job: JobInfo, data: bytes | None, column: str | None) -> list[Any] | None:
    if data is None:
        if job.definition["ids"] == "required":
            raise InvalidInput(f"The job {job.job} works on the ids it is given. Pass them with --ids-file.")
        return None
    if job.definition["ids"] == "refused":
        raise InvalidInput(f"The job {job.job} takes no ids, as its source is not a Table or Ids. Use --params.")
    return read_ids(data, key=job.definition["key"], column=column)
