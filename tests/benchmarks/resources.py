"""How much of a resource's allowance the workers use: `python -m tests.benchmarks.resources [--seconds N]`.

Workers are real processes on Kafka. The vendor is a mock in this process, and all figures are taken there.
"""

import argparse
import asyncio
import bisect
import itertools
import json
import sys
import tempfile
import uuid
from pathlib import Path

from orchestrator import App, Settings
from tests.docs import ROOT
from tests.engine import engine
from tests.processes import Processes
from tests.servers.kafka import provide_kafka
from tests.servers.postgres import provide_postgres
from tests.vendor import Vendor
from tests.waiting import until

TARGET = 0.9
WARM_UP = 2
# The limits, the vendor's latency, and the calls a second that they allow.
CASES = {
    "5/s": ({"rate": 5}, 0.02, 5),
    "50/s": ({"rate": 50}, 0.02, 50),
    "1000/s": ({"rate": 1000}, 0.02, 1000),
    "cap8": ({"concurrency": 8}, 0.1, 80),
}


async def measure(settings: Settings, case: str, workers: int, job: str, seconds: float) -> bool:
    limits, latency, allowed = CASES[case]
    # A lane makes one bulk call at a time, so it takes many to want more than is allowed.
    options = limits | ({"lanes": 8, "page_size": 200} if job == "each" else {"lanes": 64, "page_size": 1})
    async with Vendor(latency=latency).serving() as vendor, engine(settings, App()) as e:
        variables = {"VENDOR_URL": vendor.url, "VENDOR_OPTIONS": json.dumps(options), "PYTHONPATH": str(ROOT)}
        with tempfile.TemporaryDirectory() as folder, Processes(settings, Path(folder), variables) as processes:
            for worker in [processes.start("worker", "tests.calling_app:app") for _ in range(workers)]:
                await worker.logged("ready")
            await e.client.start(job, ids=range(2000 + int(allowed * (seconds + 10))))
            await until(lambda: vendor.calls)
            await asyncio.sleep(WARM_UP + seconds)
            times = [call.at for call in vendor.calls]
    times = times[bisect.bisect(times, times[0] + WARM_UP) :]
    share = (len(times) - 1) / (times[-1] - times[0]) / allowed
    busiest = max(bisect.bisect_left(times, at + 1) - number for number, at in enumerate(times))
    print(f"{case:8}{workers:7}  {job:5}{share:5.0%}{busiest:16}{vendor.peak:9}", flush=True)
    return share >= TARGET


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--workers", nargs="+", type=int, default=[1, 4])
    parser.add_argument("--jobs", nargs="+", choices=["each", "bulk"], default=["each", "bulk"])
    given, met = parser.parse_args(), True
    with provide_postgres() as url, provide_kafka() as servers:
        print("limit   workers  job   used  busiest second  at once")
        for case in itertools.product(given.cases, given.workers, given.jobs):
            settings = Settings(database_url=url, kafka_servers=servers, namespace=f"bench{uuid.uuid4().hex[:8]}")
            met &= asyncio.run(measure(settings, *case, given.seconds))
    sys.exit(0 if met else f"Some case used less than {TARGET:.0%} of its allowance.")


if __name__ == "__main__":
    main()
