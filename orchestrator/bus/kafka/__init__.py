"""The bus on Apache Kafka. Nothing outside this package imports aiokafka."""

from orchestrator.bus.kafka.bus import KafkaBus

__all__ = ["KafkaBus"]
