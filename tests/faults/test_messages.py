"""Messages lost, repeated and rebalanced."""

import asyncio
import signal

import pytest

from tests.faults.checker import check
from tests.faults.load import load

pytestmark = pytest.mark.timeout(400)


async def test_topics_are_deleted_and_offsets_rewound(deployment):
    topics = deployment.topics
    core, worker = await deployment.up()
    async with load(deployment, seed=6, live=4):
        await deployment.ended(await deployment.start("feed", by_command=True))
        id = await deployment.start("table", 45, script={"2": "hold", "3": "fail once"})
        await deployment.called(id, 2)
        await asyncio.to_thread(topics.delete, "work.default", "heartbeat")
        deployment.release()
        await deployment.ended(id)

        await deployment.until(lambda: asyncio.to_thread(topics.read, "work.default"), "the topic to be in use again")
        await asyncio.gather(core.end(signal.SIGTERM), worker.end(signal.SIGTERM))
        for group, topic in (("core", "commands"), ("workers", "work.default")):
            await deployment.until(
                lambda g=group, t=topic: asyncio.to_thread(topics.rewind, g, t), f"to rewind {topic}"
            )
        await deployment.up()
        await deployment.ended(await deployment.start("feed", by_command=True))
    await check(deployment)


async def test_a_start_comes_again_between_the_plan_and_the_first_page(deployment):
    await deployment.up()
    id = await deployment.start("table", by_command=True, script={"1": "hold"})
    await deployment.until(deployment.calls, "the first page")
    [command] = await asyncio.to_thread(deployment.topics.read, "commands")
    deployment.topics.send("commands", command)

    async def answered() -> list[dict]:
        statuses = await asyncio.to_thread(deployment.topics.read, "status")
        return statuses if len(statuses) > 1 else []

    original, repeat = await deployment.until(answered, f"the second answer to {id}")
    assert repeat == original | {"total": 20}
    deployment.release()
    await check(deployment)


async def test_every_message_comes_twice_while_workers_join_and_leave(deployment):
    deployment.twice = deployment.scheduled = True
    *_, leaving = await deployment.up(cores=2)
    async with load(deployment, seed=7):
        for _ in range(4):
            joining = deployment.worker()
            await deployment.ended(await deployment.start("table", 45, by_command=True, pause=0.2))
            await joining.ready()
            assert await leaving.end(signal.SIGTERM) == 0
            leaving = joining
    await check(deployment)
    statuses = await asyncio.to_thread(deployment.topics.read, "status")
    assert len(statuses) >= 2 * len({status["id"] for status in statuses})
