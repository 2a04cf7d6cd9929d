"""Recurring schedules. A name may hold slashes."""

from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from orchestrator.console.endpoints import Call, Section
from orchestrator.schedule_file import Overlap
from orchestrator.store.runs import Run
from orchestrator.store.schedules_apply import Applied
from orchestrator.store.schedules_view import Schedule

section = Section("Schedules")


@dataclass
class ScheduleFile:
    problem: str | None


@section.on("GET", "/schedules", covers="schedules")
async def list_schedules(
    call: Call,
    job: str | None = None,
    search: str | None = None,
    after: str | None = None,
    limit: Annotated[int, Field(ge=1, le=10_000)] = 50,
) -> list[Schedule]:
    """By name. `search` is any part of a name. For the next list, pass the last `name` as `after`."""
    return await call.client.schedules(job=job, search=search, after=after, limit=limit)


@section.on("PUT", "/schedules", covers="apply_schedules")
async def apply_schedules(call: Call, schedules: dict[str, dict[str, Any]], dry_run: bool = False) -> Applied:
    """Applies a schedule file's `[schedules]` table. Schedules that only an earlier file had are disabled."""
    return await call.client.apply_schedules(schedules, dry_run=dry_run)


@section.on("GET", "/schedule-count", covers="count_schedules")
async def count_schedules(call: Call) -> int:
    """How many schedules there are."""
    return await call.client.count_schedules()


@section.on("GET", "/schedule-file", covers="schedule_file_problem")
async def get_schedule_file(call: Call) -> ScheduleFile:
    """Why core cannot use the file it watches, if it cannot."""
    return ScheduleFile(await call.client.schedule_file_problem())


@section.on("POST", "/schedules/{name:path}/trigger", covers="trigger_schedule")
async def trigger_schedule(call: Call, name: str) -> Run:
    """Starts a run now. The schedule's next run stays."""
    return await call.client.trigger_schedule(name)


@section.on("POST", "/schedules/{name:path}/enable", covers="enable_schedule")
async def enable_schedule(call: Call, name: str) -> Schedule:
    """It goes on from its next slot."""
    return await call.client.enable_schedule(name)


@section.on("POST", "/schedules/{name:path}/disable", covers="disable_schedule")
async def disable_schedule(call: Call, name: str) -> Schedule:
    """Until it is enabled. A run under way goes on."""
    return await call.client.disable_schedule(name)


@section.on("GET", "/schedules/{name:path}", covers="schedule")
async def get_schedule(call: Call, name: str) -> Schedule:
    """One schedule."""
    return await call.client.schedule(name)


@section.on("PUT", "/schedules/{name:path}", covers="set_schedule")
async def set_schedule(
    call: Call,
    name: str,
    job: str,
    every: str | float | None = None,
    cron: str | None = None,
    timezone: str | None = None,
    params: dict[str, Any] | None = None,
    overlap: Overlap = "skip",
    jitter: str | float = 0,
    enabled: bool = True,
) -> Schedule:
    """Creates or replaces one schedule."""
    return await call.client.set_schedule(
        name, job, every=every, cron=cron, timezone=timezone, params=params, overlap=overlap, jitter=jitter,
        enabled=enabled,
    )  # fmt: skip


@section.on("DELETE", "/schedules/{name:path}", covers="remove_schedule")
async def remove_schedule(call: Call, name: str) -> Schedule:
    """Retires a schedule that did not come from a file. It keeps its history."""
    return await call.client.remove_schedule(name)
