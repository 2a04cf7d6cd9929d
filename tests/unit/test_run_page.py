"""One page with no database."""

import asyncio

import pytest
from pydantic import BaseModel

from orchestrator import App, Ids, InvalidInput, Page, Retry, RetryableError, Snooze, Table, TerminalError
from orchestrator.testing import run_finish, run_page


class Line(BaseModel):
    order: int
    line: int
    price: float


class Params(BaseModel):
    region: str


def job(handler, **options):
    return App().job(**{"source": Ids()} | options)(handler)


async def test_it_shows_each_outcome_and_only_the_rows_that_would_commit():
    def handler(page: Page):
        page.insert("t", [{"id": id} for id in page.records])
        page.fail(2, "bad")
        page.skip(3)
        page.retry(4, "later", after="1m")
        page.execute("SELECT $1", page.number)
        page.start("next", {"a": 1}, ids=[1])
        page.state["seen"] += 4

    result = await run_page(job(handler), [1, 2, 3, 4], state={"seen": 1}, number=9)
    assert (result.succeeded, result.failed, result.skipped, result.retried) == ([1], {2: "bad"}, [3], {4: "later"})
    assert result.rows("t") == [{"id": 1}, {"id": 3}]
    assert (result.statements, result.started) == ([("SELECT $1", 9)], [("next", {"a": 1}, [1])])
    assert (result.state, result.retry_in, result.ends_run) == ({"seen": 5}, 60, None)


async def test_records_and_parameters_are_checked_as_in_a_worker():
    async def handler(page: Page[Line, Params]):
        (rate,) = await page.fetch("SELECT rate WHERE region = $1", page.params.region)
        page.update("t", [line.model_copy(update={"price": line.price * rate["rate"]}) for line in page.records])

    convert = job(handler, source=Table("t", key=("order", "line")))
    lines = [{"order": 1, "line": 1, "price": "2"}, {"order": 1, "line": 2, "price": "free"}]
    result = await run_page(convert, lines, params={"region": "EU"}, fetch=lambda sql, region: [{"rate": len(region)}])
    assert (result.rows("t"), result.retry_in) == ([{"order": 1, "line": 1, "price": 4}], None)
    assert "price" in result.failed[1, 2]
    for records, params, message in (
        (lines, {"regoin": "EU"}, "Did you mean 'region'"),
        (lines, Params(region="EU"), "Pass fetch="),
        ([{"order": 1}], {"region": "EU"}, "needs its key: order, line"),
        (lines * 2, {"region": "EU"}, "the same key"),
    ):
        with pytest.raises(InvalidInput, match=message):
            await run_page(convert, records, params=params)


@pytest.mark.parametrize(
    ("error", "options", "attempt", "fate"),
    [
        (RetryableError("x"), {}, 1, "retried"),
        (RetryableError("x"), {"retry": Retry(attempts=2)}, 2, "failed"),
        (Snooze("1s"), {"retry": Retry(attempts=2)}, 2, "retried"),
        (TerminalError("x"), {}, 1, "failed"),
        (TerminalError("x"), {"split": True}, 1, "retried"),
        (KeyError("x"), {"classify": lambda error: TerminalError("no")}, 1, "failed"),
        (ConnectionError("x"), {"at_most_once": True}, 1, "failed"),
    ],
)
async def test_an_error_is_raised_or_shown_as_the_engine_treats_it(error, options, attempt, fate):
    async def handler(page: Page):
        page.insert("t", {"id": 1})
        page.state["lost"] = True
        raise error

    with pytest.raises(type(error)):
        await run_page(job(handler, **options), [1, 2], attempt=attempt)
    result = await run_page(job(handler, **options), [1, 2], attempt=attempt, catch=True)
    assert (list(getattr(result, fate)), result.writes, result.state) == ([1, 2], [], {})
    assert result.error is not None and (result.retry_in is None) == (fate == "failed")


async def test_each_keeps_what_it_finished_before_a_timeout():
    async def handler(page: Page):
        async def one(id):
            page.insert("t", {"n": id})
            if id == 2:
                raise TerminalError("bad")
            if id == 3:
                await asyncio.Event().wait()

        await page.each(one)

    result = await run_page(job(handler, timeout="200ms"), [1, 2, 3])
    assert (result.rows("t"), result.failed, list(result.retried)) == ([{"n": 1}], {2: "bad"}, [3])


async def test_a_page_without_a_source_and_a_finish_step():
    async def handler(page: Page):
        page.execute("SELECT $1", page.idempotency_key)

    lone = job(handler, source=None)
    first, again, other = [await run_page(lone, run_id=id) for id in "aab"]
    assert first.statements == again.statements != other.statements and first.retry_in is None
    with pytest.raises(InvalidInput, match="no source"):
        await run_page(lone, [1])
    with pytest.raises(InvalidInput, match="no finish step"):
        await run_finish(lone)

    @lone.finish
    def finish(step):
        if step.failed:
            raise TerminalError("too many")
        step.start("next", {"sum": sum(state["n"] for state in step.states), "total": step.total})

    result = await run_finish(lone, success=2, skipped=1, states=[{"n": 1}, {"n": 4}])
    assert result.started[0].params == {"sum": 5, "total": 3}
    assert (await run_finish(lone, failed=1, catch=True)).ends_run == "The finish step failed: too many"
