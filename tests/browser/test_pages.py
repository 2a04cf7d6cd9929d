"""The console in real Chromium."""

import re
from dataclasses import replace

import uvicorn
from playwright.async_api import expect
from starlette.applications import Starlette
from starlette.routing import Mount

from orchestrator import App
from orchestrator.console import console_app
from orchestrator.runtime import alongside
from orchestrator.store.dead_letters import add_dead_letter
from tests.browser.jobs import MARKUP, SECRET
from tests.browser.serving import chromium, console
from tests.waiting import until

expect.set_options(timeout=30_000)


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


async def confirm(page, name):
    await button(page.locator("main"), name).first.click()
    await button(page.get_by_role("dialog"), name).click()


async def test_a_run_is_followed_paused_cancelled_and_replayed(settings, jobs):
    async with console(settings, jobs.app) as e, chromium() as page:
        run = await e.client.start("stepped", ids=range(40))
        await page.goto(e.url)
        await region(page, "Live runs").get_by_role("link", name="stepped").click()
        progress, buttons = region(page, "Progress"), page.locator("main .heading button")
        await expect(progress).to_contain_text("0 of 40")
        await expect(region(page, "Lanes")).to_contain_text("Running")
        await button(page, "Pause").focus()
        jobs.allow()
        await expect(progress).to_contain_text("10 of 40")
        await expect(progress).to_contain_text(re.compile(r"Rate[\d.]+/s.*Time left\d"))
        await page.keyboard.press("Enter")  # The updates have left the focus where it was.
        await expect(page.get_by_text("This run is paused")).to_be_visible()
        await expect(buttons).to_have_text(["Resume", "Cancel run"])
        await confirm(page, "Cancel run")
        await expect(buttons).to_have_text(["Replay"])
        jobs.allow(10)
        await confirm(page, "Replay")
        await expect(page.locator("h1")).to_contain_text("Completed")
        await expect(progress).to_contain_text("30 of 30")
        await expect(buttons).to_have_count(0)
        await region(page, "Details").get_by_role("link", name=run.run_id[-8:]).click()
        await expect(region(page, "Follow-ups")).to_contain_text("30 of 30")
        await expect(region(page, "Timeline").locator("strong")).to_have_text(["Cancelled", "Paused", "Started"])


async def test_a_job_is_started_from_its_form_and_shows_its_costs(settings, jobs):
    async with console(settings, jobs.app) as e, chromium() as page:
        await e.client.job("export")
        await page.goto(f"{e.url}/#/jobs")
        await button(page.get_by_role("row", name="export"), "Start").click()
        await page.get_by_label("Region").select_option("US")
        await page.get_by_label("Days").fill(str(2**60 + 1))
        await page.get_by_label("Dry Run").select_option(label="true")
        await page.get_by_label("Note").fill(MARKUP)
        await expect(page.get_by_label("Key optional")).to_have_attribute("type", "password")
        await page.get_by_label("Key optional").fill(SECRET)
        await page.get_by_label("Tags").fill("[1]")
        await button(page, "Start run").click()
        await expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("tags.0")
        await page.get_by_label("Tags").fill('["a"]')
        await button(page, "Start run").click()
        await expect(page.locator("h1")).to_contain_text("Completed")
        [got] = jobs.exports
        assert (got.region, got.days, got.dry_run, got.note, got.tags) == ("US", 2**60 + 1, True, MARKUP, ["a"])
        assert got.key.get_secret_value() == SECRET
        for text in (MARKUP, str(2**60 + 1), "********"):
            await expect(region(page, "Parameters")).to_contain_text(text)
        assert SECRET not in await page.content()

        await page.goto(f"{e.url}/#/jobs/picky")
        await button(page, "Start").click()
        await page.get_by_label("Ids").fill(f"7, 8\n{2**60 + 1}")
        await button(page, "Start run").click()
        await expect(page.locator("h1")).to_contain_text("Completed")
        assert sorted(jobs.ids) == [7, 8, 2**60 + 1]

        await page.goto(f"{e.url}/#/jobs/export")
        await expect(page.get_by_text("Pages use 3 of 2 queries")).to_be_visible()

        await e.run("doomed")  # It has no records to count.
        await page.goto(f"{e.url}/#/jobs/doomed")
        await expect(region(page, "Throughput")).to_contain_text("1 page")
        await expect(region(page, "Failures")).to_contain_text("1 failed run")


