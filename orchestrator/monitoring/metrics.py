"""Prometheus metrics, read when scraped. Labels come from the app's code, never from commands or records.

A job's label is `job_name`, because Prometheus uses `job` for the target.
"""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from orchestrator.monitoring.readiness import BLOCKED, PROBE_TIMEOUT, Readiness, Shared
from orchestrator.runtime import Runtime
from orchestrator.store.diagnosis import Vitals, read_vitals
from orchestrator.subscribers.courier import Courier
from orchestrator.worker.service import Worker
from orchestrator.worker.usage import DURATION_BUCKETS

_JOB_COUNTERS = {
    "retries": "Pages that were put off for another attempt.",
    "queries": "Statements that pages sent.",
    "rows_written": "Rows that pages wrote.",
}


@dataclass
class _Collected:
    metrics: list[Metric]

    def collect(self) -> list[Metric]:
        return self.metrics


class Metrics:
    """With `deployment`, it also reports what PostgreSQL knows of all the services."""

    def __init__(self, runtime: Runtime, readiness: Readiness, *, deployment: bool) -> None:
        self._runtime, self._readiness = runtime, readiness
        self._process = ProcessCollector(registry=None)
        self._sources = [Shared(self._read_parts), *([Shared(self._read_deployment)] if deployment else [])]

    async def render(self) -> bytes:
        """What an outage or a blocked loop hides is left out, and the rest says why."""

        async def read(source: Shared[list[Metric]]) -> list[Metric]:
            with contextlib.suppress(TimeoutError):
                return await source.answer()
            return []

        parts = await asyncio.gather(self._read_health(), *map(read, self._sources))
        return generate_latest(_Collected([*self._process.collect(), *(metric for part in parts for metric in part)]))

    async def _read_health(self) -> list[Metric]:
        problems = await self._readiness.problems()
        needed = ["postgresql", *(["kafka"] if self._runtime.settings.kafka_servers else [])]
        up = {(name,): name not in problems for name in needed if problems != BLOCKED}
        late = {(name,): seconds for name, seconds in self._readiness.lateness().items()}
        return [
            _gauge("ready", "1 while /readyz answers 200.", not problems),
            _gauges("dependency_up", "0 while a probe of it fails.", ["dependency"], up),
            _gauges("loop_late_seconds", "How overdue each loop's pass is.", ["loop"], late),
        ]

    async def _read_parts(self) -> list[Metric]:
        workers = [part for part in self._runtime.health.parts if isinstance(part, Worker)]
        couriers = [part for part in self._runtime.health.parts if isinstance(part, Courier)]
        return [*(_worker_metrics(workers) if workers else ()), *([_deliveries(couriers)] if couriers else ())]

    async def _read_deployment(self) -> list[Metric]:
        try:
            async with asyncio.timeout(PROBE_TIMEOUT):
                vitals = await read_vitals(self._runtime.database)
        except Exception:
            return [_gauge("deployment_readable", "0 if the deployment's metrics could not be read.", 0)]
        return list(_deployment_metrics(vitals))


def _worker_metrics(workers: Sequence[Worker]) -> Iterator[Metric]:
    totals: dict[str, Counter[str]] = {}
    durations: dict[str, Counter[int]] = {}
    for worker in workers:
        for job, station in worker.stations.items():
            totals.setdefault(job, Counter()).update(station.meter.so_far())
            durations.setdefault(job, Counter()).update(dict(enumerate(station.meter.durations)))

    pages = HistogramMetricFamily("orchestrator_page_seconds", "From a page's read to its commit.", labels=["job_name"])
    records = CounterMetricFamily("orchestrator_records", "Records settled.", labels=["job_name", "outcome"])
    bounds = [*map(str, map(float, DURATION_BUCKETS)), "+Inf"]
    for job, total in totals.items():
        pages.add_metric([job], list(zip(bounds, accumulate(durations[job].values()), strict=True)), total["seconds"])
        for outcome in ("success", "failed", "skipped"):
            records.add_metric([job, outcome], total[outcome])
    yield from (pages, records)
    for name, meaning in _JOB_COUNTERS.items():
        counter = CounterMetricFamily(f"orchestrator_{name}", meaning, labels=["job_name"])
        for job, total in totals.items():
            counter.add_metric([job], total[name])
        yield counter
    caught = sum(worker.caught_by_net for worker in workers)
    yield CounterMetricFamily("orchestrator_safety_net_claims", "Pages claimed without a continuation.", caught)
    yield _gauge("worker_slots", "Pages that this process can run at once.", sum(w.concurrency for w in workers))
    yield _gauge("worker_busy_slots", "Pages that this process is running.", sum(len(w.holds) for w in workers))
    yield _gauge("worker_backlog", "Ready pages that this process has heard of.", sum(len(w.backlog) for w in workers))


def _deliveries(couriers: Sequence[Courier]) -> Metric:
    family = CounterMetricFamily("orchestrator_deliveries", "Attempts at events.", labels=["subscriber", "outcome"])
    for courier in couriers:
        for outcome in ("delivered", "retried", "dead_lettered"):
            family.add_metric([courier.subscriber.name, outcome], getattr(courier, outcome))
    return family


def _deployment_metrics(vitals: Vitals) -> Iterator[Metric]:
    yield _gauge("deployment_readable", "0 if the deployment's metrics could not be read.", 1)
    runs = {("running",): vitals.running_runs, ("paused",): vitals.paused_runs}
    yield _gauges("live_runs", "Runs that have not ended.", ["state"], runs)
    yield _gauge("waiting_lanes", "Lanes that wait for a retry or a later start.", vitals.waiting_lanes)
    yield _gauge("open_dead_letters", "Dead letters neither replayed nor discarded.", vitals.open_dead_letters)
    yield _gauge("parked_events", "Events that wait for a subscriber's retry.", vitals.parked_events)
    age = float("inf") if vitals.heartbeat_age is None else vitals.heartbeat_age
    yield _gauge("heartbeat_age_seconds", "Since a core last consumed a heartbeat.", age)
    yield _gauge("outbox_age_seconds", "The age of the oldest unpublished event.", vitals.outbox_age)
    yield _gauge("timer_lag_seconds", "How overdue the oldest due retry is.", vitals.timer_lag)
    broken = vitals.broken_schedules + (vitals.schedule_file_problem is not None)
    yield _gauge("schedule_errors", "Schedules that cannot fire, plus one for an unreadable file.", broken)
    yield _gauge("workers", "Workers with a live lease.", vitals.workers)
    breakers = {(breaker.resource,): breaker.is_open for breaker in vitals.breakers}
    yield _gauges("breaker_open", "1 while a resource's breaker is open.", ["resource"], breakers)
    for name, field, meaning in (
        ("job_workers", "workers", "Live workers that know the job."),
        ("job_paused", "paused", "1 while the job is paused."),
        ("ready_lanes", "ready_lanes", "Lanes that wait for a free slot."),
        ("backlog_age_seconds", "backlog_age", "How long the oldest ready lane has waited."),
        ("failed_runs_last_hour", "failed_last_hour", "Runs that ended Failed in the last hour."),
    ):
        values = {(job.job, job.queue): getattr(job, field) for job in vitals.jobs}
        yield _gauges(name, meaning, ["job_name", "queue"], values)


def _gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(f"orchestrator_{name}", meaning, value)


def _gauges(name: str, meaning: str, labels: Sequence[str], values: Mapping[Any, float]) -> Metric:
    family = GaugeMetricFamily(f"orchestrator_{name}", meaning, labels=labels)
    for key, value in values.items():
        family.add_metric(key, value)
    return family
