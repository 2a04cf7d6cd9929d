"""Runs the author's code for a lane: under its timeout, with its permits, and ready to be interrupted."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from datetime import datetime
from typing import Any

from orchestrator.durations import in_words
from orchestrator.errors import InvalidInput
from orchestrator.jobs.classify import Verdict, classify
from orchestrator.jobs.errors import RetryableError, Snooze
from orchestrator.jobs.outcomes import NOT_REACHED, Outcome
from orchestrator.store.database import is_outage
from orchestrator.store.table_reads import as_dicts
from orchestrator.worker.gate import Closed, Turn
from orchestrator.worker.station import Station

_WRAP_UP = 5.0


class DatabaseDown(Snooze):
    def __init__(self, error: BaseException) -> None:
        super().__init__(1)
        self._cause = classify(error).message

    def __str__(self) -> str:
        return f"PostgreSQL is not available: {self._cause}"


class Execution:
    """The `Host` of a lane's pages. Everything here runs in the lane's task, or in those of its `each`."""

    params: Any
    context: Any
    _turn: Turn

    def __init__(
        self, station: Station, run_id: str, original_id: str, lane: int, scheduled_for: datetime | None
    ) -> None:
        self._station, self._job, self._gate = station, station.job, station.gate
        self.run_id, self.original_id, self.lane, self.scheduled_for = run_id, original_id, lane, scheduled_for
        self.queries = 0
        self.handler_began = False
        self.suspects_records = False
        """The page's other records succeeded, so a 500 is these records' doing and not an outage."""
        self.interruption: Outcome | None = None
        self.excused: Outcome | None = None
        """A timeout that spends no attempt because `each` finished some calls, provided that they are kept."""
        self._task: asyncio.Task[Any] | None = None
        self._callers: list[asyncio.Task[None]] | None = None
        self._hang_timer: asyncio.TimerHandle | None = None
        self._has_permit = self._winding_down = self._advanced = False
        self._in_flight = 0

    async def guarded(self, work: Callable[[], Awaitable[None]]) -> Outcome | None:
        """None if the work returned."""
        self._task = task = asyncio.current_task()
        assert task is not None
        self.interruption, self.excused, self.handler_began, self._advanced = None, None, False, False
        try:
            await work()
            self._release(succeeded=self.handler_began)
            return None
        except asyncio.CancelledError as error:
            if self.interruption is None and task.cancelling():
                raise
            self._disarm()
            return self._unless_unsafe(await self._cut_short(error, self._take_permit()), "dead", self.handler_began)
        except (Exception, SystemExit, BaseExceptionGroup) as error:
            self._disarm()
            return await self._judge(error, self._take_permit(), "dead")
        finally:
            self._disarm()
            self._release()
            if self.interruption is not None:
                while task.cancelling():
                    task.uncancel()

    def start_timeout(self, on_hang: Callable[[], None]) -> None:
        self._station.timeouts.start(self, lambda: self._time_out(on_hang))

    def _time_out(self, on_hang: Callable[[], None]) -> None:
        timeout = self._job.timeout
        self.interrupt(Outcome("retry", f"The page passed its timeout of {in_words(timeout)}", oversized=True))
        context = self._task.get_context().copy() if self._task else None  # So that its log lines name this page.
        self._hang_timer = asyncio.get_running_loop().call_later(max(timeout, _WRAP_UP) + 1, on_hang, context=context)

    def _disarm(self) -> None:
        self._task = None
        self._station.timeouts.stop(self)
        if self._hang_timer is not None:
            self._hang_timer.cancel()
            self._hang_timer = None

    def wind_down(self) -> None:
        """`each` finishes the calls under way and begins no more. A page that has not begun gives up its turn."""
        self._winding_down = True
        if not self.handler_began or (self._callers is not None and not self._in_flight):
            self.interrupt(NOT_REACHED)

    def interrupt(self, outcome: Outcome) -> None:
        """In `each` this stops the calls and lets the handler go on, so that it can stage what they returned."""
        if (task := self._task) is None:
            return
        if self._callers is not None and self.interruption is None:
            # A page that is getting through its records, or only waits for permits, is not failing.
            self.interruption = NOT_REACHED if self._advanced or not self._in_flight else outcome
            self.excused = outcome if self._advanced and outcome.kind == "retry" else None
            for caller in self._callers:
                caller.cancel()
            expected = self.interruption
            loop = asyncio.get_running_loop()
            loop.call_later(_WRAP_UP, lambda: self.interruption is expected and self._task and task.cancel())
        else:
            self.interruption = self.interruption or outcome
            task.cancel()

    async def take_page_permit(self, others_wait: Callable[[], bool]) -> None:
        """A page gives its slot to other work rather than queue for long."""
        assert self._gate is not None
        self._turn = Turn(self._gate, others_wait)
        await self._turn.acquire()
        self._has_permit = True

    def _take_permit(self) -> bool:
        had, self._has_permit = self._has_permit, False
        return had

    def _release(self, *, succeeded: bool = False) -> None:
        if self._gate is not None and self._take_permit():
            self._gate.release(succeeded=succeeded)

    async def fetch(self, sql: str, args: tuple[Any, ...]) -> list[dict[str, Any]]:
        self.queries += 1
        try:
            async with self._station.database.acquire() as connection:
                return as_dicts(await connection.fetch(sql, *args))
        except Exception as error:
            raise forgiven(error) from error.__cause__

    def each_began(self, callers: list[asyncio.Task[None]]) -> None:
        self._callers = callers

    def each_ended(self) -> None:
        self._callers = None

    def half_done(self, outcome: Outcome) -> Outcome:
        return self._unless_unsafe(outcome, "terminal", True)

    async def call[T](self, fn: Callable[[Any], Awaitable[T]], record: Any) -> T | Outcome:
        gate = self._gate
        if gate is not None and not self._take_permit() and not self._is_stopping():  # The first uses the page's.
            try:
                await self._turn.acquire()
            except (Closed, asyncio.CancelledError) as error:
                return Outcome.of(error) if isinstance(error, Closed) else NOT_REACHED
            self._has_permit = self._is_stopping()
        if self._is_stopping():
            self._release()
            return NOT_REACHED
        self._in_flight += 1
        try:
            result = await fn(record)
        except asyncio.CancelledError as error:
            return self._unless_unsafe(await self._cut_short(error, gate is not None), "terminal", True)
        except (Exception, SystemExit, BaseExceptionGroup) as error:
            outcome = await self._judge(error, gate is not None, "terminal")
            self._advanced |= outcome.kind == "terminal"
            if outcome.kind == "fatal":
                self._winding_down = True
            return outcome
        finally:
            self._in_flight -= 1
        if gate is not None:
            gate.release(succeeded=True)
        self._advanced = True
        return result

    def _is_stopping(self) -> bool:
        return self._winding_down or self.interruption is not None

    async def _cut_short(self, error: asyncio.CancelledError, has_permit: bool) -> Outcome:
        """A vendor that never answers is down too, so the page's timeout counts as the HTTP client's would."""
        outcome = self.interruption or Outcome.of(error)
        if self._gate is not None and has_permit:
            if outcome.oversized:
                return await self._tell_resource(Verdict("retry", outcome.message, outage=True), outcome)
            self._gate.release()
        return outcome

    async def _judge(self, error: BaseException, has_permit: bool, unsafe: Any) -> Outcome:
        if self._job.classify is not None and isinstance(error, Exception):
            try:
                judged: object = self._job.classify(error) or error
                if not isinstance(judged, Exception):
                    raise InvalidInput(
                        f"classify must return an error, such as TerminalError('why'), not {judged!r:.80}."
                    )
                error = judged
            except Exception as broken:
                error = broken
        verdict = classify(error)
        outcome = Outcome.of(error, verdict)
        if has_permit:
            outcome = await self._tell_resource(verdict, outcome)
        asked_for = isinstance(error, RetryableError | Snooze) and not isinstance(error, DatabaseDown)
        turned_away = verdict.throttled and self._callers is not None
        return self._unless_unsafe(outcome, unsafe, self.handler_began and not asked_for and not turned_away)

    async def _tell_resource(self, verdict: Verdict, outcome: Outcome) -> Outcome:
        """Being throttled spends no attempt, and nor does an outage, which is two or more failures in a row."""
        assert self._gate is not None
        blames_records = self.suspects_records and not self._gate.is_open and verdict.message.startswith("HTTP 500")
        if blames_records or not (verdict.outage or verdict.throttled):
            self._gate.release(succeeded=verdict.kind == "terminal")
            return outcome
        standing = await self._gate.release_after(verdict)
        if verdict.throttled or (standing.failures > 1 and standing.failing_for < self._gate.resource.max_outage):
            return replace(outcome, kind="snooze", announce=True, oversized=outcome.oversized and not standing.is_open)
        return outcome

    def _unless_unsafe(self, outcome: Outcome, kind: Any, may_have_acted: bool) -> Outcome:
        if self._job.at_most_once and may_have_acted and outcome.kind in ("retry", "snooze"):
            cause = "Interrupted" if outcome is NOT_REACHED else outcome.message
            return Outcome(kind, f"{cause}. Not tried again, since the job is at_most_once", error=outcome.error)
        return outcome


def forgiven(error: Exception) -> Exception:
    """A lost connection to PostgreSQL is no fault of the page. A timeout may be, so the lease decides that one."""
    return DatabaseDown(error) if is_outage(error) and not isinstance(error, TimeoutError) else error
