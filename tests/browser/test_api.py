"""The HTTP API, over a real socket."""

import asyncio
import inspect
import json

import jsonschema_rs

from orchestrator import App, Client
from orchestrator.console.api import ENDPOINTS
from orchestrator.console.app import MAX_BODY
from orchestrator.console.openapi import openapi_document
from orchestrator.store.catalog import register_job
from orchestrator.testing import Clock
from tests.browser.jobs import MARKUP, SECRET
from tests.browser.serving import console
from tests.waiting import until

DOCUMENT = openapi_document(ENDPOINTS)


class Api:
    """Checks every answer against the OpenAPI document, and that no secret is in it."""

    def __init__(self, http):
        self.http = http

    async def __call__(self, method, template, *values, **arguments):
        address = template
        for value in values:
            address = address[: address.index("{")] + value + address[address.index("}") + 1 :]
        reply = await self.http.request(method, address, **{"params" if method == "GET" else "json": arguments})
        assert reply.status_code == 200, reply.text
        assert SECRET not in reply.text
        content = DOCUMENT["paths"][f"/api{template}"][method.lower()]["responses"]["200"]["content"]
        schema = content["application/json"]["schema"] | {"components": DOCUMENT["components"]}
        jsonschema_rs.validate(schema, reply.json())
        return reply.json()


def test_every_client_operation_has_a_described_endpoint():
    operations = {name for name, _ in inspect.getmembers(Client, inspect.isfunction) if not name.startswith("_")}
    assert {endpoint.covers for endpoint in ENDPOINTS} - {None} == operations
    described = [operation for methods in DOCUMENT["paths"].values() for operation in methods.values()]
    assert len({operation["operationId"] for operation in described if operation["description"]}) == len(ENDPOINTS)


async def test_runs_are_started_found_steered_and_replayed(settings, jobs):
    async with console(settings, jobs.app) as e:
        api = Api(e.http)
        run = await api("POST", "/runs", job="stepped", ids=list(range(30)), id="crm/42 ?")
        run_id = run["run_id"]
        assert (await api("POST", "/runs", job="stepped", ids=list(range(30)), id="crm/42 ?"))["run_id"] == run_id
        assert (await api("GET", "/commands/{command_id}", "crm/42%20%3F"))["run_id"] == run_id
        for text in ("crm/42 ?", run_id, run_id[-8:].upper()):
            assert (await api("GET", "/search", text=text))["run_id"] == run_id
        assert (await api("GET", "/runs/{run}/wait", run_id, timeout=0))["finished_at"] is None
        for verb, state, actions in (
            ("pause", "paused", ["resume", "cancel"]),
            ("resume", "running", ["pause", "cancel"]),
            ("cancel", "cancelled", ["replay"]),
        ):
            assert (await api("POST", f"/runs/{{run}}/{verb}", run_id))["state"] == state
            assert (await api("GET", "/runs/{run}/story", run_id))["actions"] == actions
        assert [one["event"] for one in await api("GET", "/runs/{run}/timeline", run_id)] == ["Resumed", "Paused"]
        jobs.allow(10)
        replay = await api("POST", "/runs/{run}/replay", run_id)
        assert (await api("GET", "/runs/{run}/wait", replay["run_id"]))["success"] == 30
        for ended in (run_id, replay["run_id"]):
            assert (await api("GET", "/runs/{run}/story", ended))["actions"] == []

        await api("POST", "/runs", job="picky", ids=["a", MARKUP, "<b>"], id="p")
        await api("GET", "/runs/{run}/wait", "p")
        [first] = await api("GET", "/runs/{run}/errors", "p", limit=1)
        assert [error["key"] for error in await api("GET", "/runs/{run}/errors", "p", after=first["id"])] == [MARKUP]
        assert [cause["records"] for cause in await api("GET", "/runs/{run}/causes", "p")] == [2]

        batch = await api("POST", "/batches", job="export", params=[{"region": "EU", "key": SECRET}] * 3)
        newest = await api("GET", "/runs", job="export", limit=2)
        rest = await api("GET", "/runs", job="export", before=newest[-1]["run_id"])
        assert [run["run_id"] for run in newest + rest] == [run["run_id"] for run in reversed(batch)]
        assert newest[0]["params"] == {"region": "EU", "key": "********"}
        await until(lambda: jobs.exports)
        assert jobs.exports[0].key.get_secret_value() == SECRET


