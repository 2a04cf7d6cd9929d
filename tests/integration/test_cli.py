"""The operations commands, as real processes beside a running engine."""

import asyncio
import csv
import io
import os
import re
import signal
import subprocess
from dataclasses import replace
from datetime import timedelta
from urllib.parse import urlsplit

import pytest
from pydantic import BaseModel

from orchestrator import App, Ids, Page, Retry, RetryableError, Table
from orchestrator.bus.base import COMMANDS
from orchestrator.cli.error_export import inert
from orchestrator.testing import Clock
from tests.engine import engine
from tests.processes import ORCHESTRATOR, Processes, environment
from tests.servers.ports import free_port
from tests.waiting import until

TABLES = """
CREATE TABLE account (id int PRIMARY KEY, touched int NOT NULL DEFAULT 0);
CREATE TABLE agent (code text PRIMARY KEY, touched int NOT NULL DEFAULT 0);
CREATE TABLE trouble (kind text);
INSERT INTO account SELECT generate_series(1, 100);
INSERT INTO agent VALUES ('007'), ('7'), ('12')
"""
app = App()


class Params(BaseModel):
    by: int = 1
    api_token: str = ""


@app.job(source=Table("account"), page_size=25, retry=Retry(attempts=1))
async def touch_accounts(page: Page[dict, Params]):
    """Counts a visit."""
    troubles = {row["kind"] for row in await page.fetch("SELECT kind FROM trouble")}
    if "page" in troubles and page.number <= 2:
        raise RetryableError("the vendor is down")
    page.update("account", [{"id": a["id"], "touched": a["touched"] + page.params.by} for a in page.records])
    for account in page.records:
        if "records" in troubles and account["id"] % 10 == 0:
            page.fail(account, f'=HYPERLINK("x") \x1b[2Jaccount {account["id"]} is closed')


@app.job(source=Table("agent", key="code"))
async def touch_agents(page: Page):
    page.update("agent", [{"code": agent["code"], "touched": 1} for agent in page.records])


@app.job(source=Ids(), page_size=2000)
async def refuse_all(page: Page[int]):
    for id in page.records:
        page.fail(id, "refused")


@app.job()
async def tidy(page: Page): ...


@app.job(source=Table("acount"))
async def misspelt(page: Page): ...


@pytest.fixture
def cli(settings, tmp_path):
    with Processes(settings, tmp_path) as processes:
        yield processes


@pytest.fixture
async def e(settings, database):
    async with database.acquire() as connection:
        await connection.execute(TABLES)
    async with engine(settings, app) as e:
        for job in app.jobs:
            await e.client.job(job)
        yield e


async def test_start_takes_its_options_and_repeats_nothing(e, cli):
    arguments = ("start", "touch_accounts", "--params", '{"by": 2, "api_token": "hunter2"}', "--id", "crm-1")
    arguments += ("--limit", 30, "--page-size", 10)
    run = (await cli.run(*arguments, "--wait", "--json")).json()
    assert (run["phase"], run["command_id"], run["success"], run["pages"]) == ("Completed", "crm-1", 30, 3)

    again, shown, listed = await asyncio.gather(
        cli.run(*arguments), cli.run("runs", "show", "crm-1"), cli.run("runs", "list", "--json")
    )
    assert f"Started nothing: the run {run['run_id']} has this --id" in again.stdout
    assert run["run_id"] in shown.stdout and "hunter2" not in shown.stdout + listed.stdout
    assert listed.json() == [run]
    assert await e.sql("SELECT touched, count(*) FROM account GROUP BY 1 ORDER BY 1") == [(0, 70), (2, 30)]


async def test_digits_in_a_file_suit_text_and_integer_keys(e, cli, tmp_path):
    (tmp_path / "my ids.csv").write_bytes(b"\xef\xbb\xbfName;Number\r\nBond;007\r\nSmith;12\r\n")
    from_file = ("--ids-file", "my ids.csv", "--ids-column", "Number", "--wait")
    await asyncio.gather(cli.run("start", "touch_agents", *from_file), cli.run("start", "touch_accounts", *from_file))
    assert await e.sql("SELECT code FROM agent WHERE touched > 0 ORDER BY 1") == [("007",), ("12",)]
    assert await e.sql("SELECT id FROM account WHERE touched > 0 ORDER BY 1") == [(7,), (12,)]

    piped = await cli.run("start", "touch_agents", "--ids-file", "-", "--wait", stdin="7\n8\n")
    assert "1 succeeded, 0 failed, 1 skipped" in piped.stdout
    assert await e.sql("SELECT touched FROM agent WHERE code = '7'") == [(1,)]


