"""A subscriber: a handler of status events, with its filter and policies."""

import uuid
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from orchestrator_events import JobStatus, Phase

from orchestrator.errors import InvalidInput, suggest
from orchestrator.jobs.calls import signature
from orchestrator.jobs.job import Job, check_name
from orchestrator.jobs.retry import Retry
from orchestrator.jobs.staging import Staging

StartingPoint = Literal["registration", "beginning"]
PHASES: tuple[str, ...] = get_args(Phase)
DEFAULT_CONCURRENCY = 32


@dataclass(frozen=True, kw_only=True)
class Subscriber:
    """A filter of None lets everything through."""

    handler: Callable[..., Any]
    name: str
    phases: frozenset[str] | None
    jobs: frozenset[str] | None
    start: StartingPoint
    retry: Retry
    timeout: float
    concurrency: int
    takes_delivery: bool = field(init=False)

    def __post_init__(self) -> None:
        check_name(self.name, "subscriber")
        object.__setattr__(self, "takes_delivery", _accepts(self.handler, 2))
        for phase in sorted(self.phases or ()):
            if phase not in PHASES:
                hint = suggest(phase.lower(), PHASES) or f" Use {', '.join(PHASES)}."
                raise InvalidInput(f"In the subscriber {self.name}, {phase!r} is not a phase.{hint}")
        rules = {
            "the handler must take the status, and may take a delivery after it": self.takes_delivery
            or _accepts(self.handler, 1),
            "an empty filter would match nothing. Leave it out to get everything": frozenset()
            not in (self.phases, self.jobs),
            "start must be 'registration' or 'beginning'": self.start in get_args(StartingPoint),
            "retry must be a Retry, such as Retry(attempts=3)": isinstance(self.retry, Retry),
            "timeout must be above zero": self.timeout > 0,
            "concurrency must be from 1 to 1,000": isinstance(self.concurrency, int) and 1 <= self.concurrency <= 1000,
        }
        for rule, holds in rules.items():
            if not holds:
                raise InvalidInput(f"In the subscriber {self.name}, {rule}.")

    def wants(self, status: JobStatus) -> bool:
        return (self.phases is None or status.phase in self.phases) and (self.jobs is None or status.job in self.jobs)


def names_of(given: str | Job[..., Any] | Iterable[str | Job[..., Any]] | None) -> frozenset[str] | None:
    """A filter, from one name or job or from several."""
    if given is None:
        return None
    several = [given] if isinstance(given, str | Job) else given
    return frozenset(each.name if isinstance(each, Job) else str(each) for each in several)


def _accepts(handler: Callable[..., Any], arguments: int) -> bool:
    try:
        signature(handler).bind(*[None] * arguments)
    except TypeError:
        return False
    return True


class Delivery(Staging):
    """One attempt at one event. What is staged on it commits once for that event, after the handler returns."""

    def __init__(
        self, subscriber: str, status: JobStatus, attempt: int, context: Any, fetch: Callable[..., Awaitable[list[Any]]]
    ) -> None:
        self.subscriber = subscriber
        self.attempt = attempt
        self.context = context
        self._status = status
        self._fetch = fetch
        self._writes = []

    @property
    def idempotency_key(self) -> str:
        """The same for every attempt, duplicate and replay of this event at this subscriber."""
        return str(uuid.uuid5(uuid.UUID(self._status.run_id), f"{self.subscriber}:{self._status.sequence}"))

    async def fetch(self, sql: str, *args: Any) -> list[Any]:
        """Reads now, outside the transaction of the staged writes."""
        return await self._fetch(sql, *args)
