"""Whole runs on the kinds of PostgreSQL and Kafka that production has."""

import asyncio
import gc
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import asyncpg
import orjson
import pytest
import uvloop
from aiokafka.errors import KafkaConnectionError
from aiokafka.protocol.metadata import MetadataRequest
from confluent_kafka.admin import AclBinding, AdminClient, NewTopic

from orchestrator import App, Ids, Page, RetryableError, Settings, Table
from orchestrator.bus.base import COMMANDS, DEAD_LETTER, FIXED_TOPICS, HEARTBEAT, STATUS, BusUnavailable
from orchestrator.bus.kafka import KafkaBus, group
from orchestrator.bus.kafka.cluster import Cluster
from orchestrator.core.retention import Sweep
from orchestrator.monitoring.checkup import check_deployment
from orchestrator.monitoring.readiness import probe
from orchestrator.runtime import Health, patiently
from orchestrator.services import open_runtime
from orchestrator.store import migrate as migrations
from orchestrator.store.database import Database
from tests.docs import blocks
from tests.engine import QUICK, engine
from tests.processes import Processes
from tests.servers.kafka import Listener, LocalKafka
from tests.servers.pgbouncer import pgbouncer
from tests.servers.postgres import LocalPostgres
from tests.waiting import until

ACCOUNTS = """
CREATE TYPE tier AS ENUM ('free', 'paid');
CREATE TABLE account (id int PRIMARY KEY, region text, tier tier, tags text[], touched int NOT NULL DEFAULT 0
                      CHECK (touched >= 0));
CREATE TABLE audit (id int PRIMARY KEY, detail jsonb);
INSERT INTO account SELECT i, CASE i % 2 WHEN 0 THEN 'eu' ELSE 'us' END FROM generate_series(1, 200) i
"""
TOKEN_HOOK = """
import base64, json, time

def token():
    parts = {"alg": "none"}, {"sub": "bearer", "iat": int(time.time()) - 5, "exp": int(time.time()) + 600}
    return "".join(base64.urlsafe_b64encode(json.dumps(part).encode()).decode().rstrip("=") + "." for part in parts)
"""


def enrichment():
    app = App()

    @app.job(
        source=Table("account", where="region = :region"),
        page_size=10,
        lanes=4,
        retry=QUICK,
        uses=app.resource("vendor", rate="1000/s", concurrency=3),
    )
    async def enrich(page: Page):
        if page.number == 2 and page.attempt == 1:
            raise RetryableError("not yet")
        assert (await page.fetch("SELECT count(*) FROM account WHERE region = $1", "eu"))[0]["count"] == 100
        rows = [{"id": a["id"], "touched": -1 if a["id"] == 8 else a["touched"] + 1} for a in page.records]
        page.update("account", [row | {"tier": "paid", "tags": ["a"]} for row in rows])
        page.upsert("audit", [{"id": a["id"], "detail": {"page": page.number}} for a in page.records])

    @app.job(source=Ids(), page_size=7)
    async def forget(page: Page):
        page.execute("DELETE FROM audit WHERE id = ANY ($1)", list(page.records))

    return app


async def run_everything(settings):
    """A command over the bus, lanes, a retry, a refused row, ids, a replay, retention and the doctor."""
    async with engine(settings, enrichment(), workers=2) as e:
        await e.sql(ACCOUNTS)
        command = {"type": "StartRun", "id": "c", "job": "enrich", "params": {"region": "eu"}}
        await e.runtime.bus.publish(COMMANDS, [(None, orjson.dumps(command), [])])
        await until(e.client.runs, 60)
        run = await e.client.wait("c", timeout=60)
        assert (run.phase, run.success, run.failed) == ("Completed", 99, 1), run.last_error
        assert await e.sql("SELECT touched, count(*) FROM account GROUP BY 1 ORDER BY 1") == [(0, 101), (1, 99)]
        sequences = {event["sequence"] for event in await e.statuses(run)}
        assert sequences == set(range(1, run.sequence + 1))

        assert (await e.run("enrich", {"region": "eu"}, ids=[2, 3, 999])).skipped == 2
        assert (await e.client.wait(await e.client.replay(run), timeout=60)).failed == 1
        assert (await e.run("forget", ids=range(1, 101))).success == 100
        assert await e.sql("SELECT count(*) FROM audit") == [(50,)]
        assert await Sweep(replace(e.runtime, settings=replace(settings, retention=1e-6))).run() >= 2
        assert [found for found in await check_deployment(settings) if found.status == "problem"] == []


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(f"openssl {request} -keyout key -out cert".split(), cwd=folder, check=True, capture_output=True)
    (folder / "both").write_text((folder / "key").read_text() + (folder / "cert").read_text())
    return folder


