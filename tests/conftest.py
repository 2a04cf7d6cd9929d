"""Fixtures for the whole suite. Servers start on first use, once for all xdist workers."""

import uuid
from collections.abc import AsyncIterator, Iterator
from dataclasses import replace

import pytest

from orchestrator.settings import Settings
from orchestrator.store.database import Database
from orchestrator.store.migrate import migrate
from orchestrator.store.scratch import scratch_database
from tests.servers.kafka import provide_kafka
from tests.servers.postgres import provide_postgres
from tests.servers.sharing import ServerHost, ask_host

_HOST = pytest.StashKey[ServerHost]()


def _host(config: pytest.Config) -> ServerHost:
    if _HOST not in config.stash:
        config.stash[_HOST] = ServerHost({"postgres": provide_postgres, "kafka": provide_kafka})
        config.add_cleanup(config.stash[_HOST].close)
    return config.stash[_HOST]


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node) -> None:
    """The xdist controller owns the servers, because it outlives every worker."""
    node.workerinput["server_host"] = _host(node.config).listen()


def _server(config: pytest.Config, name: str) -> str:
    if hasattr(config, "workerinput"):
        return ask_host(config.workerinput["server_host"], name)
    return _host(config).address_of(name)


@pytest.fixture(scope="session")
def postgres_url(pytestconfig: pytest.Config) -> str:
    return _server(pytestconfig, "postgres")


@pytest.fixture(scope="session")
def kafka_servers(pytestconfig: pytest.Config) -> str:
    return _server(pytestconfig, "kafka")


@pytest.fixture
def database_url(postgres_url: str) -> Iterator[str]:
    """A fresh, empty database."""
    with scratch_database(postgres_url) as url:
        yield url


@pytest.fixture
def namespace() -> str:
    return f"test{uuid.uuid4().hex[:12]}"


@pytest.fixture
def settings(database_url: str, namespace: str) -> Settings:
    return Settings(database_url=database_url, namespace=namespace, heartbeat=0.05)


@pytest.fixture
def kafka_settings(settings: Settings, kafka_servers: str) -> Settings:
    return replace(settings, kafka_servers=kafka_servers)


@pytest.fixture
async def database(settings: Settings) -> AsyncIterator[Database]:
    async with Database(settings) as database:
        await migrate(database)
        yield database
