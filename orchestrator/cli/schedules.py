"""`schedules list`, `show`, `apply`, `enable`, `disable` and `trigger`."""

import json
from collections import Counter
from pathlib import Path

import click

from orchestrator.cli.operations import cell, json_option, print_fields, print_json, print_table, with_client
from orchestrator.client import Client
from orchestrator.durations import in_words

_TABLE_ROWS = 200
_MARKS = {"added": "+", "restored": "+", "changed": "~", "removed": "-"}


@click.group()
def schedules() -> None:
    """List, apply, enable, disable and trigger schedules."""


@schedules.command("list")
@click.option("--job", help="Only this job's schedules.")
@click.option("--search", metavar="TEXT", help="Only names that contain this.")
@click.option("--after", metavar="NAME", help="Go on after this name.")
@click.option("--limit", type=click.IntRange(1, 10**9), help=f"[default: {_TABLE_ROWS}, or all with --json]")
@json_option
@with_client
async def list_schedules(
    client: Client, job: str | None, search: str | None, after: str | None, limit: int | None, as_json: bool
) -> None:
    """List the schedules by name, with their next and last runs."""
    if problem := await client.schedule_file_problem():
        click.echo(f"Core is keeping the last good configuration. {cell(problem)}", err=True)
    if as_json:
        print_json(await client.schedules(job=job, search=search, after=after, limit=limit))
        return
    limit = limit or _TABLE_ROWS
    found = await client.schedules(job=job, search=search, after=after, limit=limit + 1)
    print_table(
        ["name", "job", "cadence", "state", "next run", "last run", "phase", "missed", "skipped", "last error"],
        [
            [
                *(s.name, s.job, s.cadence, s.state, s.next_run_at),
                *(s.last_run_at, s.last_phase, s.missed, s.skipped, s.last_error),
            ]
            for s in found[:limit]
        ],
        empty="No schedule matches."
        if job or search or after
        else "No schedules yet. Add some with `orchestrator schedules apply schedules.toml`.",
    )
    if len(found) > limit:
        click.echo(f"There are more. Go on with --after {found[limit - 1].name!r}, or narrow with --search.", err=True)


@schedules.command()
@click.argument("name")
@json_option
@with_client
async def show(client: Client, name: str, as_json: bool) -> None:
    """Show one schedule and its latest runs."""
    schedule = await client.schedule(name)
    if as_json:
        print_json(schedule)
        return
    print_fields(
        {
            "name": schedule.name,
            "job": schedule.job,
            "cadence": schedule.cadence,
            "params": json.dumps(schedule.params, ensure_ascii=False) if schedule.params else None,
            "overlap": schedule.overlap,
            "jitter": in_words(schedule.jitter) if schedule.jitter else None,
            "source": schedule.source,
            "state": schedule.state,
            "next run": schedule.next_run_at,
            "missed": schedule.missed,
            "skipped": schedule.skipped,
            "last skipped": schedule.last_skipped_at,
            "last error": schedule.last_error,
        }
    )
    click.echo()
    print_table(
        ["run id", "scheduled for", "started", "phase", "error"],
        [
            [run.run_id, run.scheduled_for, run.created_at, run.phase, run.last_error]
            for run in await client.runs(schedule=name, limit=10)
        ],
        empty="No runs yet. `orchestrator schedules trigger` starts one now.",
    )


@schedules.command()
@click.argument("file", type=click.Path(path_type=Path, readable=False))
@click.option("--dry-run", is_flag=True, help="Show what would change, and change nothing.")
@json_option
@with_client
async def apply(client: Client, file: Path, dry_run: bool, as_json: bool) -> None:
    """Make the schedules match FILE. Exits 1 if one of them cannot run; the others are applied all the same."""
    applied = await client.apply_schedules(file, dry_run=dry_run)
    if as_json:
        print_json(applied)
    else:
        counts = Counter(change.action for change in applied.changes) + Counter(unchanged=applied.unchanged)
        summary = ", ".join(f"{count:,} {action}" for action, count in counts.items()) or "No schedules"
        lines = [f"{_MARKS[change.action]} {change.name}: {cell(change.detail)}" for change in applied.changes]
        click.echo("\n".join([*lines, f"{summary}." + (" This was a dry run: nothing was stored." if dry_run else "")]))
    for name, error in applied.errors.items():
        click.echo(f"Error: the schedule {name!r} cannot run. {cell(error)}", err=True)
    if applied.errors:
        raise SystemExit(1)


@schedules.command()
@click.argument("name")
@json_option
@with_client
async def enable(client: Client, name: str, as_json: bool) -> None:
    """Let a schedule fire again, from its next slot."""
    schedule = await client.enable_schedule(name)
    if as_json:
        print_json(schedule)
    elif schedule.state == "error":
        click.echo(f"Enabled {schedule.name}, but it cannot run. {cell(schedule.last_error)}")
    else:
        click.echo(f"Enabled {schedule.name}. Its next run is at {cell(schedule.next_run_at)}.")


@schedules.command()
@click.argument("name")
@json_option
@with_client
async def disable(client: Client, name: str, as_json: bool) -> None:
    """Stop a schedule from firing until it is enabled, whatever is restarted or applied."""
    schedule = await client.disable_schedule(name)
    if as_json:
        print_json(schedule)
    else:
        click.echo(f"Disabled {schedule.name}.")


@schedules.command()
@click.argument("name")
@json_option
@with_client
async def trigger(client: Client, name: str, as_json: bool) -> None:
    """Start a run of a schedule now, without moving its next run."""
    run = await client.trigger_schedule(name)
    if as_json:
        print_json(run)
    else:
        click.echo(f"Started the run {run.run_id}.")
