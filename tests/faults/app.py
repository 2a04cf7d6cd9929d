"""The jobs that run under faults. Each handler call leaves a line in a file, which no rollback can take back.

Every job has records 1 to `size`. Its parameter `script` maps a page's number to what befalls that page.
"""

import asyncio
import contextlib
import json
import os
import signal
import time
from pathlib import Path

from orchestrator import App, Batch, Fetch, Ids, Page, Retry, RetryableError, Snooze, Table, TerminalError

PAGE_SIZE = 5
ATTEMPTS = 3
TIMEOUT = 2
FOLDER_VARIABLE = "FAULTS_FOLDER"

# No key guards these tables, so a second write shows.
TABLES = """
CREATE TABLE item (id int PRIMARY KEY);
INSERT INTO item SELECT generate_series(1, 1000);
CREATE TABLE written (run_id text NOT NULL, id int NOT NULL);
CREATE TABLE finished (run_id text NOT NULL, records int NOT NULL)
"""


def is_bad(key: int) -> bool:
    return key % 17 == 0


def is_skipped(key: int) -> bool:
    return key % 13 == 0 and not is_bad(key)


def _folder() -> Path:
    return Path(os.environ[FOLDER_VARIABLE])


def _is_first_time(page: Page) -> bool:
    try:
        (_folder() / f"once-{page.run_id}-{page.lane}-{page.number}").touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def _begin(page: Page) -> tuple[list[int], str | None]:
    """Notes the call, and returns the page's keys and its line of the script."""
    keys = [record if isinstance(record, int) else record["id"] for record in page.records]
    action = page.params.get("script", {}).get(str(page.number))
    call = {
        "run_id": page.run_id,
        "lane": page.lane,
        "page": page.number,
        "attempt": page.attempt,
        "keys": keys,
        "idempotency_key": page.idempotency_key,
        "fails": action in ("fail", "hang") or (action == "fail once" and page.attempt == 1),
        "action": action,
        "pid": os.getpid(),
        "at": time.time(),
    }
    with (_folder() / "calls").open("ab", buffering=0) as calls:
        calls.write(json.dumps(call).encode() + b"\n")
    return keys, action


async def _act(page: Page, action: str | None) -> None:
    await asyncio.sleep(page.params.get("pause", 0))
    match action:
        case "fail" | "fail once" if action == "fail" or page.attempt == 1:
            raise RetryableError("planned")
        case "refuse":
            raise TerminalError("planned")
        case "snooze" if _is_first_time(page):
            raise Snooze(0.05)
        case "hold":
            while not (_folder() / "release").exists():
                await asyncio.sleep(0.02)
        case "hang":
            await asyncio.Event().wait()
        case "resist":
            while not (_folder() / "release").exists():
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.sleep(0.02)
        case "block":
            time.sleep(page.params["seconds"])
        case "die":
            os.kill(os.getpid(), signal.SIGKILL)
        case "freeze" if _is_first_time(page):
            os.kill(os.getpid(), signal.SIGSTOP)
        case "freeze and wait" if _is_first_time(page):
            os.kill(os.getpid(), signal.SIGSTOP)
            time.sleep(0.3)  # The lease is renewed before the loop sees how late it is.
            await asyncio.sleep(TIMEOUT)


def _settle(page: Page, keys: list[int], *, writes: bool = True) -> None:
    page.state["records"] = page.state.get("records", 0) + len(keys)
    if writes:
        page.insert("written", [{"run_id": page.run_id, "id": key} for key in keys if not is_skipped(key)])
        if page.number % 2:  # A lone write commits in one statement. With a second, it takes a transaction.
            page.execute("SELECT")
    for key in keys:
        if is_bad(key):
            page.fail(key, "planned")
        elif is_skipped(key):
            page.skip(key)


async def write(page: Page) -> None:
    keys, action = _begin(page)
    await _act(page, action)
    _settle(page, keys)


def write_in_thread(page: Page) -> None:
    keys, action = _begin(page)
    while action == "hang" or (action == "hold" and not (_folder() / "release").exists()):
        time.sleep(0.02)
    _settle(page, keys)


async def count(page: Page) -> None:
    """With no writes, its pages share their commits."""
    keys, action = _begin(page)
    await _act(page, action)
    _settle(page, keys, writes=False)


async def tick(page: Page) -> None:
    await _act(page, _begin(page)[1])
    page.execute("INSERT INTO finished VALUES ($1, 0)", page.run_id)


async def finish(step) -> None:
    step.execute("INSERT INTO finished VALUES ($1, $2)", step.run_id, sum(s.get("records", 0) for s in step.states))
    if step.params.get("child"):
        step.start("tick", {})


async def feed(request) -> Batch:
    first = request.cursor or 1
    stop = min(first + request.limit, request.params["size"] + 1)
    return Batch([{"id": key} for key in range(first, stop)], stop if stop <= request.params["size"] else None)


def _release(*, newer: bool) -> App:
    app = App()
    usual = {"page_size": PAGE_SIZE, "retry": Retry(attempts=ATTEMPTS, delay="50ms", factor=1)}
    vendor = app.resource("vendor", concurrency=4)
    app.job(name="table", source=Table("item", where="id <= :size"), lanes=3, **usual)(write).finish(finish)
    app.job(name="count", source=Ids(), lanes=3, **usual)(count).finish(finish)
    app.job(name="feed", source=Fetch(feed), **usual)(write)
    app.job(name="ids", source=Ids(), **usual)(write)
    app.job(name="limited", source=Ids(), lanes=2, uses=vendor, **usual)(write)
    app.job(name="once", source=Ids(), at_most_once=True, **usual)(write)
    app.job(name="thread", source=Ids(), **usual)(write_in_thread)
    app.job(name="hasty", source=Ids(), timeout=TIMEOUT, **usual)(write)
    app.job(name="hasty_thread", source=Ids(), timeout=TIMEOUT, **usual)(write_in_thread)
    app.job(retry=usual["retry"])(tick)
    if newer:
        app.job(name="novel", source=Ids(), lanes=2, **usual)(write)
    return app


app = _release(newer=False)
newer_app = _release(newer=True)
