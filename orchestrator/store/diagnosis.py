"""The vital signs of a whole deployment, for metrics and `doctor`. No query here grows with the history."""

from dataclasses import dataclass
from typing import NamedTuple

from orchestrator.store.database import Database, Queries

COUNT_LIMIT = 20_000
"""Counts stop here, so that a flood cannot slow down the scrape that would show it."""
_FAILURES_READ = 5000


def _count(rows: str) -> str:
    return f"(SELECT count(*) FROM (SELECT FROM {rows} LIMIT {COUNT_LIMIT}) counted)"


def _seconds(since: str, now: str = "ns.clock()") -> str:
    return f"extract(epoch FROM {now} - ({since}))::float8"


# The lanes of a paused run stay ready, but nobody is late with them.
_READY = """ns.lanes WHERE job = j.name AND state = 'ready'
            AND run_id NOT IN (SELECT id FROM ns.runs WHERE state = 'paused') ORDER BY due_at"""
_JOBS = f"""
    WITH failure AS (
        SELECT job, count(*) AS runs
        FROM (SELECT job, finished_at FROM ns.runs WHERE state = 'failed' ORDER BY id DESC LIMIT {_FAILURES_READ}) r
        WHERE finished_at > (SELECT ns.clock()) - interval '1 hour' GROUP BY job
    )
    SELECT name, queue, paused,
           (SELECT count(*) FROM ns.workers w WHERE j.name = ANY (w.jobs) AND w.expires_at > clock_timestamp()),
           {_count(_READY)}, greatest(0, {_seconds(f"SELECT due_at FROM {_READY} LIMIT 1")}), coalesce(failure.runs, 0)
    FROM ns.jobs j LEFT JOIN failure ON failure.job = j.name ORDER BY name
"""
_OLDEST_UNSENT = """
    SELECT min((SELECT created_at FROM ns.outbox WHERE kind = k ORDER BY id LIMIT 1))
    FROM unnest(ARRAY['work', 'status', 'dead-letter']) k
"""
_TOTALS = f"""
    SELECT {_count("ns.runs WHERE state = 'running' ORDER BY id")} AS running_runs,
           {_count("ns.runs WHERE state = 'paused' ORDER BY id")} AS paused_runs,
           {_count("ns.lanes WHERE state = 'waiting' ORDER BY due_at")} AS waiting_lanes,
           {_count("ns.dead_letters WHERE state = 'open' ORDER BY created_at")} AS open_dead_letters,
           {_count("ns.parked_events")} AS parked_events,
           {_seconds("SELECT heartbeat_at FROM ns.leader", "clock_timestamp()")} AS heartbeat_age,
           greatest(0, {_seconds(_OLDEST_UNSENT, "clock_timestamp()")}) AS outbox_age,
           greatest(0, {_seconds("SELECT min(due_at) FROM ns.lanes WHERE state = 'waiting'")}) AS timer_lag,
           {_count("ns.schedules WHERE error IS NOT NULL AND NOT removed")} AS broken_schedules,
           (SELECT problem FROM ns.schedule_file WHERE problem_until > clock_timestamp()) AS schedule_file_problem,
           ARRAY(SELECT unnest(queues) FROM ns.workers WHERE expires_at > clock_timestamp()) AS served_queues,
           count(*) AS workers, coalesce(sum(concurrency), 0) AS slots, coalesce(sum(busy), 0) AS busy_slots
    FROM ns.workers WHERE expires_at > clock_timestamp()
"""


class JobVitals(NamedTuple):
    job: str
    queue: str
    paused: bool
    workers: int
    ready_lanes: int
    backlog_age: float
    failed_last_hour: int


class Breaker(NamedTuple):
    resource: str
    is_open: bool
    last_error: str | None


@dataclass
class Vitals:
    """Ages are in seconds. `heartbeat_age` is None until a core has consumed one."""

    jobs: list[JobVitals]
    breakers: list[Breaker]
    running_runs: int
    paused_runs: int
    waiting_lanes: int
    open_dead_letters: int
    parked_events: int
    heartbeat_age: float | None
    outbox_age: float
    timer_lag: float
    broken_schedules: int
    schedule_file_problem: str | None
    served_queues: list[str]
    """Each queue once for every live worker that serves it."""
    workers: int
    slots: int
    busy_slots: int


async def read_vitals(database: Database) -> Vitals:
    async with database.transaction() as queries:
        await prefer_indexes(queries)
        jobs = [JobVitals(*row) for row in await queries.fetch(_JOBS)]
        breakers = await queries.fetch("SELECT name, open_until IS NOT NULL, last_error FROM ns.resources ORDER BY 1")
        return Vitals(jobs, [Breaker(*row) for row in breakers], **dict((await queries.fetch(_TOTALS))[0]))


async def prefer_indexes(queries: Queries) -> None:
    """Until the transaction ends. A plan cached while a table was small would scan all of it later."""
    await queries.execute(
        "SELECT set_config('enable_seqscan', 'off', true), set_config('enable_bitmapscan', 'off', true),"
        " set_config('plan_cache_mode', 'force_custom_plan', true), set_config('jit', 'off', true)"
    )


class Server(NamedTuple):
    version: str
    is_standby: bool
    connections: int
    max_connections: int


async def read_server(queries: Queries) -> Server:
    rows = await queries.fetch(
        """
        SELECT split_part(current_setting('server_version'), ' ', 1), pg_is_in_recovery(),
               (SELECT sum(numbackends) FROM pg_stat_database), current_setting('max_connections')::int
        """
    )
    return Server(*rows[0])


async def ping(queries: Queries) -> None:
    await queries.execute("SELECT")
