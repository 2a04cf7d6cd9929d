"""Does history slow anything down, and does retention keep it bounded? Real processes, PostgreSQL and Kafka.

python -m tests.benchmarks.retention flat      # memory and table sizes over a million pages
python -m tests.benchmarks.retention history   # throughput and scrapes with a million old runs, then pruning them
"""

import argparse
import asyncio
import contextlib
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import httpx
import psutil

from orchestrator import Client, Settings
from orchestrator.core.retention import Sweep
from orchestrator.services import open_runtime
from tests.processes import Processes
from tests.servers.kafka import LocalKafka
from tests.servers.postgres import LocalPostgres
from tests.waiting import until

PAGES_PER_RUN = 10
ROUND = 500 * PAGES_PER_RUN
APP = f"""
from orchestrator import App, Batch, Fetch, Page

app = App()

async def numbers(request):
    number = (request.cursor or 0) + 1
    return Batch([{{"id": number}}], number if number < {PAGES_PER_RUN} else None)

@app.job(source=Fetch(numbers, key="id"))
async def work(page: Page):
    if page.number == 5 and page.params["n"] % 10 == 0:
        page.fail(page.records[0], "so that there are record errors to prune")
"""
# Ids as UUIDv7 has them: the time, a version and a variant. One run in a hundred has failed.
OLD_RUNS = """
INSERT INTO ns.runs (id, created_at, updated_at, finished_at, open_lanes, job, state, phase, message, params)
SELECT (lpad(to_hex((extract(epoch FROM at) * 1000)::bigint), 12, '0') || '70008' || left(md5(n::text), 15))::uuid,
       at, at, at, 0, 'work', lower(phase), phase, phase, '{}'
FROM generate_series($1::int, $2) n, LATERAL (
    SELECT timestamptz '2020-01-01' + n * interval '1 second', CASE n % 100 WHEN 0 THEN 'Failed' ELSE 'Completed' END
) run (at, phase)
"""
OLD_ERRORS = """
INSERT INTO ns.record_errors (run_id, page, lane, attempt, key, item, cause, message)
SELECT (SELECT id FROM ns.runs ORDER BY id LIMIT 1), 1, 0, 1, n, n, 'bad', 'bad' FROM generate_series($1::int, $2) n
"""


@contextlib.asynccontextmanager
async def deployment(settings):
    with tempfile.TemporaryDirectory() as folder, Processes(settings, Path(folder)) as processes:
        Path(folder, "jobs.py").write_text(APP)
        await processes.run("migrate")
        core, worker = processes.start("core", "--port", 0), processes.start("worker", "jobs:app")
        await asyncio.gather(core.logged("Core ready"), worker.logged("Worker ready"))
        async with Client(settings=replace(settings, database_timeout=3600)) as client:
            yield client, core, worker
        await asyncio.gather(worker.stop(), core.stop())


async def pages_a_second(client, pages):
    async def idle():
        return not await client.runs(state="running", limit=1)

    began, rounds = time.monotonic(), max(1, pages // ROUND)
    for _ in range(rounds):
        await client.start_many("work", [{"n": n} for n in range(ROUND // PAGES_PER_RUN)])
        await until(idle, 600)
    return rounds * ROUND / (time.monotonic() - began)


async def flat(settings, options):
    tables = ("runs", "lanes", "outbox", "record_errors")
    print("pages", "pages/s", "core MB", "worker MB", *(f"{table} rows, MB" for table in tables), sep="\t")
    async with deployment(replace(settings, retention=options.retention)) as (client, *services):
        step = max(ROUND, options.pages // 10 // ROUND * ROUND)
        for done in range(step, options.pages + 1, step):
            line = [done, round(await pages_a_second(client, step))]
            line += [round(psutil.Process(service.pid).memory_info().rss / 1e6, 1) for service in services]
            for table in tables:
                sql = f"SELECT count(*), pg_total_relation_size('ns.{table}') / 1e6 FROM ns.{table}"
                line.append("{}, {:.1f}".format(*await client.database.fetchrow(sql)))
            print(*line, sep="\t", flush=True)


async def history(settings, options):
    """The two namespaces take turns, so that a change in the machine's speed hits both alike."""
    empty = replace(settings, namespace="empty", retention=0)
    full = replace(empty, namespace="old")
    async with deployment(empty) as (fresh, *_), deployment(full) as (aged, core, _):
        for sql, rows in (OLD_RUNS, options.runs), (OLD_ERRORS, options.errors):
            for first in range(1, rows + 1, 100_000):
                await aged.database.execute(sql, first, min(first + 99_999, rows))
        for sql in "VACUUM ANALYZE ns.runs, ns.record_errors", "CHECKPOINT":
            await aged.database.execute(sql)
        turns = [[await pages_a_second(client, options.turn) for client in (fresh, aged)] for _ in range(6)]
        without, with_history = map(statistics.median, zip(*turns[1:], strict=True))  # The first warms up.
        print(f"Pages/s: {without:,.0f} when empty, {with_history:,.0f} with {options.runs:,} old runs", end=" ")
        print(f"({with_history / without - 1:+.0%})")

        url, scrapes = (await core.logged(r"http://[\d.:]+"))[0], []
        async with httpx.AsyncClient(trust_env=False) as http:
            for _ in range(10):
                await asyncio.sleep(0.6)  # Longer than an answer is reused.
                reply = await http.get(f"{url}/metrics")
                assert "orchestrator_deployment_readable 1" in reply.text
                scrapes.append(reply.elapsed.total_seconds() * 1000)
        print(f"Scrape of core: {statistics.median(scrapes):.0f} ms median, {max(scrapes):.0f} ms at most")

    async with open_runtime(replace(full, retention=86400), "benchmark") as runtime:
        began = time.monotonic()
        pruned = await Sweep(runtime).run()
        seconds = time.monotonic() - began
        assert not await runtime.database.fetch("SELECT FROM ns.record_errors WHERE cause = 'bad' LIMIT 1")
        print(f"Pruned {pruned:,} runs and {options.errors:,} record errors of one run in {seconds:.1f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workload", choices=["flat", "history"])
    parser.add_argument("--pages", type=int, default=1_000_000, help="flat: how many to run")
    parser.add_argument("--retention", type=float, default=5, help="flat: in seconds")
    parser.add_argument("--runs", type=int, default=1_000_000, help="history: old runs")
    parser.add_argument("--errors", type=int, default=10_000_000, help="history: old record errors")
    parser.add_argument("--turn", type=int, default=50_000, help="history: pages in each measurement")
    options = parser.parse_args()
    # The workload is minutes long, so autovacuum must look more often than once a minute to show its steady state.
    with LocalPostgres(config={"autovacuum_naptime": "5s"}) as postgres, LocalKafka(benchmark=True) as kafka:
        settings = Settings(database_url=postgres.url, kafka_servers=kafka.servers)
        asyncio.run({"flat": flat, "history": history}[options.workload](settings, options))


if __name__ == "__main__":
    main()
