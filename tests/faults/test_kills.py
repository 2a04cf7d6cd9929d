"""Processes killed and frozen, at exact points."""

import asyncio
import itertools
import signal
from functools import partial

import pytest

from tests.faults.app import TIMEOUT
from tests.faults.checker import check
from tests.faults.load import load
from tests.faults.traps import LEADER_POINTS, REPLICA_POINTS, WORKER_POINTS, Trap

pytestmark = pytest.mark.timeout(400)


def ended(nodes) -> list:
    return [node for node in nodes if not node.running]


async def test_one_of_two_workers_is_killed_mid_run(deployment):
    await deployment.up(workers=2)
    id = await deployment.start("table", 300, script={"8": "hold"})
    victim = deployment.node_of((await deployment.called(id, 8, times=3))[0])
    await victim.end(signal.SIGKILL)
    deployment.release()

    run = await deployment.ended(id)
    assert (run.phase, run.success, run.failed, run.skipped) == ("Completed", 261, 17, 22)
    assert (await deployment.called(id, 8, times=4))[-1]["pid"] != victim.pid
    await check(deployment)


async def test_a_worker_is_killed_before_and_after_each_commit_and_publish(deployment):
    _, first = await deployment.up()
    await first.end(signal.SIGTERM)
    async with load(deployment, seed=1, live=40):
        for point, when in itertools.product(WORKER_POINTS, ("before", "after")):
            worker = deployment.worker(Trap(point, when, "kill"))
            assert await worker.ended() == -signal.SIGKILL
            assert worker.sprung()
    deployment.worker()
    await check(deployment)


async def test_core_is_killed_before_and_after_each_commit_and_publish(deployment):
    deployment.scheduled = True
    await deployment.up(cores=0)
    async with load(deployment, seed=2, live=4):
        # Apart, since a leader whose trap waits for a partition of the commands would keep the others from leading.
        for points in (REPLICA_POINTS, LEADER_POINTS):
            traps = [Trap(point, when, "kill") for point, when in itertools.product(points, ("before", "after"))]
            cores = {deployment.core(trap): trap for trap in traps}
            while cores:
                for core in await deployment.until(partial(ended, cores), f"one of {[*cores.values()]}"):
                    assert core.sprung() == cores.pop(core)
                # This saves waiting for each dead leader's term.
                await deployment.sql("UPDATE ns.leader SET holder = NULL, expires_at = 'epoch'")
    deployment.core()
    await check(deployment)


async def test_a_worker_that_wakes_after_its_lease_commits_nothing(deployment):
    await deployment.up(workers=2)
    id = await deployment.start("ids", script={"2": "freeze", "3": "hold"})
    frozen = deployment.node_of((await deployment.called(id, 2))[0])
    assert (await deployment.called(id, 3))[0]["pid"] != frozen.pid

    frozen.send(signal.SIGCONT)
    await deployment.until(lambda: frozen.says("new identity"), "the worker to learn of its lapse")
    deployment.release()
    for other in deployment.running("worker"):
        if other is not frozen:
            await other.end(signal.SIGTERM)
    await deployment.start("table")
    await check(deployment)


async def test_a_page_that_times_out_while_its_worker_is_frozen_spends_no_attempt(deployment):
    _, worker = deployment.core(lease=60), deployment.worker(lease=60)
    await worker.ready()
    id = await deployment.start("hasty", script={"2": "freeze and wait"})
    await deployment.until(lambda: worker.frozen, "the worker to freeze")
    await asyncio.sleep(TIMEOUT + 1.2)  # Also past the 3 s after which a renewal is overdue.
    worker.send(signal.SIGCONT)
    assert [call["attempt"] for call in await deployment.called(id, 2, times=2)] == [1, 1]
    await check(deployment)


async def test_a_worker_frozen_inside_a_transaction_loses_its_locks(deployment):
    """Even though the core that ends its lease is killed at that moment."""
    core = deployment.core(Trap("end workers", "after", "kill"))
    frozen = deployment.worker()
    await frozen.ready()
    id = await deployment.start("ids", script={"1": "hold"})
    await deployment.called(id, 1)
    await frozen.arm(Trap("commit", "before", "freeze"))
    deployment.release()
    await deployment.until(lambda: frozen.frozen, "the worker to freeze")
    await core.ended()

    await deployment.up()
    assert (await deployment.ended(id)).phase == "Completed"
    frozen.send(signal.SIGCONT)
    await deployment.until(lambda: frozen.says("new identity"), "the worker to learn of its lapse")
    await check(deployment)


async def test_cores_frozen_in_a_transaction_and_in_a_publish_are_replaced(deployment):
    deployment.scheduled = True
    await deployment.up(cores=0)
    frozen = [deployment.core(Trap("publish status", "before", "freeze"))]
    async with load(deployment, seed=3, live=4):
        await deployment.until(lambda: frozen[0].frozen, "the leader to freeze")
        frozen.append(deployment.core(Trap("commit firing", "before", "freeze")))
        await deployment.until(lambda: frozen[1].frozen, "the second core to freeze")
        deployment.core()
        await deployment.ended(await deployment.start("table", by_command=True, script={"1": "fail once"}))
        for core in frozen:
            core.send(signal.SIGCONT)
        await deployment.ended(await deployment.start("feed"))
    await check(deployment)
    assert await deployment.sql("SELECT FROM ns.runs WHERE schedule = 'tick'")
