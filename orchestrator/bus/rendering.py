"""Messages for the two events that every page makes. Going through their models would cost several times more."""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Any

import orjson

from orchestrator.bus.base import Message
from orchestrator.bus.wire import headers, lane_key

CLAIMED = b'"claimed":true}'
"""How a continuation ends when nobody needs to act on it."""


def _iso(moment: datetime) -> str:
    return moment.isoformat().replace("+00:00", "Z")


def _json(event: dict[str, Any]) -> bytes:
    """A copy, because orjson's own result keeps a buffer of 8 kB, and thousands are alive at once."""
    return bytes(memoryview(orjson.dumps(event)))


def status_messages(statuses: Iterable[Sequence[Any]]) -> list[Message]:
    """From values of the SQL type `status`."""
    messages: list[Message] = []
    last_at, time = None, ""
    for status in statuses:
        uuid, job, command, phase, sequence, message, total, success, failed, skipped, parent, schedule, trace, at = (
            status
        )
        if at != last_at:
            last_at, time = at, _iso(at)
        run_id = str(uuid)
        id = f"{run_id}:{sequence}"
        event = {
            "type": "JobStatus",
            "id": id,
            "time": time,
            "run_id": run_id,
            "job": job,
            "command_id": command,
            "phase": phase,
            "sequence": sequence,
            "message": message,
            "total": total,
            "success": success,
            "failed": failed,
            "skipped": skipped,
            "parent_id": parent and str(parent),
            "schedule": schedule,
            "traceparent": trace,
        }
        messages.append((run_id.encode(), _json(event), headers("JobStatus", id, time, trace)))
    return messages


def continuation_messages(continuations: Iterable[Sequence[Any]]) -> list[Message]:
    """From values of the SQL type `continuation`. A seventh value says that the page is claimed already."""
    messages: list[Message] = []
    time = _iso(datetime.now(UTC))
    for uuid, job, lane, page, attempt, cursor, *claimed in continuations:
        run_id = str(uuid)
        key = lane_key(run_id, lane)
        id = f"{key}:{page}:{attempt}"
        event = {
            "type": "Continuation",
            "id": id,
            "time": time,
            "run_id": run_id,
            "job": job,
            "lane": lane,
            "page": page,
            "attempt": attempt,
            "cursor": orjson.Fragment(cursor) if cursor and len(cursor) <= 1000 else None,
            "claimed": claimed == [True],
        }
        messages.append((key.encode(), _json(event), headers("Continuation", id, time)))
    return messages
