"""When core may end a lease or a session, pass by pass."""

from dataclasses import replace
from types import SimpleNamespace

import asyncpg
import pytest

from orchestrator.core import rescuer
from orchestrator.runtime import Runtime
from orchestrator.store import schedules, workers
from orchestrator.store.database import Database, Session
from orchestrator.store.starts import new_id
from tests.waiting import until


@pytest.fixture
async def pass_at(settings, database, monkeypatch):
    """Runs one pass at a given second, on `.session`, and says whether the lapsed worker is still there."""
    await workers.add_worker(database, new_id(), workers.Identity("lost", "lost", [], [], 1), lease=-1)
    clock, session = SimpleNamespace(monotonic=lambda: 0), Session(database)
    monkeypatch.setattr(rescuer, "time", clock)
    subject = rescuer.Rescuer(Runtime(settings, session, bus=None))

    async def run(second: float) -> bool:
        clock.monotonic = lambda: second
        await subject.run_once()
        return bool(await database.fetch("SELECT FROM ns.workers"))

    run.session = session
    yield run
    session.close()


async def test_no_lease_is_ended_until_a_whole_lease_after_an_outage(settings, pass_at):
    assert settings.lease == 15
    assert [await pass_at(second) for second in (5, 10)] == [True, True]
    assert await pass_at(20)  # A silent stall.

    await pass_at.session.execute("SET default_transaction_read_only = on")
    with pytest.raises(asyncpg.ReadOnlySQLTransactionError):
        await pass_at(25)
    assert [await pass_at(second) for second in (26, 31, 36, 40, 41)] == [True, True, True, True, False]


async def test_a_core_that_may_not_end_transactions_says_so_and_ends_the_lease(settings, database, pass_at, caplog):
    role = settings.namespace
    frozen = await asyncpg.connect(settings.database_url, server_settings={"application_name": "lost"})
    await frozen.execute(f"CREATE ROLE {role} IN ROLE pg_read_all_data, pg_write_all_data")
    try:
        await frozen.execute("BEGIN; SELECT pg_current_xact_id()")
        await pass_at.session.execute(f"SET ROLE {role}")
        assert [await pass_at(second) for second in (5, 10, 15)] == [True, True, False]
        assert "Grant pg_signal_backend" in caplog.text
    finally:
        await frozen.close()
        await database.execute(f"DROP ROLE {role}")


async def test_a_core_that_falls_silent_in_the_middle_of_a_statement_loses_its_locks(settings, database):
    subject = rescuer.Rescuer(Runtime(replace(settings, database_timeout=0.5), database, bus=None))
    async with Database(settings) as pool:
        frozen, bystander = [await pool.connect() for _ in range(2)]
    try:
        await frozen.execute(f"SET application_name = 'orchestrator core 1'; SET search_path = {settings.namespace}")
        await frozen.execute("BEGIN; SET LOCAL idle_in_transaction_session_timeout = '1s'")
        await bystander.execute("SET application_name = 'billing'; BEGIN")
        await bystander.prepare("SELECT 1")
        await frozen.execute("SELECT FROM scheduler FOR UPDATE")
        await frozen.prepare("SELECT 1")

        async def is_free():
            await subject.end_stalls()
            return await schedules.try_lock(database)

        await until(is_free)
        assert await bystander.fetchval("SELECT 1") == 1
    finally:
        frozen.terminate()
        bystander.terminate()
