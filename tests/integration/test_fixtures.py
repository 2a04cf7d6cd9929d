"""The shared fixtures give what they promise."""

import json
import subprocess

import asyncpg
import pytest

from orchestrator.store.migrate import check_schema
from tests.waiting import until


async def test_database_url_is_an_empty_database(database_url):
    connection = await asyncpg.connect(database_url)
    assert await connection.fetchval("SELECT count(*) FROM pg_stat_user_tables") == 0
    await connection.close()


async def test_database_is_migrated_in_its_namespace(database, namespace):
    await check_schema(database)
    assert await database.fetchval("SELECT true FROM pg_namespace WHERE nspname = $1", namespace)


def test_kafka_settings_name_a_live_broker(kafka_settings):
    assert json.loads(subprocess.check_output(["kcat", "-b", kafka_settings.kafka_servers, "-LJ"]))["brokers"]


async def test_until_returns_the_first_truthy_value():
    values = iter([0, None, "found"])

    async def condition():
        return next(values)

    assert await until(condition) == "found"
    with pytest.raises(AssertionError, match="the impossible"):
        await until(lambda: False, timeout=0.01, message="the impossible")