@pytest.fixture(scope="module")
def guarded_kafka(certificate):
    """SAFE takes SCRAM and unsigned tokens, and MUTUAL takes the client certificate."""
    module = "org.apache.kafka.common.security"
    properties = {
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": str(certificate / "both"),
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": str(certificate / "cert"),
        "listener.name.mutual.ssl.client.auth": "required",
        "sasl.enabled.mechanisms": "SCRAM-SHA-512,OAUTHBEARER",
        "listener.name.safe.scram-sha-512.sasl.jaas.config": f"{module}.scram.ScramLoginModule required;",
        "listener.name.safe.oauthbearer.sasl.jaas.config": (
            f'{module}.oauthbearer.OAuthBearerLoginModule required unsecuredLoginStringClaim_sub="broker";'
        ),
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        # The administrator on the plain listener, the token's subject and the certificate's.
        "super.users": "User:ANONYMOUS;User:bearer;User:CN=localhost",
    }
    listeners = [Listener("SAFE", "SASL_SSL"), Listener("MUTUAL", "SSL"), Listener("PROXIED", proxied=True)]
    scram = ["--add-scram", "SCRAM-SHA-512=[name=app,password=hunter2]"]
    with LocalKafka(listeners=listeners, properties=properties, format_options=scram) as kafka:
        yield kafka


def with_scram(settings, kafka, certificate):
    return replace(
        settings,
        kafka_servers=kafka.servers_for("SAFE"),
        kafka_security_protocol="SASL_SSL",
        kafka_ca_file=str(certificate / "cert"),
        kafka_sasl_mechanism="SCRAM-SHA-512",
        kafka_username="app",
        kafka_password="hunter2",
    )


async def test_sasl_ssl_with_an_administrators_topics_and_only_the_documented_rights(
    settings, guarded_kafka, certificate
):
    settings = with_scram(settings, guarded_kafka, certificate)
    admin = AdminClient({"bootstrap.servers": guarded_kafka.servers})
    rights = [("TOPIC", "READ"), ("TOPIC", "WRITE"), ("GROUP", "READ")]
    prefix = f"{settings.namespace}."
    grants = [AclBinding(kind, prefix, "PREFIXED", "User:app", "*", right, "ALLOW") for kind, right in rights]
    for granted in admin.create_acls(grants).values():
        granted.result()
    async with KafkaBus(settings) as bus:
        with pytest.raises(BusUnavailable, match="Ask its administrator"):
            await bus.create_topics(FIXED_TOPICS)
        for made in admin.create_topics([NewTopic(prefix + topic, 3, 1) for topic in FIXED_TOPICS]).values():
            made.result()

        async def visible():
            return not await probe(lambda: bus.end_offsets(FIXED_TOPICS[-1])) and not await probe(
                lambda: bus.check(FIXED_TOPICS)
            )

        await until(visible)
        await run_everything(settings)
        assert len(await bus.end_offsets(STATUS)) == 3


async def test_a_consumer_without_the_right_to_its_group_says_so(settings, guarded_kafka, certificate, caplog):
    admin = AdminClient({"bootstrap.servers": guarded_kafka.servers})
    grant = AclBinding("TOPIC", f"{settings.namespace}.", "PREFIXED", "User:app", "*", "ALL", "ALLOW")
    admin.create_acls([grant])[grant].result()
    async with KafkaBus(with_scram(settings, guarded_kafka, certificate)) as bus:
        await patiently(Health(), "test", lambda: bus.create_topics([COMMANDS]))
        async with bus.consume([COMMANDS], group="core", start="earliest"):
            [said, *_] = await until(lambda: [r for r in caplog.records if r.name.startswith("orchestrator.bus")], 60)
    assert f"denies access to the group {settings.namespace}.core" in said.getMessage()


