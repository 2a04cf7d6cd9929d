"""The test servers can do what fault tests ask of them, and leave nothing behind."""

import asyncio
import os
import shutil
import signal
import ssl
import subprocess
import sys
from pathlib import Path

import asyncpg
import psutil
import pytest
from aiokafka import AIOKafkaProducer
from aiokafka.admin import AIOKafkaAdminClient, NewTopic

from tests.servers.kafka import Listener, LocalKafka, provide_kafka
from tests.servers.postgres import LocalPostgres, provide_postgres
from tests.servers.proxy import StallingProxy
from tests.waiting import until

ROOT = Path(__file__).parents[2]


@pytest.fixture
def certificate(tmp_path: Path) -> Path:
    """A key and its certificate in one file."""
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", "key", "-out", "cert"], cwd=tmp_path, check=True, capture_output=True)
    (tmp_path / "server.pem").write_text((tmp_path / "key").read_text() + (tmp_path / "cert").read_text())
    return tmp_path / "server.pem"


async def create_topic(servers: str, replicas: int = 1) -> None:
    admin = AIOKafkaAdminClient(bootstrap_servers=servers)
    await admin.start()
    await admin.create_topics([NewTopic("notes", 1, replicas)])
    await admin.close()


async def send(servers: str, value: bytes, **options) -> None:
    async with AIOKafkaProducer(bootstrap_servers=servers, enable_idempotence=True, **options) as producer:
        await producer.send_and_wait("notes", value)


def read(servers: str) -> list[bytes]:
    return subprocess.run(["kcat", "-b", servers, "-Ceq", "-t", "notes"], capture_output=True).stdout.split()


def test_settings_come_first(monkeypatch):
    monkeypatch.setenv("ORCHESTRATOR_TEST_DATABASE_URL", "postgresql://given")
    monkeypatch.setenv("ORCHESTRATOR_TEST_KAFKA_SERVERS", "given:9092")
    with provide_postgres() as url, provide_kafka() as servers:
        assert (url, servers) == ("postgresql://given", "given:9092")


async def test_postgres_serves_tls_and_survives_restart_and_kill(certificate):
    config = {"ssl": "on", "ssl_cert_file": "server.pem", "ssl_key_file": "server.pem"}
    with LocalPostgres(config=config, files={"server.pem": certificate.read_text()}) as postgres:
        connection = await asyncpg.connect(postgres.url, ssl=ssl.create_default_context(cafile=certificate))
        await connection.execute("CREATE TABLE kept AS SELECT 7 AS value")
        await connection.close()
        postgres.kill()
        postgres.start()
        postgres.restart()
        connection = await asyncpg.connect(postgres.url)
        assert await connection.fetchval("SELECT value FROM kept") == 7
        assert await connection.fetchval("SHOW max_connections") == "300"
        await connection.close()
        pid = postgres.pid
    assert not psutil.pid_exists(pid)


async def test_the_proxy_stalls_each_direction_and_drops_connections():
    received = []

    async def echo(reader, writer):
        while data := await reader.read(100):
            received.append(data)
            writer.write(data)
        writer.close()

    async with await asyncio.start_server(echo, "127.0.0.1", 0) as server:
        with StallingProxy(server.sockets[0].getsockname()[1]) as proxy:
            reader, writer = await asyncio.open_connection("127.0.0.1", proxy.port)
            proxy.stall(replies=False)
            writer.write(b"one")
            await until(lambda: proxy.held)
            assert received == []
            proxy.resume()
            assert await reader.read(100) == b"one"

            proxy.stall(requests=False)
            writer.write(b"two")
            await until(lambda: proxy.held)
            assert received == [b"one", b"two"]
            proxy.drop_connections()
            assert await reader.read() == b""
            writer.close()


async def test_kafka_serves_extra_listeners_and_survives_a_kill(certificate):
    properties = {
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": str(certificate),
        "sasl.enabled.mechanisms": "SCRAM-SHA-512",
        "listener.name.secure.scram-sha-512.sasl.jaas.config": (
            "org.apache.kafka.common.security.scram.ScramLoginModule required;"
        ),
    }
    listeners = [Listener("SECURE", "SASL_SSL"), Listener("PROXIED", proxied=True)]
    user = ["--add-scram", "SCRAM-SHA-512=[name=alice,password=secret]"]
    with LocalKafka(listeners=listeners, properties=properties, format_options=user) as kafka:
        await create_topic(kafka.servers)
        await send(
            kafka.servers_for("SECURE"),
            b"secure",
            security_protocol="SASL_SSL",
            ssl_context=ssl.create_default_context(cafile=certificate),
            sasl_mechanism="SCRAM-SHA-512",
            sasl_plain_username="alice",
            sasl_plain_password="secret",
        )
        [proxy] = kafka.proxies("PROXIED")
        async with AIOKafkaProducer(bootstrap_servers=kafka.servers_for("PROXIED")) as producer:
            await producer.send_and_wait("notes", b"proxied")
            proxy.stall(requests=False)
            delivery = await producer.send("notes", b"unanswered")
            await until(lambda: proxy.held)
            assert b"unanswered" in read(kafka.servers)
            assert not delivery.done()
            proxy.resume()
        kafka.kill()
        kafka.start()
        assert await until(lambda: read(kafka.servers)) == [b"secure", b"proxied", b"unanswered"]
        [pid] = kafka.pids
    assert not psutil.pid_exists(pid)


async def test_xdist_workers_share_one_server_which_ctrl_c_stops(tmp_path):
    shutil.copy(ROOT / "tests" / "conftest.py", tmp_path)
    (tmp_path / "test_inner.py").write_text(
        "import pathlib, signal\n"
        "def test_hangs(postgres_url, worker_id):\n"
        "    pathlib.Path(worker_id).write_text(postgres_url)\n"
        "    pathlib.Path(worker_id).rename(worker_id + '.url')\n"
        "    signal.pause()\n"
    )
    with psutil.Popen(
        [sys.executable, "-m", "pytest", "-q", "-n2", "--dist=each"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT), "ORCHESTRATOR_TEST_DATABASE_URL": ""},
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits "ignore"
    ) as suite:
        try:
            await until(lambda: len(list(tmp_path.glob("*.url"))) == 2, timeout=90)
            children = suite.children()
        finally:
            os.killpg(suite.pid, signal.SIGINT)
    [url] = {file.read_text() for file in tmp_path.glob("*.url")}
    assert not [child for child in children if child.is_running() and child.status() != psutil.STATUS_ZOMBIE]
    with pytest.raises(OSError):
        await asyncpg.connect(url)
