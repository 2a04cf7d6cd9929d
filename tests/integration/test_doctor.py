"""`orchestrator doctor` on deployments that are broken in one way after another."""

from dataclasses import replace

from orchestrator import App, Page
from orchestrator.bus.base import FIXED_TOPICS
from orchestrator.monitoring.checkup import check_deployment
from orchestrator.services import open_runtime
from orchestrator.store.dead_letters import add_dead_letter
from orchestrator.store.migrate import migrate
from tests.engine import engine
from tests.processes import Processes
from tests.servers.ports import free_port
from tests.waiting import until


async def findings(settings, status="problem"):
    return {found.check: found.message for found in await check_deployment(settings) if found.status == status}


async def test_it_leads_from_nothing_to_a_healthy_deployment(kafka_settings, tmp_path):
    found = await findings(kafka_settings)
    assert set(found) == {"schema", "topics"} and all("orchestrator migrate" in text for text in found.values())

    async with open_runtime(kafka_settings, "test") as runtime:
        await migrate(runtime.database)
        await runtime.bus.create_topics(FIXED_TOPICS)
    found = await findings(kafka_settings)
    assert set(found) == {"heartbeat", "workers"}
    assert "orchestrator core" in found["heartbeat"] and "orchestrator worker" in found["workers"]

    app = App()

    @app.job(queue="mail")
    async def send(page: Page): ...

    async def healthy():
        return not await findings(kafka_settings)

    async with engine(kafka_settings, app):
        await until(healthy)
        with Processes(kafka_settings, tmp_path) as processes:
            report = (await processes.run("doctor", "--json", env={"ORCHESTRATOR_LEAS": "1s"})).json()
    assert report["healthy"]
    assert {"check": "workers", "status": "ok", "message": "Queue mail has 1."} in report["checks"]
    assert report["checks"][0]["status"] == "warning" and "'lease'" in report["checks"][0]["message"]


async def test_lost_servers_are_both_reported_without_the_password(settings, tmp_path):
    lost = replace(
        settings,
        database_url=f"postgresql://ann:hunter2@127.0.0.1:{free_port()}/db",
        kafka_servers=f"127.0.0.1:{free_port()}",
    )
    with Processes(lost, tmp_path) as processes:
        doctor = await processes.run("doctor", code=1)
    postgres, kafka = doctor.output.splitlines()
    assert postgres.startswith("problem  postgresql") and "ORCHESTRATOR_DATABASE_URL" in postgres
    assert kafka.startswith("problem  kafka") and "ORCHESTRATOR_KAFKA_SERVERS" in kafka
    assert "hunter2" not in doctor.output


async def test_held_up_work_is_named(settings, database):
    async with database.acquire() as connection:
        await connection.execute(
            f"""
            SET LOCAL search_path = {settings.namespace};
            INSERT INTO jobs VALUES ('slow', 'default', '{{}}', false), ('orphan', 'mail', '{{}}', false),
                                    ('held', 'default', '{{}}', true);
            INSERT INTO workers (id, name, application_name, jobs, queues, concurrency, expires_at)
            VALUES (gen_random_uuid(), 'w', 'w', '{{slow,held}}', '{{default}}', 1, now() + interval '1 hour');
            INSERT INTO lanes (run_id, lane, job, state, due_at)
            SELECT gen_random_uuid(), 0, name, 'ready', now() - interval '1 hour' FROM jobs;
            INSERT INTO resources (name, open_until, last_error) VALUES ('vendor', now(), 'HTTP 503');
            INSERT INTO outbox (kind, size, created_at) VALUES ('status', 1, now() - interval '1 hour');
            UPDATE leader SET heartbeat_at = now() - interval '1 hour';
            UPDATE schedule_file SET problem = 'Line 3 is not TOML.', problem_until = now() + interval '1 hour'
            """
        )
    await add_dead_letter(database, "page", "no")
    report = [f"{found.status} {found.check}: {found.message}" for found in await check_deployment(settings)]
    for beginning, remedy in [
        ("problem heartbeat", "orchestrator core"),
        ("problem outbox", "orchestrator core"),
        ("problem schedules", "Line 3"),
        ("warning workers: Queue mail has 0", "orchestrator worker"),
        ("problem backlog: orphan", "Start a worker"),
        ("problem backlog: slow", "Add workers for queue default"),
        ("warning backlog: held", "orchestrator jobs resume held"),
        ("warning breakers: vendor", "HTTP 503"),
        ("warning dead letters: 1 open", "dead-letters list"),
    ]:
        assert any(line.startswith(beginning) and remedy in line for line in report), (beginning, report)
