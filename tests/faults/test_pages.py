"""Pages that harm their worker."""

import signal

import pytest

from tests.faults.app import ATTEMPTS
from tests.faults.checker import check
from tests.faults.deployment import LEASE
from tests.faults.traps import Trap

pytestmark = pytest.mark.timeout(400)


async def end_leases(deployment) -> None:
    """For when no worker is left. It saves waiting out the lease."""
    await deployment.sql("DELETE FROM ns.workers")


async def test_a_page_that_kills_its_process_is_dead_lettered_and_its_neighbours_are_not(deployment):
    _, worker = await deployment.up()
    neighbours = [await deployment.start("ids", script={"2": "hold"}) for _ in range(3)]
    for id in neighbours:
        await deployment.called(id, 2)
    killer = await deployment.start("ids", pause=0.2, script={"1": "die"})
    for death in range(4):
        assert await worker.ended() == -signal.SIGKILL
        if death == 1:  # They have been lost twice with it, and now each runs alone.
            deployment.release()
        await end_leases(deployment)
        worker = deployment.worker()

    run = await deployment.ended(killer)
    assert (run.phase, run.success, run.failed) == ("Completed", 13, 6)
    assert [(await deployment.ended(id)).success for id in neighbours] == [18] * 3
    [(run_id, reason)] = await deployment.sql("SELECT run_id::text, reason FROM ns.dead_letters")
    assert (run_id, "killed its worker" in reason) == (run.run_id, True)
    await check(deployment)


async def test_a_page_that_blocks_the_loop_for_several_leases_runs_once(deployment):
    await deployment.up(workers=2)
    id = await deployment.start("ids", seconds=3 * LEASE, script={"2": "block"})
    await deployment.ended(id)
    assert len(await deployment.called(id, 2)) == 1
    await check(deployment)


async def test_a_page_that_never_returns_times_out(deployment):
    await deployment.up()
    waiting, in_thread = [await deployment.start(job, script={"2": "hang"}) for job in ("hasty", "hasty_thread")]
    for id in (waiting, in_thread):
        run = await deployment.ended(id)
        assert (run.phase, run.success, run.failed) == ("Completed", 13, 6)
    assert (await deployment.called(waiting, 2))[-1]["attempt"] == ATTEMPTS
    assert len(await deployment.called(in_thread, 2)) == 1  # Not again beside itself.
    await check(deployment)


async def test_an_interrupted_at_most_once_page_is_not_rerun_even_if_its_next_read_fails(deployment):
    _, worker = await deployment.up()
    id = await deployment.start("once", script={"2": "hold"})
    await deployment.called(id, 2)
    await worker.end(signal.SIGKILL)
    deployment.release()
    await end_leases(deployment)
    successor = deployment.worker(Trap("read page", "before", "disconnect"))

    run = await deployment.ended(id)
    assert successor.sprung()
    assert (run.phase, run.success, run.failed) == ("Completed", 13, 6)
    await check(deployment)
