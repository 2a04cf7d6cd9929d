"""Times the console's pages, the API's and CLI's lists, the scrape and `--help` over a long history.

    python -m tests.benchmarks.console [--scale 0.1] [--plans]

At scale 1 the history is a million runs and ten million record errors. A page's time is that of the API calls it makes,
sent as the browser sends them. A command's time includes starting Python, with the bytecode that an installed wheel
has. It exits with 1 if a median is too slow.
"""

import argparse
import asyncio
import functools
import json
import math
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import httpx2

from orchestrator import App, Client, Page
from orchestrator.settings import Settings
from orchestrator.store.catalog import register_job
from orchestrator.store.database import Database
from tests.engine import engine
from tests.processes import ORCHESTRATOR, Processes, environment
from tests.servers.postgres import LocalPostgres

LIMIT_MS, HELP_LIMIT_MS = 200, 300
JOBS = 20
REPEATS = 9  # Past five, PostgreSQL may switch to a generic plan.

# Run n is a second newer than run n - 1. The oldest fifth are all the runs of job_0, of the schedule "early" and of
# the parent run 1: so many that the planner expects to meet some soon, and so old that walking the primary key finds
# them last. Run 1 also has half of all record errors. The newest 1% are live.
FILL = """
CREATE FUNCTION id_of(n bigint) RETURNS uuid LANGUAGE sql IMMUTABLE
RETURN (lpad(to_hex(n), 12, '0') || '70008000000000000000')::uuid;

INSERT INTO ns.runs (id, created_at, updated_at, finished_at, open_lanes, job, state, phase, message, params, total,
                     success, failed, command_id, schedule, parent_id)
SELECT id_of(n), at, at, CASE WHEN state NOT IN ('running', 'paused') THEN at END, 0,
       'job_' || CASE WHEN n <= {runs} / 5 THEN 0 ELSE 1 + n % ({jobs} - 1) END, state, initcap(state), initcap(state),
       '{{"region": "EU"}}', 1000, 990, CASE WHEN n = 1 THEN {errors} / 2 ELSE 10 END, 'command-' || n,
       CASE WHEN n <= {runs} / 5 THEN 'early' WHEN n % 2 = 0 THEN 'schedule_' || n % 1000 END,
       CASE WHEN n BETWEEN 2 AND {runs} / 5 THEN id_of(1) END
FROM generate_series(1, {runs}) n, LATERAL (
    SELECT now() - ({runs} - n) * interval '1 second' AS at,
           CASE WHEN n > {runs} * 0.99 THEN CASE WHEN n % 10 = 0 THEN 'paused' ELSE 'running' END
                WHEN n % 50 = 0 THEN 'failed' WHEN n % 501 = 0 THEN 'cancelled' ELSE 'completed' END AS state
) run;

INSERT INTO ns.lanes (run_id, lane, job, due_at, state, step)
SELECT id, 0, job, created_at, CASE WHEN finished_at IS NULL THEN 'ready' ELSE 'stopped' END, 'page'
FROM ns.runs WHERE state <> 'completed';

INSERT INTO ns.record_errors (run_id, at, page, lane, attempt, key, item, cause, message)
SELECT id_of(greatest(1, (n - {errors} / 2) / 10)), now(), n / 200, 0, 1, n, n, 'Cause ' || n % 1000, 'Unknown account'
FROM generate_series(1, {errors}) n;

INSERT INTO ns.error_causes
SELECT id_of(greatest(1, n - 1000)), 'Cause ' || n, n % 97, n, 'Unknown account', 'Traceback'
FROM generate_series(1, {runs} / 2) n;

INSERT INTO ns.timeline (run_id, event, lane, page, attempt, message)
SELECT id_of(greatest(1, n - {runs} / 10)), 'Retrying', 0, n, 1, 'Timed out' FROM generate_series(1, {runs} / 2) n;

INSERT INTO ns.dead_letters (id, created_at, kind, state, reason, run_id, job, event)
SELECT id, created_at, 'page', CASE WHEN schedule IS NULL THEN 'open' ELSE 'replayed' END, 'Timed out', id, job,
       json_build_object('kind', 'page', 'reason', 'Timed out', 'run_id', id, 'job', job)
FROM ns.runs WHERE id = id_of(1) OR id > id_of({runs} / 10 * 9);

INSERT INTO ns.job_stats
SELECT date_trunc('minute', now()) - n * interval '1 minute', 'job_' || job, 10, 2000, 1, 0, 1, 5, 1, 10, 2000
FROM generate_series(0, {runs} / 60) n, generate_series(0, {jobs} - 1) job;

ANALYZE;
"""


