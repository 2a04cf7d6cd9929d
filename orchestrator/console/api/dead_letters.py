"""Reviewing dead letters, and replaying or discarding them."""

from dataclasses import dataclass
from typing import Literal

from orchestrator.console.endpoints import Call, Section
from orchestrator.store.dead_letters import Letter

section = Section("Dead letters")


@dataclass
class Unresolved:
    id: str
    error: str


@dataclass
class Resolution:
    done: int
    refused: list[Unresolved]


@section.on("GET", "/dead-letters", covers="dead_letters")
async def list_dead_letters(
    call: Call,
    state: Literal["open", "replayed", "discarded", "all"] = "open",
    kind: str | None = None,
    job: str | None = None,
    run_id: str | None = None,
    before: str | None = None,
    limit: int = 50,
) -> list[Letter]:
    """Newest first. For the next list, pass the last `id` as `before`."""
    return await call.client.dead_letters(
        state=None if state == "all" else state, kind=kind, job=job, run_id=run_id, before=before, limit=limit
    )


@section.on("POST", "/dead-letters/resolve", covers="resolve_dead_letters")
async def resolve_dead_letters(
    call: Call,
    action: Literal["replay", "discard"],
    kind: str | None = None,
    job: str | None = None,
    run_id: str | None = None,
) -> Resolution:
    """Replays or discards every open dead letter that matches. With no filter, that is all of them."""
    done, refused = await call.client.resolve_dead_letters(replay=action == "replay", kind=kind, job=job, run_id=run_id)
    return Resolution(len(done), [Unresolved(letter.id, error) for letter, error in refused])


@section.on("GET", "/dead-letters/{id}", covers="dead_letter")
async def get_dead_letter(call: Call, id: str) -> Letter:
    """One dead letter. Its payload is never shown."""
    return await call.client.dead_letter(id)


@section.on("POST", "/dead-letters/{id}/replay", covers="replay_dead_letter")
async def replay_dead_letter(call: Call, id: str) -> Letter:
    """Tries it again. `replay_id` is then the run that took it up."""
    return await call.client.replay_dead_letter(id)


@section.on("POST", "/dead-letters/{id}/discard", covers="discard_dead_letter")
async def discard_dead_letter(call: Call, id: str) -> Letter:
    """Closes it without trying again."""
    return await call.client.discard_dead_letter(id)