async def test_a_token_hook_beside_the_app_and_a_client_certificate_log_in(
    settings, guarded_kafka, certificate, tmp_path
):
    (tmp_path / "login.py").write_text(TOKEN_HOOK)
    settings = replace(settings, kafka_ca_file=str(certificate / "cert"))
    oauth = replace(
        settings,
        kafka_servers=guarded_kafka.servers_for("SAFE"),
        kafka_security_protocol="SASL_SSL",
        kafka_sasl_mechanism="OAUTHBEARER",
        kafka_token_provider="login:token",
    )
    with Processes(oauth, tmp_path) as processes:
        # The installed script, since `python -m` would put the folder on the path by itself.
        await processes.run("migrate", program=[str(Path(sys.executable).with_name("orchestrator"))])
    with pytest.raises(BusUnavailable, match="the token"):
        await KafkaBus(replace(oauth, kafka_token_provider="secrets:token_hex")).check()

    mutual = replace(settings, kafka_servers=guarded_kafka.servers_for("MUTUAL"), kafka_security_protocol="SSL")
    with pytest.raises(BusUnavailable, match="client certificate"):
        await KafkaBus(mutual).check()
    files = {"kafka_cert_file": str(certificate / "cert"), "kafka_key_file": str(certificate / "key")}
    async with KafkaBus(replace(mutual, **files)) as bus:
        await bus.check(FIXED_TOPICS)


async def test_an_offset_commit_that_fails_after_its_timeout_logs_no_error(
    settings, guarded_kafka, monkeypatch, caplog
):
    [proxy] = guarded_kafka.proxies("PROXIED")
    async with KafkaBus(replace(settings, kafka_servers=guarded_kafka.servers_for("PROXIED"))) as bus:
        await bus.create_topics([HEARTBEAT])
        async with bus.consume([HEARTBEAT], group="g", start="earliest") as consumer:
            [partition] = await until(lambda: consumer.assignment, 60)
            monkeypatch.setattr(group, "_OFFSETS_TIMEOUT", 0.1)
            proxy.stall()
            await consumer.commit({partition: 0})
            proxy.drop_connections()
            proxy.resume()
    gc.collect()
    assert "never retrieved" not in caplog.text


def test_a_request_just_after_its_connection_was_reset_fails_as_an_outage(namespace, kafka_servers):
    async def request():
        cluster = Cluster(Settings(kafka_servers=kafka_servers, namespace=namespace))
        async with cluster.connect([]) as client:
            [connection] = client._conns.values()
            connection._writer.transport.abort()
            await asyncio.sleep(0)  # The socket is closed now, and aiokafka's reader has yet to notice.
            with pytest.raises(KafkaConnectionError):
                await connection.send(MetadataRequest([]))
        await cluster.closed()

    uvloop.run(request())  # The services' loop.


async def test_topics_get_three_replicas_while_a_broker_is_down_and_the_doctor_names_unsafe_ones(settings):
    with LocalKafka(brokers=3) as kafka:
        settings = replace(settings, kafka_servers=kafka.servers)
        admin, prefix = AdminClient({"bootstrap.servers": kafka.servers, "log_level": 0}), f"{settings.namespace}."
        unsafe = [
            NewTopic(prefix + DEAD_LETTER, 1, 1),
            NewTopic(prefix + HEARTBEAT, 1, 3, config={"min.insync.replicas": "1"}),
            NewTopic(prefix + COMMANDS, 1, 3, config={"cleanup.policy": "compact", "retention.ms": "-1"}),
        ]
        for made in admin.create_topics(unsafe).values():
            made.result()
        kafka.brokers[2].stop()
        await until(lambda: len(kafka.brokers[0].live_brokers()) == len(kafka.brokers[1].live_brokers()) == 2, 60)
        async with open_runtime(settings, "test") as runtime:
            await runtime.patiently("topics", lambda: runtime.bus.create_topics(FIXED_TOPICS))
            await runtime.patiently("topics", lambda: runtime.bus.publish(STATUS, [(None, b"{}", [])]))
        partitions = admin.list_topics(timeout=60).topics[prefix + STATUS].partitions.values()
        assert {len(partition.replicas) for partition in partitions} == {3}

        warnings = sorted(found.message for found in await check_deployment(settings) if found.status == "warning")
        expected = [
            (COMMANDS, "cleanup.policy=delete"),
            (COMMANDS, "ORCHESTRATOR_KAFKA_COMMANDS_RETENTION"),
            (DEAD_LETTER, "replication factor is 1"),
            (HEARTBEAT, "min.insync.replicas=2"),
        ]
        for warning, (topic, remedy) in zip(warnings, expected, strict=True):
            assert warning.startswith(f"{prefix}{topic}: ") and remedy in warning


