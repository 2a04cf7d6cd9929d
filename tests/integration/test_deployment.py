"""The files that we ship for deployment, checked without a Docker engine."""

import asyncio
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import fields
from pathlib import Path

import click
import pytest
import yaml

from orchestrator import Client, Settings
from orchestrator.cli.main import cli
from orchestrator.embedded import conda
from orchestrator.embedded.download import cache_folder
from tests.docs import ROOT, blocks
from tests.processes import Processes
from tests.servers.ports import free_port
from tests.servers.tools import run
from tests.waiting import until


@pytest.fixture(scope="module")
def docker_compose():
    if installed := shutil.which("docker-compose"):
        return installed
    program = cache_folder() / "docker-compose"
    if not program.exists():
        program.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=program.parent) as scratch:
            run(sys.executable, "-P", conda.__file__, "docker-compose", f"{scratch}/prefix", scratch)
            Path(scratch, "prefix/bin/docker-compose").resolve().rename(program)
    return program


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(ROOT / "compose", tmp_path / "compose", ignore=shutil.ignore_patterns(".env"))


def resolve(docker_compose, folder):
    command = [docker_compose, "--profile", "monitoring", "config", "--format", "json"]
    return subprocess.run(command, cwd=folder, env={"PATH": os.defpath}, capture_output=True, text=True)


@pytest.fixture
def services(docker_compose, folder):
    run(folder / "make-secrets.sh")
    result = resolve(docker_compose, folder)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)["services"]


def test_there_is_no_default_secret_and_secrets_are_made_once(docker_compose, folder):
    assert "make-secrets.sh" in resolve(docker_compose, folder).stderr
    run(folder / "make-secrets.sh")
    secrets = (folder / ".env").read_text()
    run(folder / "make-secrets.sh")
    assert (folder / ".env").read_text() == secrets and (folder / ".env").stat().st_mode & 0o077 == 0
    for service in json.loads(resolve(docker_compose, folder).stdout)["services"].values():
        for name, value in service.get("environment", {}).items():
            assert not re.search("PASSWORD|TOKEN", name) or f"={value}\n" in secrets


def test_ports_are_on_loopback_and_what_keeps_running_is_checked(services):
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", [])} == {"127.0.0.1"}
    assert {name for name, service in services.items() if "healthcheck" not in service} == {"migrate", "seed"}
    for volume in (volume for service in services.values() for volume in service.get("volumes", [])):
        assert volume["type"] == "volume" or Path(volume["source"]).is_file()
    assert re.search(r"^USER [1-9]\d*$", (ROOT / "Dockerfile").read_text(), re.M)


async def test_composes_commands_run_the_demo(services, folder, kafka_settings, tmp_path):
    """Each of our containers becomes a process, with its addresses swapped for loopback ones."""
    vendor_port = free_port()
    addresses = {
        "postgresql://orchestrator@postgres:5432/orchestrator": kafka_settings.database_url,
        "kafka:19092": kafka_settings.kafka_servers,
        "http://vendor:8900": f"http://127.0.0.1:{vendor_port}",
    }
    ours = {name: service for name, service in services.items() if "build" in service}
    assert set(ours) == {"migrate", "seed", "vendor", "core", "worker", "subscriber", "console"}
    for volume in ours["core"]["volumes"]:
        shutil.copy(volume["source"], tmp_path / Path(volume["target"]).relative_to("/app"))

    def start(service, words, port):
        program, *arguments = (re.sub(r"\b(9100|8900|8080)\b", str(port), word) for word in words)
        return processes.start(
            *(argument.replace("0.0.0.0", "127.0.0.1") for argument in arguments),
            program=[str(Path(sys.executable).with_name(program))],
            env={name: addresses.get(value, value) for name, value in service.get("environment", {}).items()},
        )

    async def up(name):
        service, port = ours[name], vendor_port if name == "vendor" else free_port()
        process = start(service, service["command"], port)

        async def healthy():
            assert process.code is None, process.output
            return await start(service, service["healthcheck"]["test"][1:], port).wait() == 0

        await until(healthy, 90, f"{name} is healthy")
        return process

    with Processes(Settings(namespace=kafka_settings.namespace), tmp_path) as processes:
        for name in ("migrate", "seed"):
            assert await start(ours[name], ours.pop(name)["command"], 0).wait() == 0
        replicas = [name for name, service in ours.items() for _ in range(service.get("deploy", {}).get("replicas", 1))]
        running = dict(enumerate(await asyncio.gather(*map(up, replicas))))
        async with Client(settings=kafka_settings) as client:
            done = await client.wait(await client.start("enrich_accounts", limit=500), timeout=90)
            assert done.phase == "Completed" and done.success > 0
            await until(lambda: client.database.fetch("SELECT FROM run_outcome WHERE run_id = $1", done.run_id), 60)
            # If core was up before any worker, the schedule learns of its job at a later heartbeat.
            await until(lambda: client.database.fetch("SELECT FROM ns.schedules WHERE error IS NULL"))
        assert await start(ours["core"], ["orchestrator", "doctor"], 0).wait() == 0
        stopping = [process.stop() for number, process in running.items() if replicas[number] != "vendor"]
        assert await asyncio.gather(*stopping) == [0] * 5


def parse(words):
    """Raises unless the CLI accepts these arguments."""
    command, context = cli, click.Context(cli)
    while isinstance(command, click.Group):
        command, words = command.get_command(context, words[0]), words[1:]
    command.make_parser(click.Context(command)).parse_args(list(words))


def test_the_kubernetes_example_probes_the_ports_that_its_commands_serve():
    for manifest in yaml.safe_load_all((ROOT / "compose/kubernetes.yaml").read_text()):
        [container] = manifest["spec"]["template"]["spec"]["containers"]
        parse(container["command"][1:])
        if manifest["kind"] == "Deployment":
            assert container["ports"] == [{"name": "http", "containerPort": int(container["command"][-1])}]


@pytest.mark.parametrize("page", ["docs/operations.md", "docs/deployment.md"])
def test_the_manuals_commands_exist(page):
    commands = re.findall(r"(?:^|core )orchestrator ([a-z][^#\n]*)", "".join(blocks(page, language="sh")), re.M)
    assert commands
    for command in commands:
        parse(command.split())


def test_every_setting_is_documented_with_its_default(monkeypatch):
    rows = re.findall(r"^\| `(ORCHESTRATOR_\w+)` \| *(?:`(.*?)`)? *\|", (ROOT / "docs/deployment.md").read_text(), re.M)
    assert sorted(name for name, _ in rows) == sorted(f"ORCHESTRATOR_{each.name.upper()}" for each in fields(Settings))
    for name, default in rows:
        monkeypatch.setenv(name, default)
    assert Settings.from_environment() == Settings()
    for name, default in rows:
        assert default or getattr(Settings(), name.removeprefix("ORCHESTRATOR_").lower()) is None, name
