"""A user's program, for mypy only. Each `type: ignore` marks a mistake that mypy must go on catching."""

from collections.abc import AsyncIterator
from datetime import datetime, timedelta
from typing import Any, assert_type

from pydantic import BaseModel

from orchestrator import (
    App,
    Batch,
    Budget,
    Client,
    Conflict,
    Delivery,
    Fetch,
    Finish,
    Ids,
    JobStatus,
    Page,
    Request,
    Retry,
    RetryableError,
    Run,
    Settings,
    Snooze,
    Table,
    TerminalError,
)
from orchestrator.testing import Engine, PageResult, StartEngine, run_finish, run_page

app = App()
vendor = app.resource("vendor", rate="5/s", concurrency=2, max_outage=timedelta(hours=1))


class Account(BaseModel):
    id: int
    name: str


class Params(BaseModel):
    region: str


@app.lifespan
async def lifespan() -> AsyncIterator[str]:
    yield "context"


@app.job(source=Table("account", key=("id",)), retry=Retry(delay=1), uses=vendor, budget=Budget(queries=3))
async def enrich(page: Page[Account, Params]) -> None:
    async def length(account: Account) -> int | None:
        return len(account.name) or None

    def upper(account: Account) -> str:
        return account.name.upper()

    assert_type(page.records, list[Account])
    assert_type(page.params, Params)
    assert_type(page.scheduled_for, datetime | None)
    assert_type(await page.each(length), list[int])
    assert_type(await page.each(upper, concurrency=2), list[str])
    assert_type(await page.fetch("SELECT $1", 1), list[dict[str, Any]])
    page.update("account", page.records)
    page.update("account", page.records[0])
    page.insert("log", {"account_id": 1}, owner="account_id")
    page.fail(page.records[0], "bad")
    page.skip(page.records[0])
    page.retry(page.records[0], after="1m")
    page.start(by_id, ids=[1], delay=5)
    page.params.regoin  # type: ignore[attr-defined]  # noqa: B018
    page.key_for()  # type: ignore[call-arg]


@enrich.finish
async def finish(step: Finish[Params]) -> None:
    assert_type(step.params.region, str)
    assert_type(step.total, int)
    raise Snooze("1m") if step.failed else RetryableError("later", after=3)


@app.job(source=Ids(), classify=lambda error: TerminalError(str(error)))
def by_id(page: Page[int]) -> None:
    assert_type(page.records, list[int])


async def read(request: Request) -> Batch:
    return Batch([{"id": request.cursor}], None, watermark=1)


@app.job(source=Fetch(read))
async def untyped(page: Page) -> None:
    page.upsert("contact", [{"id": record["id"]} for record in page.records])
    by_id(page)


@app.subscriber(phases={"Completed"}, jobs=[enrich, "other"])
async def notify(status: JobStatus, delivery: Delivery) -> None:
    assert_type(status.run_id, str)


async def main() -> None:
    async with Client(settings=Settings(namespace="mine")) as client:
        try:
            run = await client.start(enrich, Params(region="EU"), ids=range(3), delay="1m")
        except Conflict:
            return
        assert_type(await client.wait(run, timeout=5), Run)
        assert_type([error.key for error in await client.errors(run.run_id)], list[str])
        await client.start(main)  # type: ignore[arg-type]


async def check(start_engine: StartEngine) -> None:
    assert_type(await run_page(enrich, [Account(id=1, name="a")]), PageResult)
    assert_type((await run_finish(enrich)).rows("log"), list[dict[str, Any]])
    async with start_engine(app, setup="SELECT 1") as engine:
        assert_type(engine, Engine)
        assert_type(await engine.run(enrich), Run)


app.job(lanes="4")  # type: ignore[arg-type]
