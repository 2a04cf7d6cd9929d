"""Jobs that call the mock vendor through a resource."""

import json
import os

import aiohttp

from orchestrator import App, Batch, Fetch, Ids, Page, Retry

SLOW = Retry(attempts=3, delay="8m", factor=1)  # Spent within 16 minutes.


def calling_app(url, *, lanes=1, page_size=10, callers=10, retry=SLOW, timeout="5m", **limits):
    """`bulk` makes one call for a page and `each` one for a record. `fetch` reads five pages. `other` calls nobody."""
    app = App()
    options = {"source": Ids(), "lanes": lanes, "page_size": page_size, "retry": retry, "timeout": timeout}
    resource = app.resource("vendor", **limits)

    @app.lifespan
    async def http():
        async with aiohttp.ClientSession(url, raise_for_status=True) as session:
            yield session

    async def post(page, path, ids):
        async with page.context.post(path, json=ids, headers={"Attempt": str(page.attempt)}):
            pass

    @app.job(uses=resource, **options)
    async def bulk(page: Page):
        await post(page, "/bulk", page.records)

    @app.job(uses=resource, **options)
    async def each(page: Page):
        await page.each(lambda id: post(page, "/each", [id]), concurrency=callers)

    async def read(request):
        cursor = request.cursor or 0
        async with request.context.post("/read", json=[cursor]):
            return Batch([{"id": cursor}], cursor + 1 if cursor < 4 else None)

    @app.job(uses=resource, source=Fetch(read), retry=retry)
    async def fetch(page: Page): ...

    @app.job(priority=-1)
    async def other(page: Page): ...

    return app


if url := os.environ.get("VENDOR_URL"):  # In a worker process.
    app = calling_app(url, **json.loads(os.environ.get("VENDOR_OPTIONS", "{}")))
