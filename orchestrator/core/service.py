"""Core: everything that needs no user code. Any number of replicas may run."""

import asyncio
import contextlib
import logging
from pathlib import Path

from orchestrator.bus.base import FIXED_TOPICS
from orchestrator.core.commands import Commands
from orchestrator.core.heartbeat import Chore, consume_heartbeats, publish_heartbeats
from orchestrator.core.leader import Leader
from orchestrator.core.relay import Relay
from orchestrator.core.rescuer import Rescuer
from orchestrator.core.retention import keep_retention
from orchestrator.core.scheduler import Scheduler
from orchestrator.runtime import Runtime, alongside
from orchestrator.store import timers
from orchestrator.store.catalog import Catalog

log = logging.getLogger("orchestrator.core")
_GOODBYE = 3.0


async def run_core(runtime: Runtime, schedules: Path | None = None) -> None:
    """`schedules` is a file to apply now and whenever it changes."""
    catalog, leader = Catalog(runtime.database), Leader(runtime)
    relay = Relay(runtime, leader, catalog)
    scheduler = Scheduler(runtime, Catalog(runtime.database), schedules)

    async def release_due_lanes() -> bool:
        return await timers.release_due_lanes(runtime.database) == timers.BATCH

    chores: list[Chore] = [scheduler.on_heartbeat, release_due_lanes]

    async def keep_topics() -> None:
        await runtime.bus.create_topics(FIXED_TOPICS)

    async def use_the_bus() -> None:
        await runtime.patiently("topics", keep_topics)
        log.info("Core ready")
        await alongside(
            leader.run(),
            relay.run(),
            publish_heartbeats(runtime, leader),
            consume_heartbeats(runtime, chores),
            Commands(runtime, catalog).run(),
            runtime.repeat("topics", keep_topics, 5),
        )

    try:
        await runtime.until_stopped(use_the_bus(), Rescuer(runtime).run(), scheduler.run(), keep_retention(runtime))
        for goodbye in (relay.flush, leader.resign):
            with contextlib.suppress(Exception):  # What is left stays in the outbox for the next leader.
                await asyncio.wait_for(goodbye(), _GOODBYE)
    finally:
        relay.close()
