"""An engine with the console beside it, and Chromium to look at it."""

import asyncio
import contextlib
import shutil

import httpx2
from playwright.async_api import async_playwright

from orchestrator.console.service import console_service
from tests.engine import engine
from tests.servers.tools import require

_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@contextlib.asynccontextmanager
async def console(settings, app, **options):
    """The engine, with the console's `url` and an `http` client for its API."""
    ready = asyncio.Future()
    async with engine(settings, app, services=[console_service(port=0, on_ready=ready.set_result)], **options) as e:
        e.url = await ready
        async with httpx2.AsyncClient(base_url=f"{e.url}/api", timeout=60, trust_env=False) as e.http:
            yield e


@contextlib.asynccontextmanager
async def chromium(**options):
    """A page. A script error, a breach of the Content-Security-Policy or a request to another server fails the test."""
    require("chromium")
    faults, servers = [], set()
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_QUIET)
        page = await browser.new_page(**{"viewport": {"width": 1280, "height": 900}} | options)
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda request: servers.add(request.url.split("/")[2]))
        try:
            yield page
        except BaseException:
            print(faults, await page.locator("body").inner_text())
            raise
        finally:
            await browser.close()
    assert not faults
    assert len(servers) == 1
