"""The clock event: one replica publishes it, and every replica acts on consuming it."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from datetime import UTC, datetime

from orchestrator_events import Heartbeat

from orchestrator.bus.base import HEARTBEAT, BusUnavailable
from orchestrator.bus.wire import to_message
from orchestrator.core.leader import Leader
from orchestrator.runtime import Runtime
from orchestrator.store import timers

Chore = Callable[[], Awaitable[bool]]
"""One bounded pass, which returns True if there is more to do."""


def slot_of(moment: float, tick: float) -> datetime:
    microseconds, step = round(moment * 1e6), round(tick * 1e6)
    return datetime.fromtimestamp((microseconds - microseconds % step) / 1e6, UTC)


async def publish_heartbeats(runtime: Runtime, leader: Leader) -> None:
    tick, last_slot = runtime.settings.heartbeat, None

    async def beat() -> float:
        """Returns how long to sleep."""
        nonlocal last_slot
        if not leader.leads:
            return min(tick, 0.1)
        now, asked_at = await timers.database_time(runtime.database), time.monotonic()
        if (slot := slot_of(now, tick)) != last_slot:
            event = Heartbeat(id=slot.isoformat(), time=datetime.fromtimestamp(now, UTC), slot=slot)
            try:
                await runtime.bus.publish(HEARTBEAT, [to_message(event)])
            except BusUnavailable:
                await leader.resign()  # Another replica may still reach Kafka.
                raise
            last_slot = slot
        return min(tick - now % tick + 0.002 - (time.monotonic() - asked_at), 1)

    while True:
        runtime.health.due["heartbeat"] = time.monotonic() + 1
        await asyncio.sleep(await runtime.patiently("heartbeat", beat))


async def consume_heartbeats(runtime: Runtime, chores: Sequence[Chore]) -> None:
    """A heartbeat only says "look now". What is due is decided by the database's clock, so no heartbeat can lie."""
    async with runtime.bus.consume([HEARTBEAT], group=None, start="latest") as consumer:

        async def act() -> bool:
            if await consumer.poll(1):
                todo = list(chores)
                while todo:  # In turns, so that a flood of one kind does not hold back the other.
                    todo = [chore for chore in todo if await runtime.patiently("heartbeat chores", chore)]
                await timers.note_heartbeat(runtime.database)
            return True

        await runtime.repeat("heartbeat chores", act, 1)