async def test_jobs_schedules_and_dead_letters(settings, jobs):
    async with console(settings, jobs.app) as e:
        api = Api(e.http)
        await e.run("fragile", ids=[0, 1, 2, 3])
        one, two, _ = await api("GET", "/dead-letters", job="fragile")
        jobs.mended = True
        assert (await api("POST", "/dead-letters/{id}/discard", one["id"]))["state"] == "discarded"
        assert (await api("POST", "/dead-letters/{id}/replay", two["id"]))["replay_id"]
        assert (await api("POST", "/dead-letters/resolve", action="discard", job="export"))["done"] == 0
        assert await api("POST", "/dead-letters/resolve", action="replay") == {"done": 1, "refused": []}
        assert len(await api("GET", "/dead-letters", state="all")) == 3
        assert "payload" not in await api("GET", "/dead-letters/{id}", one["id"])

        assert len(await api("GET", "/jobs")) == len(jobs.app.jobs)
        assert (await api("POST", "/jobs/{name}/pause", "export"))["paused"]
        assert not (await api("POST", "/jobs/{name}/resume", "export"))["paused"]
        fields = (await api("GET", "/jobs/{name}", "export"))["definition"]["params_schema"]["properties"]
        assert (fields["days"]["default"], fields["api_token"]["writeOnly"]) == (30, True)

        name, params = "eu/enable", {"region": "EU", "key": SECRET}
        await api("PUT", "/schedules/{name}", name, job="export", cron="0 0 29 2 *", params=params)
        assert (await api("POST", "/schedules/{name}/disable", name))["state"] == "disabled"
        assert (await api("POST", "/schedules/{name}/enable", name))["state"] == "active"
        run = await api("POST", "/schedules/{name}/trigger", name)
        assert (await api("GET", "/schedules/{name}", name))["last_run_id"] == run["run_id"]
        assert (await api("DELETE", "/schedules/{name}", name))["state"] == "removed"
        applied = await api("PUT", "/schedules", schedules={"typo": {"job": "export", "every": "1 fortnigt"}})
        assert list(applied["errors"]) == ["typo"]
        assert [one["name"] for one in await api("GET", "/schedules", search="TYP")] == ["typo"]
        assert await api("GET", "/schedule-count") == 2
        assert await api("GET", "/schedule-file") == {"problem": None}
        assert "typo" in [problem["schedule"] for problem in (await api("GET", "/overview"))["problems"]]


async def test_events_follow_a_run_to_its_end_and_do_not_hold_up_a_stop(settings, jobs):
    async def events(http, run):
        async with http.stream("GET", f"/runs/{run.run_id}/events") as reply:
            assert reply.headers["content-type"].startswith("text/event-stream")
            async for line in reply.aiter_lines():
                if line.startswith("data: "):
                    yield json.loads(line[6:])

    async with console(settings, jobs.app) as e:
        seen = {}
        async for run in events(e.http, await e.client.start("stepped", ids=range(30))):
            if run["success"] not in seen and run["success"] < 30:
                jobs.allow()
            seen[run["success"]] = run["phase"]
        assert (list(seen), seen[30]) == ([0, 10, 20, 30], "Completed")

        for last_seen, status in ((run["sequence"], 204), (run["sequence"] - 1, 200)):
            again = await e.http.get(f"/runs/{run['run_id']}/events", headers={"Last-Event-ID": str(last_seen)})
            assert again.status_code == status

        endless = events(e.http, await e.client.start("export", {"region": "EU"}, delay="1h"))
        await anext(endless)
        e.runtime.stopping.set()
        assert [run async for run in endless] == []  # A stream that was cut off would raise.


