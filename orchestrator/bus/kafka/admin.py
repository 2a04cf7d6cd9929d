"""Topics and their offsets. Each call has its own connection, so it never queues behind a fetch."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from typing import Any

from aiokafka.errors import KafkaError, LeaderNotAvailableError, for_code
from aiokafka.protocol.admin import CreateTopicsRequest, DescribeConfigsRequest
from aiokafka.protocol.offset import OffsetRequest
from aiokafka.structs import TopicPartition

from orchestrator.bus.base import COMMANDS, DEAD_LETTER, HEARTBEAT, STATUS, BusUnavailable, Partition
from orchestrator.bus.kafka.cluster import FAILURES, Cluster, refresh
from orchestrator.settings import Settings

EARLIEST, LATEST = -2, -1
READ_COMMITTED = 1

_TIMEOUT = 15.0
_EXISTS, _TOO_MANY_REPLICAS = 36, 38
_DENIED = (29, 31)
_SAFE_REPLICAS = 3
_TOPIC_RESOURCE = 2


async def check(cluster: Cluster, topics: Sequence[str]) -> None:
    async with _connected(cluster, topics) as client:
        if problem := cluster.missing(client, topics):
            raise BusUnavailable(problem)


async def offsets_at(cluster: Cluster, topic: str, which: int) -> dict[Partition, int]:
    async with _connected(cluster, [topic]) as client:
        if problem := cluster.missing(client, [topic]):
            raise BusUnavailable(problem)
        return await list_offsets(cluster, client, cluster.partitions(client, [topic]), which)


async def create_topics(cluster: Cluster, topics: Sequence[str]) -> None:
    async with _connected(cluster, topics) as client:
        # Asking for a topic that exists needs the right to create it, which we may not have.
        missing = [topic for topic in dict.fromkeys(topics) if not cluster.partitions(client, [topic])]
        if not missing:
            return
        # The metadata leaves out brokers that are down, so only a refusal shows that the cluster is small.
        most = cluster.settings.kafka_replication or _SAFE_REPLICAS
        for replicas in range(most, _fewest_replicas(cluster, client) - 1, -1):
            request = CreateTopicsRequest(
                create_topic_requests=[_describe(cluster, topic, replicas) for topic in missing],
                timeout=int(_TIMEOUT * 1000),
                validate_only=False,
            )
            controller = client.cluster.controller
            reply = await client.send(controller.nodeId if controller else client.get_random_node(), request)
            if all(code != _TOO_MANY_REPLICAS for _, code, _ in reply.topic_errors):
                break
        for name, code, message in reply.topic_errors:
            if code in _DENIED:
                raise BusUnavailable(
                    f"Kafka does not allow us to create the topic {name}. "
                    "Ask its administrator to create it and grant access to it."
                )
            if code not in (0, _EXISTS):
                raise BusUnavailable(f"Kafka refused to create the topic {name}: {message or for_code(code).message}")
        # A topic is usable only once its leaders answer for it.
        while cluster.missing(client, missing):
            await asyncio.sleep(0.01)
            await refresh(client)
        await list_offsets(cluster, client, cluster.partitions(client, missing), LATEST)


async def hazards(cluster: Cluster, topics: Sequence[str]) -> list[str]:
    """How these topics could lose or repeat events. Their configuration is left out if we may not read it."""
    async with _connected(cluster, topics) as client:
        names = {cluster.name(topic): topic for topic in topics}
        wanted = ["cleanup.policy", "min.insync.replicas", "retention.ms"]
        request = DescribeConfigsRequest([(_TOPIC_RESOURCE, name, wanted) for name in names])
        reply = await client.send(client.get_random_node(), request)
        found = defaultdict(list)
        for _, _, _, name, entries in reply.resources:
            config = {key: value for key, value, *_ in entries}
            for hazard in _hazards_of(cluster, client, names[name], config):
                found[hazard].append(name)
        return [f"{', '.join(affected)}: {hazard}" for hazard, affected in found.items()]


def _hazards_of(cluster: Cluster, client: Any, topic: str, config: dict[str, str]) -> Iterator[str]:
    safe = _fewest_replicas(cluster, client)
    partitions = client.cluster._partitions.get(cluster.name(topic), {}).values()
    replicas = min((len(partition.replicas) for partition in partitions), default=safe)
    if replicas < safe:
        yield f"the replication factor is {replicas}. Raise it to {safe} with kafka-reassign-partitions.sh."
    elif replicas >= _SAFE_REPLICAS and config.get("min.insync.replicas") == "1":
        yield "one broker's loss can lose acknowledged events. Set min.insync.replicas=2."
    if "compact" in config.get("cleanup.policy", ""):
        yield "compaction drops events. Set cleanup.policy=delete."
    expected = _shape(cluster.settings, topic)[1] * 1000
    if topic in (COMMANDS, STATUS) and not 0 <= int(config.get("retention.ms", 0)) <= expected:
        yield (
            "events outlive the record of having handled them. "
            f"Lower retention.ms, or raise ORCHESTRATOR_KAFKA_{topic.upper()}_RETENTION to match."
        )


async def list_offsets(
    cluster: Cluster, client: Any, partitions: Iterable[Partition], which: int
) -> dict[Partition, int]:
    """Waits out changes of leader."""
    wanted = {TopicPartition(cluster.name(partition.topic), partition.number): partition for partition in partitions}
    async with asyncio.timeout(_TIMEOUT):
        while True:
            try:
                return await _ask_leaders(client, wanted, which)
            except KafkaError as error:
                if not error.retriable:
                    raise
            await asyncio.sleep(0.02)
            await refresh(client)


async def _ask_leaders(client: Any, wanted: dict[Any, Partition], which: int) -> dict[Partition, int]:
    requests: dict[int, dict[str, list[tuple[int, int]]]] = defaultdict(lambda: defaultdict(list))
    for key in wanted:
        leader = client.cluster.leader_for_partition(key)
        if leader in (None, -1):
            raise LeaderNotAvailableError(key)
        requests[leader][key.topic].append((key.partition, which))
    offsets = {}
    for leader, topics in requests.items():
        reply = await client.send(leader, OffsetRequest(-1, READ_COMMITTED, list(topics.items())))
        for name, answers in reply.topics:
            for number, code, _, offset in answers:
                if code:
                    raise for_code(code)(name)
                offsets[wanted[TopicPartition(name, number)]] = offset
    return offsets


@contextlib.asynccontextmanager
async def _connected(cluster: Cluster, topics: Sequence[str]) -> AsyncIterator[Any]:
    try:
        async with asyncio.timeout(_TIMEOUT), cluster.connect(topics) as client:
            yield client
    except FAILURES as error:
        cause = "it did not answer in time" if isinstance(error, TimeoutError) else error
        raise BusUnavailable(f"Kafka at {cluster.settings.kafka_servers} is not ready: {cause}.") from error


def _fewest_replicas(cluster: Cluster, client: Any) -> int:
    return cluster.settings.kafka_replication or min(_SAFE_REPLICAS, len(client.cluster.brokers()))


def _describe(cluster: Cluster, topic: str, replicas: int) -> tuple[str, int, int, list[Any], list[tuple[str, str]]]:
    partitions, retention = _shape(cluster.settings, topic)
    config = {
        "cleanup.policy": "delete",
        "retention.ms": str(int(retention * 1000)),
        "min.insync.replicas": "2" if replicas >= _SAFE_REPLICAS else "1",
    }
    return cluster.name(topic), partitions, replicas, [], list(config.items())


def _shape(settings: Settings, topic: str) -> tuple[int, float]:
    return {
        COMMANDS: (settings.kafka_partitions or 4, settings.kafka_commands_retention),
        STATUS: (settings.kafka_partitions or 4, settings.kafka_status_retention),
        DEAD_LETTER: (1, settings.kafka_dead_letter_retention),
        HEARTBEAT: (1, settings.kafka_heartbeat_retention),
    }.get(topic, (settings.kafka_partitions or 8, settings.kafka_work_retention))
