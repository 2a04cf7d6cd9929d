"""Publishes the outbox in order, and deletes exactly what the bus has acknowledged."""

import asyncio
import time
from collections import defaultdict
from typing import Any

from orchestrator.bus.base import DEAD_LETTER, STATUS, BusUnavailable, work_topic
from orchestrator.bus.rendering import continuation_messages, status_messages
from orchestrator.bus.wire import envelope
from orchestrator.core.leader import Leader
from orchestrator.runtime import Alarm, Runtime, alongside
from orchestrator.store import outbox
from orchestrator.store.catalog import Catalog
from orchestrator.store.database import Session

_STATUS_POLL = 0.05
_BUSY_ROWS, _STREAM_AFTER, _STREAM_LINGER = 8, 5, 0.2
_WORK_POLL = 0.5
_UNHEARD_WORK_POLL = 0.025  # PgBouncer passes no notifications.
_DEAD_LETTER_POLL = 0.25


class Relay:
    """Each kind has a loop of its own, so that work never queues behind status events."""

    def __init__(self, runtime: Runtime, leader: Leader, catalog: Catalog) -> None:
        self._runtime, self._leader, self._catalog = runtime, leader, catalog
        self._sessions = {kind: Session(runtime.database) for kind in ("work", "status", "dead-letter")}
        self._work_alarm = Alarm()
        self._listening: object = None
        self._heard: list[outbox.Notice | None] = []
        self._sent_unread: list[int] = []
        self._work_read_at = 0.0
        self._last_read: dict[str, list[int]] = defaultdict(list)
        self._busy_passes = 0

    async def run(self) -> None:
        repeat, pgbouncer = self._runtime.repeat, self._runtime.settings.pgbouncer
        await alongside(
            repeat(
                "relay of work", self._relay_work, _UNHEARD_WORK_POLL if pgbouncer else _WORK_POLL, self._work_alarm
            ),
            repeat("relay of status", self._relay_status, _STATUS_POLL),
            repeat("relay of dead letters", lambda: self._relay("dead-letter"), _DEAD_LETTER_POLL),
        )

    async def flush(self) -> None:
        while any(await asyncio.gather(self._relay("work"), self._relay("status"), self._relay("dead-letter"))):
            pass

    def close(self) -> None:
        for session in self._sessions.values():
            session.close()

    async def _relay_work(self) -> bool:
        if not self._runtime.settings.pgbouncer:
            connection = await self._sessions["work"].connected()
            if connection is not self._listening:
                await outbox.listen_for_work(connection, self._runtime.settings.namespace, self._hear)
                self._listening = connection
        heard, self._heard = self._heard, []
        if len(heard) == 1 and (notice := heard[0]) and self._may_skip_read(notice):
            await self._publish_work([notice.continuation])
            self._sent_unread.append(notice.id)
            return False
        self._work_read_at = time.monotonic()
        return await self._relay("work")

    def _hear(self, notice: outbox.Notice | None) -> None:
        self._heard.append(notice)
        self._work_alarm.ring()

    def _may_skip_read(self, notice: outbox.Notice) -> bool:
        is_new = notice.id not in self._last_read["work"] and notice.job in self._catalog.jobs
        return is_new and self._leader.leads and time.monotonic() - self._work_read_at < _WORK_POLL

    async def _relay_status(self) -> bool:
        """A steady stream goes in fewer and larger batches, since a request costs far more than an event."""
        more = await self._relay("status")
        self._busy_passes = self._busy_passes + 1 if len(self._last_read["status"]) >= _BUSY_ROWS else 0
        if not more and self._busy_passes >= _STREAM_AFTER:
            await asyncio.sleep(_STREAM_LINGER)
        return more

    async def _relay(self, kind: outbox.Kind) -> bool:
        if not self._leader.leads:
            return False
        session, bus = self._sessions[kind], self._runtime.bus
        if kind == "work" and self._sent_unread:
            await outbox.delete_from_outbox(session, kind, self._sent_unread)
            self._sent_unread = []
        ids, events, more = await outbox.read_outbox(session, kind)
        self._last_read[kind] = ids
        if not ids:
            return False
        try:
            if kind == "work":
                await self._publish_work(events)
            elif kind == "status":
                await bus.publish(STATUS, status_messages(events))
            else:
                await bus.publish(DEAD_LETTER, [envelope(event.encode()) for event in events])
        except BusUnavailable:
            if kind == "status":
                await self._leader.resign()
            raise
        await outbox.delete_from_outbox(session, kind, ids)
        return more

    async def _publish_work(self, continuations: list[Any]) -> None:
        """What cannot be sent is dropped: workers find those lanes in PostgreSQL, and other queues go on."""
        by_job = defaultdict(list)
        for continuation in continuations:
            by_job[continuation[1]].append(continuation)
        by_queue: dict[str, list[Any]] = defaultdict(list)
        for job, group in by_job.items():
            by_queue[(await self._catalog.get(job)).queue] += group
        for queue, group in by_queue.items():
            try:
                await self._runtime.bus.publish(work_topic(queue), continuation_messages(group))
            except BusUnavailable as error:
                self._runtime.health.trouble("topics", error)