async def test_bad_requests_are_refused_with_the_cause(settings, jobs):
    async with console(settings, jobs.app) as e:
        ended = await e.run("export", {"region": "EU"})
        for method, address, body, status, words in (
            ("POST", "/runs", "{", 400, "Invalid JSON"),
            ("POST", "/runs", "[" * 100_000, 400, "Invalid JSON"),
            ("POST", "/runs", "{}", 400, "job: Field required"),
            ("POST", "/runs", '{"job": "export", "parms": {}}', 400, "parms"),
            ("POST", "/runs", f'{{"job": "export", "params": "{SECRET}"}}', 400, "params"),
            ("POST", "/runs", f'{{"job": "export", "params": {{"region": "{SECRET}"}}}}', 400, "region"),
            ("POST", "/runs", '{"job": "stepped", "ids": [{}]}', 400, "id"),
            ("POST", "/runs", '{"job": "stepped", "ids": [1], "id": "a\\u0000"}', 400, "id"),
            ("POST", "/runs", '{"job": "stepped", "ids": [1], "delay": "soon"}', 400, "not a duration"),
            ("POST", "/dead-letters/resolve?job=x", '{"action": "discard"}', 400, "JSON body"),
            ("POST", f"/runs/{ended.run_id}/pause", "", 409, "has ended"),
            ("GET", f"/runs/{ended.run_id}/pause", "", 405, "Not Allowed"),
            ("GET", f"/runs/{ended.run_id}/errors?after={10**30}", "", 400, "out of range"),
            ("GET", "/runs?state=runing", "", 400, "Did you mean 'running'"),
            ("GET", "/runs?limit=1000000", "", 400, "limit"),
            ("GET", "/runs?jbo=x", "", 400, "jbo"),
            ("GET", "/runs/%00'", "", 404, "No run"),
            ("GET", "/search?text=0123abcd", "", 404, "No run"),
            ("GET", "/runs/none/events", "", 404, "No run"),
            ("GET", "/jobs/exprot", "", 404, "Did you mean 'export'"),
            ("GET", "/throughput?job=%00", "", 400, "cannot be stored"),
            ("GET", "/nothing", "", 404, "openapi.json"),
        ):
            reply = await e.http.request(method, address, content=body)
            assert (reply.status_code, words in reply.json()["error"]) == (status, True), (address, reply.text)
            assert SECRET not in reply.text

        reader, writer = await asyncio.open_connection(*e.url.removeprefix("http://").split(":"))
        writer.write(f"POST /api/runs HTTP/1.1\r\nHost: localhost\r\nContent-Length: {MAX_BODY + 1}\r\n\r\n".encode())
        assert b" 413 " in await reader.readline()
        writer.close()
        assert len(await e.client.runs()) == 1


async def test_a_run_that_is_not_moving_says_why(settings, jobs):
    async with console(settings, jobs.app, concurrency=1) as e:
        api = Api(e.http)

        async def held(run, kind):
            async def holdup():
                found = (await api("GET", "/runs/{run}/story", run.run_id))["holdup"]
                return found if found and found["kind"] == kind else None

            return await until(holdup, message=kind)

        later = await e.client.start("export", {"region": "EU"}, delay="1h")
        assert (await held(later, "waiting"))["until"]
        await e.client.pause_job("export")
        await held(later, "job_paused")
        await held(await e.client.pause(later), "paused")

        retrying = await e.client.start("patient")
        await until(lambda: api("GET", "/runs/{run}/timeline", retrying.run_id))
        holdup = await held(retrying, "waiting")
        assert (holdup["title"], holdup["cause"]) == ("Waiting for attempt 2", "Not today")

        await register_job(e.runtime.database, "orphan", "default", (await e.client.job("patient")).definition)
        await held(await e.client.start("orphan"), "no_worker")

        billed = await e.client.start_many("billed", [{}] * 3)
        assert "Billing is down" in (await held(billed[0], "breaker"))["cause"]
        overview = await api("GET", "/overview")
        assert {"no_worker", "breaker", "job_paused"} <= {problem["kind"] for problem in overview["problems"]}
        assert (overview["live"][0]["holdup"]["level"], overview["live"][-1]["run"]["state"]) == ("error", "paused")
        for run in billed:
            await e.client.cancel(run)

        slow = await e.client.start("stepped", ids=[1])

        async def under_way():
            [lane] = (await api("GET", "/runs/{run}/story", slow.run_id))["lanes"]
            return lane["state"] == "running"

        await until(under_way)
        queued = await e.client.start("picky", ids=[1])
        await (await Clock.install(e.runtime.database)).advance("2m")
        await held(slow, "slow_page")
        await held(queued, "queued")


