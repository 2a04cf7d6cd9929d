"""Reads local topics. The bus says which ones it owns."""

import asyncio
import contextlib
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

from orchestrator.bus.base import Partition, Record
from orchestrator.bus.local.topics import LOOK_INTERVAL, DurableTopic, MemoryTopic
from orchestrator.bus.wakeup import Wakeup
from orchestrator.errors import Unavailable

_OPEN_TIMEOUT = 2.0
_JOURNAL_TIMEOUT = 5.0


class LocalConsumer:
    def __init__(
        self,
        topics: Sequence[MemoryTopic],
        group: str | None,
        start: Literal["earliest", "latest"],
        offsets: Mapping[Partition, int],
    ) -> None:
        self.topics = {topic.partition: topic for topic in topics}
        self.group = group
        self.assignment: frozenset[Partition] = frozenset()
        self.generation = 0
        self._start = start
        self._starts = dict(offsets)
        self._positions: dict[Partition, int] = {}
        self._paused: set[Partition] = set()
        self._durable = any(isinstance(topic, DurableTopic) for topic in topics)
        self._wakeup = Wakeup()
        self._woken = False

    async def open(self) -> None:
        """Resolves "latest" now, so that what is published from here on is read. After a failure, `poll` does it."""
        with contextlib.suppress(Unavailable, TimeoutError):
            async with asyncio.timeout(_OPEN_TIMEOUT):
                for partition in self.topics:
                    await self._start_of(partition)

    def assign(self, partitions: frozenset[Partition]) -> None:
        if partitions != self.assignment:
            self.assignment = partitions
            self.generation += 1
            self._positions.clear()
            self._paused.clear()
            self.wake()

    def wake(self) -> None:
        self._woken = True
        self._wakeup.notify()

    def receives(self, topic: str, key: bytes) -> bool:
        return any(partition.topic == topic for partition in self.assignment)

    def pause(self, partitions: Iterable[Partition]) -> None:
        self._paused |= self.assignment.intersection(partitions)

    def resume(self, partitions: Iterable[Partition]) -> None:
        self._paused.difference_update(partitions)
        self.wake()

    async def poll(self, timeout: float) -> list[Record]:
        deadline = time.monotonic() + timeout
        await asyncio.sleep(0)  # a caller that only polls must not starve the publishers
        while True:
            self._woken = False
            try:
                async with asyncio.timeout(_JOURNAL_TIMEOUT) if self._durable else contextlib.nullcontext():
                    if records := await self._read():
                        return records
            except Unavailable, TimeoutError:
                self._woken = False
            if (left := deadline - time.monotonic()) <= 0:
                return []
            if not self._woken:
                await self._wakeup.wait(min(left, LOOK_INTERVAL) if self._durable else left)

    async def commit(self, offsets: Mapping[Partition, int]) -> None:
        if self.group is not None:
            with contextlib.suppress(Unavailable, TimeoutError):
                async with asyncio.timeout(_JOURNAL_TIMEOUT):
                    for partition, offset in offsets.items():
                        if partition in self.assignment:
                            await self.topics[partition].store_offset(self.group, offset)

    async def _read(self) -> list[Record]:
        """Positions move only after the last await, so a failed or cancelled read loses nothing."""
        generation = self.generation
        found = {}
        for partition in self.assignment - self._paused:
            if (position := self._positions.get(partition)) is None:
                position = await self._first_position(partition)
                if generation == self.generation:
                    self._positions[partition] = position
            found[partition] = await self.topics[partition].read(position)
        records: list[Record] = []
        for partition, batch in found.items():
            if batch and generation == self.generation and partition not in self._paused:
                self._positions[partition] = batch[-1].offset + 1
                records += batch
        return records

    async def _first_position(self, partition: Partition) -> int:
        topic = self.topics[partition]
        stored = None if self.group is None else await topic.stored_offset(self.group)
        position = await self._start_of(partition) if stored is None else stored
        # An offset past the end belongs to an earlier life of the topic.
        return position if position <= await topic.latest() else 0

    async def _start_of(self, partition: Partition) -> int:
        if partition not in self._starts:
            self._starts[partition] = await self.topics[partition].latest() if self._start == "latest" else 0
        return self._starts[partition]
