"""Fills in each account's industry from a vendor's bulk API."""

import os
from collections.abc import AsyncIterator

from httpx2 import AsyncClient
from pydantic import BaseModel

from orchestrator import App, Delivery, JobStatus, Page, Retry, Table

app = App()


class Account(BaseModel):
    id: int
    name: str


@app.lifespan
async def vendor() -> AsyncIterator[AsyncClient]:
    """Opened once in each process. Handlers get it as `page.context`."""
    async with AsyncClient(base_url=os.environ.get("VENDOR_URL", "http://127.0.0.1:8900"), timeout=30) as http:
        yield http


@app.job(
    source=Table("account", key="id", where="industry IS NULL"),
    page_size=500,
    lanes=8,  # eight ranges of ids, worked on side by side
    retry=Retry(attempts=6, delay="1s"),
    split=True,  # the call is safe to repeat, so a refused page may be halved to find its bad record
)
async def enrich_accounts(page: Page[Account]) -> None:
    """Looks up the industry of every account that has none."""
    reply = await page.context.post(
        "/bulk",
        json=[account.model_dump() for account in page.records],
        headers={"Idempotency-Key": page.idempotency_key},  # the same on a retry, so the vendor bills once
    )
    reply.raise_for_status()  # a 5xx or 429 comes back after a backoff; a 422 splits the page
    industries = {row["id"]: row["industry"] for row in reply.json()}

    # Written in the same transaction as the cursor: exactly once, even if this process is killed.
    page.update("account", [{"id": id, "industry": industry} for id, industry in industries.items()])
    for account in page.records:
        if account.id not in industries:
            page.fail(account, "Unknown to the vendor")


@app.subscriber(phases={"Completed", "Failed"}, start="beginning")
async def record_outcome(status: JobStatus, delivery: Delivery) -> None:
    """Hears of every run's end, in a consumer group of its own. Its write happens once, however often it hears."""
    delivery.insert("run_outcome", [status.model_dump(include={"run_id", "phase", "success", "failed"})])
