"""What became of a record or a call, in the terms that settling a page uses."""

from dataclasses import dataclass
from typing import Literal

from orchestrator.jobs.classify import Verdict, classify
from orchestrator.jobs.text import traceback_of

Kind = Literal["skip", "terminal", "retry", "snooze", "fatal", "dead"]


@dataclass(frozen=True, slots=True)
class Outcome:
    """`retry` spends an attempt and `snooze` does not. `dead` gives up without splitting; `fatal` ends the run."""

    kind: Kind
    message: str = ""
    after: float | None = None
    oversized: bool = False
    announce: bool = False
    """A snooze that stands for a failure, which subscribers hear of as `Retrying`."""
    error: BaseException | None = None

    @classmethod
    def of(cls, error: BaseException, verdict: Verdict | None = None) -> Outcome:
        verdict = verdict or classify(error)
        return cls(verdict.kind, verdict.message, verdict.after, verdict.oversized, error=error)

    @property
    def traceback(self) -> str | None:
        return traceback_of(self.error) if self.error else None


SKIP = Outcome("skip")
NOT_REACHED = Outcome("snooze", "Interrupted; goes on where it stopped", 0)
