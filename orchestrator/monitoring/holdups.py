"""Why a run is not moving."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from orchestrator.client import Client
from orchestrator.durations import in_words
from orchestrator.store.insight import Pulse
from orchestrator.store.insight_runs import Standing, read_standings
from orchestrator.store.runs import Run

Level = Literal["error", "warning", "info"]
START_CORE = "Start `orchestrator core`, or check its logs and its connection to Kafka."
START_WORKER = "Start `orchestrator worker APP` with an app that defines it."
_QUEUED_AFTER = 3.0
_SLOW_AFTER = 30.0


@dataclass
class Holdup:
    """An `error` needs a person, a `warning` may pass by itself, and `info` was asked for. `until` is the next try."""

    kind: Literal[
        "paused", "job_paused", "no_worker", "worker_lost", "breaker", "rate_limit", "slow_page", "queued", "no_core",
        "waiting",
    ]  # fmt: skip
    level: Level
    title: str
    remedy: str | None = None
    cause: str | None = None
    until: datetime | None = None


@dataclass
class Row:
    run: Run
    holdup: Holdup | None


async def with_holdups(client: Client, runs: Sequence[Run], pulse: Pulse) -> list[Row]:
    live = [run.run_id for run in runs if not run.is_final]
    standings = await read_standings(client.database, live) if live else {}
    return [Row(run, holdup_of(run, standings[run.id], pulse) if run.id in standings else None) for run in runs]


def holdup_of(run: Run, at: Standing, pulse: Pulse) -> Holdup | None:
    """The first thing that would have to change. None if the live run is moving."""
    now = pulse.now
    if run.state == "paused":
        return Holdup("paused", "info", "This run is paused", "Resume it to go on from where it stopped.")
    if at.job_paused:
        return Holdup("job_paused", "info", f"The job {run.job} is paused", "Resume the job, and its runs go on.")
    if not at.workers:
        return Holdup("no_worker", "error", f"No worker knows the job {run.job}", START_WORKER)
    if at.lost:
        remedy = "Core is about to hand it to another." if pulse.core_is_up else START_CORE
        return Holdup("worker_lost", "warning" if pulse.core_is_up else "error", "A page's worker was lost", remedy)
    only_waits = not at.running and at.ready_since is None
    if only_waits and at.waiting_until and at.waiting_until < now and not pulse.core_is_up:
        return Holdup("no_core", "error", "A page is due, and no heartbeat is waking it", START_CORE)
    if at.breaker_until:
        title, remedy = f"The breaker of {at.resource} is open", "It closes when a probe succeeds."
        until = max(at.breaker_until, at.waiting_until) if only_waits and at.waiting_until else at.breaker_until
        return Holdup("breaker", "error", title, remedy, at.resource_error, until if until > now else None)
    if at.blocked_until and at.blocked_until > now:
        return Holdup("rate_limit", "warning", f"The resource {at.resource} asked us to wait", until=at.blocked_until)
    if at.running:
        silent = (now - max(run.updated_at, at.running_since or run.updated_at)).total_seconds()
        title = f"No page has finished for {in_words(silent)}"
        remedy = "A page is under way. It is tried again if it passes the job's timeout."
        return Holdup("slow_page", "warning", title, remedy) if silent > _SLOW_AFTER else None
    if at.ready_since:
        waited = (now - at.ready_since).total_seconds()
        title = f"Waiting for a worker for {in_words(waited)}"
        remedy = "Every slot is busy. Add workers, or raise `--concurrency`."
        if at.free_slots > 0:
            remedy = "Workers have free slots. Check their logs and `/readyz`."
        return Holdup("queued", "warning", title, remedy) if waited > _QUEUED_AFTER else None
    if at.waiting_until:
        retrying = (at.waiting_attempt or 1) > 1
        title = f"Waiting for attempt {at.waiting_attempt}" if retrying else "Waiting"
        return Holdup("waiting", "warning" if retrying else "info", title, None, at.waiting_reason, at.waiting_until)
    return None
