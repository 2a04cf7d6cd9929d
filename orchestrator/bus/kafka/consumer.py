"""A consumer that outlives its connections. A background task keeps the inbox filled; `poll` only empties it."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import anyio

from orchestrator.bus.base import BusUnavailable, Partition, Record
from orchestrator.bus.kafka.admin import LATEST, list_offsets
from orchestrator.bus.kafka.cluster import CLOSE_TIMEOUT, FAILURES, Cluster
from orchestrator.bus.kafka.fetcher import Fetcher, Rewound
from orchestrator.bus.kafka.group import Member
from orchestrator.bus.kafka.inbox import Inbox
from orchestrator.bus.kafka.producer import hash_key

log = logging.getLogger(__name__)

_OPEN_TIMEOUT = 2.0
_CHECK_INTERVAL = 2.0
_MISSING_TOPIC_INTERVAL = 0.25
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0
# Longer than the loss of one broker stalls a cluster. A new client also finds brokers whose addresses have all changed.
_SILENCE = 20.0


class KafkaConsumer:
    def __init__(
        self,
        cluster: Cluster,
        topics: Sequence[str],
        group: str | None,
        start: Literal["earliest", "latest"],
        offsets: Mapping[Partition, int],
    ) -> None:
        self._cluster = cluster
        self._topics = list(topics)
        self._group = group
        self._inbox = Inbox()
        self._member: Member | None = None
        self._starts = dict(offsets)  # where to read a partition with no stored offset; otherwise from its beginning
        self._seeking_latest = start == "latest"
        self._rewound: set[Partition] = set()
        self._partition_counts: dict[str, int] = {}
        self._changed = asyncio.Event()
        self._tried = asyncio.Event()
        self._heard_at = 0.0
        self._problem: str | None = None
        self._task = asyncio.create_task(self._keep_connected())

    async def open(self) -> None:
        """Gives "latest" a moment to be resolved, so that what is published from now on is read."""
        if self._seeking_latest:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._tried.wait(), _OPEN_TIMEOUT)

    async def close(self) -> None:
        with anyio.CancelScope(shield=True):
            while not self._task.done():  # aiokafka can swallow a cancellation
                self._task.cancel()
                await asyncio.wait([self._task], timeout=CLOSE_TIMEOUT + 0.5)

    @property
    def assignment(self) -> frozenset[Partition]:
        return self._inbox.assignment

    @property
    def generation(self) -> int:
        return self._inbox.generation

    def receives(self, topic: str, key: bytes) -> bool:
        count = self._partition_counts.get(topic)
        return bool(count and Partition(topic, hash_key(key) % count) in self.assignment)

    def pause(self, partitions: Iterable[Partition]) -> None:
        self._inbox.paused |= self._inbox.assignment.intersection(partitions)

    def resume(self, partitions: Iterable[Partition]) -> None:
        self._inbox.paused.difference_update(partitions)
        self._inbox.filled.notify()

    async def poll(self, timeout: float) -> list[Record]:
        if self._member is not None:
            self._member.polled()
        deadline = time.monotonic() + timeout
        await asyncio.sleep(0)  # a caller that only polls must not starve the fetches
        while not (taken := self._inbox.take()):
            if (left := deadline - time.monotonic()) <= 0:
                return []
            await self._inbox.filled.wait(left)
        if self._group is None:
            for records in taken:
                self._starts[records[-1].partition] = records[-1].offset + 1
        return taken[0] if len(taken) == 1 else list(itertools.chain.from_iterable(taken))

    async def commit(self, offsets: Mapping[Partition, int]) -> None:
        if self._member is not None:
            await self._member.commit(offsets)

    async def _keep_connected(self) -> None:
        pause = _FIRST_PAUSE
        while True:
            began = time.monotonic()
            try:
                async with self._cluster.connect(self._topics) as client:
                    await self._serve(client)
            except BusUnavailable as error:
                self._report(str(error))
            except FAILURES as error:
                self._report(f"Kafka failed with {error!r}.")
            except Exception:
                log.exception("The consumer of %s failed and will be rebuilt.", ", ".join(self._topics))
            self._tried.set()
            pause = _FIRST_PAUSE if time.monotonic() - began > _SILENCE else min(pause * 2, _LONGEST_PAUSE)
            await asyncio.sleep(pause)

    async def _serve(self, client: Any) -> None:
        if self._seeking_latest:
            ends = await list_offsets(self._cluster, client, self._cluster.partitions(client, self._topics), LATEST)
            self._starts = ends | self._starts
            self._seeking_latest = False
        self._tried.set()
        client.cluster.add_listener(self._metadata_arrived)
        self._metadata_arrived(client.cluster)
        if self._group is not None:
            self._member = Member(self._cluster, client, self._group, self._topics, self._reset)
        try:
            while True:
                try:
                    await self._read_assignment(client)
                except Rewound as rewound:
                    self._rewound.update(rewound.partitions)
                    self._reset()
        finally:
            client.cluster.remove_listener(self._metadata_arrived)
            self._reset()
            if self._member is not None:
                member, self._member = self._member, None
                await asyncio.wait([self._cluster.close_later(member.leave())])

    async def _read_assignment(self, client: Any) -> None:
        """Returns when the assignment has changed."""
        assignment, generation = self._assigned(client), self.generation
        stored = await self._member.stored(assignment) if self._member and assignment else {}
        if generation != self.generation:
            return
        for partition in self._rewound:
            stored.pop(partition, None)
            self._starts.pop(partition, None)
        self._rewound.clear()
        positions = {partition: stored.get(partition, self._starts.get(partition, 0)) for partition in assignment}
        self._inbox.reset(assignment)
        generation = self.generation
        fetcher = Fetcher(self._cluster, client, self._inbox, positions)
        try:
            while generation == self.generation and assignment == self._assigned(client):
                self._changed.clear()
                self._check(client)
                fetcher.follow_leaders()
                changed = asyncio.create_task(self._changed.wait())
                try:
                    patience = _MISSING_TOPIC_INTERVAL if self._problem else _CHECK_INTERVAL
                    await asyncio.wait([changed, *fetcher.tasks], timeout=patience, return_when=asyncio.FIRST_COMPLETED)
                    if self._problem and not changed.done():
                        client.force_metadata_update()
                finally:
                    changed.cancel()
        finally:
            fetcher.stop()

    def _assigned(self, client: Any) -> frozenset[Partition]:
        return self._member.assignment if self._member else frozenset(self._cluster.partitions(client, self._topics))

    def _check(self, client: Any) -> None:
        if self._member is not None:
            self._member.check()
        if time.monotonic() - self._heard_at > _SILENCE:
            raise BusUnavailable(f"Kafka has not answered for {_SILENCE:g} s.")
        self._report(self._cluster.missing(client, self._topics))

    def _metadata_arrived(self, metadata: Any) -> None:
        self._heard_at = time.monotonic()
        self._partition_counts = {
            topic: len(metadata.partitions_for_topic(self._cluster.name(topic)) or ()) for topic in self._topics
        }
        # Offsets in a topic that has gone mean nothing in the one that replaces it.
        present = metadata.topics() | metadata.unauthorized_topics
        self._starts = {p: offset for p, offset in self._starts.items() if self._cluster.name(p.topic) in present}
        self._changed.set()

    def _reset(self) -> None:
        self._inbox.reset()
        self._changed.set()

    def _report(self, problem: str | None) -> None:
        """Logs each problem once, however long it lasts."""
        if problem != self._problem:
            if problem:
                log.warning("Waiting to read %s. %s", ", ".join(self._topics), problem)
            self._problem = problem
