"""Fills the backlog: from the work topics, and from PostgreSQL for whatever they did not bring."""

import hashlib
import time
from collections.abc import Callable, Mapping
from typing import Annotated, TypedDict

from pydantic import Field, TypeAdapter, ValidationError

from orchestrator.bus.base import Consumer, Partition, work_topic
from orchestrator.bus.rendering import CLAIMED
from orchestrator.bus.wire import lane_key
from orchestrator.runtime import Alarm, Runtime, alongside
from orchestrator.store.lanes import Wanted, overdue_lanes
from orchestrator.store.outbox import Notice
from orchestrator.worker.backlog import Backlog

_OVERDUE_AFTER = 1.0
_NET_INTERVAL = 0.5
_NET_SIZE = 500
_COMMIT_INTERVAL = 2.0
_Small = Annotated[int, Field(ge=0, lt=2**31)]


class _Continuation(TypedDict):
    """Anyone can write to a topic, and one bad value would spoil a whole claim."""

    run_id: Annotated[str, Field(pattern=r"^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$")]
    lane: _Small
    page: Annotated[int, Field(ge=0, lt=2**63)]
    attempt: _Small
    job: str


_read = TypeAdapter(_Continuation).validator.validate_json


class Intake:
    """`from_net` has the backlog's entries that no continuation brought."""

    def __init__(self, runtime: Runtime, queues: Mapping[str, str], backlog: Backlog, wake: Callable[[], None]) -> None:
        self._runtime, self._queues, self._backlog, self._wake = runtime, queues, backlog, wake
        self._topics = sorted({work_topic(queue) for queue in queues.values()})
        self._net_alarm = Alarm()
        self._net_was_full = False
        self._offsets: dict[Partition, int] = {}
        self._consumer: Consumer | None = None
        self.from_net: set[Wanted] = set()

    async def consume(self) -> None:
        """Offsets are committed on receipt, so a long page never holds a partition. The net covers what that loses."""
        runtime = self._runtime
        # Workers with other jobs have another group, or each would drop continuations meant for the other.
        group = "workers-" + hashlib.sha256(" ".join(sorted(self._queues)).encode()).hexdigest()[:12]
        await runtime.patiently("topics", lambda: runtime.bus.create_topics(self._topics))
        async with runtime.bus.consume(self._topics, group=group, start="latest") as consumer:
            self._consumer = consumer
            await alongside(
                self._poll(consumer), runtime.repeat("offsets", lambda: self._commit(consumer), _COMMIT_INTERVAL)
            )

    async def _poll(self, consumer: Consumer) -> None:
        backlog, jobs, offsets, due = self._backlog, self._queues, self._offsets, self._runtime.health.due
        while True:
            due["continuations"] = time.monotonic() + 1
            for record in await consumer.poll(1):
                offsets[record.partition] = record.offset + 1
                if record.value is None or record.value.endswith(CLAIMED):
                    continue
                try:
                    event = _read(record.value)
                except ValidationError:
                    continue
                if event["job"] in jobs:
                    backlog.add(Wanted(event["run_id"], event["lane"], event["page"], event["attempt"], event["job"]))
            if backlog:
                self._wake()

    def overhear(self, notice: Notice) -> None:
        """Only the worker that will get the continuation acts, so that workers do not race for every page."""
        if self._consumer is None or (queue := self._queues.get(notice.job)) is None:
            return
        run_id, job, lane, page, attempt, _ = notice.continuation
        if self._consumer.receives(work_topic(queue), lane_key(run_id, lane).encode()):
            self._backlog.add(Wanted(run_id, lane, page, attempt, job))
            self._wake()

    async def _commit(self, consumer: Consumer) -> None:
        if offsets := dict(self._offsets):
            self._offsets.clear()
            await consumer.commit(offsets)

    async def keep_topics(self) -> None:
        """Also makes them again if they are deleted."""
        await self._runtime.repeat("topics", lambda: self._runtime.bus.create_topics(self._topics), 5)

    async def cast_net(self) -> None:
        await self._runtime.repeat("safety net", self._cast, _NET_INTERVAL, self._net_alarm)

    def ran_dry(self) -> None:
        if self._net_was_full:
            self._net_was_full = False
            self._net_alarm.ring()

    async def _cast(self) -> None:
        overdue = await overdue_lanes(self._runtime.database, list(self._queues), _OVERDUE_AFTER, _NET_SIZE)
        self._net_was_full = len(overdue) >= _NET_SIZE
        self.from_net.update(wanted for wanted in overdue if self._backlog.add(wanted))
        if overdue:
            self._wake()
