"""What a page would commit, laid out for assertions."""

import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from orchestrator.jobs.staging import Write


class Started(NamedTuple):
    job: str
    params: dict[str, Any]
    ids: list[Any] | None = None


@dataclass(kw_only=True)
class PageResult:
    """Records appear by key, each in one of `succeeded`, `skipped`, `failed` and `retried`."""

    succeeded: list[Any] = field(default_factory=list)
    skipped: list[Any] = field(default_factory=list)
    failed: dict[Any, str] = field(default_factory=dict)
    retried: dict[Any, str] = field(default_factory=dict)
    """Those that come back: after a retry, a snooze or a split, or in a replay if the run ends."""
    writes: list[Write] = field(default_factory=list)
    """In order, without the rows of records that failed or come back."""
    state: dict[str, Any] = field(default_factory=dict)
    error: BaseException | None = None
    retry_in: float | None = None
    """Seconds until the page is tried again."""
    ends_run: str | None = None
    """Why the run would end as `Failed`."""

    def rows(self, table: str) -> list[dict[str, Any]]:
        """What was staged for the table by `update`, `insert` and `upsert`."""
        return [row for write in self._of("update", "insert", "upsert") if write.target == table for row in write.rows]

    @property
    def statements(self) -> list[tuple[Any, ...]]:
        """Each `execute`, as its SQL followed by its arguments."""
        return [(write.target, *write.rows[0]) for write in self._of("execute")]

    @property
    def started(self) -> list[Started]:
        starts = [write.rows[0] for write in self._of("start")]
        return [Started(start.job, json.loads(start.params), start.ids) for start in starts]

    def _of(self, *kinds: str) -> list[Write]:
        return [write for write in self.writes if write.kind in kinds]
