"""The checks behind `orchestrator doctor`. They change nothing, and each one that fails names its remedy."""

import asyncio
import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Literal

import asyncpg

from orchestrator.bus.base import FIXED_TOPICS, BusUnavailable, work_topic
from orchestrator.durations import in_words
from orchestrator.errors import OrchestratorError, suggest
from orchestrator.jobs.text import clean
from orchestrator.monitoring.readiness import probe
from orchestrator.settings import Settings
from orchestrator.store.database import Database, is_outage
from orchestrator.store.diagnosis import COUNT_LIMIT, Vitals, read_server, read_vitals
from orchestrator.store.migrate import check_schema
lazy from orchestrator.bus.kafka import KafkaBus

_KAFKA_TIMEOUT = 20.0
_LATE = 10.0
_BACKLOG_AGE = 300.0
_CROWDED = 0.9


@dataclass
class Finding:
    """A warning needs someone's attention. A problem means that work is held up."""

    check: str
    status: Literal["ok", "warning", "problem"]
    message: str


async def check_deployment(settings: Settings) -> list[Finding]:
    """What depends on a check that failed is left out."""
    findings = list(_check_variables())
    vitals = None
    try:
        async with (
            Database(settings, name="orchestrator doctor") as database,
            asyncio.timeout(settings.database_timeout),
        ):
            findings.append(await _check_server(database))
            findings.append(await _check_schema(database))
            if findings[-1].status == "ok":
                vitals = await read_vitals(database)
    except OrchestratorError as error:
        findings.append(Finding("postgresql", "problem", str(error)))
    except Exception as error:
        if not is_outage(error) and not isinstance(error, asyncpg.PostgresError | ValueError):
            raise
        cause = clean(str(error) or "No answer in time", 300).rstrip(".")
        findings.append(Finding("postgresql", "problem", f"{cause}. Check the server and ORCHESTRATOR_DATABASE_URL."))
    findings += await _check_kafka(settings, vitals.served_queues if vitals else [])
    if vitals is not None:
        findings += [*_check_core(settings, vitals), *_check_workers(vitals), *_check_work(vitals)]
    return findings


def _check_variables() -> Iterator[Finding]:
    known = [setting.name for setting in fields(Settings)]
    for variable in sorted(os.environ):
        name = variable.removeprefix("ORCHESTRATOR_").lower()
        if variable.startswith("ORCHESTRATOR_") and name not in known and (hint := suggest(name, known)):
            yield Finding("settings", "warning", f"{variable} is no setting, so it has no effect.{hint}")


async def _check_server(database: Database) -> Finding:
    server = await read_server(database)
    facts = f"Version {server.version}, with {server.connections} of {server.max_connections} connections in use."
    if server.is_standby:
        return Finding("postgresql", "problem", "It is a standby. Point ORCHESTRATOR_DATABASE_URL at the primary.")
    if server.connections >= _CROWDED * server.max_connections:
        remedy = "Raise max_connections, or lower ORCHESTRATOR_DATABASE_CONNECTIONS."
        return Finding("postgresql", "warning", f"{facts} {remedy}")
    return Finding("postgresql", "ok", facts)


async def _check_schema(database: Database) -> Finding:
    try:
        await check_schema(database)
    except OrchestratorError as error:
        return Finding("schema", "problem", str(error))
    return Finding("schema", "ok", f"{database.namespace!r} is up to date.")


async def _check_kafka(settings: Settings, queues: list[str]) -> list[Finding]:
    if not settings.kafka_servers:
        return [Finding("kafka", "ok", "Not configured, so only `orchestrator dev` can run, on the local bus.")]
    topics = list(dict.fromkeys([*FIXED_TOPICS, *map(work_topic, queues)]))
    try:
        bus = KafkaBus(settings)
    except OrchestratorError as error:
        return [Finding("kafka", "problem", str(error))]
    async with bus:
        if failure := await probe(bus.check, _KAFKA_TIMEOUT):
            return [Finding("kafka", "problem", failure)]
        findings = [Finding("kafka", "ok", f"{settings.kafka_servers} answers.")]

        async def check_topics() -> None:
            await bus.check(topics)
            findings.append(Finding("topics", "ok", f"All {len(topics)} exist."))
            with contextlib.suppress(BusUnavailable):  # Some hosted services do not describe their topics.
                findings.extend(Finding("topics", "warning", hazard) for hazard in await bus.hazards(topics))

        if failure := await probe(check_topics, _KAFKA_TIMEOUT):
            findings.append(Finding("topics", "problem", failure))
    return findings


