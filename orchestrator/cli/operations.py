"""What the commands that call the client share: the connection, `--json` and tables."""

import asyncio
import dataclasses
import errno
import functools
import gc
import json
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any

import asyncpg
import click

from orchestrator.client import Client
from orchestrator.errors import OrchestratorError, Unavailable
from orchestrator.jobs.text import clean
from orchestrator.store.database import is_outage

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
limit_option = click.option(
    "--limit", type=click.IntRange(1, 10_000), default=50, show_default=True, help="The most to list."
)


def with_client(operation: Callable[..., Awaitable[None]]) -> Callable[..., None]:
    """Turns `async def command(client, ...)` into a click callback."""

    async def connected(**arguments: Any) -> None:
        async with Client() as client:
            try:
                await operation(client, **arguments)
            except Exception as error:
                if isinstance(error, BrokenPipeError):
                    raise  # The reader has what it wanted, as with `| head`. Click exits quietly.
                if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                    raise OrchestratorError(f"Cannot write the output: {error.strerror}.") from error
                if is_outage(error):
                    raise Unavailable(f"Lost PostgreSQL: {cell(str(error)) or 'no answer in time'}") from error
                if isinstance(error, asyncpg.PostgresError):
                    raise OrchestratorError(f"PostgreSQL refused: {cell(str(error))}") from error
                raise

    @functools.wraps(operation)
    def callback(**arguments: Any) -> None:
        gc.freeze()  # Spares the exit a collection of everything that was imported.
        asyncio.run(connected(**arguments))

    return callback


def _plain(value: Any) -> Any:
    if isinstance(value, datetime):
        return value.isoformat().replace("+00:00", "Z")
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def to_json(value: Any, indent: int | None = None) -> str:
    return json.dumps(value, default=_plain, indent=indent)


def print_json(value: Any) -> None:
    click.echo(to_json(value, indent=2))


def note(text: str) -> None:
    """Advice goes to standard error, so that standard output holds only the result."""
    click.echo(text, err=True)


def cell(value: Any, limit: int = 2000) -> str:
    """One line with no control characters, since users' text must not drive the terminal."""
    if isinstance(value, datetime):
        return value.astimezone().strftime("%Y-%m-%d %H:%M:%S %Z")
    if isinstance(value, int) and not isinstance(value, bool):
        return f"{value:,}"
    return "-" if value is None else " ".join(clean(str(value), limit).split())


def print_table(headings: Sequence[str], rows: Iterable[Sequence[Any]], *, empty: str, width: int = 100) -> None:
    """`empty` is printed instead when there are no rows, and should name the next command."""
    lines = [[cell(value, width) for value in row] for row in rows]
    if not lines:
        click.echo(empty)
        return
    lines.insert(0, [heading.upper() for heading in headings])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    click.echo("\n".join("  ".join(map(str.ljust, line, widths, strict=False)).rstrip() for line in lines))


def print_fields(fields: Mapping[str, Any]) -> None:
    """Leaves out those that are None."""
    shown = {name: value for name, value in fields.items() if value is not None}
    width = max(map(len, shown))
    click.echo("\n".join(f"{name:<{width}}  {cell(value)}" for name, value in shown.items()))
