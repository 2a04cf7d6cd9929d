"""Photographs every page of a busy deployment: `python -m tests.browser.screenshots FOLDER`.

The runs are real, and the charts' past hour is made up. docs/images/console.png is its `overview-light.png`.
"""

import asyncio
import sys
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, SecretStr

from orchestrator import App, Ids, Page, Retry, RetryableError, TerminalError
from orchestrator.settings import Settings
from tests.browser.serving import chromium, console
from tests.servers.postgres import provide_postgres
from tests.waiting import until

app = App()


class Export(BaseModel):
    region: Literal["EU", "US"]
    days: int = Field(30, ge=1, description="How far back to look.")
    api_key: SecretStr | None = None
    dry_run: bool = False


@app.job(source=Ids(), page_size=200, lanes=4, retry=Retry(attempts=2, delay="100ms"))
async def enrich_accounts(page: Page) -> None:
    """Adds each account's industry, from the vendor."""
    await asyncio.sleep(1)
    if (page.lane, page.number) == (1, 2):
        raise RetryableError("The vendor answered 502 Bad Gateway")
    for account in page.records:
        if account % 97 == 0:
            page.fail(account, "Unknown to the vendor")


@app.job(source=Ids(), page_size=500)
async def reindex_products(page: Page) -> None:
    """Rebuilds the search index."""
    await asyncio.sleep(0.7)


@app.job(uses=app.resource("billing-api", rate="50/s", concurrency=8, breaker_failures=1))
async def sync_invoices(page: Page) -> None:
    """Sends new invoices to billing."""
    raise ConnectionError("billing.example.com refused the connection")


@app.job()
async def export_orders(page: Page[None, Export]) -> None:
    """Writes a region's orders to the warehouse."""
    if page.params.region == "US":
        raise TerminalError("The bucket orders-us does not exist")


_PAST_HOUR = """
    INSERT INTO ns.job_stats
    SELECT date_trunc('minute', now()) - n * interval '1 minute', 'enrich_accounts', 150,
           24000 + 9000 * sin(n / 7.0) + 4000 * random(), (80 + 220 * (n BETWEEN 21 AND 24)::int) * random(),
           2500 * random(), 3 * random() + 25 * (n < 5)::int, 140, 1.4, 150, 24000
    FROM generate_series(1, 60) n
"""


async def main(database_url: str, folder: Path) -> None:
    async with console(Settings(database_url=database_url), app) as e, chromium() as page:
        client = e.client
        await e.runtime.database.execute(_PAST_HOUR)
        await client.set_schedule("nightly-export", "export_orders", cron="0 2 * * *", params={"region": "EU"})
        await client.set_schedule("invoices", "sync_invoices", every="15 minutes", enabled=False)
        await client.wait(await client.trigger_schedule("nightly-export"))
        await client.start("reindex_products", ids=range(40_000), id="deploy-5121")
        await client.trigger_schedule("invoices")
        run = await client.start("enrich_accounts", ids=range(1, 40_001), id="crm-42")
        await until(lambda: client.dead_letters())
        await e.runtime.database.execute("UPDATE ns.workers SET name = 'worker-1'")

        async def far_along() -> bool:
            return (await client.get(run)).success > 8000

        await until(far_along, 60)
        pages = {"overview": "", "run": f"runs/{run.id}", "runs": "runs", "jobs": "jobs", "job": "jobs/enrich_accounts"}
        pages |= {"schedules": "schedules", "dead-letters": "dead-letters"}
        for look, width, scheme in (("light", 1280, "light"), ("dark", 1280, "dark"), ("phone", 390, "light")):
            await page.set_viewport_size({"width": width, "height": 930})
            await page.emulate_media(color_scheme=scheme)
            for name, address in pages.items():
                await page.goto(f"{e.url}/#/{address}")
                await page.locator("tbody tr").first.wait_for()
                whole = (name, look) != ("overview", "light")
                await page.screenshot(path=folder / f"{name}-{look}.png", full_page=whole)
        await page.goto(f"{e.url}/#/jobs/export_orders")
        await page.get_by_role("button", name="Start").click()
        await page.screenshot(path=folder / "start-phone.png")


if __name__ == "__main__":
    with provide_postgres() as url:
        asyncio.run(main(url, Path(sys.argv[1])))
