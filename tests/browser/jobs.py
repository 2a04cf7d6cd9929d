"""The jobs that the console's tests look at."""

import asyncio
from typing import Literal

from pydantic import BaseModel, Field, SecretStr

from orchestrator import App, Budget, Ids, Page, Retry, RetryableError, TerminalError

MARKUP = "<img src=x onerror=alert(1)>"
SECRET = "hunter2-do-not-show"


class Export(BaseModel):
    region: Literal["EU", "US"]
    days: int = Field(30, ge=1)
    note: str = ""
    tags: list[str] = []
    dry_run: bool = False
    key: SecretStr | None = None
    api_token: str = SECRET


class Jobs:
    """`stepped` does one page for each `allow`. `picky` and `fragile` fail until `mended` is set."""

    def __init__(self):
        self.app = app = App()
        self.mended = False
        self.exports = []
        self.ids = []
        self._steps = asyncio.Semaphore(0)

        @app.job(source=Ids(), page_size=10)
        async def stepped(page: Page) -> None:
            await self._steps.acquire()

        @app.job(source=Ids())
        async def picky(page: Page) -> None:
            async def check(record):
                self.ids.append(record)
                if str(record).startswith("<") and not self.mended:
                    raise TerminalError(f"Refused {MARKUP}")

            await page.each(check)

        @app.job(source=Ids(), page_size=1, retry=Retry(attempts=2, delay="1ms"))
        async def fragile(page: Page) -> None:
            if page.records[0] > 0 and not self.mended:
                raise RetryableError(f"The vendor is down {MARKUP}")

        @app.job(budget=Budget(queries=2))
        async def export(page: Page[None, Export]) -> None:
            self.exports.append(page.params)
            for _ in range(3):
                await page.fetch("SELECT 1")

        @app.job(retry=Retry(delay="1h", max_delay="1h"))
        async def patient(page: Page) -> None:
            raise RetryableError("Not today")

        @app.job()
        async def doomed(page: Page) -> None:
            raise TerminalError("The bucket is gone")

        @app.job(uses=app.resource("billing", breaker_failures=1))
        async def billed(page: Page) -> None:
            raise ConnectionError("Billing is down")

    def allow(self, pages=1):
        for _ in range(pages):
            self._steps.release()
