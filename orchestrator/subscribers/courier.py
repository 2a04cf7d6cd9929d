"""Makes one attempt at one event, and says what should become of the event if it fails."""

import asyncio
import inspect
import logging
import time
import uuid
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

from orchestrator_events import JobStatus

from orchestrator.bus.base import Record
from orchestrator.durations import in_words
from orchestrator.jobs.calls import ThreadCall
from orchestrator.jobs.outcomes import Outcome
from orchestrator.jobs.staging import Write
from orchestrator.jobs.subscriber import Delivery, Subscriber
from orchestrator.jobs.text import clean
from orchestrator.runtime import Runtime
from orchestrator.store.database import Queries, is_transient
from orchestrator.store.dead_letters import add_dead_letter
from orchestrator.store.diagnosis import ping
from orchestrator.store.staged import WritesRefused
from orchestrator.subscribers.staged import StagedDeliveries

log = logging.getLogger("orchestrator")

_REST_EVERY = 0.05
_COMMIT_TRIES = 3


class Failure(NamedTuple):
    reason: str
    attempt: int
    """The next attempt, or the last one made if there is to be no other."""
    delay: float | None
    """None gives up."""


class Courier:
    """`delivered`, `retried` and `dead_lettered` count for this process."""

    def __init__(self, runtime: Runtime, subscriber: Subscriber, context: object) -> None:
        self.subscriber = subscriber
        self.delivered = self.retried = self.dead_lettered = 0
        self._runtime, self._context = runtime, context
        self._is_async = inspect.iscoroutinefunction(subscriber.handler)
        self._staged = StagedDeliveries(runtime.database, subscriber)
        self._slots = asyncio.Semaphore(subscriber.concurrency)
        self._resting, self._rested_at = asyncio.Lock(), 0.0

    async def patiently(self, attempt: Callable[[], Awaitable[Any]]) -> Any:
        return await self._runtime.patiently(f"deliveries to {self.subscriber.name}", attempt)

    async def attempt(self, status: JobStatus, attempt: int) -> Failure | None:
        subscriber = self.subscriber
        delivery = thread = None
        if subscriber.takes_delivery:
            delivery = Delivery(subscriber.name, status, attempt, self._context, self._fetch)
        arguments = (status,) if delivery is None else (status, delivery)
        await self._slots.acquire()
        try:
            if time.monotonic() - self._rested_at > _REST_EVERY:
                await self._rest()
            async with (limit := asyncio.timeout(subscriber.timeout)):
                if self._is_async:
                    await subscriber.handler(*arguments)
                else:
                    await (thread := ThreadCall(subscriber.handler, *arguments)).result()
            if delivery is not None and delivery._writes:
                await self._commit(status, delivery._writes)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if _is_being_cancelled():
                raise asyncio.CancelledError from error
            if limit.expired():
                outcome = await self._timed_out(thread)
            else:
                outcome = error.outcome if isinstance(error, WritesRefused) else Outcome.of(error)
        else:
            self.delivered += 1
            return None
        finally:
            if thread is None or thread.ended.done():
                self._slots.release()
            else:
                thread.ended.add_done_callback(lambda _: self._slots.release())
        return await self._judge(status, attempt, outcome)

    async def _timed_out(self, thread: ThreadCall | None) -> Outcome:
        """A thread gets as long again to return, since a retry must not run beside it."""
        timeout = self.subscriber.timeout
        if thread is not None and not (await asyncio.wait([thread.ended], timeout=timeout))[0]:
            return Outcome("terminal", f"Timed out after {in_words(timeout)}, and its thread is still running")
        return Outcome("retry", f"Timed out after {in_words(timeout)}")

    async def give_up(
        self, queries: Queries, status: JobStatus, event: str, failure: Failure, replay_of: str | None = None
    ) -> None:
        """A duplicate of the event gets the same id, and so no second letter. A replay that fails gets a new one."""
        name = self.subscriber.name
        await add_dead_letter(
            queries,
            "delivery",
            failure.reason,
            id=str(uuid.uuid5(uuid.UUID(replay_of or status.run_id), f"letter:{name}:{status.sequence}")),
            payload=event,
            subscriber=name,
            event_id=clean(status.id, 200),
            run_id=status.run_id,
            job=clean(status.job, 200),
            command_id=status.command_id and status.command_id.replace("\0", ""),
            attempt=failure.attempt,
        )

    async def refuse(self, record: Record, reason: str) -> None:
        """Dead-letters, by its offset, a record that holds no status event."""
        name, database = self.subscriber.name, self._runtime.database
        topic, number = f"{database.namespace}.{record.partition.topic}", record.partition.number
        id = str(uuid.uuid5(uuid.NAMESPACE_URL, f"{name}:{topic}:{number}:{record.offset}:{record.timestamp_ms}"))
        place: dict[str, Any] = {"topic": topic, "partition": number, "offset": record.offset}
        await self.patiently(lambda: add_dead_letter(database, "delivery", reason, id=id, subscriber=name, **place))
        self.dead_lettered += 1
        log.error("%s gave up on offset %d of %s[%d]. %s", name, record.offset, topic, number, reason)

    async def _judge(self, status: JobStatus, attempt: int, outcome: Outcome) -> Failure:
        name, retry = self.subscriber.name, self.subscriber.retry
        if outcome.kind == "snooze" or (outcome.kind != "terminal" and await self._waited_for_database()):
            return Failure(outcome.message, attempt, outcome.after or 0)
        event = f"{status.run_id}:{status.sequence}"
        if outcome.kind == "terminal" or attempt >= retry.attempts:
            self.dead_lettered += 1
            log.error("%s gave up on %s. %s", name, event, (outcome.traceback or outcome.message).rstrip())
            return Failure(outcome.message, attempt, None)
        self.retried += 1
        delay = retry.backoff(attempt) if outcome.after is None else outcome.after
        log.warning("%s failed on %s, and tries again in %s. %s", name, event, in_words(delay), outcome.message)
        return Failure(outcome.message, attempt + 1, delay)

    async def _commit(self, status: JobStatus, writes: Sequence[Write]) -> None:
        """An outage or a deadlock repeats the commit, not the handler. A write that always times out is a failure."""
        tries = 0
        while True:
            try:
                return await self._staged.commit(status, writes)
            except Exception as error:
                if not is_transient(error):
                    raise
                if not await self._waited_for_database() and (tries := tries + 1) == _COMMIT_TRIES:
                    raise

    async def _waited_for_database(self) -> bool:
        """What failed while PostgreSQL was away may have failed because of that."""
        pings = 0

        async def counted() -> None:
            nonlocal pings
            pings += 1
            await ping(self._runtime.database)

        await self.patiently(counted)
        return pings > 1

    async def _rest(self) -> None:
        """Handlers that never await would starve the group's heartbeats, and so cause one rebalance after another."""
        async with self._resting:
            if time.monotonic() - self._rested_at > _REST_EVERY:
                await asyncio.sleep(0.001)
                self._rested_at = time.monotonic()

    async def _fetch(self, sql: str, *args: Any) -> list[Any]:
        async with self._runtime.database.acquire() as connection:
            return await connection.fetch(sql, *args)


def _is_being_cancelled() -> bool:
    """False for a `CancelledError` of the handler's own, which is a failure like any other."""
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0
