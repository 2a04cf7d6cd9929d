"""`jobs`."""

import click

from orchestrator.cli.operations import json_option, print_json, print_table, with_client
from orchestrator.client import Client
from orchestrator.store.catalog import JobInfo


@click.group()
def jobs() -> None:
    """List, pause and resume jobs."""


@jobs.command("list")
@json_option
@with_client
async def list_jobs(client: Client, as_json: bool) -> None:
    """List the jobs that workers have registered."""
    found = await client.jobs()
    if as_json:
        return print_json(found)
    print_table(
        ("job", "state", "workers", "queue", "source", "description"),
        map(_row, found),
        empty="No worker has registered a job yet. Start one: orchestrator worker APP",
    )


def _row(job: JobInfo) -> tuple[object, ...]:
    source = job.definition["table"] or job.definition["source"]
    summary = job.definition["description"].partition("\n")[0]
    return job.job, "paused" if job.paused else "active", job.workers, job.queue, source, summary


@jobs.command()
@click.argument("job")
@json_option
@with_client
async def pause(client: Client, job: str, as_json: bool) -> None:
    """Pause every run of a job. Pages under way commit. New runs can be started, and wait."""
    _print_state(await client.pause_job(job), as_json)


@jobs.command()
@click.argument("job")
@json_option
@with_client
async def resume(client: Client, job: str, as_json: bool) -> None:
    """Resume a paused job."""
    _print_state(await client.resume_job(job), as_json)


def _print_state(job: JobInfo, as_json: bool) -> None:
    if as_json:
        return print_json(job)
    click.echo(f"The job {job.job} is {'paused' if job.paused else 'active'}.")
