"""Starting, reading and steering runs."""

import asyncio
from collections.abc import AsyncIterator
from typing import Annotated, Any

from pydantic import AwareDatetime, Field
from pydantic_core import to_json
from starlette.responses import Response, StreamingResponse

from orchestrator.console.endpoints import Call, Section
from orchestrator.errors import NotFound
from orchestrator.store.record_errors import Cause, RecordError
from orchestrator.store.runs import Run

section = Section("Runs")
_KEEP_ALIVE = 15.0


@section.on("POST", "/runs", covers="start")
async def start_run(
    call: Call,
    job: str,
    params: dict[str, Any] | None = None,
    ids: list[Any] | None = None,
    id: str | None = None,
    limit: int | None = None,
    page_size: int | None = None,
    start_at: AwareDatetime | None = None,
    delay: str | float | None = None,
    unique_key: str | None = None,
    traceparent: str | None = None,
) -> Run:
    """Starts a run. A repeated `id`, or a `unique_key` that a live run holds, starts nothing and returns that run."""
    run = await call.client.start(
        job, params, ids=ids, id=id, limit=limit, page_size=page_size, start_at=start_at, delay=delay,
        unique_key=unique_key, traceparent=traceparent,
    )  # fmt: skip
    return await call.client.get(run)


@section.on("POST", "/batches", covers="start_many")
async def start_runs(
    call: Call, job: str, params: Annotated[list[dict[str, Any]], Field(max_length=10_000)], id: str | None = None
) -> list[Run]:
    """Starts one run for each set of parameters. With an `id`, it is safe to repeat. The answer leaves out `params`."""
    return await call.client.start_many(job, params, id=id)


@section.on("GET", "/runs", covers="runs")
async def list_runs(
    call: Call,
    job: str | None = None,
    state: str | None = None,
    schedule: str | None = None,
    parent_id: str | None = None,
    before: str | None = None,
    limit: int = 50,
) -> list[Run]:
    """Newest first. For the next list, pass the last `run_id` as `before`."""
    return await call.client.runs(
        job=job, state=state, schedule=schedule, parent_id=parent_id, before=before, limit=limit
    )


@section.on("GET", "/runs/{run}", covers="get")
async def get_run(call: Call, run: str) -> Run:
    """One run, by its run id or command id."""
    return await call.client.get(run)


@section.on("GET", "/commands/{command_id:path}")
async def get_run_by_command(call: Call, command_id: str) -> Run:
    """The run that a command started. The id may hold slashes."""
    return await call.client.get(command_id)


@section.on("GET", "/runs/{run}/wait", covers="wait")
async def wait_for_run(call: Call, run: str, timeout: Annotated[float, Field(ge=0, le=300)] = 30) -> Run:
    """Answers when the run ends, or after `timeout` seconds with `finished_at` still null."""
    ended = asyncio.create_task(call.client.wait(await call.client.get(run)))
    try:
        await _until(ended, call, timeout)
        return ended.result() if ended.done() else await call.client.get(run)
    finally:
        ended.cancel()


@section.on("GET", "/runs/{run}/events", covers="follow")
async def follow_run(call: Call, run: str) -> Response:
    """Server-sent events whose data is the run: now, on each change seen, and at its end, which closes the stream.

    A `Last-Event-ID` that is the final event's gets 204, which stops an `EventSource` from reconnecting.
    """
    found = await call.client.get(run)
    if found.is_final and call.headers.get("last-event-id") == str(found.sequence):
        return Response(status_code=204)
    headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
    return StreamingResponse(_events(call, found), headers=headers, media_type="text/event-stream")


async def _events(call: Call, run: Run) -> AsyncIterator[bytes]:
    changes = call.client.follow(run)
    change = asyncio.ensure_future(anext(changes))
    try:
        while not call.closing.is_set():
            await _until(change, call, _KEEP_ALIVE)
            if change.done():
                run = change.result()
                yield b"id: %d\ndata: %s\n\n" % (run.sequence, to_json(run))
                change = asyncio.ensure_future(anext(changes))
            else:
                yield b": still here\n\n"
    except StopAsyncIteration, NotFound:
        return
    finally:
        change.cancel()


async def _until(result: asyncio.Future[Any], call: Call, timeout: float) -> None:
    closing = asyncio.create_task(call.closing.wait())
    try:
        await asyncio.wait([result, closing], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
    finally:
        closing.cancel()


@section.on("GET", "/runs/{run}/causes", covers="causes")
async def list_causes(call: Call, run: str, limit: int = 100) -> list[Cause]:
    """The record errors grouped by cause, commonest first."""
    return await call.client.causes(run, limit=limit)


@section.on("GET", "/runs/{run}/errors", covers="errors")
async def list_errors(call: Call, run: str, after: int = 0, limit: int = 1000) -> list[RecordError]:
    """One for each failed record. For the next list, pass the last `id` as `after`."""
    return await call.client.errors(run, after=after, limit=limit)


@section.on("POST", "/runs/{run}/pause", covers="pause")
async def pause_run(call: Call, run: str) -> Run:
    """Pages under way commit, and no other begins."""
    return await call.client.pause(run)


@section.on("POST", "/runs/{run}/resume", covers="resume")
async def resume_run(call: Call, run: str) -> Run:
    """Lets a paused run go on."""
    return await call.client.resume(run)


@section.on("POST", "/runs/{run}/cancel", covers="cancel")
async def cancel_run(call: Call, run: str) -> Run:
    """Ends the run. Pages under way are rolled back."""
    return await call.client.cancel(run)


@section.on("POST", "/runs/{run}/replay", covers="replay")
async def replay_run(call: Call, run: str) -> Run:
    """Starts, and returns, a linked run over the failed records and the unread remainder."""
    return await call.client.replay(run)
