"""What needs a person's attention, worst first."""

from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.client import Client
from orchestrator.durations import in_words
from orchestrator.monitoring.holdups import START_CORE, START_WORKER, Level, Row
from orchestrator.store import insight
from orchestrator.store.diagnosis import COUNT_LIMIT, Vitals
from orchestrator.store.insight import Pulse

_LATE_OUTBOX = 15.0
_LATE_BACKLOG = 60.0
_LONG_STANDSTILL = 60.0
_OF_EACH_KIND = 5


@dataclass
class Problem:
    """`job`, `run_id` and `schedule` say where to look."""

    kind: str
    level: Level
    title: str
    remedy: str | None = None
    cause: str | None = None
    job: str | None = None
    run_id: str | None = None
    schedule: str | None = None


def _count(number: int, noun: str) -> str:
    return f"{number:,}{'+' * (number >= COUNT_LIMIT)} {noun}{'s' * (number != 1)}"


async def find_problems(client: Client, vitals: Vitals, pulse: Pulse, live: Sequence[Row]) -> list[Problem]:
    problems = [*_of_core(vitals, pulse), *_of_jobs(vitals), *_of_runs(live, pulse)]
    problems += [
        Problem("breaker", "error", f"The breaker of {name} is open", "Its jobs wait until a probe succeeds.", error)
        for name, is_open, error in vitals.breakers
        if is_open
    ]
    if cause := await client.schedule_file_problem():
        remedy = "The last good version stays in force."
        problems.append(Problem("schedule_file", "error", "Core cannot use its schedule file", remedy, cause))
    problems += [
        Problem("schedule", "error", f"The schedule {name} cannot run", cause=error, schedule=name)
        for name, error in await insight.broken_schedules(client.database, _OF_EACH_KIND)
    ]
    problems += [
        Problem("failed", "warning", f"{_count(runs, 'run')} of {job} failed in the last day", None, cause, job, run_id)
        for job, runs, run_id, cause in (await insight.recent_failures(client.database))[:_OF_EACH_KIND]
    ]
    if vitals.open_dead_letters:
        title = f"{_count(vitals.open_dead_letters, 'dead letter')} to review"
        problems.append(Problem("dead_letters", "warning", title, "Fix the cause, then replay or discard."))
    return sorted(problems, key=lambda problem: ("error", "warning", "info").index(problem.level))


def _of_core(vitals: Vitals, pulse: Pulse) -> list[Problem]:
    problems = []
    if not pulse.core_is_up:
        since = "yet" if vitals.heartbeat_age is None else f"for {in_words(vitals.heartbeat_age)}"
        problems.append(Problem("no_core", "error", f"No heartbeat {since}, so schedules and retries wait", START_CORE))
    if vitals.outbox_age > _LATE_OUTBOX:
        title = f"Events have waited {in_words(vitals.outbox_age)} to be published"
        problems.append(Problem("outbox", "error", title, START_CORE))
    return problems


def _of_runs(live: Sequence[Row], pulse: Pulse) -> list[Problem]:
    """For each job, one run that stands still for a reason that no vital sign shows. A short wait is routine."""
    problems: dict[str, Problem] = {}
    for row in live:
        run, holdup = row.run, row.holdup
        if holdup and holdup.level == "warning" and holdup.kind in ("waiting", "rate_limit", "slow_page"):
            standstill = ((holdup.until or pulse.now) - run.updated_at).total_seconds()
            if standstill > _LONG_STANDSTILL and run.job not in problems:
                title = f"A run of {run.job} is not moving. {holdup.title}"
                problems[run.job] = Problem("held", "warning", title, holdup.remedy, holdup.cause, run.job, run.run_id)
    return list(problems.values())[:_OF_EACH_KIND]


def _of_jobs(vitals: Vitals) -> list[Problem]:
    problems = []
    for job in vitals.jobs:
        waiting = f"{_count(job.ready_lanes, 'page')} waiting"
        if job.paused:
            problems.append(Problem("job_paused", "info", f"The job {job.job} is paused, with {waiting}", job=job.job))
        elif job.ready_lanes and not job.workers:
            title = f"No worker knows the job {job.job}, with {waiting}"
            problems.append(Problem("no_worker", "error", title, START_WORKER, job=job.job))
        elif job.backlog_age > _LATE_BACKLOG:
            title = f"The job {job.job} is {in_words(job.backlog_age)} behind, with {waiting}"
            problems.append(Problem("backlog", "warning", title, "Add workers, or raise `--concurrency`.", job=job.job))
    return problems
