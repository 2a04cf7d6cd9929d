"""What the services need from a bus. Kafka and the local bus both provide it.

Topics are named without the namespace here: `status`, `work.default`.
"""

from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Literal, NamedTuple, Protocol

from orchestrator.errors import Unavailable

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


class Consumer(Protocol):
    async def poll(self, timeout: float) -> list[Record]:
        """Returns as soon as there are records, in order per partition. An outage gives an empty list."""

    async def commit(self, offsets: Mapping[Partition, int]) -> None:
        """Stores the next offset to read. Best effort and bounded: after a failure, records come again."""


class Bus(Protocol):
    async def create_topics(self, topics: Sequence[str]) -> None:
        """Creates those that are missing."""

    async def check(self, topics: Sequence[str] = ()) -> None:
        """Raises `BusUnavailable`, naming the cause, unless the broker answers and has these topics."""

    async def publish(self, topic: str, messages: Sequence[Message]) -> None:
        """Returns once all are stored, in order per key. Raises `BusUnavailable` within a bounded time."""

    def consume(
        self, topics: Sequence[str], *, group: str | None, start: Literal["earliest", "latest"]
    ) -> AbstractAsyncContextManager[Consumer]:
        """Members of a group share its partitions and offsets; with no group, one reads everything.

        `start` applies where there is no stored offset.
        """
