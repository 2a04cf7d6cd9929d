"""Following a run to its end, for `--wait` and the demo."""

import asyncio
import contextlib
import sys
import time
from collections.abc import Callable, Iterator

import click
lazy from rich.console import Console
lazy from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
lazy from rich.table import Column

from orchestrator.cli.main import INTERRUPTED
from orchestrator.cli.operations import cell, note, print_json
from orchestrator.client import Client
from orchestrator.durations import in_words
from orchestrator.store.runs import Run

RECORDS_FAILED = 3
_LINE_EVERY = 2.0

wait_option = click.option(
    "--wait", is_flag=True, help="Show progress to the end. Exit 0 if all went well, 3 if records failed, else 1."
)


def counts(run: Run) -> str:
    return f"{run.success:,} succeeded, {run.failed:,} failed, {run.skipped:,} skipped"


def settled(run: Run) -> int:
    return run.success + run.failed + run.skipped


def share(run: Run) -> str:
    """Empty with nothing to count, as for a job with no source, where 0/0 would suggest that nothing was done."""
    if not settled(run) and not run.total:
        return ""
    return f"{settled(run):,}" + ("" if run.total is None else f"/{run.total:,}")


def ending(run: Run) -> str:
    took = in_words((run.updated_at - run.created_at).total_seconds())
    summary = f"{run.phase} {'in' if run.state == 'completed' else 'after'} {took}"
    summary += f": {counts(run)}." if share(run) else "."
    return f"{summary} {cell(run.message)}" if run.state == "failed" else summary


async def follow(client: Client, run: Run) -> Run:
    """Draws a bar on a terminal. Elsewhere it writes a line now and then."""
    with _bar() if sys.stderr.isatty() else _lines() as show:
        async for latest in client.follow(run):
            show(run := latest)
    return run


async def report_start(client: Client, run: Run, headline: str, *, wait: bool, as_json: bool) -> None:
    """What `start` and `runs replay` print and exit with."""
    click.echo(headline, err=as_json)
    if not run.is_final:
        await _explain_standstill(client, run)
    if wait:
        try:
            run = await follow(client, run)
        except asyncio.CancelledError:  # Ctrl-C
            note(f"Stopped waiting, but the run goes on. To end it: orchestrator runs cancel {run.run_id}")
            raise click.exceptions.Exit(INTERRUPTED) from None
        click.echo(ending(run), err=as_json)
        if run.state == "completed" and not share(run) and (await client.job(run.job)).definition["source"]:
            note("It found no records to work on.")
        if run.failed:
            note(f"See why: orchestrator runs errors {run.run_id}")
    if as_json:
        print_json(run)
    if wait:
        raise click.exceptions.Exit(1 if run.state != "completed" else RECORDS_FAILED if run.failed else 0)


async def _explain_standstill(client: Client, run: Run) -> None:
    job = await client.job(run.job)
    if job.paused:
        note(f"The job is paused, so the run waits for: orchestrator jobs resume {job.job}")
    elif not job.workers:
        note("No worker for this job is up, so the run waits for one.")


def _activity(run: Run) -> str:
    if run.phase in ("Retrying", "PageFailed"):
        return f"{run.phase}: {cell(run.message, 150)}"
    return "Paused" if run.state == "paused" else "" if share(run) else run.state.capitalize()


@contextlib.contextmanager
def _lines() -> Iterator[Callable[[Run], None]]:
    written = time.monotonic()

    def show(run: Run) -> None:
        nonlocal written
        if not run.is_final and (run.state == "paused" or time.monotonic() - written >= _LINE_EVERY):
            written = time.monotonic()
            tally = share(run) and f"{share(run)} records: {counts(run)}. "
            note(f"{tally}{_activity(run)}".rstrip())

    yield show


@contextlib.contextmanager
def _bar() -> Iterator[Callable[[Run], None]]:
    status = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, ratio=1))
    with Progress(
        BarColumn(24), TimeElapsedColumn(), status, console=Console(stderr=True), expand=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task("", total=None)

        def show(run: Run) -> None:
            tally = share(run) and f"{share(run)} records, {run.failed:,} failed  "
            bar.update(task, completed=settled(run), total=run.total, description=tally + _activity(run))

        yield show
