"""Applying and watching `schedules.toml`."""

import os
import time
from datetime import timedelta

import pytest

from orchestrator import InvalidInput
from orchestrator.core import schedule_watcher
from tests import docs
from tests.scheduling import START, open_bench

HOUR = timedelta(hours=1)
FILE = '[schedules.a]\njob = "tick"\nevery = "6h"\n\n[schedules.b]\njob = "tick"\nevery = "1h"\n'
EDITED = FILE.replace("6h", "2h")


@pytest.fixture
async def b(settings):
    async with open_bench(settings) as bench:
        yield bench


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "schedules.toml").write_text(FILE)
    return path


async def row_versions(b):
    return await b.database.fetch("SELECT name, xmin::text FROM ns.schedules ORDER BY name")


async def cadence_of_a(b):
    return (await b.client.schedule("a")).cadence


async def test_a_dry_run_shows_the_change_and_applying_twice_changes_nothing(b, file):
    await b.client.apply_schedules(file)
    written = await row_versions(b)
    await b.set_clock(START + HOUR / 2)
    again = await b.client.apply_schedules(file)
    assert (again.changes, again.unchanged) == ([], 2)
    file.write_text(EDITED.replace("schedules.b", "schedules.c"))
    dry = await b.client.apply_schedules(file, dry_run=True)
    assert [(change.name, change.action) for change in dry.changes] == [
        ("a", "changed"),
        ("c", "added"),
        ("b", "removed"),
    ]
    assert dry.changes[0].detail == "cadence: every 6 hours -> every 2 hours"
    assert await row_versions(b) == written
    assert (await b.client.apply_schedules(file)).changes == dry.changes
    assert (await b.client.schedule("a")).next_run_at == b.now + 2 * HOUR


async def test_only_another_cadence_moves_the_next_run(b):
    base = {"job": "report", "every": "6h", "params": {"region": "eu", "pin": "1111"}}
    await b.client.apply_schedules({"s": base})
    await b.set_clock(START + HOUR)
    for edit in ({"every": "6 Hours"}, {"overlap": "allow"}, {"every": "6 huors"}, {"enabled": False}):
        await b.client.apply_schedules({"s": base | edit})
    await b.client.apply_schedules({"s": base})
    applied = await b.client.apply_schedules({"s": base | {"params": {"region": "eu", "pin": "2222"}}})
    assert applied.changes[0].detail == "params: a secret value"
    assert (await b.client.schedule("s")).next_run_at == START + 6 * HOUR


async def test_a_removed_schedule_is_disabled_and_keeps_its_history(b, file):
    await b.client.apply_schedules(file)
    await b.beat_at(hours=1)
    await b.end_runs()
    await b.client.apply_schedules({})
    await b.beat_at(hours=2.5)
    removed = await b.client.schedule("b")
    assert (removed.enabled, removed.last_phase, await b.slots("b")) == (False, "Completed", [START + HOUR])
    assert {change.action for change in (await b.client.apply_schedules(file)).changes} == {"restored"}
    assert [s.next_run_at for s in await b.client.schedules()] == [START + 6 * HOUR, START + 3 * HOUR]


async def test_an_edit_takes_effect_on_the_next_heartbeat_and_an_operators_disable_stays(b, file):
    b.scheduler = await b.replica(file)
    await b.client.disable_schedule("a")
    times = file.stat()
    file.write_text(EDITED)
    os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))  # The same size and time.
    await b.beat()
    assert await cadence_of_a(b) == "every 2 hours"
    file.write_text(FILE)
    os.utime(file, (time.time() + 60,) * 2)  # A file's clock is coarser than the database's.
    await b.replica(file)
    assert [(s.cadence, s.state) for s in await b.client.schedules()] == [
        ("every 6 hours", "disabled"),
        ("every hour", "active"),
    ]


async def test_an_unchanged_file_is_not_parsed_again(b, file, monkeypatch):
    b.scheduler = await b.replica(file)
    monkeypatch.delattr(schedule_watcher, "read_schedules")
    monkeypatch.setattr(schedule_watcher, "_COARSEST_TIMESTAMP", 0)
    file.touch()
    await b.beat()
    monkeypatch.delattr(schedule_watcher, "read_file")
    await b.beat_at(hours=1)
    assert await b.slots("b") == [START + HOUR]


async def test_replicas_with_different_versions_do_not_flap_and_a_rollback_still_works(b, file):
    (newer := file.with_name("newer.toml")).write_text(EDITED)
    old, new = await b.replica(file, lease=3600), await b.replica(newer, lease=3600)
    written = await row_versions(b)
    restarted = await b.replica(file)
    file.write_text(FILE + "# a comment\n")
    os.utime(file, (0, 0))
    for replica in [old, new, restarted] * 2:
        await b.beat(replica)
    assert (await cadence_of_a(b), await row_versions(b)) == ("every 2 hours", written)

    await b.database.execute("UPDATE ns.schedule_file SET held_until = now()")  # The newer replica has gone.
    await b.beat(old)
    assert await cadence_of_a(b) == "every 2 hours"
    await b.beat(restarted)
    assert await cadence_of_a(b) == "every 6 hours"


async def test_a_bad_file_keeps_the_last_good_configuration(b, file, caplog):
    b.scheduler = await b.replica(file)
    written = await row_versions(b)
    for text, problem in [
        (FILE.replace('"6h"', '"6h'), "line 3"),
        (FILE.replace("every", "evry"), "line 3, schedule 'a': unknown key 'evry'. Did you mean 'every'?"),
        (FILE[: FILE.index("every")], "half-written"),
        ("", "there is no [schedules] table"),
        (None, "No such file"),
    ]:
        file.unlink() if text is None else file.write_text(text)
        await b.beat()
        await b.beat()
        assert problem in await b.client.schedule_file_problem()
        assert caplog.text.count(problem) == 1
        assert await row_versions(b) == written
    with pytest.raises(InvalidInput, match="Cannot read"):
        await b.client.apply_schedules(file)
    await b.beat(await b.replica(file))  # Core starts without it, too.
    await b.beat_at(hours=1)
    assert await b.slots("b") == [START + HOUR]
    file.write_text(EDITED)
    await b.beat()
    assert (await cadence_of_a(b), await b.client.schedule_file_problem()) == ("every 2 hours", None)


async def test_a_swapped_link_is_an_edit(b, file):
    (link := file.with_name("mounted.toml")).symlink_to(file)
    b.scheduler = await b.replica(link)
    (other := file.with_name("other.toml")).write_text(EDITED)
    link.unlink()
    link.symlink_to(other)
    await b.beat()
    assert await cadence_of_a(b) == "every 2 hours"


async def test_the_examples_in_the_docs(b, file):
    for job in ("expire_quotes", "send_report"):
        await b.register(job)
    file.write_text(docs.blocks("docs/schedules.md", language="toml")[0])
    applied = await b.client.apply_schedules(file)
    assert (len(applied.changes), applied.errors) == (2, {})
    await docs.load("docs/schedules.md").add_tenant(b.client, "acme")
    assert (await b.client.schedule("report-acme")).last_phase == "Started"
