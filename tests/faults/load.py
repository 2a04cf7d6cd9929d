"""A steady, seeded mix of runs, so that every fault meets work of every kind."""

import asyncio
import contextlib
import itertools
import random
from collections.abc import AsyncIterator

from orchestrator import Conflict
from tests.faults.deployment import Deployment

_MIX = [
    ("table", {"script": {"2": "fail once"}, "child": True}),
    ("count", {"script": {"2": "snooze"}}),
    ("feed", {"script": {"2": "refuse", "3": "fail once"}}),
    ("once", {}),
    ("limited", {"script": {"2": "fail"}}),
    ("count", {}),
    ("thread", {}),
]


@contextlib.asynccontextmanager
async def load(deployment: Deployment, seed: int, *, live: int = 8, pause: float = 0.03) -> AsyncIterator[None]:
    """Keeps about `live` runs going while the block runs. It pauses some and cancels some."""
    chance, stopping = random.Random(seed), asyncio.Event()

    async def steer(id: str, actions: tuple[str, ...]) -> None:
        deployment.requests[id].cancelled = "cancel" in actions
        for action in actions:
            await asyncio.sleep(pause * 3)
            with contextlib.suppress(Conflict):  # It has ended meanwhile.
                await deployment.patiently(lambda action=action: getattr(deployment.client, action)(id))

    async def feed() -> None:
        by_client = set()
        for number, (job, params) in enumerate(itertools.cycle(_MIX)):
            # Commands wait while core's group rebalances, and must not use up the room meanwhile.
            while not stopping.is_set() and await _live(deployment, by_client) >= live:
                await asyncio.sleep(0.1)
            if stopping.is_set():
                return
            by_command = number % 3 == 2
            id = await deployment.start(job, chance.randint(21, 45), by_command=by_command, pause=pause, **params)
            if not by_command:
                by_client.add(id)
                if (roll := chance.random()) < 0.2:
                    await steer(id, ("cancel",) if roll < 0.1 else ("pause", "resume"))
            await asyncio.sleep(pause * 2)

    feeding = asyncio.create_task(feed())
    try:
        yield
        stopping.set()
        await feeding
    finally:
        feeding.cancel()


async def _live(deployment: Deployment, ids: set[str]) -> int:
    live = await deployment.sql("SELECT command_id FROM ns.runs WHERE finished_at IS NULL")
    return sum(row[0] in ids for row in live)
