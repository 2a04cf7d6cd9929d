"""The checker must find what a broken product would do."""

import re
import signal

import pytest

from tests.faults.checker import violations

pytestmark = pytest.mark.timeout(400)


async def test_a_commit_without_its_token_check_is_caught(deployment):
    for name in ("commit_pages", "turn_page"):
        [(function,)] = await deployment.sql(f"SELECT pg_get_functiondef('ns.{name}'::regproc)")
        unfenced, removed = re.subn(r"AND\s+l\.(token|version) = c\.\1", "", function)
        assert removed >= 2
        await deployment.sql(unfenced)

    await deployment.up(workers=2)
    id = await deployment.start("ids", script={"2": "freeze", "3": "hold"})
    frozen = deployment.node_of((await deployment.called(id, 2))[0])
    await deployment.called(id, 3)
    frozen.send(signal.SIGCONT)
    await deployment.called(id, 3, times=2)
    deployment.release()

    found = "\n".join(await violations(deployment))
    assert "A page commits once: rows [6, 7, 8, 9, 10" in found
    assert "Every record is accounted for" in found


async def test_each_kind_of_damage_is_named(deployment):
    deployment.scheduled = True
    await deployment.up()
    fired = "SELECT FROM ns.runs WHERE schedule = 'tick' OFFSET 1"
    lost_row, gap, reopened, spent = [await deployment.start("ids") for _ in range(4)]
    await deployment.until(lambda: deployment.sql(fired), "two firings")
    assert await violations(deployment) == []

    run = "(SELECT id FROM ns.runs WHERE command_id = $1)"
    await deployment.sql(f"DELETE FROM written WHERE id = 1 AND run_id::uuid = {run}", lost_row)
    await deployment.sql("UPDATE ns.runs SET sequence = sequence + 1 WHERE command_id = $1", gap)
    await deployment.sql("UPDATE ns.runs SET phase = 'Cancelled' WHERE command_id = $1", reopened)
    await deployment.sql("UPDATE ns.runs SET scheduled_for = 'epoch' WHERE schedule = 'tick'")
    calls = deployment.folder / "calls"
    marked = (await deployment.client.get(spent)).run_id + '", "lane": 0, "page": 1, "attempt": '
    cut_short = '{"run_id": "01a2'
    calls.write_text(cut_short + calls.read_text().replace(marked + "1", marked + "2"))

    found = await violations(deployment)
    for promise, where in [
        ("Every record is accounted for: rows [1] are missing", lost_row),
        ("Status events: of", gap),
        ("A run ends: it changed after its final event", reopened),
        ("Waiting is not failing", spent),
        ("One firing per slot", "tick"),
    ]:
        assert any(line.startswith(promise) and where in line for line in found), (promise, found)
