"""Servers that a test may stop, which the services reach through proxies that it may stall."""

import contextlib
import uuid
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from pathlib import Path

import asyncpg

from orchestrator.settings import Settings
from tests.faults.deployment import Deployment, deploy
from tests.servers.kafka import Listener, LocalKafka
from tests.servers.postgres import LocalPostgres
from tests.servers.proxy import StallingProxy

_PROXIED = "PROXIED"


@dataclass
class Rig:
    """`kafka` is a cluster of its own, or the address of a shared one."""

    postgres: LocalPostgres
    postgres_proxy: StallingProxy
    kafka: LocalKafka | str

    @property
    def kafka_proxies(self) -> list[StallingProxy]:
        return self.kafka.proxies(_PROXIED)

    @contextlib.asynccontextmanager
    async def deploy(self, folder: Path) -> AsyncIterator[Deployment]:
        """In an empty database and a new namespace."""
        connection = await asyncpg.connect(self.postgres.url)
        await connection.execute("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
        await connection.close()
        shared = isinstance(self.kafka, str)
        settings = Settings(
            database_url=self.postgres.url,
            kafka_servers=self.kafka if shared else self.kafka.servers,
            kafka_partitions=2,
            namespace=f"test{uuid.uuid4().hex[:12]}",
        )
        async with deploy(
            settings,
            folder,
            database_url=self.postgres.url_at(self.postgres_proxy.port),
            kafka_servers=self.kafka if shared else self.kafka.servers_for(_PROXIED),
            kafka_partitions=2,
        ) as deployment:
            yield deployment


@contextlib.contextmanager
def postgres_rig(kafka: LocalKafka | str) -> Iterator[Rig]:
    # What a killed server has written is still in the machine's cache, so no flush is needed.
    with LocalPostgres(config={"fsync": "off"}) as postgres, StallingProxy(postgres.port) as proxy:
        yield Rig(postgres, proxy, kafka)


@contextlib.contextmanager
def private_rig(brokers: int = 1) -> Iterator[Rig]:
    with LocalKafka(brokers=brokers, listeners=[Listener(_PROXIED, proxied=True)]) as kafka, postgres_rig(kafka) as rig:
        yield rig
