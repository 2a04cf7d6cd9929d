"""Where a lane stands, and what one step makes of it."""

from dataclasses import dataclass, field
from typing import Any

import orjson

from orchestrator.jobs.outcomes import Outcome
from orchestrator.store.record_errors import Failure


@dataclass(slots=True)
class Part:
    """Some records of a page that are tried together, each as its exact key or, for `Fetch`, whole."""

    items: list[str]
    attempt: int = 1
    timeouts: int = 0


@dataclass(slots=True)
class Pending:
    """A page that is not settled yet. Paging again could return other records, so they are kept. A stored format."""

    parts: list[Part]
    cursor: str | None
    last: bool
    proven: bool = False
    """Some record of this page has succeeded."""
    dead: bool = False
    """Some part has been dead-lettered."""
    refusals: int = 0
    """Terminal errors while the page is not proven."""
    begun_at_crash: int | None = None
    """With `at_most_once`: the lane's count of crashes when the handler was about to be called."""

    @classmethod
    def load(cls, text: str) -> Pending:
        stored = orjson.loads(text)
        return cls(**stored | {"parts": [Part(**part) for part in stored["parts"]]})


@dataclass(slots=True)
class Position:
    """The lane's row. `cursor` and `page_state` are exact JSON.

    `memo` may hold `read` (records so far), `dead` (dead pages in a row), `trail` (hashes of recent cursors),
    `anchor` (an older one), `watermark`, `exhausted` (the source was read to its end), and `alone` (the crashes when it
    last ran alone, and how many it has had alone).
    """

    step: str
    page: int
    attempt: int
    cursor: str | None
    memo: dict[str, Any]
    pending: Pending | None = None
    crashes: int = 0

    @property
    def interrupted(self) -> bool:
        """An `at_most_once` handler was called, and its worker was lost."""
        begun_at_crash = self.pending.begun_at_crash if self.pending else None
        return begun_at_crash is not None and self.crashes > begun_at_crash


@dataclass(slots=True)
class Chunk:
    """Records as read. `cursor`, `last` and `memo` are the lane's once all of the page is settled."""

    records: list[Any]
    keys: list[Any]
    cursor: str | None
    last: bool
    memo: dict[str, Any]
    skipped: int = 0
    pickled: bytes | None = None
    """Records that cannot be read again, as they were before the handler saw them. Never stored."""


@dataclass(slots=True)
class Ledger:
    """What a commit writes besides its checkpoint. Most have none, and so can share a statement."""

    failures: list[Failure] = field(default_factory=list)
    trouble: Outcome | None = None
    dead_records: int | None = None
    refused_start: bool = False
    plans: list[str] = field(default_factory=list)
    total: int | None = None
    watermark: tuple[str, str] | None = None


@dataclass(slots=True)
class Settlement:
    """`state` is ready, waiting or done. A `phase` is announced with its `message`; `fatal` ends the run."""

    position: Position
    state: str = "ready"
    phase: str | None = None
    message: str | None = None
    success: int = 0
    skipped: int = 0
    pages: int = 0
    delay: float = 0
    reason: str | None = None
    fatal: str | None = None
    page_state: str | None = None
    ledger: Ledger | None = None
