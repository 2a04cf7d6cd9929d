"""Opens and closes connections to one Kafka cluster, and names things in our namespace."""

import asyncio
import contextlib
import functools
import random
from collections.abc import AsyncIterator, Coroutine, Iterable
from typing import Any

import anyio
from aiokafka.client import AIOKafkaClient
from aiokafka.conn import AIOKafkaConnection, CloseReason, collect_hosts, create_conn
from aiokafka.errors import KafkaError, UnknownTopicOrPartitionError
from aiokafka.protocol.metadata import MetadataRequest

from orchestrator.bus.base import BusUnavailable, Partition
from orchestrator.bus.kafka.security import explain, security_arguments
from orchestrator.errors import InvalidInput
from orchestrator.settings import Settings

CONNECT_TIMEOUT = 5.0
CLOSE_TIMEOUT = 1.0
FAILURES = (KafkaError, OSError)
"""What a broker or the network can cause. `TimeoutError` is an `OSError`."""

_CLIENT_ID = "heartbeat-orchestrator"
_send = AIOKafkaConnection.send


def _send_unless_closed(connection: Any, request: Any, expect_response: bool = True) -> Any:
    """A write to a socket that was just reset is a RuntimeError on uvloop, which nothing takes for an outage."""
    if connection._writer is not None and connection._writer.is_closing():
        connection.close(reason=CloseReason.CONNECTION_BROKEN)
    return _send(connection, request, expect_response)


# On the class, since aiokafka opens connections and sends on them before we can reach them.
AIOKafkaConnection.send = _send_unless_closed


class Cluster:
    def __init__(self, settings: Settings) -> None:
        try:
            self._hosts = [(host, port) for host, port, _ in collect_hosts(settings.kafka_servers or "")]
        except ValueError:
            self._hosts = []
        if not self._hosts or not all(host and "/" not in host and 0 < port < 65536 for host, port in self._hosts):
            raise InvalidInput("Set ORCHESTRATOR_KAFKA_SERVERS to host:port, or to several with commas between them.")
        for name in ("partitions", "replication"):
            if getattr(settings, f"kafka_{name}") < 0:
                raise InvalidInput(f"ORCHESTRATOR_KAFKA_{name.upper()} cannot be negative.")
        if settings.kafka_send_timeout <= 0:
            raise InvalidInput("ORCHESTRATOR_KAFKA_SEND_TIMEOUT must be greater than zero.")
        self.settings = settings
        self._security = security_arguments(settings)
        self._closing: set[asyncio.Task[None]] = set()

    def name(self, topic_or_group: str) -> str:
        return f"{self.settings.namespace}.{topic_or_group}"

    def partitions(self, client: Any, topics: Iterable[str]) -> list[Partition]:
        """Those that the client's last metadata showed."""
        return [
            Partition(topic, number)
            for topic in topics
            for number in sorted(client.cluster.partitions_for_topic(self.name(topic)) or ())
        ]

    def missing(self, client: Any, topics: Iterable[str]) -> str | None:
        """A message that names the topics which the client's last metadata did not show."""
        names = [self.name(topic) for topic in topics if not self.partitions(client, [topic])]
        if denied := [name for name in names if name in client.cluster.unauthorized_topics]:
            return f"Kafka denies access to {', '.join(denied)}. Ask its administrator to grant it."
        return f"Kafka has no topic {', '.join(names)}. Run `orchestrator migrate`." if names else None

    async def client_arguments(self) -> dict[str, Any]:
        """For a new client. We knock first, since aiokafka hides why it cannot connect and tries hosts in turn."""
        knocks = [asyncio.create_task(self._knock(host, port)) for host, port in self._hosts]
        try:
            for knock in asyncio.as_completed(knocks):
                address, problem = await knock
                if problem is None:
                    return self._security | {
                        "bootstrap_servers": address,
                        "client_id": _CLIENT_ID,
                        "metadata_max_age_ms": 3000,
                        "request_timeout_ms": 15_000,  # a JoinGroup takes up to the rebalance timeout
                        "retry_backoff_ms": 50,
                    }
        finally:
            for task in knocks:
                task.cancel()
        raise BusUnavailable(f"Cannot connect to Kafka at {address}: {problem}.")

    async def _knock(self, host: str, port: int) -> tuple[str, str | None]:
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT):
                connection = await create_conn(host, port, client_id=_CLIENT_ID, **self._security)
                try:
                    reply = await connection.send(MetadataRequest([]))  # a listener that wants a login objects only now
                finally:
                    connection.close()
        except FAILURES as error:
            return address, explain(error)
        # aiokafka takes the refusal of a token for a welcome, and the broker then answers once with nothing.
        if not reply.brokers and self._security.get("sasl_mechanism") == "OAUTHBEARER":
            return address, "it did not accept the token. Check ORCHESTRATOR_KAFKA_TOKEN_PROVIDER"
        return address, None

    @contextlib.asynccontextmanager
    async def connect(self, topics: Iterable[str]) -> AsyncIterator[Any]:
        """A client that follows these topics' metadata."""
        client = AIOKafkaClient(**await self.client_arguments())
        forbid_auto_creation(client)
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT):
                await client.bootstrap()
                client.set_topics([self.name(topic) for topic in topics])
                await refresh(client)
            yield client
        finally:
            self.close_later(client.close())

    def close_later(self, closing: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Runs a clean-up with a deadline, in a task that the caller's cancellation cannot interrupt."""

        async def close() -> None:
            with contextlib.suppress(*FAILURES):
                async with asyncio.timeout(CLOSE_TIMEOUT):
                    await closing

        task = asyncio.create_task(close())
        self._closing.add(task)
        task.add_done_callback(self._closing.discard)
        return task

    async def closed(self) -> None:
        with anyio.CancelScope(shield=True):
            while self._closing:
                await asyncio.wait(self._closing)


async def refresh(client: Any) -> None:
    if not await client.force_metadata_update():
        advertised = ", ".join(f"{broker.host}:{broker.port}" for broker in client.cluster.brokers())
        raise BusUnavailable(
            f"No Kafka broker answers at {advertised}. If one is running, check its advertised.listeners."
        )


def forbid_auto_creation(client: Any) -> None:
    """aiokafka's metadata requests let the broker create a missing topic, with one partition and no replicas."""
    client._metadata_update = functools.partial(_update_metadata, client)


async def _update_metadata(client: Any, metadata: Any, topics: Iterable[str]) -> bool:
    brokers = list(metadata.brokers())
    random.shuffle(brokers)
    for broker in brokers:
        # Starting over keeps a topic that is added during the request from being reported as missing.
        asked = None
        with contextlib.suppress(*FAILURES):
            while asked != set(topics):
                asked = set(topics)
                reply = await client.send(broker.nodeId, MetadataRequest(list(asked), allow_auto_topic_creation=False))
            if reply.brokers:
                # aiokafka would log an error for each topic that is yet to be created.
                reply.topics = [topic for topic in reply.topics if topic[0] != UnknownTopicOrPartitionError.errno]
                metadata.update_metadata(reply)
                return True
    return False
