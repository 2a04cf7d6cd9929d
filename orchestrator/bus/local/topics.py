"""A topic in memory, and one that is also written to a journal."""

import asyncio
import io
import pickle
import time
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple, NoReturn, Protocol

from orchestrator.bus.base import Message, Partition, Record

LOOK_INTERVAL = 0.2
"""How often a reader asks the journal for records that another process has written."""

_KEPT_BYTES = 4 * 1024 * 1024
_UNREAD_BYTES = 64 * 1024 * 1024
_MESSAGE_OVERHEAD = 500  # roughly what the key, the headers and Python's objects add to a value
_READ_RECORDS = 10_000
_new = tuple.__new__  # skips the Python frame in a named tuple's constructor


class Journal(Protocol):
    """Durable storage for batches and group offsets. Every method raises `Unavailable` during an outage."""

    async def append(self, topic: str, records: int, payload: bytes) -> tuple[int, int]:
        """Returns the batch's first offset and its time in milliseconds. Offsets appear in order, without gaps."""

    async def read(self, topic: str, offset: int) -> list[tuple[int, int, bytes]]:
        """A bounded run of batches from the one that holds `offset`, as first offset, time and payload."""

    async def end(self, topic: str) -> int: ...

    async def stored_offset(self, topic: str, group: str) -> int | None: ...

    async def store_offset(self, topic: str, group: str, offset: int) -> None: ...


class _Batch(NamedTuple):
    first: int
    time_ms: int
    messages: Sequence[Message]
    size: int = 0


class MemoryTopic:
    """Keeps what its groups have not committed, up to a limit. PostgreSQL makes up for any work that is dropped."""

    def __init__(self, name: str) -> None:
        self.partition = Partition(name, 0)
        self.end = 0
        self._batches: deque[_Batch] = deque()
        self._size = 0
        self._offsets: dict[str, int] = {}

    async def append(self, messages: Sequence[Message]) -> None:
        self._remember(self.end, int(time.time() * 1000), messages)

    async def latest(self) -> int:
        return self.end

    async def read(self, offset: int) -> list[Record]:
        wanted: list[_Batch] = []
        if offset < self.end:
            for batch in reversed(self._batches):  # readers are nearly always at the end
                wanted.append(batch)
                if batch.first <= offset:
                    break
        return self._records(wanted[::-1], offset)

    async def stored_offset(self, group: str) -> int | None:
        return self._offsets.get(group)

    async def store_offset(self, group: str, offset: int) -> None:
        self._offsets[group] = offset

    def _remember(self, first: int, time_ms: int, messages: Sequence[Message]) -> None:
        size = sum([len(value) for _, value, _ in messages if value]) + _MESSAGE_OVERHEAD * len(messages)
        self._batches.append(_Batch(first, time_ms, tuple(messages), size))
        self._size += size
        self.end = max(self.end, first + len(messages))
        while self._size > _KEPT_BYTES and len(self._batches) > 1 and self._may_forget(self._batches[0]):
            self._size -= self._batches.popleft().size

    def _may_forget(self, batch: _Batch) -> bool:
        committed = min(self._offsets.values(), default=0)
        return self._size > _UNREAD_BYTES or batch.first + len(batch.messages) <= committed

    def _records(self, batches: Sequence[_Batch], offset: int) -> list[Record]:
        partition = self.partition
        records: list[Record] = []
        for first, time_ms, messages, _ in batches:
            skip = max(0, offset - first)
            records += [
                _new(Record, (partition, number, time_ms, key, value, headers, None))
                for number, (key, value, headers) in enumerate(messages[skip:], first + skip)
            ]
            if len(records) >= _READ_RECORDS:
                break
        return records


class DurableTopic(MemoryTopic):
    """Memory holds the newest batches, so a reader that keeps up does not read the journal."""

    def __init__(self, name: str, journal: Journal) -> None:
        super().__init__(name)
        self._name = name
        self._journal = journal
        self._appending = asyncio.Lock()
        self._next_look = 0.0

    async def append(self, messages: Sequence[Message]) -> None:
        payload = pickle.dumps([(key, value, headers) for key, value, headers in messages], protocol=5)
        async with self._appending:
            first, time_ms = await self._journal.append(self._name, len(messages), payload)
            if first != self._remembered().stop:  # another process has written, and memory must have no holes
                self._batches.clear()
                self._size = 0
            self._remember(first, time_ms, messages)

    async def latest(self) -> int:
        end = await self._journal.end(self._name)
        self.end = max(self.end, end)
        return self.end

    async def read(self, offset: int) -> list[Record]:
        if offset >= self.end and time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + LOOK_INTERVAL
            await self.latest()
        if offset >= self.end or offset in self._remembered():
            return await super().read(offset)
        stored = await self._journal.read(self._name, offset)
        batches = [_Batch(first, time_ms, _PlainData(io.BytesIO(data)).load()) for first, time_ms, data in stored]
        return self._records(batches, offset)

    async def stored_offset(self, group: str) -> int | None:
        return await self._journal.stored_offset(self._name, group)

    async def store_offset(self, group: str, offset: int) -> None:
        await self._journal.store_offset(self._name, group, offset)

    def _remembered(self) -> range:
        if not self._batches:
            return range(0)
        return range(self._batches[0].first, self._batches[-1].first + len(self._batches[-1].messages))

    def _may_forget(self, batch: _Batch) -> bool:
        return True


class _PlainData(pickle.Unpickler):
    """Loads only lists, tuples, text and bytes, so that a journal row can never run code."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"A journal batch refers to {module}.{name}.")
