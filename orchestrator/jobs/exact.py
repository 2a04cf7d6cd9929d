"""Cursors, keys and records as ASCII JSON that reads back as the same Python values.

What JSON cannot say is an object with a single key that starts with `$$`, such as `{"$$decimal":"1.10"}`.
This is a stored format: tags may be added, never changed.
"""

import base64
import dataclasses
import ipaddress
import json
import math
import re
from collections.abc import Callable, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from json.encoder import encode_basestring_ascii
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from orchestrator.errors import InvalidInput

_TAG = "$$"
# Python refuses to convert very long integers to or from decimal; the lowest limit one can set is 640 digits.
_PLAIN_BITS = 2000
# JSON would read two adjacent surrogates back as one character.
_SURROGATE_PAIR = re.compile("[\ud800-\udbff][\udc00-\udfff]")
_dumps = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


def encode(value: Any) -> str:
    kind = type(value)
    if kind is int and value.bit_length() <= _PLAIN_BITS:
        return str(value)
    if kind is str and value.isascii():
        return encode_basestring_ascii(value)
    if value is None:
        return "null"
    try:
        return _dumps(_to_json(value))
    except RecursionError:
        raise InvalidInput("Cannot store a value that contains itself or is nested this deeply.") from None


def decode(text: str) -> Any:
    if text.isdigit():
        return int(text)
    if text == "null":
        return None
    return (_tagged if _TAG in text else _plain)(text)


def _to_json(value: Any) -> Any:
    kind = type(value)
    if kind is str:
        return value if _is_plain(value) else {"$$str": _base64(value.encode("utf-8", "surrogatepass"))}
    if kind is int:
        return value if value.bit_length() <= _PLAIN_BITS else {"$$int": hex(value)}
    if value is None or kind is bool:
        return value
    if kind is float:
        return value if math.isfinite(value) else {"$$float": repr(value)}
    if kind is dict:
        return _mapping(value)
    if isinstance(value, Enum):
        return _to_json(value.value)
    for types, convert in _WRITERS:
        if isinstance(value, types):
            return convert(value)
    if hasattr(kind, "model_dump"):  # By alias, which is what the model validates.
        return _to_json(value.model_dump(by_alias=True, round_trip=True))
    if hasattr(kind, "keys") and hasattr(kind, "items"):  # asyncpg's Record is not registered as a Mapping.
        return _mapping(value)
    if dataclasses.is_dataclass(kind):
        return _mapping({field.name: getattr(value, field.name) for field in dataclasses.fields(kind)})
    name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
    raise InvalidInput(f"Cannot store a value of type {name}. Convert it to text, a number, a list or a dict.")


def _is_plain(text: str) -> bool:
    return text.isascii() or not _SURROGATE_PAIR.search(text)


def _mapping(value: Mapping[Any, Any]) -> Any:
    keys = list(value.keys())  # Iterating an asyncpg Record gives its values.
    if all(type(key) is str and _is_plain(key) for key in keys) and not (len(keys) == 1 and keys[0].startswith(_TAG)):
        return {key: _to_json(item) for key, item in value.items()}
    return {"$$dict": [[_member(key), _to_json(item)] for key, item in value.items()]}


def _member(value: Any) -> Any:
    """A dict key or set member, which must still be hashable when it is read back."""
    stored = _to_json(value)
    if isinstance(stored, dict | list):
        try:
            hash(decode(_dumps(stored)))
        except TypeError:
            raise InvalidInput(
                f"Cannot store a {type(value).__name__} as a dict key or set member. Use a tuple of plain values."
            ) from None
    return stored


def _members(values: set[Any] | frozenset[Any]) -> list[Any]:
    return sorted(map(_member, values), key=_dumps)  # Equal sets get equal text in every process.


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _clock(value: datetime | time) -> Any:
    zone = value.tzinfo.key if isinstance(value.tzinfo, ZoneInfo) else None
    return [value.isoformat(), zone, value.fold] if zone or value.fold else value.isoformat()


def _read_clock(kind: type[datetime] | type[time], stored: Any) -> datetime | time:
    if isinstance(stored, str):
        return kind.fromisoformat(stored)
    text, zone, fold = stored
    value = kind.fromisoformat(text).replace(fold=fold)
    if zone is None:
        return value
    local = value.replace(tzinfo=ZoneInfo(zone))
    # If the zone's rules have changed since, the instant matters more than the zone's name.
    return local if local.utcoffset() == value.utcoffset() else value


# Subclasses come before their bases: a datetime is a date, and an interface is an address.
_WRITERS: tuple[tuple[Any, Callable[[Any], Any]], ...] = (
    (list, lambda value: [_to_json(item) for item in value]),
    (tuple, lambda value: {"$$tuple": [_to_json(item) for item in value]}),
    (UUID, lambda value: {"$$uuid": str(value)}),
    (datetime, lambda value: {"$$datetime": _clock(value)}),
    (Decimal, lambda value: {"$$decimal": str(value)}),
    (date, lambda value: {"$$date": value.isoformat()}),
    (time, lambda value: {"$$time": _clock(value)}),
    (timedelta, lambda value: {"$$timedelta": [value.days, value.seconds, value.microseconds]}),
    ((bytes, bytearray, memoryview), lambda value: {"$$bytes": _base64(bytes(value))}),
    (Mapping, _mapping),
    (set, lambda value: {"$$set": _members(value)}),
    (frozenset, lambda value: {"$$frozenset": _members(value)}),
    ((ipaddress.IPv4Interface, ipaddress.IPv6Interface), lambda value: {"$$ip_interface": str(value)}),
    ((ipaddress.IPv4Address, ipaddress.IPv6Address), lambda value: {"$$ip_address": str(value)}),
    ((ipaddress.IPv4Network, ipaddress.IPv6Network), lambda value: {"$$ip_network": str(value)}),
    (str, lambda value: _to_json(str.__str__(value))),
    (int, lambda value: _to_json(int(value))),
    (float, lambda value: _to_json(float(value))),
)
_READERS: dict[str, Callable[[Any], Any]] = {
    "$$str": lambda stored: base64.b64decode(stored).decode("utf-8", "surrogatepass"),
    "$$int": lambda stored: int(stored, 16),
    "$$float": float,
    "$$bytes": base64.b64decode,
    "$$decimal": Decimal,
    "$$uuid": UUID,
    "$$date": date.fromisoformat,
    "$$time": lambda stored: _read_clock(time, stored),
    "$$datetime": lambda stored: _read_clock(datetime, stored),
    "$$timedelta": lambda stored: timedelta(*stored),
    "$$ip_address": ipaddress.ip_address,
    "$$ip_interface": ipaddress.ip_interface,
    "$$ip_network": ipaddress.ip_network,
    "$$tuple": tuple,
    "$$set": set,
    "$$frozenset": frozenset,
    "$$dict": dict,
}


def _from_json(stored: dict[str, Any]) -> Any:
    if len(stored) == 1:
        [(tag, content)] = stored.items()
        if tag in _READERS:
            return _READERS[tag](content)
        if tag.startswith(_TAG):
            raise InvalidInput(f"A stored value has the tag {tag[:50]!r}, from a newer version. Upgrade this process.")
    return stored


_plain = json.JSONDecoder().decode
_tagged = json.JSONDecoder(object_hook=_from_json).decode