async def test_a_run_with_no_source_shows_no_counts_and_times_name_their_zone(e, cli, monkeypatch):
    monkeypatch.setenv("TZ", "JST-9")
    done, idle = await asyncio.gather(
        cli.run("start", "tidy", "--id", "a", "--wait"), cli.run("start", "touch_agents", "--limit", 0, "--wait")
    )
    assert re.search(r"Completed in [^:]+\.\n$", done.stdout) and "records" not in done.output
    assert "found no records" in idle.stderr
    listed, shown = await asyncio.gather(cli.run("runs", "list", "--job", "tidy"), cli.run("runs", "show", "a"))
    started = (await e.client.get("a")).created_at + timedelta(hours=9)
    assert listed.stdout.splitlines()[1].split()[1:] == f"tidy completed - 0 {started:%F %T} JST a".split()
    assert "success" not in shown.stdout


@pytest.mark.parametrize("redirection", ["<&-", "0>/dev/null"])
def test_ids_from_an_unreadable_standard_input_get_one_line(redirection):
    command = ["sh", "-c", f'"$@" {redirection}', "sh", *ORCHESTRATOR, "start", "tidy", "--ids-file", "-"]
    ended = subprocess.run(command, capture_output=True, text=True)
    (message,) = ended.stderr.splitlines()
    assert ended.returncode == 2 and "--ids-file" in message


async def test_a_later_run_is_paused_resumed_and_cancelled(e, cli):
    clock = await Clock.install(e.runtime.database)
    waiting = cli.start("start", "touch_accounts", "--delay", "1h", "--unique-key", "k", "--id", "a", "--wait")
    await waiting.logged("Started the run")
    paused, second, _ = await asyncio.gather(
        cli.run("runs", "pause", "a", "--json"),
        cli.run("start", "touch_accounts", "--unique-key", "k"),
        cli.run("start", "touch_agents", "--at", "2999-01-01 09:00", "--id", "b"),
    )
    assert paused.json()["phase"] == "Paused" and "has this --unique-key" in second.stdout
    await waiting.logged("Paused")
    assert await waiting.stop(signal.SIGINT) == 130
    assert "the run goes on" in waiting.stderr and "Traceback" not in waiting.stderr

    resumed, cancelled = await asyncio.gather(cli.run("runs", "resume", "a"), cli.run("runs", "cancel", "b", "--json"))
    assert "is running." in resumed.stdout and cancelled.json()["phase"] == "Cancelled"
    await clock.advance("61m")
    assert (await e.client.wait("a", timeout=60)).success == 100


async def test_record_errors_are_grouped_exported_and_replayed(e, cli):
    await e.sql("INSERT INTO trouble VALUES ('records')")
    await cli.run("start", "touch_accounts", "--id", "a", "--wait", code=3)
    grouped, causes, as_json, as_csv = await asyncio.gather(
        *(cli.run("runs", "errors", "a", *form) for form in ((), ("--json", "--causes"), ("--json",), ("--csv",)))
    )
    assert [line.split()[:2] for line in grouped.stdout.splitlines()[1:]] == [["10", "10"]]
    assert "\x1b" not in grouped.output + as_csv.output
    assert [cause["records"] for cause in causes.json()] == [10]
    rows = list(csv.DictReader(io.StringIO(as_csv.stdout)))
    assert [row["key"] for row in rows] == [error["key"] for error in as_json.json()] == [f"{n}0" for n in range(1, 11)]
    assert all(row[column].startswith("'=") for row in rows for column in ("cause", "message"))

    await e.sql("DELETE FROM trouble")
    replay = (await cli.run("runs", "replay", "a", "--wait", "--json")).json()
    again, no_errors, children = await asyncio.gather(
        cli.run("runs", "replay", "a"),
        cli.run("runs", "errors", replay["run_id"], "--json"),
        cli.run("runs", "list", "--parent", "a"),
    )
    assert "Started nothing" in again.stdout and no_errors.json() == [] and replay["run_id"] in children.stdout
    assert await e.sql("SELECT touched, count(*) FROM account GROUP BY 1") == [(1, 100)]


@pytest.mark.parametrize(
    ("text", "written"),
    [
        *((text, f"'{text}") for text in ("=1+1", "+1", "-1+1", "@SUM(1)", " =1", "\uff1d1")),
        ("a;=1+1", "a;'=1+1"),
        ("\t=1", "'\t'=1"),
        *((text, text) for text in ("-17", "007", "a=b", "a@example.org", "")),
    ],
)
def test_no_cell_is_a_formula(text, written):
    assert inert(text) == written


async def test_a_long_export_is_whole_and_ends_quietly_when_its_reader_leaves(e, cli, settings):
    run = await e.run(refuse_all, ids=range(4500))
    assert len((await cli.run("runs", "errors", run.run_id, "--json")).json()) == 4500

    reading, writing = os.pipe()
    os.close(reading)
    command = [*ORCHESTRATOR, "runs", "errors", run.run_id, "--csv"]
    options = {"env": environment(settings) | {"PYTHONUNBUFFERED": ""}, "stdout": writing, "stderr": subprocess.PIPE}
    ended = await asyncio.to_thread(subprocess.run, command, **options)
    os.close(writing)
    assert (ended.returncode, ended.stderr) == (1, b"")


