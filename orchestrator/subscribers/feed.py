"""Feeds one subscriber from the status topic: each run's events in order, and different runs in parallel.

An event is finished once it is handled, parked or dead-lettered, and the offset stays at the oldest that is not.
Nothing waits here for a retry: a failed event is parked in PostgreSQL, and so is each later event of its run for as
long as any is parked. Which runs those are is asked once for each batch of records.
"""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from orchestrator_events import JobStatus

from orchestrator.bus.base import Consumer, Partition, Record
from orchestrator.runtime import Runtime
from orchestrator.store import deliveries
from orchestrator.store.deliveries import Parked
from orchestrator.subscribers.courier import Courier
from orchestrator.subscribers.records import NotAStatus, read_status

BUFFER = 10_000
"""Reading pauses while this many events wait in memory."""

_POLL = 0.25
_LONGEST_PAUSE = 1.0
_PARK_BATCH = 1000
_REMEMBERED = 20_000


@dataclass(slots=True)
class _Progress:
    """Of one partition, in one generation of the consumer."""

    read_up_to: int = 0
    unfinished: set[int] = field(default_factory=set)
    committed: int | None = None


class _Event(NamedTuple):
    status: JobStatus
    value: bytes
    offset: int
    progress: _Progress


@dataclass(slots=True)
class _Run:
    id: str
    events: deque[_Event] = field(default_factory=deque)
    parked: bool = False


class Feed:
    """`on_parked` is told in how many seconds a newly parked event is due."""

    def __init__(
        self, runtime: Runtime, courier: Courier, consumer: Consumer, on_parked: Callable[[float], None]
    ) -> None:
        self.buffered = 0
        self._runtime, self._courier, self._consumer, self._on_parked = runtime, courier, consumer, on_parked
        self._subscriber = courier.subscriber
        self._generation = consumer.generation
        self._progress: dict[Partition, _Progress] = {}
        self._runs: dict[str, _Run] = {}  # Each is in `_ready`, or with one task.
        self._ready: asyncio.Queue[_Run | None] = asyncio.Queue()
        self._just_parked: set[str] = set()
        self._paused_at: float | None = None
        # The latest finished events, so that a rebalance or a duplicate seldom repeats one.
        self._recent: set[str] = set()
        self._older: set[str] = set()

    async def read(self) -> bool:
        """One pass: polls, and queues what the subscriber wants."""
        records = await self._consumer.poll(_POLL)
        if self._consumer.generation != self._generation:
            self._start_over()
        if records:
            await self._take(records)
        if self.buffered >= BUFFER and self._paused_at is None:
            self._paused_at = time.monotonic()
            self._consumer.pause(self._consumer.assignment)
        elif self._paused_at is not None and time.monotonic() - self._paused_at > _LONGEST_PAUSE:
            self._make_room()
        return True

    async def deliver(self) -> None:
        """Run once for each slot. Returns after `close`, when the event in hand is finished."""
        while (run := await self._ready.get()) is not None:
            while run.events and not self._runtime.stopping.is_set():
                await (self._park_waiting(run) if run.parked else self._deliver_first(run))
                if not self._ready.empty():
                    break
            if self._runtime.stopping.is_set():
                return
            if run.events:
                self._ready.put_nowait(run)
            else:
                del self._runs[run.id]

    def close(self) -> None:
        for _ in range(self._subscriber.concurrency):
            self._ready.put_nowait(None)

    async def commit(self) -> None:
        if self._consumer.generation != self._generation:
            return
        moved = {}
        for partition, progress in self._progress.items():
            offset = min(progress.unfinished, default=progress.read_up_to)
            if progress.read_up_to and offset != progress.committed:
                moved[partition] = progress.committed = offset
        if moved:
            await self._consumer.commit(moved)

    async def recommit(self) -> None:
        """A commit can fail without a word, so even offsets that have not moved are sent again now and then."""
        for progress in self._progress.values():
            progress.committed = None
        await self.commit()

    def _start_over(self) -> None:
        """What was waiting will be read again, here or by another replica. A call in progress goes on."""
        self._generation, self._progress, self._paused_at = self._consumer.generation, {}, None
        for run in self._runs.values():
            self.buffered -= len(run.events)
            run.events.clear()

    async def _take(self, records: Sequence[Record]) -> None:
        wants, events, ends = self._subscriber.wants, [], []
        for partition, of_partition in itertools.groupby(records, lambda record: record.partition):
            progress = self._progress.setdefault(partition, _Progress())
            for record in of_partition:
                try:
                    status = read_status(record)
                except NotAStatus as error:
                    await self._courier.refuse(record, str(error))
                    continue
                if wants(status):
                    events.append(_Event(status, record.value or b"", record.offset, progress))
            ends.append((progress, record.offset + 1))
        parked = await self._parked_among({event.status.run_id for event in events})
        for event in events:
            if (run := self._runs.get(run_id := event.status.run_id)) is None:
                run = self._runs[run_id] = _Run(run_id)
                self._ready.put_nowait(run)
            run.parked = run.parked or run_id in parked
            run.events.append(event)
            event.progress.unfinished.add(event.offset)
        self.buffered += len(events)
        for progress, end in ends:  # Last, as a commit may come at any await above.
            progress.read_up_to = end

    async def _parked_among(self, run_ids: set[str]) -> set[str]:
        """The answer can miss a run that is parked while the question is under way."""
        self._just_parked.clear()
        if not run_ids:
            return set()
        database, name = self._runtime.database, self._subscriber.name
        parked: set[str] = await self._courier.patiently(lambda: deliveries.parked_among(database, name, run_ids))
        return parked | self._just_parked

    def _make_room(self) -> None:
        """A few slow runs have filled the buffer while slots are idle, so the longest queue moves to PostgreSQL."""
        if 0 < len(self._runs) < self._subscriber.concurrency:
            max(self._runs.values(), key=lambda run: len(run.events)).parked = True

    async def _deliver_first(self, run: _Run) -> None:
        event = run.events.popleft()
        status = event.status
        if not self._is_recent(event) and (failure := await self._courier.attempt(status, 1)):
            text, database = event.value.decode(), self._runtime.database
            if failure.delay is None:
                await self._courier.patiently(lambda: self._courier.give_up(database, status, text, failure))
            else:
                await self._park(run, [Parked(status.sequence, text, failure.attempt, failure.delay, failure.reason)])
        self._finish(event)

    async def _park_waiting(self, run: _Run) -> None:
        events = [run.events.popleft() for _ in range(min(len(run.events), _PARK_BATCH))]
        if new := [Parked(e.status.sequence, e.value.decode()) for e in events if not self._is_recent(e)]:
            await self._park(run, new)
        for event in events:
            self._finish(event)

    async def _park(self, run: _Run, events: list[Parked]) -> None:
        database, name = self._runtime.database, self._subscriber.name
        await self._courier.patiently(lambda: deliveries.park(database, name, run.id, events))
        run.parked = True
        self._just_parked.add(run.id)
        self._on_parked(events[0].delay)

    def _is_recent(self, event: _Event) -> bool:
        return event.status.id in self._recent or event.status.id in self._older

    def _finish(self, event: _Event) -> None:
        event.progress.unfinished.discard(event.offset)
        self._recent.add(event.status.id)
        if len(self._recent) >= _REMEMBERED:
            self._older, self._recent = self._recent, set()
        self.buffered -= 1
        if self._paused_at is not None and self.buffered < BUFFER * 0.9:
            self._paused_at = None
            self._consumer.resume(self._consumer.assignment)
