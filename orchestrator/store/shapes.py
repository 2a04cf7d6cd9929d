"""What the catalog says about users' tables."""

import time
from dataclasses import dataclass
from typing import NamedTuple

from orchestrator.errors import InvalidInput, suggest
from orchestrator.store.database import Connection

_FRESH_FOR = 5.0
_NEARLY_IN_ORDER = 0.9


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


class Column(NamedTuple):
    sql_type: str
    """Without its length or domain, because a cast to `varchar(10)` would cut a value that an assignment refuses."""
    type_name: str
    element: str | None
    """The name of an array's element type."""
    declared: str
    not_null: bool


@dataclass(frozen=True, eq=False)
class Shape:
    name: str
    sql_name: str
    row_type: str
    columns: dict[str, Column]
    unique: list[frozenset[str]]
    has_hooks: bool
    """Triggers, foreign keys or rules."""
    has_layers: bool
    """Partitions or heirs, which may have hooks of their own, or row-level security."""
    estimated_rows: int
    ordered: list[str]
    """The columns in whose order the rows are stored, or nearly, by the table's statistics."""

    def column(self, name: str) -> Column:
        if name not in self.columns:
            raise InvalidInput(f"The table {self.name} has no column {name!r}.{suggest(str(name), self.columns)}")
        return self.columns[name]

    def is_unique(self, key: tuple[str, ...]) -> bool:
        return any(index <= set(key) for index in self.unique)

    def check_key(self, key: tuple[str, ...]) -> None:
        """Paging by anything else would skip or repeat rows."""
        for name in key:
            if not self.column(name).not_null:
                raise InvalidInput(
                    f"The key {name} of {self.name} may be null. Make it NOT NULL, or choose another. "
                    "If this is a view, page through its table instead."
                )
        if not self.is_unique(key):
            raise InvalidInput(
                f"The key ({', '.join(key)}) of {self.name} is not unique. Add a unique index on it, "
                "or add the primary key to it, as in key=('created_at', 'id')."
            )


async def read_shape(connection: Connection, name: str) -> Shape:
    sql_name = ".".join(map(quoted, name.split(".", 1)))
    columns = await connection.fetch(
        """
        WITH RECURSIVE layer AS (
            SELECT attnum, attname, attnotnull, atttypid, atttypid AS kind FROM pg_attribute
            WHERE attrelid = to_regclass($1) AND attnum > 0 AND NOT attisdropped
            UNION ALL
            SELECT attnum, attname, attnotnull, atttypid, typbasetype
            FROM layer JOIN pg_type t ON t.oid = kind WHERE typtype = 'd')
        -- Only built-in types are cut by a cast, and the role may not be allowed to name another.
        SELECT attname,
               format_type(CASE t.typnamespace WHEN 'pg_catalog'::regnamespace THEN kind ELSE atttypid END, -1),
               t.typname, e.typname, format_type(atttypid, -1), attnotnull
        FROM layer JOIN pg_type t ON t.oid = kind LEFT JOIN pg_type e ON e.oid = t.typelem AND t.typcategory = 'A'
        WHERE t.typtype <> 'd' ORDER BY attnum
        """,
        sql_name,
    )
    if not columns:
        tables = await connection.fetch("SELECT relname FROM pg_class WHERE relkind IN ('r', 'p') LIMIT 5000")
        hint = (
            suggest(name, (table[0] for table in tables)) or " Create it, or name it plainly, as in sales.Order Line."
        )
        raise InvalidInput(f"The table {name!r} does not exist.{hint}")
    indexes = await connection.fetch(
        """
        SELECT ARRAY(SELECT attname::text FROM pg_attribute
                     WHERE attrelid = indrelid AND attnum = ANY ((indkey::int2[])[:indnkeyatts - 1]))
        FROM pg_index
        WHERE indrelid = to_regclass($1) AND indisunique AND indisvalid AND indpred IS NULL AND indexprs IS NULL
        """,
        sql_name,
    )
    by_name = {row[0]: Column(*row[1:]) for row in columns}
    [(row_type, schema, table, has_statistics, has_hooks, has_layers, rows)] = await connection.fetch(
        """
        SELECT format_type(reltype, -1), nspname, relname,
               reltuples > 0 AND has_table_privilege('pg_catalog.pg_stats', 'SELECT'),
               relhastriggers OR relhasrules, relhassubclass OR relrowsecurity, reltuples::bigint
        FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = to_regclass($1)
        """,
        sql_name,
    )
    ordered = await _ordered_columns(connection, schema, table) if has_statistics else []
    unique = [frozenset(row[0]) for row in indexes]
    return Shape(name, sql_name, row_type, by_name, unique, has_hooks, has_layers, rows, ordered)


async def _ordered_columns(connection: Connection, schema: str, table: str) -> list[str]:
    sql = "SELECT attname FROM pg_catalog.pg_stats WHERE schemaname = $1 AND tablename = $2 AND correlation > $3"
    return [row[0] for row in await connection.fetch(sql, schema, table, _NEARLY_IN_ORDER)]


class Shapes:
    """A cache for one database. Whoever meets an error clears it, and it expires, since a new trigger raises none."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[Shape, float]] = {}

    async def get(self, connection: Connection, name: str) -> Shape:
        return self.known(name) or await self.read_afresh(connection, name)

    async def read_afresh(self, connection: Connection, name: str) -> Shape:
        shape = await read_shape(connection, name)
        self._known[name] = shape, time.monotonic() + _FRESH_FOR
        return shape

    def known(self, name: str) -> Shape | None:
        shape, fresh_until = self._known.get(name, (None, 0))
        return shape if time.monotonic() < fresh_until else None

    def clear(self) -> None:
        self._known.clear()
