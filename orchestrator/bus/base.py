"""What the services need from a bus. Kafka and the local bus both provide it.

Topics are named without the namespace here: `status`, `work.default`.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Literal, NamedTuple, Protocol

from orchestrator.errors import InvalidInput, Unavailable

COMMANDS = "commands"
HEARTBEAT = "heartbeat"
STATUS = "status"
DEAD_LETTER = "dead-letter"


def work_topic(queue: str) -> str:
    return f"work.{queue}"


FIXED_TOPICS = (COMMANDS, HEARTBEAT, STATUS, DEAD_LETTER, work_topic("default"))

Headers = list[tuple[str, bytes | None]]
Message = tuple[bytes | None, bytes | None, Headers]
"""Key, value and headers. A plain tuple, because the relay makes tens of thousands a second."""


class Partition(NamedTuple):
    topic: str
    number: int


class Record(NamedTuple):
    partition: Partition
    offset: int
    timestamp_ms: int
    key: bytes | None
    value: bytes | None
    headers: Sequence[tuple[str, bytes | None]]
    undecodable: str | None = None
    """Why the record at this offset could not be read. Its key, value and headers are then empty."""


class BusUnavailable(Unavailable):
    """The broker or a topic is missing, or a send was not acknowledged in time. It may still have been stored."""


MAX_VALUE_BYTES = 1_000_000
"""Leaves room for the key and headers under a Kafka broker's default limit of 1 MiB."""


class MessageTooLarge(InvalidInput):
    """Nothing in the publish was sent, and sending it again will not help."""


def check_sizes(topic: str, messages: Sequence[Message]) -> None:
    for _, value, _ in messages:
        if value is not None and len(value) > MAX_VALUE_BYTES:
            raise MessageTooLarge(f"A message for {topic!r} is {len(value):,} bytes. The limit is {MAX_VALUE_BYTES:,}.")


class Consumer(Protocol):
    async def poll(self, timeout: float) -> list[Record]:
        """Returns as soon as there are records, in order per partition. An outage gives an empty list."""

    async def commit(self, offsets: Mapping[Partition, int]) -> None:
        """Stores the next offset to read. Best effort and bounded: after a failure, records come again."""

    @property
    def assignment(self) -> frozenset[Partition]:
        """The partitions that this consumer reads now. Empty while it joins or its group rebalances."""

    @property
    def generation(self) -> int:
        """Changes when positions are reset: uncommitted records will come again, and nothing is paused any more.

        Read it straight after `poll`, whose records all belong to that generation.
        """

    def receives(self, topic: str, key: bytes) -> bool:
        """Whether a message that we publish with this key would come to this consumer."""

    def pause(self, partitions: Iterable[Partition]) -> None:
        """Keeps these partitions out of `poll`, which must go on being called. Unassigned ones are ignored."""

    def resume(self, partitions: Iterable[Partition]) -> None:
        """Goes on from the record after the last that `poll` returned."""


class Bus(Protocol):
    async def create_topics(self, topics: Sequence[str]) -> None:
        """Creates those that are missing."""

    async def check(self, topics: Sequence[str] = ()) -> None:
        """Raises `BusUnavailable`, naming the cause, unless the broker answers and has these topics."""

    async def publish(self, topic: str, messages: Sequence[Message]) -> None:
        """Returns once all are stored, in order per key. Raises `BusUnavailable` within a bounded time."""

    async def end_offsets(self, topic: str) -> dict[Partition, int]:
        """Where each partition's next record will be. Raises `BusUnavailable` within a bounded time."""

    async def offsets_since(self, topic: str, time_ms: int) -> dict[Partition, int]:
        """The first record of that time or later, to check old offsets by. Empty if the bus never reuses offsets."""

    def consume(
        self,
        topics: Sequence[str],
        *,
        group: str | None,
        start: Literal["earliest", "latest"],
        offsets: Mapping[Partition, int] | None = None,
    ) -> AbstractAsyncContextManager[Consumer]:
        """Members of a group share its partitions and offsets; with no group, one reads everything.

        `start` applies where there is no stored offset.
        `offsets` takes its place for the partitions that it names.
        """
