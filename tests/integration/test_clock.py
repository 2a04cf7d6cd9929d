"""The clock that tests move."""

from datetime import UTC, datetime, timedelta

import pytest

from orchestrator import App, InvalidInput, Page, Retry, RetryableError
from orchestrator.testing import Clock
from tests.engine import engine


async def test_the_clock_jumps_over_backoffs_but_not_for_a_paused_run(settings):
    app = App()

    @app.job(retry=Retry(attempts=3, delay="1h", factor=1, max_delay="1h"))
    async def flaky(page: Page):
        if page.attempt < 3:
            raise RetryableError("not yet")

    async with engine(settings, app) as e:
        clock = await Clock.install(e.runtime.database)
        await clock.set(began := datetime(2040, 1, 1, tzinfo=UTC))
        await e.client.pause(await e.client.start(flaky, delay="30 days"))
        assert not await clock.jump()
        async with clock.jumping():
            run = await e.run(flaky)
        assert run.phase == "Completed"
        assert timedelta(hours=1.6) <= run.finished_at - began < timedelta(hours=2.1)
        await clock.advance("1 day")
        assert (await clock.now() - began).days == 1
        with pytest.raises(InvalidInput, match="with a zone"):
            await clock.set(datetime(2040, 1, 1))