def run_page(run: str) -> list[list[str]]:
    parts = [f"runs/{run}/{part}?limit=11" for part in ("causes", "errors", "timeline")]
    return [[f"runs/{run}/story"], [*parts, f"dead-letters?limit=11&run_id={run}", f"holdups?limit=11&parent_id={run}"]]


def requests(first: str, live: str) -> dict[str, list[list[str]]]:
    """For each name, the rounds of calls that are sent together."""
    run_filters = ["", "state=running", "state=completed", "state=failed", "job=job_0", "job=job_0&state=completed"]
    run_filters += ["job=job_0&state=running", "job=job_3&state=cancelled", "job=none", "schedule=early"]
    lists = [f"runs?{query}" for query in (*run_filters, f"parent_id={first}", f"parent_id={live}", f"before={first}")]
    lists += [f"dead-letters?{query}" for query in ("", "state=all", "kind=command", "job=job_0", "state=all&job=none")]
    lists += [f"runs/{first}/errors", f"runs/{first}/causes", "commands/command-500", "jobs", "schedules"]
    lists += ["search?text=0123abcd"]
    return {
        "page: overview": [["overview", "throughput"]],
        "page: overview, 24h": [["overview", "throughput?hours=24"]],
        "page: runs": [["holdups?limit=51", "jobs"]],
        "page: largest run": run_page(first),
        "page: live run": run_page(live),
        "page: jobs": [["jobs", "usage"]],
        "page: job": [["jobs/job_0", "usage?hours=1", "throughput?job=job_0", "holdups?job=job_0&limit=10"]],
        "page: schedules": [["schedules?limit=51", "schedule-count", "schedule-file"]],
        "page: schedule": [["schedules/early", "holdups?schedule=early&limit=20"]],
        "page: dead letters": [["dead-letters?limit=51", "jobs"]],
        "page: dead letter": [[f"dead-letters/{first}"]],
    } | {f"api: {address.replace(first, 'FIRST').replace(live, 'LIVE')}": [[address]] for address in lists}


async def fill(settings: Settings, scale: float) -> None:
    app = App()

    @app.job()
    async def model(page: Page) -> None: ...

    async with engine(settings, app) as e:
        definition = (await e.client.job("model")).definition
    async with Database(replace(settings, database_timeout=3600)) as database, Client(settings=settings) as client:
        for number in range(JOBS):
            await register_job(database, f"job_{number}", "default", definition)
        names = ["early", *(f"schedule_{number}" for number in range(1000))]
        await client.apply_schedules({name: {"job": "job_1", "every": "1h"} for name in names})
        for statement in FILL.format(runs=int(1e6 * scale), errors=int(1e7 * scale), jobs=JOBS).split(";\n")[:-1]:
            await database.execute(statement)


async def report(name: str, attempt, limit: int = LIMIT_MS, pause: float = 0) -> bool:
    times = []
    for _ in range(REPEATS):
        await asyncio.sleep(pause)
        began = time.perf_counter()
        await attempt()
        times.append((time.perf_counter() - began) * 1000)
    median = statistics.median(times)
    print(f"{name:<48}{min(times):8.1f}{median:8.1f}{max(times):8.1f}  {'OVER' * (median > limit)}", flush=True)
    return median <= limit


