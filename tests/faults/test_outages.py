"""PostgreSQL and Kafka stopped and stalled. Each test has its own servers and goes through several faults."""

import asyncio
import contextlib

import pytest

from tests.faults.checker import check
from tests.faults.deployment import LEASE
from tests.faults.load import load
from tests.faults.rig import postgres_rig, private_rig
from tests.faults.shutdown import stops_in_time

pytestmark = pytest.mark.timeout(600)

OUTAGE = 1.5 * LEASE


@contextlib.asynccontextmanager
async def page_under_way(deployment):
    """A page is in its handler when the block begins. Its run must end afterwards, with no help."""
    (deployment.folder / "release").unlink(missing_ok=True)
    id = await deployment.start("ids", script={"2": "hold", "3": "fail once"})
    await deployment.called(id, 2)
    yield id
    assert (await deployment.ended(id)).phase == "Completed"


@pytest.fixture
def rig_with_shared_kafka(kafka_servers):
    with postgres_rig(kafka_servers) as rig:
        yield rig


@pytest.fixture
def rig():
    with private_rig() as rig:
        yield rig


async def test_postgresql_is_killed_and_stalled_for_longer_than_the_lease(rig_with_shared_kafka, tmp_path):
    rig = rig_with_shared_kafka
    async with rig.deploy(tmp_path) as deployment:
        deployment.scheduled = True
        await deployment.up(workers=2)
        async with load(deployment, seed=4, live=4):
            async with page_under_way(deployment):
                await asyncio.to_thread(rig.postgres.kill)
                deployment.release()
                await asyncio.sleep(OUTAGE)
                await asyncio.to_thread(rig.postgres.start)
            async with page_under_way(deployment):
                rig.postgres_proxy.stall()
                deployment.release()
                await asyncio.sleep(2.5 * LEASE)  # Past the statement timeout too, so what was held arrives stale.
                rig.postgres_proxy.resume()
        await check(deployment)


async def test_a_commit_whose_reply_is_dropped_applies_once(rig_with_shared_kafka, tmp_path):
    proxy = rig_with_shared_kafka.postgres_proxy
    async with rig_with_shared_kafka.deploy(tmp_path) as deployment:
        await deployment.up()
        # A transaction, and the single statement of a page without writes.
        for cuts, (job, marker) in enumerate([("ids", b"COMMIT"), ("once", b"COMMIT"), ("count", b"Page 2 done")], 1):
            (tmp_path / "release").unlink(missing_ok=True)
            id = await deployment.start(job, 45, script={"2": "hold"})
            await deployment.called(id, 2)
            proxy.cut_reply_to(marker)
            deployment.release()
            run = await deployment.ended(id)
            assert (proxy.replies_cut, run.success, run.failed) == (cuts, 40, 2)
        await check(deployment)


async def test_kafka_is_stalled_and_killed_for_longer_than_the_lease(rig, tmp_path):
    async with rig.deploy(tmp_path) as deployment:
        deployment.scheduled = True
        await deployment.up(workers=2)
        async with load(deployment, seed=5, live=3, pause=0.1):
            async with page_under_way(deployment):
                rig.kafka_proxies[0].stall()
                deployment.release()
                await asyncio.sleep(2 * LEASE)  # Past the send timeout too.
                rig.kafka_proxies[0].resume()
            async with page_under_way(deployment) as id:
                await asyncio.to_thread(rig.kafka.kill)
                holder = deployment.node_of((await deployment.called(id, 2))[-1])
                await asyncio.gather(*map(stops_in_time, [holder, *deployment.running("core")]))
                await deployment.called(id, 2, times=2)  # Found in PostgreSQL, with no continuation.
                deployment.release()
                deployment.core()
                await asyncio.sleep(LEASE)
                await asyncio.to_thread(rig.kafka.start)
        await check(deployment)
