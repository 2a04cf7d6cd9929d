"""A backfill with no wait, against a hand-written loop: `python -m tests.benchmarks.backfill [--rows N] [CASE ...]`."""

import argparse
import asyncio
import time

import asyncpg
import uvloop

from tests.benchmarks.jobs import LANES, PAGE_SIZE
from tests.benchmarks.rig import cpu_seconds, deployed, megabytes, servers

CASES = ["plain"] * 5 + [
    "typed",
    "threaded",
    "each",
    "ids",
    "fetched",
    "limited",
    "marked_bad",
    "refused_bad",
    "wide",
    "local_bus",
    "replay",
]


async def fill(rig, rows, wide=False):
    extra = "".join(f", md5((i + {n})::text) AS c{n}" for n in range(30)) if wide else ""
    await rig.sql(f"""
        DROP TABLE IF EXISTS bench;
        CREATE TABLE bench AS SELECT i AS id, 'user' || i || '@example.com' AS email, NULL::int AS score {extra}
        FROM generate_series(1, {rows}) i;
        ALTER TABLE bench ADD PRIMARY KEY (id), ADD CHECK (score >= 0)""")
    await rig.sql("VACUUM ANALYZE bench")
    await rig.sql("CHECKPOINT")


async def by_hand(url, rows):
    """No checkpoint, retries or events: read a page, update it, go on."""

    async def lane(after, last):
        db = await asyncpg.connect(url)
        read = f"SELECT * FROM bench WHERE id > $1 AND id <= $2 ORDER BY id LIMIT {PAGE_SIZE}"
        while page := await db.fetch(read, after, last):
            await db.execute(
                "UPDATE bench b SET score = v.score"
                " FROM (SELECT unnest($1::int[]) id, unnest($2::int[]) score) v WHERE b.id = v.id",
                [row["id"] for row in page],
                [len(row["email"]) for row in page],
            )
            after = page[-1]["id"]
        await db.close()

    began = time.perf_counter()
    await asyncio.gather(*(lane(rows * n // LANES, rows * (n + 1) // LANES) for n in range(LANES)))
    return time.perf_counter() - began


async def measure(rig, case, rows):
    """Seconds, and a remark."""
    client = rig.client
    if case == "fetched":
        shares = [{"first": rows * n // LANES + 1, "stop": rows * (n + 1) // LANES + 1} for n in range(LANES)]
        return max([await rig.seconds(run) for run in await client.start_many(case, shares)]), ""
    if case == "replay":
        failed = await client.wait(await client.start("all_bad", limit=100_000))
        await rig.sql("UPDATE bench SET score = 1 WHERE id <= 100000")
        began = time.perf_counter()
        replay = await client.wait(await client.replay(failed))
        return (time.perf_counter() - began) * rows / replay.success, f"{replay.success:,} failed records"
    job = "plain" if case in ("wide", "local_bus") else case
    run = await client.start(job, ids=range(1, rows + 1) if case == "ids" else None)
    seen = [
        (run.updated_at.timestamp(), run.success, megabytes(rig.workers[0]))
        async for run in client.follow(run)
        if run.success
    ]
    quarter = max(1, len(seen) // 4)
    first, last = (
        (b[1] - a[1]) / max(b[0] - a[0], 1e-9)
        for a, b in (seen[: quarter + 1 : quarter], seen[-quarter - 1 :: quarter])
    )
    remark = f"first quarter {first:,.0f}/s at {seen[quarter][2]:.0f} MB, last {last:,.0f}/s at {seen[-1][2]:.0f} MB"
    return await rig.seconds(run), remark


async def main(settings, rows, cases):
    for case in cases:
        async with deployed(settings, local_bus=case == "local_bus") as rig:
            if case in ("plain", "wide"):
                await fill(rig, rows, case == "wide")
                print(f"{case + ' by hand':14} {rows / await by_hand(settings.database_url, rows):9,.0f} rows/s")
            await fill(rig, rows, case == "wide")
            before = cpu_seconds(rig.workers[0])
            seconds, remark = await measure(rig, case, rows)
            cpu = (cpu_seconds(rig.workers[0]) - before) / rows * 1e6
            print(f"{case:14} {rows / seconds:9,.0f} rows/s, worker {cpu:.1f} µs a row. {remark}", flush=True)
            await rig.sql("DROP TABLE bench")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("cases", nargs="*", default=CASES)
    arguments = parser.parse_args()
    with servers() as settings:
        uvloop.run(main(settings, arguments.rows, arguments.cases))
