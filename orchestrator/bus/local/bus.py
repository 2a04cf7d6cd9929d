"""Hands local topics to their consumers."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Literal, Self

from orchestrator.bus.base import (
    COMMANDS,
    DEAD_LETTER,
    STATUS,
    BusUnavailable,
    Consumer,
    Message,
    Partition,
    check_sizes,
)
from orchestrator.bus.local.consumer import LocalConsumer
from orchestrator.bus.local.topics import DurableTopic, Journal, MemoryTopic
from orchestrator.errors import Unavailable

_DURABLE = (COMMANDS, STATUS, DEAD_LETTER)
_TIMEOUT = 20.0


class LocalBus:
    """Another process can publish to and read the durable topics, but a group's members must share one `LocalBus`."""

    def __init__(self, journal: Journal) -> None:
        self._topics: dict[str, MemoryTopic] = {name: DurableTopic(name, journal) for name in _DURABLE}
        self._consumers: list[LocalConsumer] = []

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        """There is nothing to close: the journal's connections are its owner's."""

    async def create_topics(self, topics: Sequence[str]) -> None:
        for name in topics:
            self._topic(name)

    async def check(self, topics: Sequence[str] = ()) -> None:
        """Every topic exists from its first use, so only the journal can be missing."""
        await self.end_offsets(STATUS)

    async def end_offsets(self, topic: str) -> dict[Partition, int]:
        log = self._topic(topic)
        async with _journal_call():
            return {log.partition: await log.latest()}

    async def offsets_since(self, topic: str, time_ms: int) -> dict[Partition, int]:
        return {}

    async def publish(self, topic: str, messages: Sequence[Message]) -> None:
        if not messages:
            return
        check_sizes(topic, messages)
        log = self._topic(topic)
        async with _journal_call() if topic in _DURABLE else contextlib.nullcontext():
            await log.append(messages)
        for consumer in self._consumers:
            if log.partition in consumer.assignment:
                consumer.wake()

    @contextlib.asynccontextmanager
    async def consume(
        self,
        topics: Sequence[str],
        *,
        group: str | None,
        start: Literal["earliest", "latest"],
        offsets: Mapping[Partition, int] | None = None,
    ) -> AsyncIterator[Consumer]:
        consumer = LocalConsumer([self._topic(name) for name in topics], group, start, offsets or {})
        await consumer.open()
        self._consumers.append(consumer)
        try:
            self._assign()
            yield consumer
        finally:
            self._consumers.remove(consumer)
            consumer.assign(frozenset())
            self._assign()

    def _topic(self, name: str) -> MemoryTopic:
        if name not in self._topics:
            self._topics[name] = MemoryTopic(name)
        return self._topics[name]

    def _assign(self) -> None:
        """Within a group, a topic belongs to the oldest member that wants it."""
        taken: dict[str, set[Partition]] = {}
        for consumer in self._consumers:
            others = set() if consumer.group is None else taken.setdefault(consumer.group, set())
            consumer.assign(frozenset(consumer.topics.keys() - others))
            others.update(consumer.topics)


@contextlib.asynccontextmanager
async def _journal_call() -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(_TIMEOUT):
            yield
    except Unavailable as error:
        raise BusUnavailable(str(error)) from error
    except TimeoutError as error:
        raise BusUnavailable(f"The local bus's journal did not answer within {_TIMEOUT:g} s.") from error
