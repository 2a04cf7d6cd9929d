"""Kafka from outside, through librdkafka, which shares no code with the product's client."""

import contextlib
import json
import time

from confluent_kafka import (
    Consumer,
    ConsumerGroupTopicPartitions,
    KafkaError,
    KafkaException,
    Producer,
    TopicPartition,
)
from confluent_kafka.admin import AdminClient

_PATIENCE = 60


class Topics:
    """Every method but `send` blocks."""

    def __init__(self, servers: str, namespace: str) -> None:
        self._namespace = namespace
        self._config = {"bootstrap.servers": servers, "log_level": 0, "reconnect.backoff.max.ms": 500}
        self._producer = Producer(self._config | {"enable.idempotence": True, "message.timeout.ms": 0})
        self._admin = AdminClient(self._config)

    def send(self, topic: str, event: dict, key: str | None = None) -> None:
        """Keeps trying in the background, through any outage."""
        self._producer.produce(self._name(topic), json.dumps(event), key)

    def read(self, topic: str) -> list[dict]:
        """All that the topic holds, in order for each partition."""
        options = {"group.id": "checker", "enable.auto.commit": False, "enable.partition.eof": True}
        consumer = Consumer(self._config | options | {"fetch.wait.max.ms": 10})
        with contextlib.closing(consumer):
            unread = set(self.leaders(topic))
            consumer.assign([TopicPartition(self._name(topic), number, 0) for number in unread])
            events, deadline = [], time.monotonic() + _PATIENCE
            while unread:
                assert time.monotonic() < deadline, f"{topic} cannot be read to its end"
                for message in consumer.consume(1000, 0.02):
                    if not message.error():
                        events.append(json.loads(message.value()))
                    elif message.error().code() == KafkaError._PARTITION_EOF:
                        unread.discard(message.partition())
            return events

    def leaders(self, topic: str) -> dict[int, int]:
        """Each partition's broker."""
        found = self._admin.list_topics(timeout=_PATIENCE).topics.get(self._name(topic))
        return {number: partition.leader for number, partition in found.partitions.items()} if found else {}

    def delete(self, *topics: str) -> None:
        for deletion in self._admin.delete_topics(list(map(self._name, topics)), request_timeout=20).values():
            deletion.result()

    def rewind(self, group: str, topic: str) -> bool:
        """Puts the groups whose names begin so back to the first offset. False while one has members."""
        listed = self._admin.list_consumer_groups(request_timeout=20).result().valid
        names = [each.group_id for each in listed if each.group_id.startswith(self._name(group))]
        starts = [TopicPartition(self._name(topic), number, 0) for number in self.leaders(topic)]
        try:
            for name in names:
                change = self._admin.alter_consumer_group_offsets([ConsumerGroupTopicPartitions(name, starts)])[name]
                if any(partition.error for partition in change.result().topic_partitions):
                    return False
        except KafkaException:
            return False
        return bool(names)

    def close(self) -> None:
        self._producer.purge()
        del self._producer, self._admin

    def _name(self, topic: str) -> str:
        return f"{self._namespace}.{topic}"
