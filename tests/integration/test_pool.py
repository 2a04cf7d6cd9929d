"""Connections that are kept at hand between statements."""

import asyncio
import io
from dataclasses import replace

import asyncpg
import pytest

from orchestrator.store import pool
from orchestrator.store.database import Database, is_outage
from tests.waiting import until

PID = "SELECT pg_backend_pid()"


async def test_callers_take_turns_on_no_more_connections_than_allowed(settings):
    async with Database(replace(settings, database_connections=2)) as database:
        callers = [asyncio.create_task(database.fetchval(PID)) for _ in range(60)]
        await asyncio.sleep(0)
        for caller in callers[10::3]:
            caller.cancel()
        pids = await asyncio.gather(*callers, return_exceptions=True)
        assert len({pid for pid in pids if isinstance(pid, int)}) == 2
        async with asyncio.timeout(20), database.acquire(), database.acquire():
            pass


async def test_a_connection_that_was_lost_on_the_shelf_is_replaced(settings, database, monkeypatch):
    monkeypatch.setattr(pool, "_SHELF_LIFE", 3600)
    async with Database(replace(settings, database_connections=1)) as one:
        lost = await one.fetchval(PID)
        await database.execute("SELECT pg_terminate_backend($1, 5000)", lost)
        await until(lambda: not pool._is_sound(one._pool._shelf[0]))
        assert await one.fetchval(PID) != lost


@pytest.mark.parametrize("may_nest", [False, True])
async def test_a_goodbye_just_before_a_copy_is_an_outage(database, may_nest):
    """The server's last message is put in by hand, since a real one is seldom read apart from the closing."""
    goodbye = b"SFATAL\0C57P01\0Mterminating connection\0\0"
    with pytest.raises(asyncpg.InterfaceError) as raised:
        async with database.transaction(may_nest=may_nest) as queries:
            queries.connection._protocol.data_received(b"E" + (len(goodbye) + 4).to_bytes(4) + goodbye)
            await queries.connection.copy_to_table("run_items", schema_name=database.namespace, source=io.BytesIO())
    assert is_outage(raised.value)
    assert await database.fetchval("SELECT 1") == 1


async def test_an_open_transaction_is_not_passed_on(settings):
    async with Database(replace(settings, database_connections=1)) as database:
        async with database.acquire() as connection:
            await connection.execute("BEGIN; CREATE TABLE unfinished ()")
        assert await database.fetchval("SELECT to_regclass('unfinished')") is None


async def test_a_connection_that_an_author_kept_is_useless(database):
    async with database.transaction(may_nest=True) as queries:
        kept = queries.connection
    with pytest.raises(asyncpg.InterfaceError, match="released") as raised:
        await kept.execute("SELECT")
    assert not is_outage(raised.value)


async def test_idle_connections_go_back_to_the_pool(settings, monkeypatch):
    monkeypatch.setattr(pool, "_SHELF_LIFE", 0.01)
    async with Database(settings) as database:
        await database.fetchval(PID)
        await until(lambda: database._pool._pool.get_idle_size() == 1)


async def test_a_connection_that_is_in_use_at_closing_is_not_shelved(settings):
    async with Database(settings) as database:
        async with database.acquire():
            closing = asyncio.create_task(database._pool.close())
            await asyncio.sleep(0)
        assert not database._pool._shelf
        await closing