async def test_the_overview_finds_an_old_stuck_run_behind_a_crowd(settings, jobs):
    async with console(settings, jobs.app) as e:
        api = Api(e.http)
        stuck = await e.client.start("patient")
        await until(lambda: api("GET", "/runs/{run}/timeline", stuck.run_id))
        await e.client.pause_job("export")
        for crowd in (110, 110):  # The oldest and the newest overlap, and then do not.
            await e.client.start_many("export", [{"region": "EU"}] * crowd)
            overview = await api("GET", "/overview")
            shown = [row["run"]["run_id"] for row in overview["live"]]
            assert shown[0] == stuck.run_id and len(set(shown)) == 10
            worst = overview["problems"][0]
            assert (worst["kind"], worst["run_id"], worst["cause"]) == ("held", stuck.run_id, "Not today")


async def test_the_overview_notices_that_core_is_down(settings, jobs):
    async with console(settings, jobs.app, core=lambda runtime: runtime.stopping.wait()) as e:
        api = Api(e.http)
        run = await e.client.start("export", {"region": "EU"}, delay="1m")
        await e.runtime.database.execute("UPDATE ns.outbox SET created_at = created_at - interval '1 minute'")
        await (await Clock.install(e.runtime.database)).advance("2m")
        assert [problem["kind"] for problem in (await api("GET", "/overview"))["problems"]] == ["no_core", "outbox"]

        async def blames_core():
            return (await api("GET", "/runs/{run}/story", run.run_id))["holdup"]["kind"] == "no_core"

        await until(blames_core)


async def test_a_lost_worker_and_a_retry_after_are_named(settings, jobs):
    async with console(settings, jobs.app, core=lambda runtime: runtime.stopping.wait()) as e:
        api, change = Api(e.http), e.runtime.database.execute
        run = await e.client.start("billed", delay="1h")
        await change("UPDATE ns.resources SET blocked_until = now() + interval '1 hour'")
        assert (await api("GET", "/runs/{run}/story", run.run_id))["holdup"]["kind"] == "rate_limit"
        await change("UPDATE ns.lanes SET state = 'running', worker = gen_random_uuid()")
        assert (await api("GET", "/runs/{run}/story", run.run_id))["holdup"]["kind"] == "worker_lost"


async def test_usage_is_summed_over_its_window(settings):
    async with console(settings, App()) as e:
        api = Api(e.http)
        await e.runtime.database.execute(
            """
            INSERT INTO ns.job_stats
            SELECT date_trunc('minute', now()) - ago * interval '1 minute', job, 2, 10, 1, 0, 1, 3, ago, 4, 6
            FROM unnest(ARRAY[5, 30, 200, 2000]) ago, unnest(ARRAY['a', 'b']) job
            """
        )
        for query, success in (({}, 40), ({"job": "a"}, 20), ({"hours": 24}, 60)):
            buckets = await api("GET", "/throughput", **query)
            assert (len(buckets), sum(bucket["success"] for bucket in buckets)) == (60, success)
        usage = (await api("GET", "/usage"))[0]
        assert (usage["pages"], usage["max_seconds"], usage["queries"], usage["rows_written"]) == (6, 200, 12, 18)
