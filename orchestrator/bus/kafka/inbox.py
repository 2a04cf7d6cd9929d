"""Records that have been fetched and not yet polled."""

from collections.abc import Iterable

from orchestrator.bus.base import Partition, Record
from orchestrator.bus.wakeup import Wakeup

_FULL_BYTES = 512 * 1024


class Inbox:
    """A paused partition goes on filling, up to a limit, so that resuming it waits for no fetch."""

    def __init__(self) -> None:
        self.assignment: frozenset[Partition] = frozenset()
        self.generation = 0
        self.paused: set[Partition] = set()
        self.filled = Wakeup()
        self.drained = Wakeup()
        self._records: dict[Partition, list[Record]] = {}
        self._bytes: dict[Partition, int] = {}

    def reset(self, assignment: Iterable[Partition] = ()) -> None:
        self.assignment = frozenset(assignment)
        self.generation += 1
        self.paused.clear()
        self._records.clear()
        self._bytes.clear()

    def has_room(self, partition: Partition) -> bool:
        return self._bytes.get(partition, 0) < _FULL_BYTES

    def put(self, partition: Partition, records: list[Record], size: int) -> None:
        self._records.setdefault(partition, []).extend(records)
        self._bytes[partition] = self._bytes.get(partition, 0) + size
        if partition not in self.paused:
            self.filled.notify()

    def take(self) -> list[list[Record]]:
        """One list for each partition that has records and is not paused."""
        ready = [partition for partition in self._records if partition not in self.paused]
        for partition in ready:
            del self._bytes[partition]
        if ready:
            self.drained.notify()
        return [self._records.pop(partition) for partition in ready]
