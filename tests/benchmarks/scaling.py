"""More workers, more processes, many waiting lanes, and none: `python -m tests.benchmarks.scaling [CASE ...]`."""

import asyncio
import sys
import time

import psutil
import uvloop

from tests.benchmarks.rig import cpu_seconds, deployed, servers

SLOTS = 8
WINDOW = 5


async def rate(rig, run):
    before = await rig.client.get(run)
    await asyncio.sleep(WINDOW)
    after = await rig.client.get(run)
    return (after.pages - before.pages) / (after.updated_at - before.updated_at).total_seconds()


async def joining(settings):
    """Workers join in the middle of one run of 128 lanes, whose pages wait 100 ms."""
    async with deployed(settings, "--concurrency", SLOTS) as rig:
        run, alone = await rig.client.start("waits", ids=range(100_000)), None
        for count in (1, 2, 4, 8):
            await rig.add_workers(count - len(rig.workers), "--concurrency", SLOTS)
            await asyncio.sleep(3)
            psutil.cpu_percent()
            pages, busy = await rate(rig, run), psutil.cpu_percent()
            alone = alone or pages
            print(f"{count} workers: {pages:.0f} pages/s, {pages / alone / count:.0%} of linear, CPU {busy:.0f}%")
        small = await rig.seconds(await rig.client.start("waits", ids=[1]))
        print(f"A one-page run behind it: {small:.2f} s, of which 0.1 s is its page")


async def processes(settings):
    """Pages that compute for 20 ms."""
    for count in (1, 2):
        async with deployed(settings, "--processes", count) as rig:
            run = await rig.client.start("computes", ids=range(100_000))
            await asyncio.sleep(3)
            print(f"--processes {count}: {await rate(rig, run):.0f} pages/s")


async def burst(rig, job, count):
    began = time.perf_counter()
    await rig.client.start_many(job, [{}] * count)
    while await rig.client.database.fetchval(
        "SELECT EXISTS (SELECT FROM ns.lanes WHERE state = 'ready')"
        " OR EXISTS (SELECT FROM ns.lanes WHERE state = 'running')"
    ):
        await asyncio.sleep(0.02)
    return count / (time.perf_counter() - began)


async def idle_cpu(rig, seconds=10):
    services = {"core": rig.core, "worker": rig.workers[0]}
    before = {name: cpu_seconds(process) for name, process in services.items()}
    await asyncio.sleep(seconds)
    return ", ".join(f"{name} {(cpu_seconds(services[name]) - was) / seconds:.1%}" for name, was in before.items())


async def waiting(settings):
    async with deployed(settings, "--concurrency", 512) as rig:
        print(f"Idle, share of a core: {await idle_cpu(rig)}")
        await burst(rig, "nothing", 20_000)
        print(f"With nothing waiting: {await burst(rig, 'nothing', 20_000):,.0f} runs/s")
        await burst(rig, "sleeper", 100_000)
        await asyncio.sleep(5)  # for their status events to go out
        print(f"With 100,000 lanes waiting: {await burst(rig, 'nothing', 20_000):,.0f} runs/s")
        await asyncio.sleep(5)
        print(f"Idle with those waiting: {await idle_cpu(rig)}")


async def buses(settings):
    """Bursts of one-page runs, small and ten times as large, on Kafka and on the local bus."""
    for name in ("Kafka", "The local bus"):
        async with deployed(settings, "--concurrency", 512, local_bus=name != "Kafka") as rig:
            rates = [await burst(rig, "nothing", count) for count in (5000, 5000, 50_000)]
            print(f"{name}: {rates[1]:,.0f} runs/s with 5,000, {rates[2]:,.0f} with 50,000")


if __name__ == "__main__":
    cases = {case.__name__: case for case in (joining, processes, waiting, buses)}
    with servers() as settings:
        for name in sys.argv[1:] or cases:
            uvloop.run(cases[name](settings))