async def test_a_paused_job_keeps_its_runs_waiting(e, cli):
    assert (await cli.run("jobs", "pause", "touch_agents", "--json")).json()["paused"] is True
    started, table, listed = await asyncio.gather(
        cli.run("start", "touch_agents", "--id", "a"), cli.run("jobs", "list"), cli.run("jobs", "list", "--json")
    )
    assert "orchestrator jobs resume touch_agents" in started.stderr and "Counts a visit." in table.stdout
    assert {job["job"]: job["paused"] for job in listed.json()} == {job: job == "touch_agents" for job in app.jobs}
    assert (await e.client.get("a")).pages == 0
    await cli.run("jobs", "resume", "touch_agents")
    assert (await e.client.wait("a", timeout=60)).success == 3


async def test_dead_letters_by_id_and_by_filter(e, cli):
    await e.sql("INSERT INTO trouble VALUES ('page')")
    await e.run(touch_accounts, id="a")
    await e.sql("DELETE FROM trouble")
    await e.runtime.bus.publish(COMMANDS, [(None, b"junk", [])])
    (junk,) = await until(lambda: e.client.dead_letters(kind="command"))

    pages, shown, table = await asyncio.gather(
        cli.run("dead-letters", "list", "--run", "a", "--json"),
        cli.run("dead-letters", "show", junk.id),
        cli.run("dead-letters", "list"),
    )
    assert [(letter["kind"], letter["records"]) for letter in pages.json()] == [("page", 25)] * 2
    assert "not JSON" in shown.stdout and len(table.stdout.splitlines()) == 4

    one = (await cli.run("dead-letters", "replay", pages.json()[0]["id"], "--json")).json()
    rest = await cli.run("dead-letters", "replay", "--all", "--json", code=1)
    assert junk.id in rest.stderr and "cannot be replayed" in rest.stderr
    for letter in (one, *rest.json()):
        assert (await e.client.wait(letter["replay_id"], timeout=60)).success == 25
    assert await e.sql("SELECT touched, count(*) FROM account GROUP BY 1") == [(1, 100)]

    assert f"{junk.id} is discarded" in (await cli.run("dead-letters", "discard", "--kind", "command")).stdout
    assert await e.client.dead_letters() == []


async def test_each_mistake_gets_one_helpful_line(e, cli, settings, tmp_path):
    (tmp_path / "jobs.py").write_text("from orchestrator import App\nmine = App()\n")
    url = urlsplit(settings.database_url)
    nobody_there = replace(settings, database_url=f"postgresql://u:hunter2@127.0.0.1:{free_port()}/x")
    mistakes = [
        ("dev job:app", "Did you mean 'jobs'", settings),
        ("worker jobs:app", "Use jobs:mine", settings),
        ("dev orchestrator.demo.app --schedules absent.toml", "Cannot read absent.toml", settings),
        ("core", "Set ORCHESTRATOR_KAFKA_SERVERS", settings),
        ("runs list", "No database is configured", replace(settings, database_url=None)),
        ("runs list", "Check ORCHESTRATOR_DATABASE_URL", nobody_there),
        ("runs list", "does not exist", replace(settings, database_url=url._replace(path="/absent").geturl())),
        ("migrate", "percent-encoded", replace(settings, database_url="postgresql://u:hunter2/x@127.0.0.1/x")),
        ("runs list", "orchestrator migrate", replace(settings, namespace="other")),
        ("runs show absent", "No run has the id", settings),
        ("start touch_acounts", "Did you mean 'touch_accounts'", replace(settings, job_grace=0.0)),
        ("start touch_accounts --parms {}", "Did you mean '--params'", settings),
        ("start touch_accounts --params {by:1}", "--params is not JSON", settings),
        ('start touch_accounts --params {"by":"x"}', "Invalid parameters", settings),
        ("start touch_accounts --ids-file absent.csv", "No such file", settings),
        ("start touch_accounts --ids-file -", "has no ids", settings),
        ("start touch_accounts --at tomorrow", "Write it like", settings),
        ("start refuse_all", "--ids-file", settings),
        ("dead-letters discard", "--all", settings),
    ]
    started = [cli.start(*line.split(), settings=own) for line, _, own in mistakes]
    for process, (line, remedy, _) in zip(started, mistakes, strict=True):
        assert await process.wait() in (1, 2), line
        (message,) = process.output.splitlines()
        assert message.startswith("Error: ") and remedy in message and "hunter2" not in message

    failed = await cli.run("start", "misspelt", "--wait", code=1)
    assert "The table 'acount' does not exist. Did you mean 'account'?" in failed.stdout
