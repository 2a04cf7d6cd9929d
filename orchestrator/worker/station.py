"""Everything that a worker keeps for one job."""

from dataclasses import dataclass, field
from typing import Any

from orchestrator.jobs.calls import as_async
from orchestrator.jobs.job import Job, Types
from orchestrator.store.database import Database
from orchestrator.store.shapes import Shapes
from orchestrator.worker.gate import Gate
from orchestrator.worker.read_ahead import may_read_ahead
from orchestrator.worker.reading import Reader
from orchestrator.worker.timeouts import Timeouts
from orchestrator.worker.usage import Meter


@dataclass
class Station:
    """`database` takes the job's own reads and writes. It is `foreign` if it is not where the runs are."""

    job: Job[..., Any]
    types: Types
    database: Database
    foreign: bool
    reader: Reader
    gate: Gate | None
    shapes: Shapes = field(default_factory=Shapes)

    def __post_init__(self) -> None:
        self.timeouts = Timeouts(self.job.timeout)
        self.reads_ahead = may_read_ahead(self.job)
        self.meter = Meter(self.job)
        self.handler = as_async(self.job.handler)
        self.finisher = self.job.finisher and as_async(self.job.finisher)
