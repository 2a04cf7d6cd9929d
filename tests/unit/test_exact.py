import enum
import ipaddress
import json
import random
import struct
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import pydantic
import pytest
from asyncpg.pgproto import pgproto
from asyncpg.protocol.protocol import _create_record

from orchestrator.errors import InvalidInput
from orchestrator.jobs.exact import decode, encode

BERLIN = ZoneInfo("Europe/Berlin")
# Databases hold these texts. Add to the list; never change an entry.
STORED = [
    (None, "null"),
    (True, "true"),
    (-7, "-7"),
    (2**64, "18446744073709551616"),
    (2**2000, '{"$$int":"0x1' + "0" * 500 + '"}'),
    (-0.0, "-0.0"),
    (float("nan"), '{"$$float":"nan"}'),
    (float("-inf"), '{"$$float":"-inf"}'),
    ("é\0\ud800", r'"\u00e9\u0000\ud800"'),
    (chr(0xD83D) + chr(0xDE00), '{"$$str":"7aC97biA"}'),
    (b"\0\xff", '{"$$bytes":"AP8="}'),
    (Decimal("1.10"), '{"$$decimal":"1.10"}'),
    (date(2024, 2, 29), '{"$$date":"2024-02-29"}'),
    (time(1, 2, 3, 4), '{"$$time":"01:02:03.000004"}'),
    (datetime(2024, 1, 2), '{"$$datetime":"2024-01-02T00:00:00"}'),
    (datetime(2024, 1, 2, tzinfo=UTC), '{"$$datetime":"2024-01-02T00:00:00+00:00"}'),
    (
        datetime(2024, 10, 27, 2, tzinfo=BERLIN, fold=1),
        '{"$$datetime":["2024-10-27T02:00:00+01:00","Europe/Berlin",1]}',
    ),
    (timedelta(microseconds=-1), '{"$$timedelta":[-1,86399,999999]}'),
    (UUID(int=1), '{"$$uuid":"00000000-0000-0000-0000-000000000001"}'),
    (ipaddress.ip_address("::1"), '{"$$ip_address":"::1"}'),
    (ipaddress.ip_interface("10.0.0.1/8"), '{"$$ip_interface":"10.0.0.1/8"}'),
    (ipaddress.ip_network("10.0.0.0/8"), '{"$$ip_network":"10.0.0.0/8"}'),
    ((1, "a"), '{"$$tuple":[1,"a"]}'),
    ({2, 1}, '{"$$set":[1,2]}'),
    (frozenset({1}), '{"$$frozenset":[1]}'),
    ({"b": [1.5], "a": {"$ref": None}}, '{"b":[1.5],"a":{"$ref":null}}'),
    ({1: 2}, '{"$$dict":[[1,2]]}'),
    ({"$$date": "x"}, '{"$$dict":[["$$date","x"]]}'),
]


def shape(value: Any) -> Any:
    """Equal only for values of the same types, digits and zones; NaN equals itself."""
    if isinstance(value, dict):
        return dict, [(shape(key), shape(item)) for key, item in value.items()]
    if isinstance(value, set | frozenset):
        return type(value), sorted(map(repr, map(shape, value)))
    if isinstance(value, list | tuple):
        return type(value), list(map(shape, value))
    return hex(value) if type(value) is int else ascii(value)


@pytest.mark.parametrize(("value", "text"), STORED, ids=range(len(STORED)))
def test_the_stored_format(value: Any, text: str) -> None:
    assert encode(value) == text
    assert shape(decode(text)) == shape(value)


def scalar(rng: random.Random) -> Any:
    moment = datetime(1, 1, 2) + timedelta(microseconds=rng.randrange(3 * 10**17))
    zone = rng.choice([None, UTC, BERLIN, timezone(timedelta(minutes=rng.randrange(1, 900)))])
    moment = moment.replace(tzinfo=zone, fold=rng.randrange(2))
    return rng.choice(
        [
            rng.choice([None, True, False, float("inf"), "$$dict", "$$tuple", "$$new", "", "12", "null"]),
            rng.getrandbits(rng.choice([3, 70, 20_000])) * rng.choice([1, -1]),
            struct.unpack("d", rng.randbytes(8))[0],
            "".join(rng.choices(["a", "$", '"', "\\", "\0", "é", "😀", "\ud83d", "\ude00"], k=rng.randrange(5))),
            rng.randbytes(rng.randrange(5)),
            Decimal(rng.randrange(-999, 999)).scaleb(rng.randrange(-50, 50)),
            rng.choice([moment, moment.date(), moment.timetz(), timedelta(seconds=rng.uniform(-1e9, 1e9))]),
            UUID(int=rng.getrandbits(128)),
        ]
    )


def nested(rng: random.Random, depth: int) -> Any:
    kind, size = rng.randrange(6) if depth else 0, range(rng.randrange(4))
    if kind < 2:
        return scalar(rng)
    if kind == 2:
        return rng.choice([list, tuple])([nested(rng, depth - 1) for _ in size])
    if kind == 3:
        return {scalar(rng) for _ in size}
    return {rng.choice([scalar(rng), (scalar(rng),), "$$set", "a"]): nested(rng, depth - 1) for _ in size}


@pytest.mark.parametrize("seed", range(5))
def test_any_value_round_trips(seed: int) -> None:
    rng = random.Random(seed)
    for _ in range(300):
        value = nested(rng, 3)
        text = encode(value)
        assert text.isascii() and "\0" not in text
        json.loads(text, parse_constant=pytest.fail)
        assert shape(decode(text)) == shape(value)


class Colour(enum.StrEnum):
    RED = "red"


@dataclass(frozen=True)
class Point:
    x: Decimal


class Account(pydantic.BaseModel):
    account_id: UUID = pydantic.Field(alias="accountId")
    colour: Colour


def test_richer_types_become_plain_ones() -> None:
    account = Account(accountId=UUID(int=1), colour=Colour.RED)
    assert Account.model_validate(decode(encode(account))) == account
    assert decode(encode([Colour.RED, Point(Decimal(1))])) == ["red", {"x": Decimal(1)}]
    assert encode(_create_record({"id": 0, "name": 1}, (1, "Ann"))) == '{"id":1,"name":"Ann"}'
    assert encode(pgproto.UUID(str(UUID(int=1)))) == encode(UUID(int=1))


def test_what_cannot_be_read_back_is_refused() -> None:
    loop: list[Any] = []
    loop.append(loop)
    for value, problem in (([1j], "type complex"), (loop, "contains itself"), ({Point(Decimal(1))}, "Point as a")):
        with pytest.raises(InvalidInput, match=problem):
            encode(value)
    with pytest.raises(InvalidInput, match="newer version"):
        decode('{"$$new":1}')
