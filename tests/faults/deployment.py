"""Cores and workers as processes, with what was asked of them, so that the checker can judge what they did."""

import asyncio
import contextlib
import itertools
import json
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

from orchestrator import Client
from orchestrator.bus.base import FIXED_TOPICS
from orchestrator.runtime import Health, patiently
from orchestrator.services import open_runtime
from orchestrator.settings import Settings
from orchestrator.store.migrate import migrate
from tests.faults.app import FOLDER_VARIABLE, TABLES
from tests.faults.nodes import PATIENCE, Node
from tests.faults.topics import Topics
from tests.faults.traps import Trap
from tests.waiting import until

LEASE = 2.0
SHUTDOWN_GRACE = 1
_QUICK = {
    "lease": LEASE,
    "heartbeat": 0.2,
    "database_timeout": 4,
    "kafka_send_timeout": 3,
    "shutdown_grace": SHUTDOWN_GRACE,
}
_SCHEDULES = '[schedules.tick]\njob = "tick"\nevery = "1s"\noverlap = "allow"\n'


@dataclass
class Request:
    job: str
    params: dict
    cancelled: bool = False


class Deployment:
    """The test reaches the servers directly. `overrides` are the services' settings, and may name proxies."""

    def __init__(self, settings: Settings, folder: Path, client: Client, topics: Topics, overrides: dict) -> None:
        self.folder, self.client, self.topics = folder, client, topics
        self.nodes: list[Node] = []
        self.requests: dict[str, Request] = {}
        self.twice = self.scheduled = False
        self._numbers = itertools.count(1)
        addresses = {name: getattr(settings, name) for name in ("database_url", "kafka_servers", "namespace")}
        self._settings = addresses | _QUICK | overrides
        (folder / "calls").touch()
        (folder / "schedules.toml").write_text(_SCHEDULES)

    def core(self, trap: Trap | None = None, **overrides) -> Node:
        schedules = ["--schedules", str(self.folder / "schedules.toml")] if self.scheduled else []
        return self._launch(["core", *schedules], trap, overrides)

    def worker(self, trap: Trap | None = None, *, app: str = "app", **overrides) -> Node:
        return self._launch(["worker", f"tests.faults.app:{app}"], trap, overrides)

    async def up(self, *, cores: int = 1, workers: int = 1) -> list[Node]:
        """Returns the cores and then the workers."""
        nodes = [self.core() for _ in range(cores)] + [self.worker() for _ in range(workers)]
        for node in nodes:
            await node.ready()
        return nodes

    def running(self, role: str) -> list[Node]:
        return [node for node in self.nodes if node.role == role and node.running]

    def _launch(self, arguments: list[str], trap: Trap | None, overrides: dict) -> Node:
        environment = {f"ORCHESTRATOR_{k.upper()}": str(value) for k, value in (self._settings | overrides).items()}
        log = self.folder / f"{len(self.nodes):04}-{arguments[0]}.log"
        self.nodes.append(Node(arguments, environment | {FOLDER_VARIABLE: str(self.folder)}, log, trap, self.twice))
        return self.nodes[-1]

    async def start(self, job: str, size: int = 20, *, by_command: bool = False, **params) -> str:
        """Returns the command id. The start outlasts an outage."""
        id, params = f"{job}-{next(self._numbers)}", params | {"size": size}
        ids = None if job in ("table", "feed", "tick") else list(range(1, size + 1))
        self.requests[id] = Request(job, params)
        if by_command:
            for _ in range(1 + self.twice):
                self.topics.send("commands", {"type": "StartRun", "id": id, "job": job, "params": params, "ids": ids})
        else:
            await self.patiently(lambda: self.client.start(job, params, ids=ids, id=id))
        return id

    async def patiently(self, attempt):
        return await patiently(Health(), "test", attempt)

    async def sql(self, sql: str, *args) -> list:
        return await self.patiently(lambda: self.client.database.fetch(sql, *args))

    async def unfinished(self) -> int:
        """How many of the requests have not reached a final phase."""
        ended = "SELECT count(*) FROM ns.runs WHERE finished_at IS NOT NULL AND command_id = ANY ($1)"
        ids = list(self.requests)
        return len(ids) - (await self.sql(ended, ids))[0][0]

    async def until(self, condition, what: str):
        return await until(condition, PATIENCE, f"{what} (logs in {self.folder})")

    async def ended(self, id: str):
        async def final() -> bool:
            return bool(await self.sql("SELECT FROM ns.runs WHERE command_id = $1 AND finished_at IS NOT NULL", id))

        await self.until(final, f"{id} to end")
        return await self.patiently(lambda: self.client.get(id))

    def calls(self) -> list[dict]:
        """A kill can cut a note short, before its call has done anything. The next note then ends that line."""
        lines = (self.folder / "calls").read_text().split("\n")[:-1]
        return [json.loads(line[line.rindex("{") :]) for line in lines]

    async def called(self, id: str, page: int, times: int = 1) -> list[dict]:
        """The calls for a page of a run that the client started, once there are that many."""
        run_id = (await self.patiently(lambda: self.client.get(id))).run_id

        def enough() -> list[dict]:
            calls = [call for call in self.calls() if (call["run_id"], call["page"]) == (run_id, page)]
            return calls if len(calls) >= times else []

        return await self.until(enough, f"call {times} of page {page} of {id}")

    def node_of(self, call: dict) -> Node:
        return next(node for node in reversed(self.nodes) if node.pid == call["pid"])

    def release(self) -> None:
        """Lets go the pages whose script says "hold"."""
        (self.folder / "release").touch()


@contextlib.asynccontextmanager
async def deploy(settings: Settings, folder: Path, **overrides) -> AsyncIterator[Deployment]:
    """Migrated, with nothing running yet."""
    async with open_runtime(settings, "test") as runtime, asyncio.timeout(PATIENCE):
        await migrate(runtime.database)
        await runtime.patiently("topics", lambda: runtime.bus.create_topics(FIXED_TOPICS))
        async with runtime.database.acquire() as connection:
            await connection.execute(TABLES)
    with contextlib.closing(Topics(settings.kafka_servers, settings.namespace)) as topics:
        async with Client(settings=settings) as client:
            deployment = Deployment(settings, folder, client, topics, overrides)
            try:
                yield deployment
            finally:
                for node in deployment.nodes:
                    node.close()
