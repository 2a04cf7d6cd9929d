"""Where a job's records come from."""

import functools
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from orchestrator.errors import InvalidInput

Columns = str | Sequence[str]

# Quoted text, comments and casts are matched first, so that a colon inside them is no parameter.
PARAMETER = re.compile(
    r"""'[^']*'|"[^"]*"|\$(\w*)\$.*?\$\1\$|--[^\n]*|/\*.*?\*/|::|(?<![\w\]]):(?P<name>[A-Za-z_]\w*)""", re.DOTALL
)


def column_names(columns: Columns) -> tuple[str, ...]:
    names = (columns,) if isinstance(columns, str) else tuple(columns)
    if not names or not all(isinstance(name, str) and name for name in names):
        raise InvalidInput(f"{columns!r} is not a column name or a tuple of them.")
    return names


@dataclass(frozen=True)
class Table:
    """The rows of a table, in the order of a unique, non-null key.

    `where` is SQL in which `:name` is bound to the run's parameter of that name. `database` is the URL of another
    database; the page's reads and writes then go there. `columns` limits what is read.
    """

    name: str
    _: KW_ONLY
    key: Columns = "id"
    where: str | None = None
    database: str | None = field(default=None, repr=False)
    columns: Columns | None = None
    require_ids: bool = False

    @functools.cached_property
    def parameters(self) -> list[str]:
        return list(dict.fromkeys(found["name"] for found in PARAMETER.finditer(self.where or "") if found["name"]))


@dataclass(frozen=True, kw_only=True)
class Ids:
    """The ids that the run was started with. Each record is an id; `key` is its column in staged rows."""

    key: Columns = "id"


@dataclass(frozen=True)
class Request:
    """What a `Fetch` function is asked for. `cursor` is None on the first page, and `watermark` on the first run."""

    params: Any
    cursor: Any
    limit: int
    watermark: Any
    context: Any


@dataclass(frozen=True)
class Batch:
    """One page of an API. Only `next_cursor=None` ends the run. The last `watermark` given goes to the next run."""

    records: Sequence[Any]
    next_cursor: Any = None
    watermark: Any = None


@dataclass(frozen=True)
class Fetch:
    """An API's own paging. `key` names the field, or fields, that identify a record."""

    fn: Callable[[Request], Awaitable[Batch] | Batch]
    _: KW_ONLY
    key: Columns = "id"


Source = Table | Ids | Fetch
