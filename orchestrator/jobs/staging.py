"""Writes that wait for a commit. Pages, finish steps and subscribers all stage them this way."""

import functools
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, is_dataclass
from datetime import datetime
from typing import Any, Literal

from orchestrator.durations import Duration, to_seconds
from orchestrator.errors import InvalidInput
from orchestrator.jobs.params import encode_params
from orchestrator.jobs.sources import PARAMETER, Columns, column_names
lazy from orchestrator.jobs.job import Job

NOBODY: Any = sentinel("NOBODY")
"""The owner of a row that belongs to no record."""


@dataclass(slots=True)
class Start:
    """A request for a run. `params` is JSON text."""

    job: str
    params: str
    ids: Sequence[Any] | None = None
    id: str | None = None
    limit: int | None = None
    page_size: int | None = None
    start_at: datetime | None = None
    delay: float | None = None
    unique_key: str | None = None

    @classmethod
    def of(
        cls,
        job: str | Job[..., Any],
        params: Any = None,
        *,
        ids: Iterable[Any] | None = None,
        delay: Duration | None = None,
        **options: Any,
    ) -> Start:
        if isinstance(ids, str | bytes):
            raise InvalidInput("ids must be a list of ids, not one string.")
        return cls(
            job if isinstance(job, str) else job.name,
            encode_params(params),
            None if ids is None else list(ids),
            delay=None if delay is None else to_seconds(delay, "delay"),
            **options,
        )


@dataclass(slots=True)
class Write:
    """`target` is a table, SQL, a function or a job's name. `owners` has the key of each row's record."""

    kind: Literal["update", "insert", "upsert", "execute", "write", "start"]
    target: Any
    rows: list[Any]
    key: tuple[str, ...] = ()
    owners: list[Any] = field(default_factory=list)

    def absorb(self, later: Write) -> bool:
        """Takes over its rows if they can go in the same statement, so that staging one at a time costs no more."""
        if later.kind in ("write", "start") or (later.kind, later.target, later.key) != (
            self.kind,
            self.target,
            self.key,
        ):
            return False
        self.rows += later.rows
        self.owners += later.owners
        return True

    def only(self, keep: Callable[[Any], bool]) -> Write:
        """The rows whose owner passes."""
        kept = [i for i, owner in enumerate(self.owners) if keep(owner)]
        return Write(self.kind, self.target, [self.rows[i] for i in kept], self.key, [self.owners[i] for i in kept])


class Staging:
    """Nothing here touches the database. The writes are applied in order, in the transaction of the commit."""

    _writes: list[Write]
    _key: tuple[str, ...] = ()

    def update(
        self, table: str, rows: Iterable[Any], key: Columns | None = None, *, owner: Columns | None = None
    ) -> None:
        """Sets the given columns on the rows that match `key`, which defaults to the source's."""
        self._stage(Write("update", table, _mappings(rows), self._match_columns(key)), owner)

    def insert(
        self, table: str, rows: Iterable[Any], key: Columns | None = None, *, owner: Columns | None = None
    ) -> None:
        """`key` or `owner` names the column that carries the record's key, where the source calls it otherwise."""
        self._stage(Write("insert", table, _mappings(rows, whole=True)), owner or key)

    def upsert(
        self, table: str, rows: Iterable[Any], key: Columns | None = None, *, owner: Columns | None = None
    ) -> None:
        """Inserts, or updates where `key` is taken. The table needs a unique index on `key`."""
        self._stage(Write("upsert", table, _mappings(rows), self._match_columns(key)), owner)

    def execute(self, sql: str, *args: Any) -> None:
        """One statement, with `$1`, `$2`… bound to `args`."""
        if _ends_transaction(sql):
            raise InvalidInput("Staged SQL runs in the page's own transaction. Take out its BEGIN and COMMIT.")
        self._stage(Write("execute", sql, [args]), None)

    def write(
        self, fn: Callable[[Any, list[Any]], Awaitable[object]], rows: Iterable[Any], *, owner: Columns | None = None
    ) -> None:
        """Calls `fn(connection, rows)` with an asyncpg connection. It may be called again with fewer rows."""
        self._stage(Write("write", fn, _listed(rows)), owner)

    def start(
        self,
        job: str | Job[..., Any],
        params: Any = None,
        *,
        ids: Iterable[Any] | None = None,
        limit: int | None = None,
        delay: Duration | None = None,
        unique_key: str | None = None,
    ) -> None:
        """Starts a run, exactly once, if this commits."""
        start = Start.of(job, params, ids=ids, limit=limit, delay=delay, unique_key=unique_key)
        self._stage(Write("start", start.job, [start]), None)

    def _match_columns(self, key: Columns | None) -> tuple[str, ...]:
        return column_names(key) if key is not None else self._key or ("id",)

    def _stage(self, write: Write, owner: Columns | None) -> None:
        if write.rows:
            write.owners = self._owners(write, owner)
            self._add(write)

    def _add(self, write: Write) -> None:
        if not (self._writes and self._writes[-1].absorb(write)):
            self._writes.append(write)

    def _owners(self, write: Write, owner: Columns | None) -> list[Any]:
        return [NOBODY] * len(write.rows)


@functools.lru_cache(maxsize=256)
def _ends_transaction(sql: str) -> bool:
    return bool(re.search(r"(^|;)\s*(COMMIT|ROLLBACK(?!\s+TO))\b", PARAMETER.sub(" ", sql), re.IGNORECASE))


def _listed(rows: Iterable[Any]) -> list[Any]:
    """One row may stand for a list of one."""
    return [rows] if isinstance(rows, Mapping) or hasattr(rows, "model_dump") or is_dataclass(rows) else list(rows)


def _mappings(rows: Iterable[Any], *, whole: bool = False) -> list[dict[str, Any]]:
    """Copies, so that a dict that the handler reuses does not change what it staged."""
    return [row.copy() if type(row) is dict else _mapping(row, whole=whole) for row in _listed(rows)]


def given_fields(model: Any, **options: Any) -> dict[str, Any]:
    """Without the optional fields that were never given, which would erase stored values."""
    absent, fields = type(model).model_fields.keys() - model.model_fields_set, model.model_dump(**options)
    return {name: value for name, value in fields.items() if value is not None or name not in absent}


def _mapping(row: Any, *, whole: bool) -> dict[str, Any]:
    if hasattr(row, "model_dump"):
        return dict(row.model_dump()) if whole else given_fields(row)
    if is_dataclass(row) and not isinstance(row, type):
        return asdict(row)
    if hasattr(row, "keys"):
        return dict(row)
    raise InvalidInput(f"A row must be a dict, a dataclass or a pydantic model, not {type(row).__name__}.")
