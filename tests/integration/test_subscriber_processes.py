"""`orchestrator subscriber` as real processes on Kafka: replicas, rebalances and kills."""

from dataclasses import replace
from signal import SIGKILL

from tests.processes import Processes
from tests.subscribing import new_run, stage, status
from tests.waiting import until

APP = """
import asyncio, os, time
from orchestrator import App, Retry

app = App()

@app.subscriber(retry=Retry(attempts=5, delay="10ms"))
async def record(status, delivery):
    if status.sequence == 2 and delivery.attempt == 1 and status.run_id < "8":
        raise RuntimeError("so that some runs are parked")
    if status.sequence == 2 and os.environ.get("HANG"):
        print("hanging on attempt", delivery.attempt)
        await asyncio.Event().wait()
    time.sleep(0.001)
    delivery.insert("log", {"run_id": status.run_id, "sequence": status.sequence, "pid": os.getpid()})
"""


async def test_replicas_share_the_load_and_a_kill_loses_and_repeats_nothing(kafka_settings, tmp_path):
    (tmp_path / "jobs.py").write_text(APP)
    settings, runs = replace(kafka_settings, lease=1), [new_run() for _ in range(48)]
    async with stage(settings) as s:
        await s.database.execute("CREATE TABLE log (n serial, run_id text, sequence int, pid int)")
        with Processes(settings, tmp_path) as processes:
            doomed = processes.start("subscriber", "jobs:app", env={"HANG": "1"})
            survivor = processes.start("subscriber", "jobs:app")
            await s.until_count("ns.subscribers", 1)

            async def both_work():
                await s.publish(*[status(new_run(), 9) for _ in range(8)])
                recent = "SELECT count(DISTINCT pid) FROM (SELECT pid FROM log ORDER BY n DESC LIMIT 16) recent"
                return await s.database.fetchval(recent) == 2

            await until(both_work, 90)
            await s.publish(*[status(run, sequence) for sequence in range(1, 6) for run in runs])
            await doomed.logged("hanging on attempt 1")  # from the topic
            await doomed.logged("hanging on attempt 2")  # under a claim on a parked run
            await doomed.stop(SIGKILL)
            await s.until_count("log WHERE sequence = 5", len(runs))
            await s.until_count("ns.parked_runs", 0)
            assert await survivor.stop() == 0
        stories = await s.rows("SELECT array_agg(sequence ORDER BY n) FROM log WHERE sequence < 9 GROUP BY run_id")
        assert stories == [([1, 2, 3, 4, 5],)] * len(runs)
        assert await s.count("ns.dead_letters") == 0


async def test_with_nothing_to_run_it_says_so(kafka_settings, tmp_path):
    with Processes(kafka_settings, tmp_path) as processes:
        assert "There is nothing to run" in (await processes.run("subscriber", code=1)).stderr


THREADS = """
import os, sys, threading
from orchestrator import App, Retry

app = App()

@app.subscriber(retry=Retry(attempts=1), timeout="1h")
def notify(status):
    print("called for", status.job)
    if status.job == "exit":
        sys.exit(3)
    if os.environ.get("HANG"):
        threading.Event().wait()
"""


async def test_a_thread_can_neither_end_the_process_nor_keep_it_past_the_grace(kafka_settings, tmp_path):
    (tmp_path / "jobs.py").write_text(THREADS)
    settings, run = replace(kafka_settings, shutdown_grace=0.1), new_run()
    async with stage(settings) as s:
        with Processes(settings, tmp_path) as processes:
            hung = processes.start("subscriber", "jobs:app", env={"HANG": "1"})
            await hung.logged("notify is running")
            await s.publish(status(run, 1, job="exit"), status(run, 2, job="hang"))
            await hung.logged("called for hang")
            assert await hung.stop() == 0
            await processes.start("subscriber", "jobs:app").logged("called for hang")
        assert await s.rows("SELECT job, reason FROM ns.dead_letters") == [("exit", "SystemExit: 3")]
