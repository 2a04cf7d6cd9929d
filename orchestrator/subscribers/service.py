"""Runs an app's subscribers and the operator's webhooks, each in a consumer group of its own."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from pathlib import Path

from orchestrator.bus.base import STATUS, Partition
from orchestrator.errors import InvalidInput
from orchestrator.jobs.app import App
from orchestrator.jobs.subscriber import Subscriber
from orchestrator.runtime import Runtime, alongside
from orchestrator.store.subscribers import register_subscriber, starting_point
from orchestrator.subscribers import retries
from orchestrator.subscribers.courier import Courier
from orchestrator.subscribers.feed import Feed
lazy from orchestrator.subscribers.webhook_file import read_webhooks

log = logging.getLogger("orchestrator")

_COMMIT_EVERY = 0.1
_RECOMMIT_EVERY = 5.0


def subscriber_service(app: App, context: object) -> Callable[[Runtime], Awaitable[None]]:
    """With no subscribers and no webhooks, it only waits to be stopped."""

    async def run(runtime: Runtime) -> None:
        subscribers = dict(app.subscribers)
        async with contextlib.AsyncExitStack() as stack:
            if runtime.settings.webhooks:
                for webhook, endpoint in read_webhooks(Path(runtime.settings.webhooks)):
                    if subscribers.setdefault(webhook.name, webhook) is not webhook:
                        raise InvalidInput(f"A subscriber and a webhook are both named {webhook.name}. Rename one.")
                    await stack.enter_async_context(endpoint)
            if subscribers:
                await _run_all(runtime, list(subscribers.values()), context)
        await runtime.stopping.wait()

    return run


async def _run_all(runtime: Runtime, subscribers: list[Subscriber], context: object) -> None:
    try:
        async with asyncio.TaskGroup() as group:
            for subscriber in subscribers:
                group.create_task(_serve(runtime, Courier(runtime, subscriber, context)))
    except BaseExceptionGroup as faults:
        raise faults.exceptions[0] from faults.exceptions[0].__cause__


async def _serve(runtime: Runtime, courier: Courier) -> None:
    subscriber, name = courier.subscriber, courier.subscriber.name
    registration = asyncio.create_task(courier.patiently(lambda: _register(runtime, subscriber)))
    stopped = asyncio.create_task(runtime.stopping.wait())
    try:
        await asyncio.wait([registration, stopped], return_when=asyncio.FIRST_COMPLETED)
    finally:
        registration.cancel()
        stopped.cancel()
    if runtime.stopping.is_set():
        return
    offsets = registration.result()
    async with runtime.bus.consume([STATUS], group=f"subscriber.{name}", start="earliest", offsets=offsets) as consumer:
        parked = retries.Retries(runtime, courier)
        feed = Feed(runtime, courier, consumer, parked.expect)
        runtime.health.parts.append(courier)
        log.info("The subscriber %s is running", name)
        slots = [feed.deliver] * subscriber.concurrency + [parked.deliver] * parked.slots
        busy, idle = len(slots), asyncio.Event()

        async def fill(slot: Callable[[], Awaitable[None]]) -> None:
            nonlocal busy
            await slot()
            if (busy := busy - 1) == 0:
                idle.set()

        async def take_work_then_finish() -> None:
            await runtime.until_stopped(runtime.repeat(f"subscriber {name}", feed.read, 1))
            runtime.health.due.pop(f"subscriber {name}", None)
            feed.close()
            await parked.close()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(idle.wait(), runtime.settings.shutdown_grace)

        await alongside(
            take_work_then_finish(),
            *map(fill, slots),
            runtime.repeat(f"offsets of {name}", feed.commit, _COMMIT_EVERY),
            runtime.repeat(f"idle offsets of {name}", feed.recommit, _RECOMMIT_EVERY),
            runtime.repeat(f"retries of {name}", parked.claim, retries.POLL, parked.alarm),
            runtime.repeat(f"claims of {name}", parked.renew, runtime.settings.lease / 3),
        )
        await asyncio.gather(feed.recommit(), parked.hand_back())


async def _register(runtime: Runtime, subscriber: Subscriber) -> dict[Partition, int]:
    """Stored, since a group has no offset for a partition until it commits one, and may lose it while it is stopped."""
    database, name, bus = runtime.database, subscriber.name, "kafka" if runtime.settings.kafka_servers else "local"
    while (stored := await starting_point(database, name, bus)) is None:
        ends = {} if subscriber.start == "beginning" else await runtime.bus.end_offsets(STATUS)
        await register_subscriber(database, name, bus, {partition.number: end for partition, end in ends.items()})
    offsets = {Partition(STATUS, number): offset for number, offset in stored[0].items()}
    # In a topic that has been made again, later events lie before those offsets.
    later = await runtime.bus.offsets_since(STATUS, int(stored[1].timestamp() * 1000) + 1) if offsets else {}
    return {partition: min(offset, later.get(partition, offset)) for partition, offset in offsets.items()}
