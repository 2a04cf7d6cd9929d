"""Joins the producer, the consumers and the topic administration behind the `Bus` interface."""

import contextlib
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Literal, Self

from orchestrator.bus.base import Consumer, Message, Partition
from orchestrator.bus.kafka import admin
from orchestrator.bus.kafka.cluster import Cluster
from orchestrator.bus.kafka.consumer import KafkaConsumer
from orchestrator.bus.kafka.producer import Publisher
from orchestrator.settings import Settings


class KafkaBus:
    """Connects on first use, so a service can start before the broker does."""

    def __init__(self, settings: Settings) -> None:
        self._cluster = Cluster(settings)
        self._publisher = Publisher(self._cluster)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self._publisher.close()
        await self._cluster.closed()

    async def create_topics(self, topics: Sequence[str]) -> None:
        await admin.create_topics(self._cluster, topics)

    async def check(self, topics: Sequence[str] = ()) -> None:
        await admin.check(self._cluster, topics)

    async def hazards(self, topics: Sequence[str]) -> list[str]:
        return await admin.hazards(self._cluster, topics)

    async def end_offsets(self, topic: str) -> dict[Partition, int]:
        return await admin.offsets_at(self._cluster, topic, admin.LATEST)

    async def offsets_since(self, topic: str, time_ms: int) -> dict[Partition, int]:
        found = await admin.offsets_at(self._cluster, topic, time_ms)
        return {partition: offset for partition, offset in found.items() if offset >= 0}

    async def publish(self, topic: str, messages: Sequence[Message]) -> None:
        await self._publisher.publish(topic, messages)

    @contextlib.asynccontextmanager
    async def consume(
        self,
        topics: Sequence[str],
        *,
        group: str | None,
        start: Literal["earliest", "latest"],
        offsets: Mapping[Partition, int] | None = None,
    ) -> AsyncIterator[Consumer]:
        consumer = KafkaConsumer(self._cluster, topics, group, start, offsets or {})
        try:
            await consumer.open()
            yield consumer
        finally:
            await consumer.close()