async def measure(settings: Settings, url: str, folder: Path, commands: bool) -> bool:
    # A clone may have no bytecode, and each command would then compile our sources again.
    variables = environment(settings) | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(folder / "bytecode")}
    async with httpx2.AsyncClient(base_url=f"{url}/api", timeout=60, trust_env=False) as http:

        async def send(rounds: list[list[str]]) -> None:
            for addresses in rounds:
                for reply in await asyncio.gather(*map(http.get, addresses)):
                    if not (reply.status_code == 404 and reply.url.path == "/api/search"):  # A miss is its worst case.
                        reply.raise_for_status()

        async def command(arguments: str) -> None:
            subprocess.run([*ORCHESTRATOR, *arguments.split()], env=variables, check=True, capture_output=True)

        first = (await http.get("commands/command-1")).json()["run_id"]
        live = (await http.get("runs?state=running")).json()[0]["run_id"]
        print(f"{'ms':<48}{'best':>8}{'median':>8}{'worst':>8}")
        results = [
            await report(name, functools.partial(send, rounds)) for name, rounds in requests(first, live).items()
        ]
        # The pause outlasts the time for which a scrape's figures are kept.
        results.append(await report("scrape", functools.partial(send, [[f"{url}/metrics"]]), pause=1.1))
        lists = ["runs list", "runs list --state failed --json", "runs show command-1", "runs errors command-1"]
        lists += [f"runs show {live}", "jobs list", "dead-letters list", "schedules list"]
        for arguments in ["--help", *lists] if commands else []:
            await command(arguments)
            limit = HELP_LIMIT_MS if arguments == "--help" else LIMIT_MS
            name = f"cli: {arguments.replace(live, 'LIVE')}"
            results.append(await report(name, functools.partial(command, arguments), limit))
        if commands:
            imports = functools.partial(
                asyncio.to_thread, subprocess.run, [sys.executable, "-c", "import asyncpg, click"]
            )
            await report("for comparison, importing asyncpg and click", imports, math.inf)
        print("Load average: {:.1f}, {:.1f}, {:.1f}".format(*os.getloadavg()))
        return all(results)


def print_plans(log: str) -> None:
    """The statements that touched the most buffers, which a busy machine does not distort."""
    worst = {}
    for found in re.finditer(r"plan:\n(\t\{.*?\n\t\})", log, re.S):
        explained = json.loads(found[1])
        blocks = explained["Plan"]["Shared Hit Blocks"] + explained["Plan"]["Shared Read Blocks"]
        scans = {f"{kind} {name}" for kind, name in _scans(explained["Plan"])}
        query = " ".join(explained["Query Text"].split())
        worst[query] = max(worst.get(query, ()), (blocks, sorted(scans), explained.get("Query Parameters", "")[:100]))
    for query, (blocks, scans, arguments) in sorted(worst.items(), key=lambda item: item[1], reverse=True)[:8]:
        print(f"\n{blocks:,} buffers: {query[:60]} ... {query[-130:]}\n  {arguments}\n  {', '.join(scans)}")


def _scans(node: dict):
    if name := node.get("Index Name") or node.get("Relation Name"):
        yield node["Node Type"], name
    for child in node.get("Plans", ()):
        yield from _scans(child)


async def main(server: LocalPostgres, folder: Path, options: argparse.Namespace) -> bool:
    settings = Settings(database_url=server.url)
    began = time.monotonic()
    await fill(settings, options.scale)
    print(f"Stored {1e6 * options.scale:,.0f} runs and ten times the errors in {time.monotonic() - began:.0f} s")
    if options.plans:
        explain = {"log_min_duration": 0, "log_analyze": "on", "log_buffers": "on", "log_timing": "off"}
        server.config |= {f"auto_explain.{name}": str(value) for name, value in explain.items()}
        server.config |= {"auto_explain.log_format": "json", "session_preload_libraries": "auto_explain"}
        server.restart()
    with Processes(settings, folder) as processes:
        url = (await processes.start("console", "--port", 0).logged(r"http://127\.0\.0\.1:\d+"))[0]
        in_time = await measure(settings, url, folder, commands=not options.plans)
    if options.plans:
        print_plans((server.cluster.data.parent / "postgres.log").read_text())
    return in_time


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--plans", action="store_true", help="Explain the costliest statements. It slows them all.")
    arguments = parser.parse_args()
    with (
        LocalPostgres(config={"fsync": "off", "max_wal_size": "4GB"}) as server,
        tempfile.TemporaryDirectory() as folder,
    ):
        sys.exit(not asyncio.run(main(server, Path(folder), arguments)))
