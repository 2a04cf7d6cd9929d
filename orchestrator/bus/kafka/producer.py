"""Publishes through one idempotent producer, and replaces it after any failure.

One failed batch leaves a gap in a partition's sequence numbers, after which the broker refuses that producer for good.
"""

import asyncio
import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any
from zlib import crc32

from aiokafka import AIOKafkaProducer

from orchestrator.bus.base import BusUnavailable, Message, check_sizes
from orchestrator.bus.kafka.cluster import FAILURES, Cluster, forbid_auto_creation, refresh

_BATCH_BYTES = 512 * 1024
# Up to this many records join the partition's open batch, so that concurrent small publishes share a request.
_FEW = 4

hash_key = crc32
"""Picks a key's partition, as librdkafka and kcat do."""


class Publisher:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._producer: _Producer | None = None
        self._starting = asyncio.Lock()

    async def publish(self, topic: str, messages: Sequence[Message]) -> None:
        if not messages:
            return
        check_sizes(topic, messages)
        patience = self._cluster.settings.kafka_send_timeout
        producer = self._producer
        try:
            async with asyncio.timeout(patience) as deadline:
                producer = producer or await self._start()
                await producer.send(topic, messages, deadline)
        except FAILURES as error:
            if not isinstance(error, TimeoutError):
                cause = str(error)
            elif producer is not None and producer is not self._producer:
                cause = "its producer was stopped"
            else:
                cause = f"no acknowledgement within {patience:g} s"
            if producer is self._producer:
                self.close()
            raise BusUnavailable(f"A send to {self._cluster.name(topic)} failed: {cause}.") from error

    def close(self) -> None:
        if self._producer is not None:
            self._producer.abort()
            self._producer = None

    async def _start(self) -> _Producer:
        async with self._starting:
            if self._producer is None:
                producer = _Producer(self._cluster, await self._cluster.client_arguments())
                try:
                    await producer.start()
                except BaseException:
                    producer.abort()
                    raise
                self._producer = producer
            return self._producer


class _Producer:
    def __init__(self, cluster: Cluster, arguments: dict[str, Any]) -> None:
        self._cluster = cluster
        self._kafka = AIOKafkaProducer(
            **arguments, acks="all", enable_idempotence=True, max_batch_size=_BATCH_BYTES, linger_ms=0
        )
        forbid_auto_creation(self._kafka.client)
        self._turn = itertools.count()
        self._deadlines: set[asyncio.Timeout] = set()

        # aiokafka's stop() waits for its requests, which retry for ever. Knowing their tasks lets us end them.
        self._requests: set[asyncio.Task[Any]] = set()
        self._request = self._kafka._sender._send_produce_req
        self._kafka._sender._send_produce_req = self._tracked_request

    async def start(self) -> None:
        await self._kafka.start()

    async def send(self, topic: str, messages: Sequence[Message], deadline: asyncio.Timeout) -> None:
        kafka, name = self._kafka, self._cluster.name(topic)
        receipts: list[asyncio.Future[Any]] = []
        self._deadlines.add(deadline)
        try:
            partitions = kafka.client.cluster.partitions_for_topic(name) or await self._discover(topic)
            batches = []
            for partition, share in self._split(messages, len(partitions)).items():
                if len(share) <= _FEW and all(value is not None for _, value, _ in share):
                    for key, value, headers in share:
                        receipts.append(await kafka.send(name, value, key, partition, headers=headers))
                else:
                    batches += [(turn, partition, batch) for turn, batch in enumerate(self._pack(share))]
            # A partition queues one batch at a time, so every partition's first goes before any second.
            for _, partition, batch in sorted(batches):
                receipts.append(await kafka.send_batch(batch, name, partition=partition))
            for receipt in receipts:
                await receipt
        except BaseException:
            for receipt in receipts:
                if not receipt.cancel() and not receipt.cancelled():
                    receipt.exception()  # or asyncio logs it as never retrieved
            raise
        finally:
            self._deadlines.discard(deadline)

    def abort(self) -> None:
        """Drops what is queued, so that it cannot arrive after the next producer's records, and fails its senders."""
        for deadline in self._deadlines:
            if not deadline.expired():
                deadline.reschedule(0)
        self._kafka._closed = True
        self._cluster.close_later(self._end_tasks())

    async def _end_tasks(self) -> None:
        sender = self._kafka._sender.sender_task
        while running := [task for task in (sender, *self._requests) if task is not None and not task.done()]:
            for task in running:
                task.cancel()
            await asyncio.sleep(0)
        await self._kafka.client.close()

    async def _tracked_request(self, node: int, batches: Any) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._requests.add(task)
        try:
            await self._request(node, batches)
        finally:
            self._requests.discard(task)

    async def _discover(self, topic: str) -> Sequence[object]:
        """aiokafka would wait out its whole timeout for a topic that does not exist."""
        client = self._kafka.client
        client.add_topic(self._cluster.name(topic))
        await refresh(client)
        if problem := self._cluster.missing(client, [topic]):
            raise BusUnavailable(problem)
        return self._cluster.partitions(client, [topic])

    def _split(self, messages: Sequence[Message], partitions: int) -> dict[int, list[Message]]:
        """Messages without a key stay together, which keeps batches large."""
        anywhere = next(self._turn) % partitions
        shares: dict[int, list[Message]] = defaultdict(list)
        for message in messages:
            key = message[0]
            shares[anywhere if key is None else hash_key(key) % partitions].append(message)
        return shares

    def _pack(self, messages: list[Message]) -> list[Any]:
        batch = self._kafka.create_batch()
        batches = [batch]
        for key, value, headers in messages:
            if batch.append(timestamp=None, key=key, value=value, headers=headers) is None:
                batch = self._kafka.create_batch()  # an empty batch takes a record of any size
                batches.append(batch)
                batch.append(timestamp=None, key=key, value=value, headers=headers)
        return batches