async def test_errors_stay_text_and_dead_letters_and_schedules_are_mended(settings, jobs):
    async with console(settings, jobs.app) as e, chromium() as page:
        run = await e.run("picky", ids=["fine", MARKUP], id=MARKUP)
        await e.run("fragile", ids=[0, 1, 2, 3])
        await e.client.set_schedule(f"a/{MARKUP}?#", "export", cron="0 0 29 2 *", params={"region": "EU"})
        await page.goto(f"{e.url}/#/runs/{run.run_id}")
        await region(page, "Errors by cause").locator("summary").click()
        await expect(region(page, "Errors by cause").locator("pre")).to_contain_text("Traceback")
        await expect(region(page, "Failed records").get_by_role("cell", name=MARKUP)).to_have_count(2)
        await expect(page.locator("main img")).to_have_count(0)

        await page.get_by_role("link", name="Overview").click()
        await expect(region(page, "Needs attention")).to_contain_text("3 dead letters to review")
        await page.get_by_role("link", name="Review").click()
        await page.get_by_role("link", name="Page 4 of fragile").click()
        await expect(region(page, "Reason")).to_contain_text(MARKUP)
        await confirm(page, "Discard")
        await expect(page.locator("h1")).to_contain_text("Discarded")
        await page.go_back()
        await page.get_by_label("Job").select_option("picky")
        await expect(page.get_by_text("No dead letters here")).to_be_visible()
        await page.get_by_label("Job").select_option("fragile")
        jobs.mended = True
        await confirm(page, "Replay all")
        await expect(page.get_by_role("status")).to_contain_text("Replayed 2 dead letters.")
        assert await e.client.dead_letters() == []

        await add_dead_letter(e.runtime.database, "command", "Not JSON")
        await page.get_by_label("Job").select_option("")
        await expect(page.get_by_role("row", name="Not JSON").get_by_role("button")).to_have_text(["Discard"])

        await page.get_by_role("link", name="Schedules").click()
        await button(page, "Disable").click()
        await expect(page.locator("tbody")).to_contain_text("Disabled")
        await page.get_by_role("link", name=MARKUP).click()
        await expect(page.locator("h1")).to_contain_text(MARKUP)
        await button(page, "Enable").click()
        await expect(page.locator("h1")).to_contain_text("Active")
        await button(page, "Run now").click()
        await expect(page.locator("h1")).to_contain_text("Completed")
        await page.go_back()
        await expect(region(page, "History")).to_contain_text("Completed")


async def test_keyboard_paging_themes_and_a_phone(settings, jobs):
    async with console(settings, jobs.app) as e, chromium(color_scheme="dark") as page:
        run = await e.run("fragile", ids=[0, 1], id="crm/" + "x" * 150)
        await e.client.set_schedule("long-" * 20, "export", cron="0 0 29 2 *", params={"region": "EU"})
        await e.client.start_many("export", [{"region": "EU"}] * 52)
        await page.goto(e.url)
        await expect(page.locator("h1")).to_have_text("Overview")
        await page.keyboard.type("gr")
        await expect(page.locator("h1")).to_have_text("Runs")
        await expect(page.locator("tbody tr")).to_have_count(50)
        await page.get_by_role("link", name="Next page").press("Enter")
        await expect(page.locator("tbody tr")).to_have_count(3)
        await page.keyboard.type("jjj")
        await page.keyboard.press("Enter")
        await expect(page.locator("h1")).to_contain_text("fragile")
        await page.keyboard.type("gr")
        await page.get_by_role("link", name="Cancelled").click()
        await expect(page.get_by_text("No run matches")).to_be_visible()
        await page.keyboard.type(f"/{run.command_id}\n")
        await expect(page).to_have_url(re.compile(run.run_id))

        await expect(page.locator("body")).to_have_css("background-color", "rgb(13, 16, 23)")
        await button(page, "Switch between light and dark").click()
        await page.reload()
        await expect(page.locator("body")).to_have_css("background-color", "rgb(246, 247, 249)")

        await page.set_viewport_size({"width": 360, "height": 740})
        for address in ("", "runs", "jobs", "jobs/fragile", "schedules", "dead-letters", f"runs/{run.run_id}"):
            await page.goto(f"{e.url}/#/{address}")
            await expect(page.locator("tbody tr").first).to_be_visible()
            too_wide = "[document.documentElement, ...document.querySelectorAll('.card')].some(wide)"
            assert not await page.evaluate(too_wide.replace("wide", "e => e.scrollWidth > e.clientWidth")), address


async def test_signing_in_under_a_prefix_with_empty_pages_and_a_lost_server(settings):
    settings = replace(settings, console_token="all-powerful", console_read_token="look-only")
    async with console(settings, App()) as e, chromium() as page:
        app = Starlette(routes=[Mount("/admin/ops", console_app(e.client))])
        server = uvicorn.Server(uvicorn.Config(app, port=0, log_config=None, lifespan="off"))

        async def sign_in(token):
            await page.get_by_label("Token").fill(token)
            await button(page, "Sign in").click()

        async def visit():
            await until(lambda: server.started)
            await page.goto(f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}/admin/ops")
            await sign_in("wrong")
            await expect(page.get_by_text("That token was not accepted.")).to_be_visible()
            await sign_in("look-only")
            for name, command in (("Runs", "start"), ("Jobs", "dev"), ("Schedules", "schedules"), ("Dead", "runs")):
                await page.get_by_role("navigation", name="Sections").get_by_role("link", name=name).click()
                await expect(page.locator(".empty")).to_contain_text(f"orchestrator {command}")

            await e.client.set_schedule("nightly", "later", every="1d")
            await page.get_by_role("link", name="Schedules").click()
            await expect(page.get_by_role("link", name="nightly")).to_be_visible()
            await expect(page.locator("main button")).to_have_count(0)
            await button(page, "Sign out").click()
            await sign_in("all-powerful")
            await expect(button(page, "Disable")).to_be_visible()

            server.should_exit = True
            await expect(page.get_by_role("alert")).to_contain_text("may be out of date")
            await expect(page.get_by_role("link", name="nightly")).to_be_visible()

        await alongside(visit(), server.serve())
