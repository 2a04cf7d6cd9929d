"""Staged updates, inserts and upserts, as one statement for all their rows."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from orchestrator.jobs.staging import Write
from orchestrator.store.database import Connection
from orchestrator.store.key_ranges import dense_range, matching_in_range, suits_range
from orchestrator.store.shapes import Shape, quoted
from orchestrator.store.values import BadRow, array_literal, sendable

_Rows = Sequence[dict[str, Any]]
_Names = tuple[str, ...]


class Statement(NamedTuple):
    sql: str
    arguments: list[Any]
    positions: list[int]
    by_row: bool


async def write_rows(connection: Connection, shape: Shape, write: Write) -> list[int]:
    """Returns the positions of an update's rows that matched nothing."""
    unmatched: list[int] = []
    for sql, arguments, positions, by_row in statements(shape, write):
        if by_row:
            await connection.executemany(sql, zip(*arguments, strict=True))
        status = "" if by_row else await connection.execute(sql, *arguments)
        if write.kind == "update" and not (status == f"UPDATE {len(positions)}" and shape.is_unique(write.key)):
            rows = [write.rows[position] for position in positions]
            unmatched += [positions[number - 1] for number in await _absent(connection, shape, write.key, rows)]
    return unmatched


def statements(shape: Shape, write: Write) -> Iterator[Statement]:
    for positions in _groups(write):
        rows = list(map(write.rows.__getitem__, positions))
        names = tuple(rows[0])
        if write.kind == "update" and set(names) == set(write.key):
            continue
        if not names:
            raise BadRow(f"A row for {shape.name} has no column to write.")
        by_row = any(shape.column(name).element for name in names)  # unnest would flatten an array
        arrays, casts = _arrays(shape, names, rows, by_row)
        may_span = write.kind == "update" and not by_row and suits_range(shape, write.key)
        span = dense_range(list(map(itemgetter(*write.key), rows)), arrays) if may_span else ()
        sql = _sql(shape, write.kind, write.key, names, casts, by_row, bool(span))
        yield Statement(sql, [*arrays, *span], positions, by_row)


def _groups(write: Write) -> Iterator[list[int]]:
    """Groups the rows so that each group has the same columns and no key twice. A later row still wins."""
    rows, positions = write.rows, list(range(len(write.rows)))
    rounds = [positions]
    if write.key:
        try:
            keys = list(map(itemgetter(*write.key), rows))
            repeats = len(set(keys)) < len(keys)
        except KeyError, TypeError:
            raise BadRow(f"A row for {write.target} lacks a usable {', '.join(write.key)}, its key.") from None
        with contextlib.suppress(TypeError):  # Locking in key order avoids deadlocks; mixed types have no order.
            positions = sorted(positions, key=keys.__getitem__)
        rounds = _without_repeats(positions, keys) if repeats else [positions]
    if set(map(len, rows)) == {len(set().union(*rows))}:
        yield from rounds
        return
    if write.kind == "insert":  # Serial numbers and references to earlier rows depend on the order.
        yield from (list(alike) for _, alike in itertools.groupby(positions, lambda position: rows[position].keys()))
        return
    for group in rounds:
        by_columns: dict[frozenset[str], list[int]] = {}
        for position in group:
            by_columns.setdefault(frozenset(rows[position]), []).append(position)
        yield from by_columns.values()


def _without_repeats(positions: list[int], keys: list[Any]) -> list[list[int]]:
    seen: dict[Any, int] = {}
    rounds: dict[int, list[int]] = {}
    for position in positions:
        seen[keys[position]] = count = seen.get(keys[position], 0) + 1
        rounds.setdefault(count, []).append(position)
    return list(rounds.values())


def _arrays(shape: Shape, names: _Names, rows: _Rows, by_row: bool) -> tuple[list[Any], _Names]:
    """Each column's values, and the cast that they need."""
    arrays, casts = [], []
    for name in names:
        column = shape.column(name)
        array, kinds = sendable(name, column, list(map(itemgetter(name), rows)))
        literal = None if by_row else array_literal(column, array, kinds)
        arrays.append(literal or array)
        # Text is left for PostgreSQL to read, as a date from a vendor's JSON must be.
        casts.append(f"{'::text' if literal else ''}::{'text' if kinds == {str} else column.sql_type}")
    return arrays, tuple(casts)


def _source(shape: Shape, names: _Names, casts: _Names, by_row: bool) -> str:
    """A subquery that gives the rows as c1, c2 and so on. In FROM, unnest would first copy each array to a store."""
    values = (
        f"{f'${number}{cast}' if by_row else f'unnest(${number}{cast}[])'}::{shape.column(name).sql_type} AS c{number}"
        for number, (name, cast) in enumerate(zip(names, casts, strict=True), 1)
    )
    return f"(SELECT {', '.join(values)} WHERE {_unaltered(shape, names)}) v"


def _unaltered(shape: Shape, names: Sequence[str]) -> str:
    """Always true, but it parses only while the columns keep their types. A cast to an old type could lose digits."""
    checks = (f"ARRAY[(NULL::{shape.row_type}).{quoted(n)}] = ARRAY[NULL::{shape.column(n).declared}]" for n in names)
    return f"true OR {' OR '.join(checks)}"


def _matching(key: Sequence[str], names: Sequence[str]) -> str:
    return " AND ".join(f"t.{quoted(name)} = v.c{names.index(name) + 1}" for name in key)


@functools.lru_cache(maxsize=256)
def _sql(shape: Shape, kind: str, key: _Names, names: _Names, casts: _Names, by_row: bool, by_range: bool) -> str:
    source = _source(shape, names, casts, by_row)
    others = [(quoted(name), number) for number, name in enumerate(names, 1) if name not in key]
    if kind == "update":
        assignments = ", ".join(f"{name} = v.c{number}" for name, number in others)
        if by_range:
            matching = matching_in_range(key[0], f"v.c{names.index(key[0]) + 1}", len(names) + 1)
        else:
            matching = _matching(key, names)
        return f"UPDATE {shape.sql_name} t SET {assignments} FROM {source} WHERE {matching}"
    values = ", ".join(f"c{number}" for number in range(1, len(names) + 1))
    sql = f"INSERT INTO {shape.sql_name} ({', '.join(map(quoted, names))}) SELECT {values} FROM {source}"
    if kind == "insert":
        return sql
    action = "UPDATE SET " + ", ".join(f"{name} = excluded.{name}" for name, _ in others) if others else "NOTHING"
    return f"{sql} ON CONFLICT ({', '.join(map(quoted, key))}) DO {action}"


async def _absent(connection: Connection, shape: Shape, key: tuple[str, ...], rows: _Rows) -> list[int]:
    arrays, casts = _arrays(shape, key, rows, by_row=False)
    source = _source(shape, key, casts, by_row=False)
    numbered = f"(SELECT *, row_number() OVER () AS n FROM {source}) v"
    sql = f"SELECT n FROM {numbered} WHERE NOT EXISTS (SELECT FROM {shape.sql_name} t WHERE {_matching(key, key)})"
    return [row[0] for row in await connection.fetch(sql, *arrays)]
