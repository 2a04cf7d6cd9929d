"""Finds an update's rows with one walk of the index, where that is safe and beats searching it for each key."""

import sys
from typing import Any

from orchestrator.store.shapes import Shape, quoted
from orchestrator.store.values import INTEGERS

# The planner expects a range to hold 0.5% of the table. In a smaller one it may compare every row with every key,
# and in a larger one it compiles the statement each time.
_TABLE_ROWS = range(10_000, 10_000_001)
# Fewer rows gain nothing. A join that outgrows work_mem goes in batches, which lock rows out of key order.
_WRITTEN_ROWS = range(32, 5_001)
_MOST_BYTES = 500_000


def suits_range(shape: Shape, key: tuple[str, ...]) -> bool:
    """A table that is not stored in key order would be scanned, and so locked, in the order of its storage."""
    return (
        len(key) == 1
        and key[0] in shape.ordered
        and shape.estimated_rows in _TABLE_ROWS
        and not shape.has_layers  # Each has statistics of its own.
        and shape.is_unique(key)
        and shape.column(key[0]).type_name in INTEGERS
    )


def dense_range(keys: list[Any], arrays: list[Any]) -> tuple[int, ...]:
    """The least and greatest key if the keys fill half of what lies between, or else nothing."""
    if len(keys) not in _WRITTEN_ROWS or sum(map(_bytes, arrays)) > _MOST_BYTES:
        return ()
    try:
        keys = sorted(keys)
    except TypeError:
        return ()
    first, last = keys[0], keys[-1]
    return (first, last) if type(first) is type(last) is int and last - first < 2 * len(keys) else ()


def matching_in_range(key: str, value: str, first_parameter: int) -> str:
    """`+ 0` stops a search of the index for each key. Subqueries hide the bounds from stale statistics."""
    bounds = f"(SELECT ${first_parameter}::bigint) AND (SELECT ${first_parameter + 1}::bigint)"
    return f"t.{quoted(key)} + 0 = {value} AND t.{quoted(key)} BETWEEN {bounds}"


def _bytes(array: str | list[Any]) -> int:
    return sys.getsizeof(array) if isinstance(array, str) else sum(map(sys.getsizeof, array))
