"""What a job may use: a share of an outside resource, and a budget for each page."""

import re
from dataclasses import dataclass

from orchestrator.durations import UNIT_SECONDS, Duration, to_seconds
from orchestrator.errors import InvalidInput


@dataclass(frozen=True)
class Resource:
    """Made by `app.resource`. The rate is in calls a second."""

    name: str
    rate: float | None
    concurrency: int | None
    breaker_failures: int
    max_outage: float


@dataclass(frozen=True, kw_only=True)
class Budget:
    """What one page is expected to need. Passing 80% of any of these logs a warning; nothing is stopped."""

    duration: Duration | None = None
    queries: int | None = None
    rows: int | None = None


def calls_per_second(rate: str | float) -> float:
    """Reads `100/s`, `600 per minute` or `5/10s`. A bare number is per second."""
    text = str(rate).strip().lower()
    if found := re.fullmatch(r"(\d+(?:\.\d+)?)(?:\s*(?:/|per)\s*(.+))?", text):
        period = found[2] or "s"
        seconds = UNIT_SECONDS.get(period) or to_seconds(period, "The rate's period")
        if seconds > 0 and float(found[1]) > 0:
            return float(found[1]) / seconds
    raise InvalidInput(f"rate is {rate!r}. Write it like '100/s', '600/minute' or '5/10s'.")
