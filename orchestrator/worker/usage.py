"""Measures pages, and warns once when one comes near its budget or timeout."""

import logging
from bisect import bisect_left
from collections import Counter
from typing import Any

from orchestrator.durations import in_words
from orchestrator.jobs.job import Job
from orchestrator.store.database import Queries
from orchestrator.store.job_stats import Usage, add_usage
from orchestrator.worker.position import Settlement

log = logging.getLogger("orchestrator.worker")
_NEAR = 0.8
DURATION_BUCKETS = (0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 120, 600)


class Meter:
    """For one job. `total` is since the process began."""

    def __init__(self, job: Job[..., Any]) -> None:
        self._job = job
        self._unsaved = Usage()
        self._warned: set[str] = set()
        budget = job.budget
        self._limits: dict[str, Any] = {
            "timeout": job.timeout,
            "duration": budget.duration,
            "queries": budget.queries,
            "rows": budget.rows,
        }
        self._quiet_below = _NEAR * min(job.timeout, self._limits["duration"] or job.timeout)
        self._counts_matter = budget.queries is not None or budget.rows is not None
        self.total: Counter[str] = Counter()
        self.durations = [0] * (len(DURATION_BUCKETS) + 1)

    def record(self, settlement: Settlement, seconds: float, queries: int, rows: int) -> None:
        usage = self._unsaved
        self.durations[bisect_left(DURATION_BUCKETS, seconds)] += 1
        usage.pages += 1
        usage.success += settlement.success
        usage.skipped += settlement.skipped
        usage.seconds += seconds
        usage.queries += queries
        usage.rows_written += rows
        if seconds > usage.max_seconds:
            usage.max_seconds = seconds
        if settlement.ledger is not None:
            usage.failed += len(settlement.ledger.failures)
            usage.retries += settlement.phase == "Retrying"
        if seconds > self._quiet_below or self._counts_matter:
            self._warn({"timeout": seconds, "duration": seconds, "queries": queries, "rows": rows})

    def _warn(self, used: dict[str, float]) -> None:
        for name, limit in self._limits.items():
            if limit is not None and used[name] > _NEAR * limit and name not in self._warned:
                self._warned.add(name)
                if name in ("timeout", "duration"):
                    kind = "timeout" if name == "timeout" else "budget"
                    what = f"took {in_words(used[name])} of its {in_words(limit)} {kind}"
                else:
                    what = f"used {used[name]} of its budget of {limit} {name}"
                advice = "Read in bulk, not for each record" if name == "queries" else "Lower page_size"
                log.warning("A page of %s %s. %s, or raise the limit", self._job.name, what, advice)

    def so_far(self) -> Counter[str]:
        """`total` with what is not saved yet."""
        sums = (name for name in Usage.__slots__ if name != "max_seconds")
        return self.total + Counter({name: getattr(self._unsaved, name) for name in sums})

    async def save(self, queries: Queries) -> None:
        """These are statistics: what an outage interrupts is lost."""
        if self._unsaved.pages:
            self.total, usage, self._unsaved = self.so_far(), self._unsaved, Usage()
            await add_usage(queries, self._job.name, usage)