def _check_core(settings: Settings, vitals: Vitals) -> Iterator[Finding]:
    remedy = "Start `orchestrator core`, or read its log."
    if vitals.heartbeat_age is None:
        yield Finding("heartbeat", "problem", f"There has been none, so no schedule or retry can fire. {remedy}")
    elif vitals.heartbeat_age > 2 * settings.heartbeat + _LATE:
        age = in_words(vitals.heartbeat_age)
        yield Finding("heartbeat", "problem", f"The last was {age} ago, so no schedule or retry can fire. {remedy}")
    else:
        yield Finding("heartbeat", "ok", f"The last was {in_words(max(vitals.heartbeat_age, 0))} ago.")
    if vitals.outbox_age > settings.kafka_send_timeout + _LATE:
        yield Finding("outbox", "problem", f"Events have been unsent for {in_words(vitals.outbox_age)}. {remedy}")
    else:
        yield Finding("outbox", "ok", "No event is overdue.")
    if vitals.schedule_file_problem:
        yield Finding("schedules", "problem", f"Fix the schedule file. {vitals.schedule_file_problem}")
    if vitals.broken_schedules:
        message = f"{vitals.broken_schedules} cannot fire. `orchestrator schedules list` says why."
        yield Finding("schedules", "problem", message)


def _check_workers(vitals: Vitals) -> Iterator[Finding]:
    remedy = "Start `orchestrator worker APP`"
    if not vitals.workers:
        yield Finding("workers", "problem", f"None is running. {remedy}.")
        return
    for queue in sorted({job.queue for job in vitals.jobs}):
        count = vitals.served_queues.count(queue)
        # A job that has been retired has no worker either, so only waiting work makes that a problem.
        unknown = ", ".join(job.job for job in vitals.jobs if job.queue == queue and not job.workers)
        facts = f"Queue {queue} has {count}"
        if unknown:
            yield Finding("workers", "warning", f"{facts}, and none knows {unknown}. {remedy}, unless that is retired.")
        else:
            yield Finding("workers", "ok", f"{facts}.")


def _check_work(vitals: Vitals) -> Iterator[Finding]:
    late = list(_late_jobs(vitals))
    yield from late or [Finding("backlog", "ok", f"{vitals.busy_slots} of {vitals.slots} slots are busy.")]
    for resource, is_open, error in vitals.breakers:
        if is_open:
            yield Finding("breakers", "warning", f"{resource} is failing, and its pages wait until it is back: {error}")
    if vitals.open_dead_letters:
        message = f"{_counted(vitals.open_dead_letters)} open. Review them with `orchestrator dead-letters list`."
        yield Finding("dead letters", "warning", message)


def _late_jobs(vitals: Vitals) -> Iterator[Finding]:
    for job in vitals.jobs:
        facts = f"{job.job} has {_counted(job.ready_lanes)} ready, the oldest for {in_words(job.backlog_age)}"
        if job.paused:
            yield Finding("backlog", "warning", f"{job.job} is paused. Run `orchestrator jobs resume {job.job}`.")
        elif job.ready_lanes and not job.workers:
            yield Finding("backlog", "problem", f"{facts}. Start a worker that knows the job, or cancel its runs.")
        elif job.backlog_age > _BACKLOG_AGE:
            yield Finding("backlog", "problem", f"{facts}. Add workers for queue {job.queue}, or raise --concurrency.")


def _counted(count: int) -> str:
    return f"{count:,}{'+' if count >= COUNT_LIMIT else ''}"
