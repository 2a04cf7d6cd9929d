"""Keyset paging over a user's table."""

import itertools
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any, Self

from orchestrator.errors import InvalidInput
from orchestrator.jobs.keys import typed
from orchestrator.jobs.sources import PARAMETER, Table, column_names
from orchestrator.store.database import Connection
from orchestrator.store.shapes import Shape, quoted

Key = Sequence[Any]
_PATIENCE = 6 * 3600  # Counting and cutting read every key.


class TableReads:
    """A bound is a key as a list of values. A range is the keys after one bound, up to and including another."""

    def __init__(self, table: Table, shape: Shape, parameter_types: Mapping[str, str]) -> None:
        self._table, self._from, self._parameter_types = table, shape.sql_name, parameter_types
        self._key = column_names(table.key)
        self._key_columns = [shape.column(name) for name in self._key]
        self._key_sql = ", ".join(map(quoted, self._key))
        wanted = dict.fromkeys((*self._key, *column_names(table.columns))) if table.columns else None
        self._select = ", ".join(quoted(name) for name in wanted if shape.column(name)) if wanted else "*"
        self._conditions: dict[object, str] = {}
        self.key_types = [column.type_name for column in self._key_columns]

    @classmethod
    async def open(cls, connection: Connection, table: Table, shape: Shape) -> Self:
        shape.check_key(column_names(table.key))
        types = {}
        if names := table.parameters:
            where = _bound(table, {name: f"${number}" for number, name in enumerate(names, 1)})
            async with connection.transaction():  # so that PgBouncer keeps us on one server
                statement = await connection.prepare(f"SELECT FROM {shape.sql_name} WHERE {where}", name="")
            for name, kind in zip(names, statement.get_parameters(), strict=True):
                if kind.kind == "scalar" and kind.name not in ("json", "jsonb"):
                    types[name] = f"{quoted(kind.schema)}.{quoted(kind.name)}"
        return cls(table, shape, types)

    async def rows(
        self, connection: Connection, params: Mapping[str, Any], after: Key | None, upto: Key, limit: int
    ) -> list[dict[str, Any]]:
        where, args = self._where(params, after, upto)
        # Not knowing the limit, the planner favours the index that gives the first rows soonest.
        sql = f"SELECT {self._select} FROM {self._from} WHERE {where} ORDER BY {self._key_sql}"
        return as_dicts(await connection.fetch(f"{sql} LIMIT (SELECT ${len(args) + 1}::bigint)", *args, limit))

    async def rows_by_key(
        self, connection: Connection, params: Mapping[str, Any], keys: Sequence[Any]
    ) -> list[dict[str, Any]]:
        where, args = self._where(params, None, None)
        arrays = []
        for column, values in zip(
            self._key_columns, [keys] if len(self._key) == 1 else zip(*keys, strict=True), strict=True
        ):
            # An id may have been stored before the key's type was known.
            args.append(typed(values, column.type_name) if isinstance(values[0], str | int) else list(values))
            arrays.append(f"${len(args)}::{'bigint' if column.type_name in ('int2', 'int4') else column.sql_type}[]")
        among = f"= ANY ({arrays[0]})" if len(arrays) == 1 else f"IN (SELECT * FROM unnest({', '.join(arrays)}))"
        sql = f"SELECT {self._select} FROM {self._from} WHERE {where} AND ({self._key_sql}) {among}"
        return as_dicts(await connection.fetch(f"{sql} ORDER BY {self._key_sql}", *args))

    async def cut(
        self, connection: Connection, params: Mapping[str, Any], lanes: int, page_size: int, limit: int | None
    ) -> tuple[int, list[tuple[list[Any], int]]]:
        """The number of rows, and each lane's upper bound and size. Rows added beyond the last bound are left out."""
        where, args = self._where(params, None, None)
        descending = ", ".join(f"{quoted(name)} DESC" for name in self._key)
        rows = f"SELECT FROM {self._from} WHERE {where}" + (f" LIMIT {limit:d}" if limit is not None else "")
        found = await connection.fetchrow(
            f"SELECT (SELECT count(*) FROM ({rows}) rows), last.* FROM"
            f" (SELECT {self._key_sql} FROM {self._from} WHERE {where} ORDER BY {descending} LIMIT 1) last",
            *args,
            timeout=_PATIENCE,
        )
        if found is None or found[0] == 0:
            return 0, []
        total, *last = found
        lanes = min(lanes, -(-total // page_size))
        sizes = [stop - start for start, stop in itertools.pairwise(total * i // lanes for i in range(lanes + 1))]
        bounds: list[list[Any]] = []
        for size in sizes[:-1]:
            where, args = self._where(params, bounds[-1] if bounds else None, last)
            sql = f"SELECT {self._key_sql} FROM {self._from} WHERE {where} ORDER BY {self._key_sql}"
            bound = await connection.fetchrow(f"{sql} OFFSET {size - 1:d} LIMIT 1", *args, timeout=_PATIENCE)
            if bound is None:  # Rows have gone since the count.
                break
            bounds.append(list(bound))
        return total, list(zip([*bounds, last], sizes, strict=False))

    def _where(self, params: Mapping[str, Any], after: Key | None, upto: Key | None) -> tuple[str, list[Any]]:
        args, as_text = [], []
        for name in self._table.parameters:
            if name not in params:
                raise InvalidInput(f"The table's `where` uses :{name}, but the run has no such parameter.")
            value = given.value if isinstance(given := params[name], Enum) else given
            if isinstance(value, str | float) and name in self._parameter_types:  # JSON has no dates or decimals.
                value = repr(value).removesuffix(".0") if isinstance(value, float) else value
                as_text.append(name)
            args.append(value)
        form = frozenset(as_text), (">",) * (after is not None) + ("<=",) * (upto is not None)
        if form not in self._conditions:
            self._conditions[form] = self._condition(*form)
        return self._conditions[form], [*args, *(after or ()), *(upto or ())]

    def _condition(self, as_text: frozenset[str], bounds: tuple[str, ...]) -> str:
        numbers, types = itertools.count(1), self._parameter_types
        places = {
            name: f"(${next(numbers)}::text::{types[name]})" if name in as_text else f"${next(numbers)}"
            for name in self._table.parameters
        }
        conditions = [_bound(self._table, places)]
        for operator in bounds:
            values = (f"${next(numbers)}::{column.sql_type}" for column in self._key_columns)
            conditions.append(f"({self._key_sql}) {operator} ({', '.join(values)})")
        return " AND ".join(conditions)


def _bound(table: Table, places: Mapping[str, str]) -> str:
    where = PARAMETER.sub(lambda found: places[found["name"]] if found["name"] else found[0], table.where or "true")
    return f"({where}\n)"  # The newline ends a trailing comment.


def as_dicts(rows: Sequence[Any]) -> list[dict[str, Any]]:
    """Filling copies of one dict, a column at a time, takes half the time of building each."""
    names = list(rows[0].keys()) if rows else []
    dicts: list[dict[str, Any]] = list(map(dict.copy, itertools.repeat(dict.fromkeys(names), len(rows))))
    for index, name in enumerate(names):
        for filled, row in zip(dicts, rows, strict=True):
            filled[name] = row[index]
    return dicts
