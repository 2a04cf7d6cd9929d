"""Plans a run's lanes and reads their pages.

A lane's plan is JSON. Over a stored list it has `list`, `start` and `stop`. Over a table it has `after` and `upto`,
which are exact JSON. For `Fetch` it has the `watermark` that the run began with. Any may have a `limit`.
"""

import dataclasses
import hashlib
import itertools
import json
import pickle
from collections.abc import Mapping
from operator import itemgetter
from typing import Any

from pydantic import BaseModel

from orchestrator.errors import InvalidInput
from orchestrator.jobs import exact
from orchestrator.jobs.calls import as_async
from orchestrator.jobs.job import Job, Types
from orchestrator.jobs.keys import key_of
from orchestrator.jobs.sources import Batch, Fetch, Request, Table
from orchestrator.jobs.staging import given_fields
from orchestrator.store.database import Connection, Database
from orchestrator.store.items import read_items
from orchestrator.store.lanes import read_watermark
from orchestrator.store.shapes import Shapes
from orchestrator.store.table_reads import TableReads
from orchestrator.worker.position import Chunk, Position

Plan = dict[str, Any]
_TRAIL = 16 * 17  # The last 16 cursors.


class Reader:
    """For one job. `ours` holds the runs; `theirs` holds the job's tables, and is usually the same database."""

    def __init__(self, job: Job[..., Any], types: Types, ours: Database, theirs: Database, shapes: Shapes) -> None:
        self._job, self._ours, self._theirs, self._shapes = job, ours, theirs, shapes
        self._table = job.source if isinstance(job.source, Table) else None
        self._fetch = as_async(job.source.fn) if isinstance(job.source, Fetch) else None
        self._is_typed = types.records is not None
        self._reads: TableReads | None = None

    async def key_types(self) -> list[str] | None:
        if self._table is None:
            return None
        async with self._theirs.acquire() as connection:
            return (await self._open(connection, afresh=True)).key_types

    async def plan(self, given: Plan, params: Any, params_key: str, page_size: int) -> tuple[list[Plan], int | None]:
        """A plan for each lane, and the run's total if it can be known."""
        if "list" in given:
            start, count = given["start"], given["stop"] - given["start"]
            lanes = max(1, min(self._job.lanes, -(-count // page_size)))
            edges = itertools.pairwise(start + count * lane // lanes for lane in range(lanes + 1))
            return [given | {"start": first, "stop": stop} for first, stop in edges], None
        if self._table is None:
            return [given | {"watermark": await read_watermark(self._ours, self._job.name, params_key)}], None
        async with self._theirs.acquire() as connection:
            reads = await self._open(connection, afresh=True)
            total, shares = await reads.cut(connection, _named(params), self._job.lanes, page_size, given.get("limit"))
        bounds = [exact.encode(bound) for bound, _ in shares]
        plans: list[Plan] = [
            {"after": after, "upto": upto, "limit": size if "limit" in given else None}
            for after, upto, (_, size) in zip([None, *bounds], bounds, shares, strict=False)
        ]
        return plans or [{"limit": 0}], total

    async def read(self, run_id: str, plan: Plan, at: Position, params: Any, context: Any, size: int) -> Chunk:
        if at.pending is not None:
            items = [exact.decode(item) for item in at.pending.parts[0].items]
            return await self._of_items(items, params, Chunk([], [], at.pending.cursor, at.pending.last, at.memo))
        if "list" in plan:
            start = int(at.cursor) if at.cursor else plan["start"]
            stop = min(start + size, plan["stop"])
            items = await read_items(self._ours, run_id, plan["list"], start, stop)
            return await self._of_items(items, params, Chunk([], [], str(stop), stop >= plan["stop"], at.memo))
        left = None if plan.get("limit") is None else plan["limit"] - at.memo.get("read", 0)
        if left is not None and left <= 0:
            return Chunk([], [], at.cursor, True, at.memo)
        wanted = size if left is None else min(size, left)
        if self._fetch is None:
            chunk = await self._next_rows(plan, at, params, wanted)
        else:
            watermark = exact.decode(plan["watermark"]) if plan.get("watermark") else None
            request = Request(params, exact.decode(at.cursor) if at.cursor else None, wanted, watermark, context)
            chunk = self._of_batch(await self._fetch(request), at, left)
        if left is not None:
            chunk.memo = chunk.memo | {"read": at.memo.get("read", 0) + len(chunk.keys)}
            chunk.last |= len(chunk.keys) >= left
        return chunk

    async def _open(self, connection: Connection, *, afresh: bool = False) -> TableReads:
        if self._reads is None or afresh:
            assert self._table is not None
            shape = await self._shapes.read_afresh(connection, self._table.name)
            self._reads = await TableReads.open(connection, self._table, shape)
        return self._reads

    def _keys(self, records: list[Any]) -> list[Any]:
        key = self._job.key
        try:
            if set(map(type, records)) == {dict}:
                keys = list(map(itemgetter(*key), records))
            else:
                keys = [key_of(record, key) for record in records]
            if None in set(keys):
                raise KeyError
        except KeyError, AttributeError, TypeError:
            raise InvalidInput(
                f"A record has no usable {', '.join(key)}. Name its identifying field with `key=`."
            ) from None
        return keys

    async def _next_rows(self, plan: Plan, at: Position, params: Any, size: int) -> Chunk:
        after = at.cursor or plan["after"]
        async with self._theirs.acquire() as connection:
            reads = await self._open(connection)
            # One more row than is needed tells whether this page is the last.
            bounds = after and exact.decode(after), exact.decode(plan["upto"])
            rows = await reads.rows(connection, _named(params), bounds[0] or None, bounds[1], size + 1)
        keys, records = list(map(itemgetter(*self._job.key), rows)), rows[:size]
        if len(set(keys)) < len(keys):  # No index spans the tables that inherit from this one.
            raise InvalidInput(
                f"Two rows share a key ({', '.join(self._job.key)}), so paging would skip some. "
                "If other tables inherit from this one, give each a job of its own."
            )
        cursor = exact.encode([records[-1][name] for name in self._job.key]) if records else at.cursor
        return Chunk(records, keys[:size], cursor, len(rows) <= size, at.memo)

    async def _of_items(self, items: list[Any], params: Any, chunk: Chunk) -> Chunk:
        """A table's rows are read afresh, so that nothing is written from stale values. Those gone are skipped."""
        if self._table is None:
            chunk.records = items
            chunk.pickled = pickle.dumps(items) if self._fetch else None
        elif items:
            async with self._theirs.acquire() as connection:
                chunk.records = await (await self._open(connection)).rows_by_key(connection, _named(params), items)
            chunk.skipped = max(0, len(items) - len(chunk.records))
        chunk.keys = self._keys(chunk.records)
        return chunk

    def _of_batch(self, batch: Batch, at: Position, left: int | None) -> Chunk:
        if not isinstance(batch, Batch):
            raise InvalidInput(f"A Fetch function must return Batch(records, next_cursor), not {type(batch).__name__}.")
        records, memo = [_as_stored(record, self._is_typed) for record in batch.records][:left], dict(at.memo)
        if batch.watermark is not None:
            memo["watermark"] = exact.encode(batch.watermark)
        if batch.next_cursor is None and len(records) == len(batch.records):
            memo["exhausted"] = True
        cursor = at.cursor if batch.next_cursor is None else _new_cursor(batch.next_cursor, at.page, memo)
        try:
            pickled = pickle.dumps(records)
        except Exception:  # Instances of a local class, say.
            pickled = pickle.dumps(exact.decode(exact.encode(records)))
        return Chunk(records, self._keys(records), cursor, batch.next_cursor is None, memo, pickled=pickled)


def _as_stored(record: Any, is_typed: bool) -> Any:
    """A record with fields comes back from a retry as a dict, so the first attempt gets one too."""
    if type(record) is dict:
        return record
    if hasattr(record, "model_dump"):
        return given_fields(record, round_trip=True) if is_typed else record.model_dump(round_trip=True)
    if hasattr(record, "_asdict"):
        return record._asdict()
    if dataclasses.is_dataclass(record) and not isinstance(record, type):
        return dataclasses.asdict(record)
    return dict(record) if hasattr(record, "keys") else record


def _new_cursor(value: Any, page: int, memo: dict[str, Any]) -> str:
    """A short cycle is seen at once in the trail. A longer one meets the anchor, which moves at each power of two."""
    cursor = exact.encode(value)
    mark, trail = hashlib.blake2b(cursor.encode(), digest_size=8).hexdigest(), memo.get("trail", "")
    if mark in trail or mark == memo.get("anchor"):
        raise InvalidInput("The source repeated a cursor, so it would never end. Return next_cursor=None at its end.")
    memo["trail"] = f"{trail} {mark}"[-_TRAIL:]
    if page & (page - 1) == 0:
        memo["anchor"] = mark
    return cursor


def _named(params: Any) -> Mapping[str, Any]:
    """A model's fields go by their names and by their aliases, which is how a start spells them."""
    if isinstance(params, BaseModel):
        fields = type(params).model_fields.items()
        return {field.alias: getattr(params, name) for name, field in fields if field.alias} | dict(params)
    if dataclasses.is_dataclass(params):
        return {field.name: getattr(params, field.name) for field in dataclasses.fields(params)}
    return params if isinstance(params, Mapping) else vars(params)


def params_key(params: str) -> str:
    """Watermarks are kept for each job and set of parameters, however those were ordered."""
    return hashlib.sha256(json.dumps(json.loads(params), sort_keys=True).encode()).hexdigest()[:32]
