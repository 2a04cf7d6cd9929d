"""This process's side of a resource: it asks PostgreSQL for permits in batches and hands them to its calls."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Callable

import asyncpg

from orchestrator.errors import Unavailable
from orchestrator.jobs.classify import Verdict
from orchestrator.jobs.errors import Snooze
from orchestrator.jobs.limits import Resource
from orchestrator.runtime import Alarm, Runtime
from orchestrator.store.resources import Report, Standing, exchange_permits
from orchestrator.worker.lease import Lease

_LOOK_EVERY = 0.1
_GIVE_WAY_AFTER = 0.5
_GIVE_WAY_SPACING = 0.05  # If all pages left for one that waits, the resource would stand idle.
_NEXT_HEARTBEAT = 0.001  # With no delay at all, a lane of a higher priority would keep its slot.


class Closed(Snooze):
    """The resource will give no permit for a while, so the page should wait without holding a slot."""

    def __init__(self, reason: str, delay: float) -> None:
        super().__init__(delay)
        self.reason = reason

    def __str__(self) -> str:
        return self.reason


class Gate:
    """`is_open` is how the breaker stood when this process last asked."""

    def __init__(self, runtime: Runtime, resource: Resource, lease: Lease) -> None:
        self.resource = resource
        self._runtime, self._lease = runtime, lease
        self._longest_wait = max(2, 2 * runtime.settings.heartbeat)  # A lane comes back no sooner than a heartbeat.
        self._alarm = Alarm()
        self._waiters: deque[asyncio.Future[None]] = deque()
        self._reporters: list[asyncio.Future[Standing]] = []
        self._holding = self._granted = 0
        self.is_open = self._probing = self._succeeded = self._changed = False
        self._throttled_at = self._gave_way_at = 0.0
        self._failures, self._block_for = 0, 0.0
        self._error: str | None = None

    def request(self) -> asyncio.Future[None]:
        """Resolves once the caller holds a permit, or raises `Closed`. `withdraw` it if it is not awaited in full."""
        waiter = asyncio.get_running_loop().create_future()
        self._waiters.append(waiter)
        self._alarm.ring()
        return waiter

    def withdraw(self, waiter: asyncio.Future[None]) -> None:
        if waiter.done() and not waiter.cancelled() and waiter.exception() is None:
            self.release()
        with contextlib.suppress(ValueError):
            self._waiters.remove(waiter)

    def release(self, *, succeeded: bool = False) -> None:
        self._holding -= 1
        self._probing &= self._holding > 0  # This may be an older call than the probe.
        self._changed = True
        if succeeded:
            self._succeeded, self._failures = True, 0
        self._alarm.ring()

    async def release_after(self, verdict: Verdict) -> Standing:
        """For a call that met an outage or a 429. Returns how the resource stands once that is counted."""
        if verdict.throttled:
            self._block_for = max(self._block_for, 1 if verdict.after is None else verdict.after)
            self._throttled_at = time.monotonic()
        else:
            self._failures, self._error = self._failures + 1, verdict.message
        answer: asyncio.Future[Standing] = asyncio.get_running_loop().create_future()
        self._reporters.append(answer)
        self.release()
        return await answer

    def lets_one_give_way(self) -> bool:
        if (now := time.monotonic()) - self._gave_way_at < _GIVE_WAY_SPACING:
            return False
        self._gave_way_at = now
        return True

    async def run(self) -> None:
        pause = 60.0
        while True:
            await self._alarm.wait(pause)
            pause = 60
            if self._changed or len(self._waiters) > self._granted:
                pause = await self._exchange()

    async def _exchange(self) -> float:
        """Returns how long to wait before asking again."""
        wanted, reporters = max(0, len(self._waiters) - self._granted), self._reporters
        report = Report(
            self._holding, wanted, self._probing, self._succeeded, self._failures, self._error, self._block_for
        )
        self._reporters, self._succeeded, self._changed, self._failures, self._block_for = [], False, False, 0, 0
        asked_at = time.monotonic()
        standing = await self._runtime.patiently(f"resource {self.resource.name}", lambda: self._ask(report))
        self.is_open = standing.is_open
        for reporter in reporters:
            if not reporter.done():
                reporter.set_result(standing)
        spacing = 1 / self.resource.rate if self.resource.rate else 0
        if standing.granted:
            self._holding += standing.granted
            self._granted += standing.granted
            self._probing = standing.is_open
            for number in range(standing.granted):
                asyncio.get_running_loop().call_later(standing.delay + number * spacing, self._admit, asked_at)
            return 0.01
        if standing.delay > (_LOOK_EVERY if standing.is_open else self._longest_wait):
            self._turn_away(standing)
        return max(standing.delay, 0.01)

    async def _ask(self, report: Report) -> Standing:
        try:
            return await exchange_permits(self._runtime.database, self.resource, self._lease.id, report)
        except asyncpg.ForeignKeyViolationError:
            raise Unavailable("This worker's lease has lapsed.") from None

    def _admit(self, asked_at: float) -> None:
        self._granted -= 1
        while self._waiters and asked_at >= self._throttled_at:  # A 429 voids what was asked for before it.
            if not (waiter := self._waiters.popleft()).done():
                waiter.set_result(None)
                return
        self.release()

    def _turn_away(self, standing: Standing) -> None:
        name = self.resource.name
        reason = f"The breaker of {name} is open" if standing.is_open else f"Waiting for the rate limit of {name}"
        # A lane comes back up to a heartbeat late, which would waste some of a rate.
        delay = standing.delay - (0 if standing.is_open else self._runtime.settings.heartbeat)
        while len(self._waiters) > self._granted:
            if not (waiter := self._waiters.pop()).done():
                waiter.set_exception(Closed(reason, delay))


class Turn:
    """One page's waiting at a gate. Once it has queued for a while, the page gives its slot to work that needs one."""

    def __init__(self, gate: Gate, others_wait: Callable[[], bool]) -> None:
        self._gate, self._others_wait = gate, others_wait
        self._waiters: set[asyncio.Future[None]] = set()
        self._closed: Closed | None = None
        self._waited = 0.0
        self._looking = False

    async def acquire(self) -> None:
        """Returns holding a permit. After one `Closed`, the page's other calls get the same."""
        if self._closed is not None:
            raise self._closed.with_traceback(None)
        self._waiters.add(waiter := self._gate.request())
        if not self._looking:
            self._look_later()
        try:
            await waiter
        except BaseException as error:
            self._gate.withdraw(waiter)
            if isinstance(error, Closed):
                self._closed = error
            raise
        finally:
            self._waiters.remove(waiter)

    def _look_later(self) -> None:
        self._looking = True
        asyncio.get_running_loop().call_later(_LOOK_EVERY, self._look)

    def _look(self) -> None:
        self._looking = False
        if not (waiting := [waiter for waiter in self._waiters if not waiter.done()]):
            return
        self._waited += _LOOK_EVERY
        if self._waited >= _GIVE_WAY_AFTER and self._others_wait() and self._gate.lets_one_give_way():
            for waiter in waiting:
                waiter.set_exception(Closed(f"Waiting for a permit of {self._gate.resource.name}", _NEXT_HEARTBEAT))
        else:
            self._look_later()
