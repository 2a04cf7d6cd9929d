"""What the console's pages show beyond the client's operations."""

import re
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field

from orchestrator.client import Client
from orchestrator.console.endpoints import Call, Section
from orchestrator.console.guard import Access
from orchestrator.console.problems import Problem, find_problems
from orchestrator.errors import Conflict, NotFound
from orchestrator.monitoring.holdups import Holdup, Row, with_holdups
from orchestrator.store import insight, insight_runs
from orchestrator.store.diagnosis import COUNT_LIMIT, read_vitals
from orchestrator.store.insight import Bucket, JobUsage, Pulse, ResourceInfo, WorkerInfo
from orchestrator.store.insight_runs import Incident, Lane
from orchestrator.store.runs import Run

section = Section("Console")
Hours = Annotated[int, Field(ge=1, le=24)]
Action = Literal["pause", "resume", "cancel", "replay"]
_LIVE_ACTIONS: dict[str, list[Action]] = {"running": ["pause", "cancel"], "paused": ["resume", "cancel"]}
_LIVE_READ, _LIVE_SHOWN = 100, 10


@dataclass
class Session:
    access: Access
    namespace: str
    now: datetime


@dataclass
class Overview:
    """Ages are in seconds, and counts stop at `count_limit`. `live` has some live runs, held-up ones first."""

    problems: list[Problem]
    live: list[Row]
    workers: list[WorkerInfo]
    resources: list[ResourceInfo]
    running_runs: int
    paused_runs: int
    ready_pages: int
    open_dead_letters: int
    count_limit: int
    backlog_age: float
    outbox_age: float
    heartbeat_age: float | None


@dataclass
class Story:
    """`actions` are those that the run's state allows. A completed run has no lanes."""

    run: Run
    holdup: Holdup | None
    actions: list[Action]
    lanes: list[Lane]


async def _pulse(call: Call) -> Pulse:
    return await insight.read_pulse(call.client.database, call.client.settings.lease)


@section.on("GET", "/session")
async def get_session(call: Call) -> Session:
    """What the caller may do, and the database's time."""
    return Session(call.access, call.client.settings.namespace, (await _pulse(call)).now)


@section.on("GET", "/overview")
async def get_overview(call: Call) -> Overview:
    """The state of the whole deployment, and what needs attention."""
    client, pulse, vitals = call.client, await _pulse(call), await read_vitals(call.client.database)
    runs = await _some_live_runs(client)
    order = ("error", "warning", None, "info")
    live = sorted(await with_holdups(client, runs, pulse), key=lambda row: order.index(row.holdup and row.holdup.level))
    working = [job for job in vitals.jobs if not job.paused]
    return Overview(
        problems=await find_problems(client, vitals, pulse, live),
        live=live[:_LIVE_SHOWN],
        workers=await insight.list_workers(client.database),
        resources=await insight.list_resources(client.database),
        running_runs=vitals.running_runs,
        paused_runs=vitals.paused_runs,
        ready_pages=sum(job.ready_lanes for job in working),
        open_dead_letters=vitals.open_dead_letters,
        count_limit=COUNT_LIMIT,
        backlog_age=max((job.backlog_age for job in working), default=0),
        outbox_age=vitals.outbox_age,
        heartbeat_age=vitals.heartbeat_age,
    )


async def _some_live_runs(client: Client) -> list[Run]:
    """The newest, and the oldest too: a run that is stuck is soon older than any that move."""
    runs = await client.runs(state="running", limit=_LIVE_READ)
    if len(runs) == _LIVE_READ:
        before = min(runs[-1].run_id, await insight_runs.running_run_at(client.database, _LIVE_READ) or runs[-1].run_id)
        runs += await client.runs(state="running", before=before, limit=_LIVE_READ)
    return runs + await client.runs(state="paused", limit=_LIVE_SHOWN)


@section.on("GET", "/throughput")
async def get_throughput(call: Call, hours: Hours = 1, job: str | None = None) -> list[Bucket]:
    """Pages, records, retries and failed runs in sixty buckets, oldest first."""
    return await insight.read_throughput(call.client.database, hours, job)


@section.on("GET", "/usage")
async def get_usage(call: Call, hours: Hours = 24) -> list[JobUsage]:
    """What each job's pages have cost: time, queries and rows written."""
    return await insight.read_usage(call.client.database, hours)


@section.on("GET", "/holdups")
async def list_holdups(
    call: Call,
    job: str | None = None,
    state: str | None = None,
    schedule: str | None = None,
    parent_id: str | None = None,
    before: str | None = None,
    limit: Annotated[int, Field(ge=1, le=500)] = 50,
) -> list[Row]:
    """The list of runs, each with the reason why it is not moving, if there is one."""
    runs = await call.client.runs(
        job=job, state=state, schedule=schedule, parent_id=parent_id, before=before, limit=limit
    )
    return await with_holdups(call.client, runs, await _pulse(call))


@section.on("GET", "/search")
async def search_runs(call: Call, text: str) -> Run:
    """By run id or command id, or else, among the newest 100,000 runs, by the short id that the pages show."""
    try:
        return await call.client.get(text)
    except NotFound:
        is_short_id = re.fullmatch(r"[0-9a-f]{8,12}", text.lower())
        found = await insight_runs.ids_ending_in(call.client.database, text.lower()) if is_short_id else []
        if not found:
            raise
    if len(found) > 1:
        raise Conflict(f"More than one run id ends in {text}. Give more of it.")
    return await call.client.get(found[0])


@section.on("GET", "/runs/{run}/story")
async def get_story(call: Call, run: str) -> Story:
    """A run with its lanes, why it is not moving, and what can be done with it."""
    database, found = call.client.database, await call.client.get(run)
    [row] = await with_holdups(call.client, [found], await _pulse(call))
    actions: list[Action] = ["replay"] if await insight_runs.can_replay(database, found) else []
    lanes = await insight_runs.list_lanes(database, found.run_id)
    return Story(found, row.holdup, _LIVE_ACTIONS.get(found.state, actions), lanes)


@section.on("GET", "/runs/{run}/timeline")
async def get_timeline(call: Call, run: str, before: int | None = None, limit: int = 50) -> list[Incident]:
    """Retries, dead pages, crashes and pauses, newest first. For the next list, pass the last `id` as `before`."""
    return await insight_runs.list_incidents(call.client.database, (await call.client.get(run)).run_id, before, limit)
