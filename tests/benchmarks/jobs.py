"""One backfill, written in each of the ways that the job model allows, and a few other loads."""

import asyncio
import time

from pydantic import BaseModel

from orchestrator import App, Batch, Fetch, Ids, Page, Snooze, Table

PAGE_SIZE, LANES = 500, 4
app = App()
backfill = app.job(source=Table("bench"), page_size=PAGE_SIZE, lanes=LANES)


class Row(BaseModel):
    id: int
    email: str
    score: int | None


def scored(rows):
    return [{"id": row["id"], "score": len(row["email"])} for row in rows]


@backfill
async def plain(page: Page):
    page.update("bench", scored(page.records))


@backfill
async def typed(page: Page[Row]):
    page.update("bench", [{"id": row.id, "score": len(row.email)} for row in page.records])


@backfill
def threaded(page: Page):
    page.update("bench", scored(page.records))


@backfill
async def each(page: Page):
    async def one(row):
        page.update("bench", {"id": row["id"], "score": len(row["email"])})

    await page.each(one)


@backfill
async def marked_bad(page: Page):
    page.update("bench", scored(page.records))
    for row in page.records:
        if row["id"] % 100 == 0 and row["score"] is None:
            page.fail(row, "unknown to the vendor")


@backfill
async def refused_bad(page: Page):
    page.update("bench", [{"id": row["id"], "score": 1 if row["id"] % 100 else -1} for row in page.records])


@backfill
async def all_bad(page: Page):
    for row in page.records:
        if row["score"] is None:
            page.fail(row, "not scored yet")


@app.job(source=Ids(), page_size=PAGE_SIZE, lanes=LANES)
async def ids(page: Page):
    page.update("bench", [{"id": id, "score": 1} for id in page.records])


async def pages(request):
    first, stop = request.cursor or request.params["first"], request.params["stop"]
    records = [{"id": id, "email": f"user{id}@example.com"} for id in range(first, min(first + request.limit, stop))]
    return Batch(records, first + request.limit if first + request.limit < stop else None)


@app.job(source=Fetch(pages), page_size=PAGE_SIZE)
async def fetched(page: Page):
    page.update("bench", scored(page.records))


@app.job(source=Table("bench"), page_size=PAGE_SIZE, lanes=LANES, uses=app.resource("r", rate=1e5, concurrency=8))
async def limited(page: Page):
    page.update("bench", scored(page.records))


@app.job()
async def nothing(page: Page):
    pass


@app.job()
async def sleeper(page: Page):
    raise Snooze("1h")


@app.job(source=Ids(), page_size=1, lanes=128)
async def waits(page: Page):
    await asyncio.sleep(0.1)


@app.job(source=Ids(), page_size=1, lanes=16)
async def computes(page: Page):
    until = time.thread_time() + 0.02
    while time.thread_time() < until:
        pass
