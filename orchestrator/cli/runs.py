"""`runs`."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

import click

from orchestrator.cli import error_export
from orchestrator.cli.operations import (
    json_option,
    limit_option,
    note,
    print_fields,
    print_json,
    print_table,
    with_client,
)
from orchestrator.cli.progress import report_start, share, wait_option
from orchestrator.client import Client
from orchestrator.errors import InvalidInput
from orchestrator.store.record_errors import Cause
from orchestrator.store.runs import STATES, Run
from orchestrator.store.starts import new_id
lazy from orchestrator.monitoring.holdups import with_holdups
lazy from orchestrator.store.insight import read_pulse

run_argument = click.argument("run")


@click.group()
def runs() -> None:
    """Inspect, pause, resume, cancel and replay runs. RUN is a run id, or the id that its start was given."""


@runs.command("list")
@click.option("--job", help="Only this job's.")
@click.option("--state", type=click.Choice(STATES, case_sensitive=False))
@click.option("--schedule", help="Only those that this schedule started.")
@click.option("--parent", "parent_id", metavar="RUN", help="Only those that this run started, and its replays.")
@click.option("--before", metavar="RUN_ID", help="Go on after the last run of an earlier list.")
@limit_option
@json_option
@with_client
async def list_runs(client: Client, parent_id: str | None, as_json: bool, limit: int, **filters: Any) -> None:
    """List runs, newest first."""
    filters["parent_id"] = parent_id and (await client.get(parent_id)).run_id
    found = await client.runs(limit=limit, **filters)
    if as_json:
        return print_json(found)
    print_table(
        ("run", "job", "state", "records", "failed", "started", "command id"),
        (
            (run.run_id, run.job or None, run.state, share(run) or None, run.failed, run.created_at, run.command_id)
            for run in found
        ),
        empty="No run matches." if any(filters.values()) else "No runs yet. Start one: orchestrator start JOB",
    )
    if len(found) == limit:
        note(f"For older ones, add: --before {found[-1].run_id}")


@runs.command()
@run_argument
@json_option
@with_client
async def show(client: Client, run: str, as_json: bool) -> None:
    """Show a run, and why it is not moving."""
    found = await client.get(run)
    if as_json:
        return print_json(found)
    fields = dataclasses.asdict(found) | {"params": json.dumps(found.params, ensure_ascii=False)}
    if not share(found):
        fields |= dict.fromkeys(("total", "success", "failed", "skipped"))
    print_fields(fields if found.is_final else fields | await _holdup_fields(client, found))
    if found.failed:
        note(f"See why records failed: orchestrator runs errors {found.run_id}")


async def _holdup_fields(client: Client, run: Run) -> dict[str, Any]:
    [row] = await with_holdups(client, [run], await read_pulse(client.database, client.settings.lease))
    if (holdup := row.holdup) is None:
        return {}
    return {"holdup": holdup.title, "cause": holdup.cause, "next_try": holdup.until, "remedy": holdup.remedy}


@runs.command()
@run_argument
@click.option("--json", "as_json", is_flag=True, help="Print every record error, as a JSON array.")
@click.option("--csv", "as_csv", is_flag=True, help="Print every record error, as CSV that is safe in a spreadsheet.")
@click.option("--causes", "grouped", is_flag=True, help="With --json: print the causes, each with a traceback.")
@with_client
async def errors(client: Client, run: str, as_json: bool, as_csv: bool, grouped: bool) -> None:
    """Show why records failed, grouped by cause."""
    if as_csv and (as_json or grouped):
        raise InvalidInput("--csv prints every record error, and cannot be combined with --json or --causes.")
    found = await client.get(run)
    if as_csv:
        await error_export.write_csv(client, found)
    elif as_json and not grouped:
        await error_export.write_json(client, found)
    elif as_json:
        print_json(await client.causes(found, limit=10_000))
    else:
        causes = await client.causes(found)
        print_causes(causes)
        if (rest := found.failed - sum(cause.records for cause in causes)) > 0:
            note(f"{rest:,} more have other causes.")
        if causes:
            note(f"List them all with --csv or --json. Try them again: orchestrator runs replay {found.run_id}")


def print_causes(causes: Sequence[Cause]) -> None:
    rows = ((cause.records, cause.key, cause.message) for cause in causes)
    print_table(("records", "first key", "cause"), rows, empty="No record has failed.", width=300)


def _print_state(run: Run, as_json: bool) -> None:
    if as_json:
        return print_json(run)
    click.echo(f"The run {run.run_id} is {run.state}" + (f", at {share(run)} records." if share(run) else "."))


@runs.command()
@run_argument
@json_option
@with_client
async def pause(client: Client, run: str, as_json: bool) -> None:
    """Pause a run. Pages under way commit, and no other begins."""
    _print_state(await client.pause(run), as_json)


@runs.command()
@run_argument
@json_option
@with_client
async def resume(client: Client, run: str, as_json: bool) -> None:
    """Resume a paused run."""
    _print_state(await client.resume(run), as_json)


@runs.command()
@run_argument
@json_option
@with_client
async def cancel(client: Client, run: str, as_json: bool) -> None:
    """End a run. Pages under way are rolled back, and `replay` takes up what is left."""
    _print_state(await client.cancel(run), as_json)


@runs.command()
@run_argument
@wait_option
@json_option
@with_client
async def replay(client: Client, run: str, wait: bool, as_json: bool) -> None:
    """Start a linked run over the failed records and the unread remainder, never the successes."""
    now = new_id()
    linked = await client.replay(run)
    if linked.run_id > now:  # Run ids are ordered by time.
        headline = f"Started the run {linked.run_id}, a replay of {linked.parent_id}."
    else:
        headline = f"Started nothing: the run {linked.run_id} is its replay already, and is {linked.state}."
    await report_start(client, linked, headline, wait=wait, as_json=as_json)
