"""Whether a service can do its work, and if not, why."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from typing import Any

from orchestrator.durations import in_words
from orchestrator.errors import Unavailable
from orchestrator.jobs.text import clean
from orchestrator.runtime import Runtime
from orchestrator.store.diagnosis import ping
from orchestrator.store.migrate import check_schema

PROBE_TIMEOUT = 3.0
_LOOP_TIMEOUT = PROBE_TIMEOUT + 1
_FRESH_FOR = 0.5
BLOCKED = {"process": "The event loop is blocked. Look for a blocking call in an async handler."}


class Shared[T]:
    """Asks the service's event loop a question from any thread. However many callers ask, it is asked once at a time.

    Create it on that loop. `answer` raises `TimeoutError` if the loop is blocked.
    """

    def __init__(self, ask: Callable[[], Coroutine[Any, Any, T]]) -> None:
        self._ask, self._loop = ask, asyncio.get_running_loop()
        self._latest: Future[T] | None = None
        self._asked_at = 0.0

    async def answer(self) -> T:
        now = time.monotonic()
        if self._latest is None or (self._latest.done() and now - self._asked_at > _FRESH_FOR):
            self._latest, self._asked_at = asyncio.run_coroutine_threadsafe(self._ask(), self._loop), now
        if self._latest.done():
            return self._latest.result()
        patience = self._asked_at + _LOOP_TIMEOUT - now
        if patience <= 0:
            raise TimeoutError
        return await asyncio.wait_for(asyncio.shield(asyncio.wrap_future(self._latest)), patience)


async def probe(attempt: Callable[[], Awaitable[object]], timeout: float = PROBE_TIMEOUT) -> str | None:
    """Why it failed, or None."""
    try:
        async with asyncio.timeout(timeout):
            await attempt()
    except Exception as error:
        return clean(str(error) or "No answer in time", 500)
    return None


class Readiness:
    """A service that `has_loops` is not ready until the first has begun, which is after the app's lifespan."""

    def __init__(self, runtime: Runtime, *, has_loops: bool) -> None:
        self._runtime, self._has_loops = runtime, has_loops
        self._probes = Shared(self._probe)

    async def problems(self) -> dict[str, str]:
        """Empty when ready. The keys are `postgresql`, `kafka`, `schema`, `process` and the names of loops."""
        health = self._runtime.health
        try:
            problems = dict(await self._probes.answer())
        except TimeoutError:
            return BLOCKED
        for name, late in self.lateness().items():
            if late > self._runtime.settings.lease:
                problems[name] = f"Stuck for {in_words(late)}."
        problems |= health.waiting.copy()
        if self._runtime.stopping.is_set():
            problems["process"] = "Stopping."
        elif self._has_loops and not health.due:
            problems["process"] = "Starting."
        return problems

    def lateness(self) -> dict[str, float]:
        now = time.monotonic()
        return {name: max(0, now - due) for name, due in self._runtime.health.due.copy().items()}

    async def _probe(self) -> dict[str, str]:
        """An idle consumer does not notice that its broker has gone, so both are asked."""
        runtime = self._runtime
        probes = {"postgresql": probe(lambda: ping(runtime.database))}
        if runtime.settings.kafka_servers:
            probes["kafka"] = probe(runtime.bus.check)
        if not self._has_loops:  # A service with loops waits for the schema before it begins them.
            probes["schema"] = self._missing_schema()
        failures = await asyncio.gather(*probes.values())
        return {name: failure for name, failure in zip(probes, failures, strict=True) if failure}

    async def _missing_schema(self) -> str | None:
        """An outage is the other probe's to report, and a newer schema is usual during an upgrade."""
        with contextlib.suppress(Exception):
            try:
                await asyncio.wait_for(check_schema(self._runtime.database), PROBE_TIMEOUT)
            except Unavailable as error:
                return str(error)
        return None
