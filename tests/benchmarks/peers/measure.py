"""One measurement, described by $PEERS_JOB: start the worker, warm up, submit, time, verify."""

import asyncio
import contextlib
import importlib
import itertools
import json
import math
import os
import random
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import asyncpg
import psutil
import uvloop
import work
from work import JOB, SETTINGS, WORKLOAD

TIMEOUT = 120 * max(1, JOB["scale"])
adapter = importlib.import_module(JOB["adapter"])
FINISHED = getattr(adapter, "FINISHED", work.FINISHED)


def scaled(n):
    return max(1, round(n * JOB["scale"]))


def plan():
    """The runs to submit, as (run, first page, stop page)."""
    if WORKLOAD == "enrich":
        pages = scaled(1000)
        n = pages if SETTINGS["fan_out"] else min(pages, work.IN_FLIGHT)
        return [(i, pages * i // n, pages * (i + 1) // n) for i in range(n)]
    n, pages = {
        "chain": (1, scaled(2000)),
        "fleet": (scaled(200), 25),
        "burst": (scaled(5000), 1),
        "latency": (scaled(200), 1),
    }[WORKLOAD]
    return [(i, 0, pages) for i in range(n)]


def tree(pid):
    return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)] if pid else []


def cpu(processes):
    total = 0
    for p in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            total += sum(p.cpu_times()[:4])
    return total


def peak_rss_mb(pid):
    return (
        sum(int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{p.pid}/status").read_text())[1]) for p in tree(pid)) / 1024
    )


async def counters(db, worker):
    machine = psutil.cpu_times()
    return {
        "worker_cpu_s": cpu(tree(worker.pid)),
        "client_cpu_s": time.process_time(),
        "server_cpu_s": cpu(p for pid in [JOB["pg_pid"], *JOB["server_pids"]] for p in tree(pid)),
        "machine_cpu_s": machine.user + machine.nice + machine.system + machine.irq + machine.softirq,
        "steal_s": machine.steal,
        "write_txns": await db.fetchval("SELECT txid_snapshot_xmax(txid_current_snapshot())"),
    }


async def finished(db, worker, count, poll=0.1):
    deadline = time.monotonic() + TIMEOUT
    while await db.fetchval(f"SELECT count(*) FROM ({FINISHED}) f") < count:
        if worker.poll() is not None or time.monotonic() > deadline:
            raise RuntimeError("the worker ended or ran out of time")
        await asyncio.sleep(poll)


def traced():
    return [tuple(map(float, line.split())) for line in Path(JOB["trace"]).read_text().splitlines()]


async def problems(db, runs):
    found = []
    done = await db.fetch(f"SELECT id, succeeded FROM ({FINISHED}) f WHERE id >= 0 ORDER BY id")
    if [tuple(r) for r in done] != [(run, stop - first) for run, first, stop in runs]:
        found.append("a page was lost or repeated")
    if WORKLOAD == "enrich":
        wrong = "touched <> 1 OR score IS DISTINCT FROM length(email) + id % 97"
        if await db.fetchval(f"SELECT count(*) FROM account WHERE {wrong}"):
            found.append("a row was not updated exactly once")
        edges = sorted(e for _, start, end in traced() for e in ((start, 1), (end, -1)))
        if max(itertools.accumulate(step for _, step in edges)) > work.IN_FLIGHT:
            found.append("too many pages in flight")
    return found


async def timed(db, worker, submit, runs):
    warm_up = [(-i, -2, 0) for i in range(1, 33)]
    await asyncio.wait_for(submit(warm_up), 60)  # A submit may wait for a worker that has died.
    await finished(db, worker, len(warm_up))
    await asyncio.sleep(0.3)
    before = await counters(db, worker)
    start = await db.fetchval("SELECT clock_timestamp()")
    sent = {}
    if WORKLOAD == "latency":
        for run in runs:
            sent[run[0]] = time.monotonic()
            await submit([run])
            await asyncio.sleep(random.uniform(0.015, 0.025))  # random: no locking on to a poll
            await finished(db, worker, len(warm_up) + len(sent), poll=0.01)
            await asyncio.sleep(0.005)
    else:
        await submit(runs)
        await finished(db, worker, len(warm_up) + len(runs))
    after = await counters(db, worker)
    seconds = (await db.fetchval(f"SELECT max(updated_at) FROM ({FINISHED}) f") - start).total_seconds()
    pages = sum(stop - first for _, first, stop in runs)
    if WORKLOAD == "latency":
        ms = sorted(1000 * (started - sent[run]) for run, started, _ in traced())
        p50, p99 = (ms[math.ceil(q * len(ms)) - 1] for q in (0.5, 0.99))
        result = {"value": p50, "unit": "ms p50", "p99_ms": p99}
    elif WORKLOAD == "enrich":
        result = {"value": pages * work.PAGE_ROWS / seconds, "unit": "rows/s"}
    else:
        result = {"value": pages / seconds, "unit": "runs/s" if WORKLOAD == "burst" else "pages/s"}
    result |= {"pages": pages, "seconds": seconds, **{k: after[k] - before[k] for k in after}}
    result["worker_rss_mb"] = peak_rss_mb(worker.pid)
    await asyncio.sleep(0.2)  # let a late duplicate show
    found = await problems(db, runs)
    return result | {"verified": not found} | ({"error": "; ".join(found)} if found else {})


async def main():
    db, runs = await asyncpg.connect(work.DSN), plan()
    await db.execute(work.SCHEMA)
    if WORKLOAD == "enrich":
        await db.execute(
            "INSERT INTO account SELECT i, 'user' || i || '@example.com' FROM generate_series(0, $1 - 1) i",
            runs[-1][2] * work.PAGE_ROWS,
        )
        await db.execute("VACUUM ANALYZE account")
    async with adapter.client() as submit:
        if JOB["pg_pid"]:
            await db.execute("CHECKPOINT")
        worker = subprocess.Popen([sys.executable, "-m", *adapter.WORKER], stdout=sys.stderr, start_new_session=True)
        try:
            result = await timed(db, worker, submit, runs)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(worker.pid, signal.SIGKILL)  # the session made just above
            worker.wait()
    print(json.dumps({k: round(v, 3) if isinstance(v, float) else v for k, v in result.items()}))


if __name__ == "__main__":
    uvloop.run(main())
