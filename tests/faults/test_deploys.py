"""SIGTERM, and two releases side by side."""

import asyncio
import signal

import pytest

from tests.faults.checker import check
from tests.faults.shutdown import stops_in_time

pytestmark = pytest.mark.timeout(400)


async def test_sigterm_lets_a_short_page_commit(deployment):
    deployment.core()
    worker = deployment.worker(shutdown_grace=300)
    await worker.ready()
    id = await deployment.start("ids", script={"2": "hold"})
    await deployment.called(id, 2)
    worker.send(signal.SIGTERM)
    await deployment.until(lambda: worker.says("Stopping"), "the signal to be seen")
    deployment.release()
    assert await worker.ended() == 0

    deployment.worker()
    await check(deployment)
    assert [call["page"] for call in deployment.calls()] == [1, 2, 3, 4]


async def test_sigterm_hands_over_long_pages(deployment):
    _, worker = await deployment.up()
    ids = [await deployment.start(job, script={"2": "hold"}) for job in ("ids", "thread")]
    for id in ids:
        await deployment.called(id, 2)
    await stops_in_time(worker)
    assert not await deployment.sql("SELECT FROM ns.lanes WHERE state = 'running'")

    deployment.worker()
    deployment.release()
    await check(deployment)
    assert [(await deployment.ended(id)).success for id in ids] == [18, 18]


async def test_a_handler_that_ignores_cancellation_cannot_keep_its_worker_alive(deployment):
    _, worker = await deployment.up()
    await deployment.called(await deployment.start("ids", script={"2": "resist"}), 2)
    assert await worker.end(signal.SIGTERM) == 1
    assert worker.says("ignores its cancellation")
    deployment.nodes.remove(worker)  # Its exit code is no violation here.

    deployment.worker()
    deployment.release()
    await check(deployment)


async def test_old_and_new_workers_share_the_work_and_only_the_new_one_runs_its_job(deployment):
    _, old = await deployment.up()
    early = await deployment.start("novel", by_command=True)  # No worker has registered the job yet.
    await deployment.until(lambda: deployment.sql("SELECT FROM ns.held_commands"), "the command to be held")
    new = deployment.worker(app="newer_app")
    await new.ready()
    ids = [early] + [await deployment.start(job, 45, pause=0.02) for job in ("novel", "table") * 5]
    runs = await asyncio.gather(*map(deployment.ended, ids))
    novel = {run.run_id for run in runs if run.job == "novel"}
    assert {call["pid"] for call in deployment.calls() if call["run_id"] in novel} == {new.pid}

    await stops_in_time(new)  # A rollback: its job waits, and the old worker goes on.
    stranded = await deployment.start("novel")
    await deployment.ended(await deployment.start("table"))
    assert (await deployment.client.get(stranded)).phase == "Started"
    deployment.worker(app="newer_app")
    await stops_in_time(old)
    await check(deployment)
