"""Apache Kafka for tests and benchmarks."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from orchestrator.embedded.process import ServerProcess

from .containers import docker_answers, kafka_container
from .ports import free_port
from .proxy import StallingProxy
from .tools import kafka_classpath, require, require_java, run

_SETTING = "ORCHESTRATOR_TEST_KAFKA_SERVERS"
_CLUSTER_ID = "aGVhcnRiZWF0LXRlc3RzIQ"
_QUICK_START = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:+UseCompactObjectHeaders"]


@contextlib.contextmanager
def provide_kafka() -> Iterator[str]:
    """The bootstrap servers of the configured cluster, else of a container, else of a local process."""
    require("kcat")
    if servers := os.environ.get(_SETTING):
        yield servers
    elif docker_answers():
        with kafka_container(free_port(), _common_properties(1)) as servers:
            _wait_for(lambda: bool(_live_brokers(servers)), "The Kafka container did not start.")
            yield servers
    else:
        with LocalKafka() as kafka:
            yield kafka.servers


def install_kafka() -> None:
    """Installs now whatever `provide_kafka` would install on first use."""
    require("kcat")
    if not os.environ.get(_SETTING) and not docker_answers():
        require_java()
        kafka_classpath()


@dataclass(frozen=True)
class Listener:
    """An extra listener. A proxied one is advertised at a `StallingProxy`, so its clients cannot go around that."""

    name: str
    protocol: str = "PLAINTEXT"
    proxied: bool = False


class Broker:
    """One node of a `LocalKafka`. It keeps its ports and data across restarts."""

    def __init__(self, node_id: int, listeners: Sequence[Listener], folder: Path, java: Sequence[str]) -> None:
        self.node_id = node_id
        self.ports = {listener.name: free_port() for listener in listeners}
        self.proxies = {each.name: StallingProxy(self.ports[each.name]) for each in listeners if each.proxied}
        self.data = folder / f"data-{node_id}"
        self.config = folder / f"broker-{node_id}.properties"
        self.log = folder / f"broker-{node_id}.log"
        self._java = java
        self._process: ServerProcess | None = None

    def address(self, listener: str = "CLIENT") -> str:
        return f"127.0.0.1:{self.proxies[listener].port if listener in self.proxies else self.ports[listener]}"

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.running

    @property
    def pid(self) -> int:
        assert self._process, "The broker is stopped"
        return self._process.pid

    def launch(self) -> None:
        """Does not wait, since no node of a cluster gets ready without a majority."""
        if not self.running:
            self.kill()  # reaps one that was killed by its pid
            command = [*self._java, "kafka.Kafka", str(self.config)]
            self._process = ServerProcess(command, log=self.log, when_orphaned=signal.SIGKILL, cwd=self.log.parent)

    def live_brokers(self) -> set[int]:
        assert self._process, "The broker is stopped"
        if not self.running:
            raise RuntimeError(f"Broker {self.node_id} exited: {self._process.last_words(30)}")
        return _live_brokers(self.address())

    def start(self) -> None:
        self.launch()
        _wait_for(lambda: self.node_id in self.live_brokers(), f"Broker {self.node_id} did not start.")

    def stop(self, how: signal.Signals = signal.SIGTERM) -> None:
        if self._process:
            # The last node of a cluster would wait minutes for a quorum to approve its leaving.
            self._process.end(how, patience=10)
            self._process = None

    def kill(self) -> None:
        self.stop(signal.SIGKILL)

    def restart(self) -> None:
        self.stop()
        self.start()


class LocalKafka:
    """A cluster on loopback, which lives until the `with` block ends. `servers` is its plain listener.

    `format_options` go to the storage tool, which is where SCRAM users are added. `benchmark` takes the whole heap
    at the start. The optimising JIT compiler stays off: it would take a share of the cores for minutes.
    """

    def __init__(
        self,
        *,
        brokers: int = 1,
        listeners: Sequence[Listener] = (),
        properties: Mapping[str, str] | None = None,
        format_options: Sequence[str] = (),
        benchmark: bool = False,
        parent: Path | None = None,
    ) -> None:
        self._size = brokers
        self._listeners = [Listener("CLIENT"), Listener("CONTROLLER"), *listeners]
        self._properties = _common_properties(brokers) | dict(properties or {})
        self._format_options = format_options
        self._tuning = ["-Xms512m", "-XX:+AlwaysPreTouch"] if benchmark else []
        self._parent = parent

    def __enter__(self) -> Self:
        require_java()
        require("kcat")
        java = ["java", "-Xmx512m", "-XX:-UsePerfData", "-Dlog4j2.level=WARN", "-cp", kafka_classpath()]
        with contextlib.ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kafka-", dir=self._parent)))
            self.brokers = [
                Broker(n + 1, self._listeners, folder, java + _QUICK_START + self._tuning) for n in range(self._size)
            ]
            for broker in self.brokers:
                broker.config.write_text("".join(f"{name}={value}\n" for name, value in self._config(broker).items()))
                options = [f"--cluster-id={_CLUSTER_ID}", f"--config={broker.config}", *self._format_options]
                run(*java, *_QUICK_START, "kafka.tools.StorageTool", "format", *options)
                for proxy in broker.proxies.values():
                    stack.enter_context(proxy)
            stack.callback(self.kill)
            self.start()
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @property
    def servers(self) -> str:
        return self.servers_for("CLIENT")

    def servers_for(self, listener: str) -> str:
        return ",".join(broker.address(listener) for broker in self.brokers)

    def proxies(self, listener: str) -> list[StallingProxy]:
        return [broker.proxies[listener] for broker in self.brokers]

    @property
    def pids(self) -> list[int]:
        return [broker.pid for broker in self.brokers if broker.running]

    def start(self) -> None:
        for broker in self.brokers:
            broker.launch()
        _wait_for(lambda: all(len(each.live_brokers()) == self._size for each in self.brokers), "Kafka did not start.")

    def stop(self) -> None:
        for broker in self.brokers:
            broker.stop()

    def kill(self) -> None:
        for broker in self.brokers:
            broker.kill()

    def restart(self) -> None:
        self.stop()
        self.start()

    def _config(self, broker: Broker) -> dict[str, str]:
        advertised = [name for name in broker.ports if name != "CONTROLLER"]
        return {
            "node.id": str(broker.node_id),
            "log.dirs": str(broker.data),
            "listeners": ",".join(f"{name}://127.0.0.1:{port}" for name, port in broker.ports.items()),
            "advertised.listeners": ",".join(f"{name}://{broker.address(name)}" for name in advertised),
            "listener.security.protocol.map": ",".join(f"{each.name}:{each.protocol}" for each in self._listeners),
            "inter.broker.listener.name": "CLIENT",
            "controller.quorum.voters": ",".join(f"{b.node_id}@{b.address('CONTROLLER')}" for b in self.brokers),
        } | self._properties


def _common_properties(brokers: int) -> dict[str, str]:
    replicas, in_sync = str(min(brokers, 3)), "2" if brokers >= 3 else "1"
    return {
        "process.roles": "broker,controller",
        "controller.listener.names": "CONTROLLER",
        "auto.create.topics.enable": "false",
        "default.replication.factor": replicas,
        "min.insync.replicas": in_sync,
        "offsets.topic.replication.factor": replicas,
        "offsets.topic.num.partitions": "1",
        "transaction.state.log.replication.factor": replicas,
        "transaction.state.log.min.isr": in_sync,
        "transaction.state.log.num.partitions": "1",
        "group.initial.rebalance.delay.ms": "0",
        "group.min.session.timeout.ms": "1000",
        "log.cleaner.dedupe.buffer.size": str(8 << 20),  # the default takes a quarter of the heap
        # A partition's first write makes the kernel zero megabytes of its index, and here every partition is new.
        "log.index.size.max.bytes": str(256 << 10),
        # A killed broker can rejoin only when its old session has ended.
        "broker.session.timeout.ms": "2000",
        "broker.heartbeat.interval.ms": "500",
    }


def _live_brokers(address: str) -> set[int]:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host, int(port)), 1).close()  # kcat takes its whole timeout to notice a refusal
        metadata = subprocess.check_output(["kcat", "-b", address, "-LJ", "-m", "2"], stderr=subprocess.DEVNULL)
    except OSError, subprocess.CalledProcessError:
        return set()
    return {broker["id"] for broker in json.loads(metadata)["brokers"]}


def _wait_for(condition: Callable[[], bool], message: str) -> None:
    deadline = time.monotonic() + 90
    while not condition():
        if time.monotonic() > deadline:
            raise RuntimeError(message)
        time.sleep(0.05)
