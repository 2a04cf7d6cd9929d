"""Writes every record error of a run, a thousand at a time."""

import csv
import re
import sys
from collections.abc import AsyncIterator
from datetime import datetime

from orchestrator.cli.operations import to_json
from orchestrator.client import Client
from orchestrator.store.record_errors import RecordError
from orchestrator.store.runs import Run

_COLUMNS = ("key", "cause", "message", "lane", "page", "attempt", "at", "replay_id")
# A spreadsheet that expects another delimiter also begins a cell after a semicolon, a tab or a line break.
_FORMULA = re.compile(r"""(?:^|(?<=[;\t\n\r]))(?=[ "]{0,100}+[=+\-@\uff1d\uff0b\uff0d\uff20])|^(?=\s)""")


async def write_json(client: Client, run: Run) -> None:
    separator = "\n"
    sys.stdout.write("[")
    async for error in _all_errors(client, run):
        sys.stdout.write(separator + to_json(error))
        separator = ",\n"
    print("\n]", flush=True)


async def write_csv(client: Client, run: Run) -> None:
    writer = csv.writer(sys.stdout)
    writer.writerow(_COLUMNS)
    async for error in _all_errors(client, run):
        writer.writerow([inert(getattr(error, column)) for column in _COLUMNS])
    sys.stdout.flush()


def inert(value: object) -> object:
    """An apostrophe keeps a spreadsheet from running text as a formula. A negative number needs none."""
    if isinstance(value, datetime):
        return value.isoformat(timespec="seconds")
    return _FORMULA.sub("'", value) if isinstance(value, str) and not re.fullmatch(r"-[0-9]+", value) else value


async def _all_errors(client: Client, run: Run) -> AsyncIterator[RecordError]:
    after = 0
    while errors := await client.errors(run, after=after):
        for error in errors:
            yield error
        after = errors[-1].id
