"""Random, overlapping faults on private servers, judged by the checker after each round.

The seed fixes the order of the faults and the runs. It cannot fix their timing.
"""

import argparse
import asyncio
import logging
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.faults.chaos import Chaos
from tests.faults.checker import violations
from tests.faults.load import load
from tests.faults.rig import Rig, private_rig

_ROUND = 125


async def soak_round(rig: Rig, folder: Path, seed: int, faults: int, deadline: float, pace: float):
    """Returns the faults that took effect by kind, what was run, and the violations."""
    async with rig.deploy(folder) as deployment:
        deployment.scheduled = True
        await deployment.up(cores=3, workers=3)
        chaos = Chaos(deployment, rig, seed)
        async with load(deployment, seed, live=30, pause=0.1):
            await chaos.run(faults, deadline, pace)
        found = await violations(deployment)
        totals = await deployment.sql(
            """
            SELECT count(*) AS runs, sum(pages)::int AS pages, count(schedule) AS firings,
                   (SELECT count(*) FROM ns.timeline WHERE event = 'Crashed') AS "pages rescued"
            FROM ns.runs
            """
        )
        return chaos.done, Counter(dict(totals[0])), found


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.faults.soak", description=__doc__)
    parser.add_argument("--faults", type=_positive, default=1000, help="stop after this many (default: 1000)")
    parser.add_argument("--minutes", type=_positive, default=30, help="or after this long (default: 30)")
    parser.add_argument("--seed", type=int, default=random.randrange(1_000_000))
    parser.add_argument("--brokers", type=int, choices=(1, 3), default=1)
    parser.add_argument("--pace", type=_positive, default=0.8, help="mean seconds between faults (default: 0.8)")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    print(f"Seed {options.seed}, {options.brokers} broker(s).", flush=True)

    folder, began = Path(tempfile.mkdtemp(prefix="soak-")), time.monotonic()
    deadline, seeds = began + options.minutes * 60, random.Random(options.seed)
    done, work, found = Counter(), Counter(), []
    with private_rig(options.brokers) as rig:
        while not found and (left := options.faults - done.total()) > 0 and time.monotonic() < deadline:
            logs = folder / f"from-{done.total()}"
            logs.mkdir(exist_ok=True)
            faults, ran, found = asyncio.run(
                soak_round(rig, logs, seeds.randrange(2**32), min(left, _ROUND), deadline, options.pace)
            )
            done, work = done + faults, work + ran
            print(f"{time.monotonic() - began:5.0f} s: {done.total()} faults, {_listed(work)}", flush=True)
            if not found:
                shutil.rmtree(logs)
    print(_listed(done), *found, sep="\n")
    if found or not done:
        print(f"FAILED: {len(found)} violations in {done.total()} faults, seed {options.seed}. Logs are in {folder}")
        return 1
    shutil.rmtree(folder)
    print(f"PASSED: no violation in {done.total()} faults, seed {options.seed}.")
    return 0


def _positive(text: str) -> float:
    if not (number := float(text)) > 0:
        raise argparse.ArgumentTypeError("must be above zero")
    return number


def _listed(counts: Counter) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.most_common())


if __name__ == "__main__":
    sys.exit(main())