async def test_postgresql_with_tls_as_the_documented_role(settings, certificate, tmp_path):
    files = {
        "server.crt": (certificate / "cert").read_text(),
        "server.key": (certificate / "key").read_text(),
        "pg_hba.conf": "host all postgres 127.0.0.1/32 trust\nhostssl all all 127.0.0.1/32 scram-sha-256\n",
    }
    with LocalPostgres(config={"ssl": "on", "fsync": "off"}, files=files) as server:
        admin = await asyncpg.connect(server.url)
        [role, schema] = blocks("docs/deployment.md", "PostgreSQL", "sql")[0].splitlines()
        await admin.execute(f"{role} ALTER ROLE orchestrator PASSWORD 'hunter2'")
        url = f"postgresql://orchestrator:hunter2@127.0.0.1:{server.port}/postgres?sslmode=verify-full&sslrootcert="
        settings = replace(settings, database_url=f"{url}{certificate / 'cert'}", namespace="orchestrator")
        with Processes(settings, tmp_path) as processes:
            refused = await processes.run("migrate", code=1)
        assert "AUTHORIZATION" in refused.stderr and "Traceback" not in refused.stderr

        await admin.execute(f"{schema} GRANT CREATE ON SCHEMA public TO orchestrator")  # For the test's own tables.
        await admin.close()
        await run_everything(settings)


async def test_pgbouncer_in_transaction_mode(kafka_settings):
    with pgbouncer(kafka_settings.database_url, pool_size=5) as url:
        await run_everything(replace(kafka_settings, database_url=url, pgbouncer=True))


async def test_two_namespaces_share_a_database_and_a_cluster_and_never_meet(kafka_settings):
    seen = {}

    def app_of(name):
        app = App()

        @app.job(source=Ids(), page_size=1)
        async def note(page: Page):
            seen.setdefault(name, []).extend(page.records)

        return app

    other = replace(kafka_settings, namespace=f"{kafka_settings.namespace}-b")
    async with engine(kafka_settings, app_of("a")) as a, engine(other, app_of("b")) as b:
        for e, ids in (a, [1, 2]), (b, [3, 4]):
            command = {"type": "StartRun", "id": "same", "job": "note", "ids": ids}
            await e.runtime.bus.publish(COMMANDS, [(None, orjson.dumps(command), [])])
        for e in a, b:
            [run] = await until(e.client.runs, 60)
            await e.statuses(run)
            assert {event["run_id"] for event in await e.read(STATUS, bool)} == {run.run_id}
            assert await e.client.dead_letters() == []
    assert seen == {"a": [1, 2], "b": [3, 4]}


async def test_migrates_that_start_together_apply_each_file_once(kafka_settings):
    async def migrate():
        async with Database(kafka_settings) as database, KafkaBus(kafka_settings) as bus:
            applied = await migrations.migrate(database)
            await bus.create_topics(FIXED_TOPICS)
            return applied

    *others, first = sorted(await asyncio.gather(*(migrate() for _ in range(5))))
    assert (others, first) == ([[]] * 4, [file.stem for file in migrations._FILES])


async def test_a_service_waits_for_an_old_schema_and_refuses_a_new_one(kafka_settings, tmp_path, monkeypatch):
    async with Database(kafka_settings) as database:
        with monkeypatch.context() as earlier_release:
            earlier_release.setattr(migrations, "_FILES", migrations._FILES[:-1])
            await migrations.migrate(database)
        with Processes(kafka_settings, tmp_path) as processes:
            core = processes.start("core")
            await core.logged("older than this release. Run `orchestrator migrate`")
            assert await migrations.migrate(database) == [migrations._FILES[-1].stem]
            await core.logged("Core ready")

            await database.execute("INSERT INTO ns.migrations VALUES (9999, 'future')")
            commands = [["core"], ["migrate"], ["runs", "list"]]
            for refused in await asyncio.gather(*(processes.run(*command, code=1) for command in commands)):
                assert "newer than this release" in refused.stderr and "Traceback" not in refused.stderr
            assert await core.stop() == 0  # One that was running goes on, which a rolling upgrade needs.
