"""Reads the bytes of a fetch into records. One unreadable record costs no other.

The format is https://kafka.apache.org/documentation/#recordbatch
"""

import struct
from collections.abc import Iterable
from typing import NamedTuple

from aiokafka import codec
from aiokafka.record.default_records import DefaultRecordBatch
from aiokafka.record.util import decode_varint_py

from orchestrator.bus.base import Partition, Record

_HEADER = struct.Struct(">qiibIhiqqqhii")
_BEFORE_LENGTH = 12
_CODEC, _TRANSACTIONAL, _CONTROL = 0x07, 0x10, 0x20
_DECOMPRESS = {0: bytes, 1: codec.gzip_decode, 2: codec.snappy_decode, 3: codec.lz4_decode, 4: codec.zstd_decode}
_new = tuple.__new__  # skips the Python frame in a named tuple's constructor


class _Header(NamedTuple):
    base_offset: int
    length: int
    leader_epoch: int
    magic: int
    crc: int
    attributes: int
    last_offset_delta: int
    first_timestamp: int
    max_timestamp: int
    producer: int
    producer_epoch: int
    base_sequence: int
    records: int


def decode(
    partition: Partition, data: bytes, position: int, aborted: Iterable[tuple[int, int]] | None
) -> tuple[list[Record], int]:
    """The committed records from `position` on, and the next position.

    `aborted` is the broker's list of aborted transactions, as (producer, first offset).
    """
    upcoming = sorted(aborted, key=lambda transaction: -transaction[1]) if aborted else []
    aborting: set[int] = set()
    records: list[Record] = []
    start, next_position = 0, position
    while start + _HEADER.size <= len(data):
        header = _new(_Header, _HEADER.unpack_from(data, start))
        end = start + _BEFORE_LENGTH + header.length
        if end > len(data):
            break  # the broker cuts the last batch at the fetch size
        last_offset = header.base_offset + header.last_offset_delta
        while upcoming and upcoming[-1][1] <= last_offset:
            aborting.add(upcoming.pop()[0])
        if header.attributes & _CONTROL:
            aborting.discard(header.producer)  # either marker ends its transaction
        elif not (header.attributes & _TRANSACTIONAL and header.producer in aborting):
            records += _read_batch(partition, header, data[start:end])
        start, next_position = end, max(next_position, last_offset + 1)
    if records and records[0].offset < position:
        records = [record for record in records if record.offset >= position]
    return records, next_position


def _read_batch(partition: Partition, header: _Header, data: bytes) -> list[Record]:
    # Each codec has errors of its own, and the bytes are anyone's.
    try:
        batch = DefaultRecordBatch(data)
        if not batch.validate_crc():
            raise ValueError("the batch's checksum is wrong")
        try:
            return _records(partition, batch)
        except UnicodeDecodeError:
            return _read_singly(partition, header, data)
    except Exception as error:
        offsets = range(header.base_offset, header.base_offset + header.last_offset_delta + 1)
        reason = f"its batch cannot be read ({type(error).__name__}: {error})"
        return [Record(partition, offset, header.max_timestamp, None, None, (), reason) for offset in offsets]


def _records(partition: Partition, batch: DefaultRecordBatch) -> list[Record]:
    return [_new(Record, (partition, r.offset, r.timestamp, r.key, r.value, r.headers, None)) for r in batch]


def _read_singly(partition: Partition, header: _Header, data: bytes) -> list[Record]:
    """aiokafka cannot step over a header name that is not UTF-8, so each record becomes a batch of its own."""
    body = bytes(_DECOMPRESS[header.attributes & _CODEC](data[_HEADER.size :]))
    alone = header._replace(attributes=header.attributes & ~_CODEC, records=1)
    records: list[Record] = []
    start = 0
    for _ in range(header.records):
        length, attributes_at = decode_varint_py(body, start)
        end = attributes_at + length
        prefix = _HEADER.pack(*alone._replace(length=_HEADER.size - _BEFORE_LENGTH + end - start))
        try:
            records += _records(partition, DefaultRecordBatch(prefix + body[start:end]))
        except UnicodeDecodeError:
            time_delta, offset_at = decode_varint_py(body, attributes_at + 1)
            offset = header.base_offset + decode_varint_py(body, offset_at)[0]
            time = header.first_timestamp + time_delta
            records.append(Record(partition, offset, time, None, None, (), "a header's name is not UTF-8"))
        start = end
    return records
