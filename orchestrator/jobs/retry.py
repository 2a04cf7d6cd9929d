"""How often, and how far apart, a page is tried."""

import random
from dataclasses import dataclass

from orchestrator.durations import Duration, to_seconds
from orchestrator.errors import InvalidInput


@dataclass(frozen=True, kw_only=True)
class Retry:
    """`attempts` includes the first. The wait starts at `delay` and grows by `factor` up to `max_delay`."""

    attempts: int = 6
    delay: Duration = "2s"
    factor: float = 4
    max_delay: Duration = "10m"

    def __post_init__(self) -> None:
        if not isinstance(self.attempts, int) or self.attempts < 1 or not self.factor >= 1:
            raise InvalidInput("Retry needs a whole number of attempts and a factor, each at least 1.")
        self.backoff(1)

    def backoff(self, attempt: int) -> float:
        """Seconds to wait after this attempt failed. Up to a fifth is taken off, so that pages spread out."""
        grown = to_seconds(self.delay, "Retry's delay") * float(self.factor) ** min(attempt - 1, 64)
        return float(min(grown, to_seconds(self.max_delay, "Retry's max_delay")) * random.uniform(0.8, 1))
