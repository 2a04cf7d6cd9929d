"""How long after `kill -9` of a worker its page runs on another: python -m tests.benchmarks.rescue [LEASE] [KILLS]"""

import asyncio
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

from orchestrator.settings import Settings
from tests.faults.checker import check
from tests.faults.deployment import deploy
from tests.servers.kafka import LocalKafka
from tests.servers.postgres import LocalPostgres


async def measure(settings: Settings, folder: Path, lease: float, kills: int) -> None:
    async with deploy(settings, folder, lease=lease, heartbeat=settings.heartbeat) as deployment:
        await deployment.up(workers=2)
        for _ in range(kills):
            (folder / "release").unlink(missing_ok=True)
            id = await deployment.start("ids", script={"2": "hold"})
            victim = deployment.node_of((await deployment.called(id, 2))[0])
            await asyncio.sleep(random.uniform(1, 2))  # Anywhere between two renewals.
            killed_at = time.time()
            await victim.end(signal.SIGKILL)
            moved_after = (await deployment.called(id, 2, times=2))[1]["at"] - killed_at
            print(f"moved after {moved_after:.2f} s: the lease {moved_after - lease:+.2f} s", flush=True)
            deployment.release()
            await deployment.worker().ready()
            await deployment.ended(id)
        await check(deployment)


def main(lease: str = "15", kills: str = "5") -> None:
    with LocalPostgres() as postgres, LocalKafka() as kafka, tempfile.TemporaryDirectory() as folder:
        settings = Settings(database_url=postgres.url, kafka_servers=kafka.servers)
        asyncio.run(measure(settings, Path(folder), float(lease), int(kills)))


if __name__ == "__main__":
    main(*sys.argv[1:])
