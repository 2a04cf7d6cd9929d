"""Record keys: reading them from records and rows, and giving each id one spelling."""

import hashlib
import re
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Any

from orchestrator.errors import InvalidInput
from orchestrator.jobs import exact

MAX_IDS = 20_000_000
_MAX_ID_LENGTH = 2000
_HAS_FIELDS = ("__dict__", "__dataclass_fields__")
_PLAIN_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def key_of(record: Any, columns: tuple[str, ...]) -> Any:
    """A value, or a tuple of them for several columns. Anything that has no fields is its own key."""
    if isinstance(record, Mapping):
        values = [record[column] for column in columns]
    elif any(hasattr(record, sign) for sign in _HAS_FIELDS) and not isinstance(record, uuid.UUID):
        values = [getattr(record, column) for column in columns]
    else:
        return tuple(record) if isinstance(record, list) else record
    return values[0] if len(values) == 1 else tuple(values)


def spell(key: Any) -> str:
    """For people, and for matching `7` with `"7"` or a UUID with its text."""
    return ", ".join(map(str, key)) if isinstance(key, tuple) else str(key)


def with_times(key: Any) -> Any:
    """ISO times in a key, as the database would give them."""
    if isinstance(key, tuple):
        return tuple(map(with_times, key))
    try:
        moment = datetime.fromisoformat(key) if ":" in key else key
        return moment.astimezone(UTC) if moment.tzinfo else moment
    except TypeError, ValueError, AttributeError, OverflowError:
        return key


def digest(*parts: Any) -> str:
    """Shaped like a UUID, which is what most vendors accept as an idempotency key."""
    return str(uuid.UUID(bytes=hashlib.sha256(exact.encode(list(parts)).encode()).digest()[:16], version=4))


def _integer(value: Any) -> int:
    number = value if type(value) is int else int(str(value))
    if not -(2**63) <= number < 2**63:
        raise ValueError
    return number


def _number(value: Any) -> Decimal:
    if not (number := Decimal(str(value))).is_finite():
        raise ValueError
    return number


def _text(value: Any) -> str:
    text = str(value)
    if len(text) > _MAX_ID_LENGTH or "\0" in text or not (text.isascii() or text.encode()):
        raise ValueError
    return text


def _uuid(value: Any) -> str:
    text = str(value)
    return text if _PLAIN_UUID.fullmatch(text) else str(uuid.UUID(text))


def _timestamp(value: Any) -> datetime:
    moment = datetime.fromisoformat(str(value))
    if moment.tzinfo is not None:
        raise ValueError
    return moment


def _timestamptz(value: Any) -> datetime:
    moment = datetime.fromisoformat(str(value))
    return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)


def _any(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_any, value))
    if value is None or isinstance(value, bool | float | Mapping):
        raise ValueError
    return value if isinstance(value, int) else _text(value)


# By the name of the key column's type in PostgreSQL.
_READERS: dict[str, tuple[Callable[[Any], Any], str]] = {
    **dict.fromkeys(("int2", "int4", "int8"), (_integer, "a whole number")),
    **dict.fromkeys(("text", "varchar"), (_text, "text of at most 2,000 characters")),
    "uuid": (_uuid, "a UUID"),
    "numeric": (_number, "a number"),
    "date": (lambda value: date.fromisoformat(str(value)), "a date like 2027-01-31"),
    "timestamp": (_timestamp, "a time like 2027-01-31T09:00:00, without a zone"),
    "timestamptz": (_timestamptz, "a time like 2027-01-31T09:00:00Z"),
}
_ANY = (_any, "text or a whole number")


def typed(values: Iterable[Any], type_name: str | None) -> list[Any]:
    """Each value as the key column's type reads it, so that `"007"` and `7` are one id of an integer key."""
    read, expected = _READERS.get(type_name or "", _ANY)
    result = []
    for value in values:
        try:
            result.append(read(_any(value) if read is _text else value))
        except ValueError, ArithmeticError:
            raise InvalidInput(f"The id {ascii(value)[:80]} does not fit the job's key, which is {expected}.") from None
    return result


def sorted_ids(ids: Sequence[Any], columns: Sequence[str], types: Sequence[str] | None) -> list[Any]:
    """Sorted and without duplicates."""
    if len(ids) > MAX_IDS:
        raise InvalidInput(f"A run takes at most {MAX_IDS:,} ids. Split them, or select the rows with `where`.")
    kinds: Sequence[str | None] = types or [None] * len(columns)
    if len(columns) == 1:
        values = typed(ids, kinds[0])
    else:
        for value in ids:
            if not isinstance(value, list | tuple) or len(value) != len(columns):
                raise InvalidInput(f"The id {ascii(value)[:80]} must be a list of values for {', '.join(columns)}.")
        values = list(zip(*(typed((id[i] for id in ids), kind) for i, kind in enumerate(kinds)), strict=True))
    distinct = dict.fromkeys(values)  # Keeps the order, which makes sorting quick when it is already right.
    try:
        return sorted(distinct)
    except TypeError:
        return sorted(distinct, key=lambda value: (type(value).__name__, spell(value)))
