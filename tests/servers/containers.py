"""The test servers in containers. The Docker libraries are slow to import, so they load on use."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from .tools import KAFKA_VERSION


def docker_answers() -> bool:
    if not os.environ.get("DOCKER_HOST") and not Path("/var/run/docker.sock").exists():
        return False
    import docker

    try:
        with contextlib.closing(docker.from_env(timeout=3)) as client:
            return bool(client.ping())
    except docker.errors.DockerException, OSError:
        return False


@contextlib.contextmanager
def postgres_container(config: Mapping[str, str]) -> Iterator[str]:
    from testcontainers.community.postgres import PostgresContainer

    command = ["postgres", *(f"--{name}={value}" for name, value in config.items())]
    with PostgresContainer("postgres:17", driver=None).with_command(command) as container:
        yield container.get_connection_url()


@contextlib.contextmanager
def kafka_container(port: int, properties: Mapping[str, str]) -> Iterator[str]:
    """A plain container, because testcontainers' own Kafka class only starts Confluent's images."""
    from testcontainers.core.container import DockerContainer

    container = DockerContainer(f"apache/kafka:{KAFKA_VERSION}").with_bind_ports(9092, port)
    address = f"{container.get_docker_client().host()}:{port}"
    network = {
        "node.id": "1",
        "listeners": "CLIENT://:9092,CONTROLLER://:9093,INTERNAL://:9094",
        "advertised.listeners": f"CLIENT://{address},INTERNAL://localhost:9094",
        "listener.security.protocol.map": "CLIENT:PLAINTEXT,CONTROLLER:PLAINTEXT,INTERNAL:PLAINTEXT",
        "inter.broker.listener.name": "INTERNAL",
        "controller.quorum.voters": "1@localhost:9093",
    }
    for name, value in {**properties, **network}.items():
        container.with_env(f"KAFKA_{name.upper().replace('.', '_')}", value)
    with container:
        yield address
