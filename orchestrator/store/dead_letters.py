"""Pages, commands and deliveries that were given up on."""

import json
from dataclasses import dataclass, fields
from datetime import datetime
from typing import Any, Literal

from orchestrator.errors import InvalidInput, NotFound
from orchestrator.jobs.text import clean
from orchestrator.store.database import Queries, Row
from orchestrator.store.runs import UUID, page_limit
from orchestrator.store.starts import new_id

KINDS = ("page", "command", "delivery")
STATES = ("open", "replayed", "discarded")


@dataclass(slots=True)
class Letter:
    """A `DeadLetter` event, with what has been done about it."""

    id: str
    time: datetime
    state: str
    replay_id: str | None
    replayable: bool
    kind: str
    reason: str
    run_id: str | None = None
    job: str | None = None
    lane: int | None = None
    page: int | None = None
    attempt: int | None = None
    records: int | None = None
    command_id: str | None = None
    subscriber: str | None = None
    event_id: str | None = None
    topic: str | None = None
    partition: int | None = None
    offset: int | None = None


_EVENT_FIELDS = [field.name for field in fields(Letter)][5:]
_SELECT = "SELECT id::text, created_at, state, replay_id::text, payload IS NOT NULL, event::text FROM ns.dead_letters"


def _letter(row: Row) -> Letter:
    id, time, state, replay_id, has_payload, text = row
    event = json.loads(text)
    replayable = state == "open" and (has_payload or event.get("page") is not None)
    return Letter(id, time, state, replay_id, replayable, **{name: event.get(name) for name in _EVENT_FIELDS})


async def add_dead_letter(
    queries: Queries,
    kind: Literal["page", "command", "delivery"],
    reason: str,
    *,
    id: str | None = None,
    payload: str | None = None,
    **details: Any,
) -> None:
    """Stores and publishes it, unless its `id` is taken. `details` are fields of `DeadLetter`."""
    id = id or new_id()
    event = {"type": "DeadLetter", "id": id} | dict.fromkeys(_EVENT_FIELDS) | details
    event |= {"kind": kind, "reason": clean(reason)}
    await queries.execute(
        """
        WITH letter AS (
            INSERT INTO ns.dead_letters (id, created_at, kind, reason, run_id, job, event, payload)
            SELECT $1, at, $2, $3, $4, $5, format('%s,"time":%s}', left($6, -1), to_json(at))::json, $7
            FROM ns.clock() at ON CONFLICT DO NOTHING RETURNING event
        )
        INSERT INTO ns.outbox (kind, size, dead_letters) SELECT 'dead-letter', 1, ARRAY[event::text] FROM letter
        """,
        *(id, kind, event["reason"], event["run_id"], event["job"], json.dumps(event), payload),
    )


async def get_dead_letter(queries: Queries, id: str) -> Letter:
    if UUID.fullmatch(id) and (row := await queries.fetchrow(f"{_SELECT} WHERE id = $1", id)):
        return _letter(row)
    raise NotFound(f"No dead letter has the id {clean(id, 200)!r}. `orchestrator dead-letters list` shows them.")


async def list_dead_letters(
    queries: Queries,
    *,
    state: str | None = "open",
    kind: str | None = None,
    job: str | None = None,
    run_id: str | None = None,
    before: str | None = None,
    limit: int = 50,
) -> list[Letter]:
    """Newest first. `before` is the last id of the list before."""
    if state not in (None, *STATES) or kind not in (None, *KINDS):
        raise InvalidInput(
            f"A dead letter's state is one of {', '.join(STATES)}, and its kind one of {', '.join(KINDS)}."
        )
    if not all(UUID.fullmatch(id) for id in (run_id, before) if id is not None):
        raise InvalidInput("run_id and before must be ids, as the lists show them.")
    filters = {
        "state = {}": state,
        "kind = {}": kind,
        "job = {}": job,
        "run_id = {}": run_id,
        "(created_at, id) < (SELECT created_at, id FROM ns.dead_letters WHERE id = {})": before,
    }
    given = {test: clean(value) for test, value in filters.items() if value is not None}
    where = " AND ".join(test.format(f"${number}") for number, test in enumerate(given, 1)) or "true"
    sql = f"{_SELECT} WHERE {where} ORDER BY created_at DESC, dead_letters.id DESC LIMIT ${len(given) + 1}"
    return [_letter(row) for row in await queries.fetch(sql, *given.values(), page_limit(limit))]


async def lock_payload(queries: Queries, id: str) -> tuple[str, str | None]:
    """The state and payload. The lock makes a second replay wait and then see the first."""
    state, payload = (await queries.fetch("SELECT state, payload FROM ns.dead_letters WHERE id = $1 FOR UPDATE", id))[0]
    return state, payload


async def resolve_dead_letter(
    queries: Queries, id: str, state: Literal["replayed", "discarded"], replay_id: str | None = None
) -> None:
    await queries.execute(
        "UPDATE ns.dead_letters SET state = $2, replay_id = $3, resolved_at = ns.clock(), payload = NULL"
        " WHERE id = $1 AND state = 'open'",
        id,
        state,
        replay_id,
    )
