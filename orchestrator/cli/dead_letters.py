"""`dead-letters`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import click

from orchestrator.cli.operations import (
    cell,
    json_option,
    limit_option,
    note,
    print_fields,
    print_json,
    print_table,
    with_client,
)
from orchestrator.client import Client
from orchestrator.errors import Conflict, InvalidInput, NotFound
from orchestrator.store.dead_letters import KINDS, STATES, Letter


def _filter_options(command: Callable[..., None]) -> Callable[..., None]:
    command = click.option("--run", metavar="RUN", help="Only this run's.")(command)
    command = click.option("--job", help="Only this job's.")(command)
    return click.option("--kind", type=click.Choice(KINDS, case_sensitive=False))(command)


def _selection_options(command: Callable[..., None]) -> Callable[..., None]:
    command = click.option("--all", "everything", is_flag=True, help="Every open dead letter.")(command)
    return click.argument("ids", metavar="[ID]...", nargs=-1)(_filter_options(command))


async def _filters(client: Client, kind: str | None, job: str | None, run: str | None) -> dict[str, Any]:
    return {"kind": kind, "job": job, "run_id": None if run is None else (await client.get(run)).run_id}


@click.group()
def dead_letters() -> None:
    """Review, replay and discard the pages, commands and deliveries that were given up on."""


@dead_letters.command("list")
@click.option("--state", type=click.Choice([*STATES, "all"], case_sensitive=False), default="open", show_default=True)
@_filter_options
@click.option("--before", metavar="ID", help="Go on after the last one of an earlier list.")
@limit_option
@json_option
@with_client
async def list_dead_letters(
    client: Client, state: str, before: str | None, limit: int, as_json: bool, **chosen: Any
) -> None:
    """List dead letters, newest first."""
    filters = await _filters(client, **chosen)
    letters = await client.dead_letters(state=None if state == "all" else state, before=before, limit=limit, **filters)
    if as_json:
        return print_json(letters)
    print_table(
        ("id", "time", "state", "kind", "job", "reason"),
        ((letter.id, letter.time, letter.state, letter.kind, letter.job, _reason(letter)) for letter in letters),
        empty="No open dead letter matches. Add --state all for the rest." if state == "open" else "None matches.",
    )
    if len(letters) == limit:
        note(f"For older ones, add: --before {letters[-1].id}")


@dead_letters.command()
@click.argument("id")
@json_option
@with_client
async def show(client: Client, id: str, as_json: bool) -> None:
    """Show a dead letter."""
    letter = await client.dead_letter(id)
    if as_json:
        return print_json(letter)
    # An offset is pasted into other tools, so it gets no separators.
    print_fields(dataclasses.asdict(letter) | {"offset": None if letter.offset is None else str(letter.offset)})


@dead_letters.command()
@_selection_options
@json_option
@with_client
async def replay(client: Client, **arguments: Any) -> None:
    """Try dead letters again: those named, or every open one that matches. It is safe to repeat."""
    await _resolve(client, replay=True, **arguments)


@dead_letters.command()
@_selection_options
@json_option
@with_client
async def discard(client: Client, **arguments: Any) -> None:
    """Close dead letters without a replay: those named, or every open one that matches."""
    await _resolve(client, replay=False, **arguments)


async def _resolve(
    client: Client, *, replay: bool, ids: Sequence[str], everything: bool, as_json: bool, **chosen: Any
) -> None:
    """One that is refused does not stop the others, but the exit code is then 1."""
    if bool(ids) == (everything or any(value is not None for value in chosen.values())):
        raise InvalidInput("Name dead letters by id, or else choose them with --all, --kind, --job or --run.")
    if ids:
        done, problems = await _resolve_named(client, ids, replay)
    else:
        done, refused = await client.resolve_dead_letters(replay=replay, **await _filters(client, **chosen))
        problems = [f"{letter.id}: {reason}" for letter, reason in refused]
    if as_json and len(ids) != 1:
        print_json(done)
    elif not done and not problems:
        click.echo("No open dead letter matches.")
    else:
        for letter in done:
            print_json(letter) if as_json else click.echo(_outcome(letter))
    for problem in problems:
        note(f"Error: {cell(problem)}")
    if problems:
        raise click.exceptions.Exit(1)


async def _resolve_named(client: Client, ids: Sequence[str], replay: bool) -> tuple[list[Letter], list[str]]:
    done, problems = [], []
    for id in ids:
        try:
            done.append(await (client.replay_dead_letter if replay else client.discard_dead_letter)(id))
        except (Conflict, InvalidInput, NotFound) as error:
            problems.append(str(error) if id in str(error) or len(ids) == 1 else f"{id}: {error}")
    return done, problems


def _outcome(letter: Letter) -> str:
    return f"{letter.id} is {letter.state}" + (f", by the run {letter.replay_id}." if letter.replay_id else ".")


def _reason(letter: Letter) -> str:
    return f"{letter.subscriber}: {letter.reason}" if letter.subscriber else letter.reason
