"""Python values as a column takes them. What asyncpg would round or cut is refused."""

import contextlib
from collections.abc import Collection
from datetime import date, datetime
from decimal import Decimal
from enum import Enum
from numbers import Number
from typing import Any
from uuid import UUID

import orjson
from pydantic import AnyUrl
from pydantic_core import PydanticSerializationError, to_json

from orchestrator.errors import InvalidInput
from orchestrator.store.shapes import Column

INTEGERS = ("int2", "int4", "int8")
_EXACT = {str, int, bool, bytes, date, datetime}
_NATIVE = {"float4": float, "float8": float, "numeric": Decimal, "uuid": UUID}
_SCALARS = (str, bytes, bytearray, memoryview, tuple)


class BadRow(InvalidInput):
    """Some row cannot be sent. Like a refusal by the database, it is narrowed down to its record."""


def sendable(name: str, column: Column, values: list[Any]) -> tuple[list[Any], set[type]]:
    """The values, and their types."""
    if column.type_name in ("json", "jsonb"):
        try:
            return [None if value is None else to_json(value).decode() for value in values], {str}
        except PydanticSerializationError as error:
            raise BadRow(f"The value for {name} cannot be written as JSON: {error}") from None
    kinds = _kinds(values)
    native = _NATIVE.get(column.type_name, ())
    if all(issubclass(kind, native) and not issubclass(kind, Enum) for kind in kinds - _EXACT):
        return values, kinds
    values = [_fitted(name, column, value) for value in values]
    return values, _kinds(values)


def _kinds(values: list[Any]) -> set[type]:
    return set(map(type, values)) - {type(None)}


def _fitted(name: str, column: Column, value: Any) -> Any:
    kind = column.element or column.type_name
    if isinstance(value, Enum):
        value = value.value
    if isinstance(value, Number) and not isinstance(value, int):
        if kind in INTEGERS and not float(value).is_integer():  # type: ignore[arg-type]
            raise BadRow(f"The value for {name} has a fraction, but the column is {column.sql_type}.")
        if kind == "numeric":  # asyncpg would send 19.99 as 19.98999999999999843…
            return Decimal(str(value))
    elif isinstance(value, UUID | AnyUrl) and kind in ("text", "varchar"):
        return str(value)
    elif column.element and isinstance(value, list | tuple | set) and kind not in ("json", "jsonb"):
        items = [_fitted(name, column, item) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    elif not column.element and isinstance(value, Collection) and not isinstance(value, _SCALARS):
        raise BadRow(f"The value for {name} is a collection, but the column is {column.sql_type}.")
    return value


def array_literal(column: Column, values: list[Any], kinds: set[type]) -> str | None:
    """JSON with no escapes is an array literal but for its brackets, and far cheaper than asyncpg's encoding."""
    if kinds == {str} or (kinds == {int} and column.type_name in INTEGERS):
        with contextlib.suppress(orjson.JSONEncodeError):
            if b"\\" not in (text := orjson.dumps(values)):
                return f"{{{text[1:-1].decode()}}}"
    return None
