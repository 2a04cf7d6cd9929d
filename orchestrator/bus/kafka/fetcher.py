"""Long-polls each partition's leader into the inbox.

aiokafka's own fetcher drops good records beside a bad one, dies without a sign, and leaves a partition out of the next
long poll unless it was drained at once. This one asks for every partition that has room, every time.
"""

import asyncio
import logging
import time
from collections import defaultdict
from typing import Any

from aiokafka.errors import KafkaError, OffsetOutOfRangeError, for_code
from aiokafka.protocol.fetch import FetchRequest
from aiokafka.structs import TopicPartition

from orchestrator.bus.base import Partition
from orchestrator.bus.kafka.admin import EARLIEST, READ_COMMITTED, list_offsets
from orchestrator.bus.kafka.cluster import Cluster
from orchestrator.bus.kafka.decode import decode
from orchestrator.bus.kafka.inbox import Inbox

log = logging.getLogger(__name__)

_CONNECTION = "fetch"  # apart from metadata and offset requests, which would queue behind the long poll
_IDLE_WAIT_MS = 500
_BUSY_WAIT_MS = 20  # a partition that was left out for lack of room waits for this fetch to end
_PARTITION_BYTES = 512 * 1024
_RESPONSE_BYTES = 4 * 1024 * 1024
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 0.5


class Rewound(Exception):
    """These partitions end before our position in them, so their topic was made again."""

    def __init__(self, partitions: list[Partition]) -> None:
        self.partitions = partitions


class Fetcher:
    def __init__(self, cluster: Cluster, client: Any, inbox: Inbox, positions: dict[Partition, int]) -> None:
        self._cluster = cluster
        self._client = client
        self._inbox = inbox
        self._generation = inbox.generation
        self._positions = positions
        self._keys = {p: TopicPartition(cluster.name(p.topic), p.number) for p in positions}
        self._partitions = {key: partition for partition, key in self._keys.items()}
        self._leaders: dict[int, list[Partition]] = {}
        self.tasks: list[asyncio.Task[None]] = []

    def follow_leaders(self) -> None:
        """Keeps one task for each leader in the latest metadata, and raises the error of any that has ended."""
        for task in self.tasks:
            if task.done():
                task.result()
        leaders = defaultdict(list)
        for partition, key in self._keys.items():
            if (leader := self._client.cluster.leader_for_partition(key)) not in (None, -1):
                leaders[leader].append(partition)
        if leaders != self._leaders:
            self.stop()
            self._leaders = leaders
            self.tasks = [asyncio.create_task(self._follow(*pair)) for pair in leaders.items()]

    def stop(self) -> None:
        for task in self.tasks:
            if not task.cancel() and not task.cancelled():
                task.exception()  # or asyncio logs it as never retrieved
        self.tasks = []

    async def _follow(self, leader: int, partitions: list[Partition]) -> None:
        pause = _FIRST_PAUSE
        while True:
            wanted = [partition for partition in partitions if self._inbox.has_room(partition)]
            if not wanted:
                await self._inbox.drained.wait(1)
                continue
            began = time.monotonic()
            try:
                await self._fetch(leader, wanted, _IDLE_WAIT_MS if len(wanted) == len(partitions) else _BUSY_WAIT_MS)
            except KafkaError as error:
                if not error.retriable:
                    raise
                self._client.force_metadata_update()
                await asyncio.sleep(pause - (time.monotonic() - began))
                pause = min(pause * 2, _LONGEST_PAUSE)
            else:
                pause = _FIRST_PAUSE
                partitions = partitions[1:] + partitions[:1]  # the first in a request is served first
                await asyncio.sleep(0.001)  # the poller acts on its records before we spend time on the next request

    async def _fetch(self, leader: int, partitions: list[Partition], wait_ms: int) -> None:
        topics = defaultdict(list)
        for partition in partitions:
            topics[self._keys[partition].topic].append((partition.number, self._positions[partition], _PARTITION_BYTES))
        request = FetchRequest(wait_ms, 1, _RESPONSE_BYTES, READ_COMMITTED, list(topics.items()), rack_id="")
        reply = await self._client.send(leader, request, group=_CONNECTION)
        if self._inbox.generation != self._generation:
            return
        failure = None
        out_of_range = []
        for name, answers in reply.topics:
            for answer in answers:
                number, code, data = answer[0], answer[1], answer[-1]
                if code == OffsetOutOfRangeError.errno:
                    out_of_range.append(self._partitions[name, number])
                elif code:
                    failure = for_code(code)(name)
                elif data:
                    partition = self._partitions[name, number]
                    aborted = answer[-3] if reply.API_VERSION >= 11 else answer[-2]
                    records, self._positions[partition] = decode(partition, data, self._positions[partition], aborted)
                    if records:
                        self._inbox.put(partition, records, len(data))
        if out_of_range:
            await self._find_start(out_of_range)
        if failure:
            raise failure

    async def _find_start(self, partitions: list[Partition]) -> None:
        starts = await list_offsets(self._cluster, self._client, partitions, EARLIEST)
        if rewound := [partition for partition in partitions if starts[partition] <= self._positions[partition]]:
            raise Rewound(rewound)
        for partition, start in starts.items():
            if position := self._positions[partition]:
                log.warning(
                    "Offsets %d to %d of %s[%d] expired before they were read.",
                    position,
                    start - 1,
                    *self._keys[partition],
                )
            self._positions[partition] = start
