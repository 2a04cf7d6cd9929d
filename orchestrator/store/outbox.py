"""The relay's side of the outbox."""

import re
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from orchestrator.store.database import Connection, Queries, qualify
from orchestrator.store.runs import UUID

Kind = Literal["work", "status", "dead-letter"]

_COLUMNS = {"work": "continuations", "status": "statuses", "dead-letter": "dead_letters"}
_ROWS, _EVENTS = 1000, 1000
_NOTICE = re.compile(rf"(\d{{1,18}}) ({UUID.pattern}) (\S+) (\d{{1,9}}) (\d{{1,18}}) (\d{{1,9}})")


class Notice(NamedTuple):
    """A row of the outbox, as its notification gave it."""

    id: int
    job: str
    continuation: tuple[Any, ...]


async def read_outbox(queries: Queries, kind: Kind) -> tuple[list[int], list[Any], bool]:
    """The oldest rows' ids, their events in order, and whether more may be waiting."""
    rows = await queries.fetch(
        f"""
        SELECT id, {_COLUMNS[kind]} FROM (
            SELECT *, sum(size) OVER (ORDER BY id ROWS UNBOUNDED PRECEDING) - size AS before
            FROM (SELECT * FROM ns.outbox WHERE kind = '{kind}' ORDER BY id LIMIT {_ROWS}) oldest
        ) counted WHERE before < {_EVENTS} ORDER BY id
        """
    )
    events = [event for row in rows for event in row[1]]
    return [row[0] for row in rows], events, len(rows) == _ROWS or len(events) >= _EVENTS


async def delete_from_outbox(queries: Queries, kind: Kind, ids: Sequence[int]) -> None:
    """Not flushed: if a crash undoes it, the events are only sent again."""
    await queries.execute(
        """
        WITH sent AS (DELETE FROM ns.outbox WHERE kind = $1 AND id = ANY ($2::bigint[]))
        SELECT set_config('synchronous_commit', 'off', true)
        """,
        kind,
        ids,
    )


async def listen_for_work(connection: Connection, namespace: str, hear: Callable[[Notice | None], None]) -> None:
    await connection.add_listener(qualify("ns.outbox", namespace), lambda *heard: hear(_notice(str(heard[-1]))))


def _notice(payload: str) -> Notice | None:
    if not (found := _NOTICE.fullmatch(payload)):
        return None
    id, run_id, job, *numbers = found.groups()
    return Notice(int(id), job, (run_id, job, *map(int, numbers), None))
