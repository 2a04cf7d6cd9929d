"""A claimed lane, driven one step at a time for as long as this worker should keep it."""

import json
import logging
import time
from collections.abc import Callable, Coroutine
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import orjson

from orchestrator.errors import InvalidInput
from orchestrator.jobs import exact
from orchestrator.jobs.outcomes import NOT_REACHED, Outcome
from orchestrator.jobs.page import Finish, Page
from orchestrator.jobs.result import Result, result_of, salvage, validated
from orchestrator.jobs.sources import Fetch, Table
from orchestrator.store.database import Row
from orchestrator.store.lanes import Wanted, read_finish
from orchestrator.store.staged import WritesRefused
from orchestrator.tracing import mark_failed, step_span
from orchestrator.worker.commit import Commit
from orchestrator.worker.execution import Execution, forgiven
from orchestrator.worker.position import Chunk, Ledger, Pending, Position, Settlement
from orchestrator.worker.read_ahead import ReadAhead
from orchestrator.worker.reading import Plan, params_key
from orchestrator.worker.settle import pin, settle
from orchestrator.worker.station import Station
lazy from orchestrator.worker.service import Worker

log = logging.getLogger("orchestrator.worker")

current_hold: ContextVar[Hold | None] = ContextVar("current_hold", default=None)

_read_json = json.JSONDecoder().raw_decode  # Half the time of json.loads, and our own text has no padding.

CRASHES_BEFORE_ALONE = 2
CRASHES_ALONE = 2
_INTERRUPTED = Outcome("dead", "The worker was lost during this page. Not tried again, since the job is at_most_once")
_KILLER = Outcome("dead", "This page killed its worker again and again, also when it ran alone")
_HUNG = Outcome("dead", "The page passed its timeout and could not be stopped, so it is not tried again beside itself")


class Hold:
    def __init__(self, worker: Worker, station: Station, wanted: Wanted, row: Row) -> None:
        self.worker, self.station, self._job = worker, station, station.job
        self.run_id, self.lane = wanted.run_id, wanted.lane
        self.token, self.version, step, crashes, plan, cursor, memo, pending, self._page_state = row[:9]
        self._params, page_size, self.depth, original_id, scheduled_for, self.traceparent = row[9:15]
        self._has_watermarks = row[15]
        self.identity: tuple[str, int, int] = (self.run_id, self.lane, self.token)
        self.position = Position(
            step, wanted.page, wanted.attempt, cursor, orjson.loads(memo) if memo else {},
            Pending.load(pending) if pending else None, crashes,
        )  # fmt: skip
        self._plan: Plan = orjson.loads(plan) if plan else {}
        self._page_size: int = page_size or self._job.page_size
        original = str(original_id) if original_id else self.run_id
        self.execution = Execution(station, self.run_id, original, self.lane, scheduled_for)
        self._newcomers = worker.lease.newcomers
        self._doom: Outcome | None = None
        self._pinning = self._pinned = self.abandoned = False
        self._chunk: Chunk | None = None
        self._page: Page | None = None
        self._invalid: dict[Any, Outcome] = {}
        self._result: Result | None = None
        self._ahead: ReadAhead | None = None
        self._planned: tuple[list[Plan], int | None] | None = None

    async def drive(self) -> None:
        current_hold.set(self)
        if not self._read_params():
            await self._commit(Result(), self._refuse_params)
        elif not self.position.crashes or await self._take_precautions():
            step = self._traced_step if self.worker.runtime.settings.tracing else self._step
            try:
                while await step():
                    pass
            finally:
                if self._ahead is not None:
                    self._ahead.drop()

    async def _traced_step(self) -> bool:
        at = self.position
        with step_span(self.traceparent, self._job.name, self.run_id, self.lane, at.page, at.attempt):
            return await self._step()

    def may_go_on(self, settlement: Settlement) -> bool:
        """Whether the commit should claim the lane's next page too."""
        if self._pinning:
            return True
        gave_way = settlement.position.step == "page" and not self.execution.handler_began and self._chunk is None
        if self.abandoned or (gave_way and self._planned is None) or self._newcomers != self.worker.lease.newcomers:
            return False
        return self.worker.has_room_for(self._job.priority)

    def _read_params(self) -> bool:
        adapter, execution = self.station.types.params, self.execution
        execution.context = self.worker.context
        try:
            execution.params = adapter.validate_json(self._params) if adapter else _read_json(self._params)[0]
        except Exception as error:
            self._doom = Outcome.of(error)
        return self._doom is None

    def _refuse_params(self, _: Result) -> Settlement:
        assert self._doom is not None
        trouble = replace(
            self._doom, message=f"Invalid parameters for {self._job.name}: {self._doom.message}", error=None
        )
        self.abandoned = True
        return Settlement(self.position, fatal=trouble.message, ledger=Ledger(trouble=trouble, refused_start=True))

    async def _take_precautions(self) -> bool:
        """For a page whose worker was lost. Its neighbours were lost too, so only crashes alone count against it."""
        at = self.position
        if at.crashes < CRASHES_BEFORE_ALONE:
            return True
        crashes_then, alone = at.memo.get("alone", (at.crashes, 0))
        alone += at.crashes > crashes_then
        if alone > CRASHES_ALONE:  # Even reading its records kills the worker.
            await self._commit(Result(error=_KILLER), lambda result: settle(self._job, at, None, result))
            return False
        if alone == CRASHES_ALONE:
            self._doom = _KILLER
        await self.worker.solitude(self)
        return await self._pin(Settlement(replace(at, memo=at.memo | {"alone": (at.crashes, alone)})))

    async def _pin(self, settlement: Settlement) -> bool:
        self._pinning = True
        try:
            return await self._commit(Result(), lambda _: settlement)
        finally:
            self._pinning = False

    async def _step(self) -> bool:
        """Returns whether the lane is still held."""
        execution, began = self.execution, time.monotonic()
        self._page = self._result = self._planned = None
        self._invalid, execution.queries = {}, 0
        if not self._pinned:
            self._chunk = None
        error = NOT_REACHED if self.worker.stopping else await execution.guarded(self._work)
        if self.abandoned:
            return False
        if error is None and self._result is None:
            if self._planned is not None:
                return await self._commit(Result(), self._settle_plan)
            try:
                pinned = pin(self.position, self._chunk or Chunk([], [], None, True, self.position.memo))
            except InvalidInput as unstorable:
                self._chunk = None
                return await self._commit(Result(error=Outcome.of(unstorable)), self._settle)
            self._pinned = True
            held = await self._pin(pinned)
            if self._chunk is not None:
                self._chunk.skipped = 0  # The pin counted them.
            return held
        self._pinned, self._doom = False, None
        result = self._result if error is None and self._result else self._salvage(error)
        if execution.excused and self._page is not None and result.is_void(self._page._keys):
            result = Result(outcomes=self._invalid, error=execution.excused)
        if self._ahead is not None and self._chunk is not None:
            keeps_lane = self.worker.has_room_for(self._job.priority)
            self._ahead.begin(self.position, self._chunk, result, keeps_lane=keeps_lane)
        held = await self._commit(result, self._settle, began)
        self.worker.end_solitude(self)
        return held

    async def _work(self) -> None:
        """Leaves a plan, or a result, or neither when the page must be pinned before its handler is called."""
        job, execution = self._job, self.execution
        if self.position.step == "plan" and await self._make_plan():
            return
        at = self.position
        if at.interrupted:
            self._doom = _INTERRUPTED
        must_pin = job.at_most_once and not self._pinned and self._doom is None
        calls_out = not must_pin or (isinstance(job.source, Fetch) and at.pending is None)
        if self.station.gate is not None and at.step == "page" and self._doom is None and calls_out:
            await execution.take_page_permit(self.worker.has_backlog)
        execution.start_timeout(self._abandon)
        if job.source is not None and at.step == "page" and self._chunk is None:
            await self._read()
        if self._doom is not None:
            self._result = Result(error=self._doom)
        elif self._chunk is not None and not self._chunk.keys:
            self._result = Result()
        elif not must_pin:
            await (self._finish() if at.step == "finish" else self._handle())

    async def _make_plan(self) -> bool:
        """False if there is nothing to store, so that the first page can follow at once."""
        fetches = isinstance(self._job.source, Fetch)
        if self._job.source is not None and (not fetches or self._has_watermarks):
            key = params_key(self._params) if fetches else ""
            try:
                planned = await self.station.reader.plan(self._plan, self.execution.params, key, self._page_size)
            except Exception as error:
                raise error if self.station.foreign else forgiven(error) from error.__cause__
            if planned[0] not in ([self._plan], [self._plan | {"watermark": None}]) or planned[1] is not None:
                self._planned = planned
                return True
        self.position.step = "page"
        return False

    def _settle_plan(self, _: Result) -> Settlement:
        assert self._planned is not None
        plans, total = self._planned
        self._plan = plans[0]
        ledger = Ledger(plans=[orjson.dumps(plan).decode() for plan in plans], total=total)
        return Settlement(Position("page", self.position.page, 1, None, {}), ledger=ledger)

    async def _read(self) -> None:
        execution, source = self.execution, self._job.source
        execution.queries += isinstance(source, Table)
        if self._ahead is None and self.station.reads_ahead:
            self._ahead = ReadAhead(self.station, self._read_at)
        try:
            self._chunk = await (self._ahead.read if self._ahead else self._read_at)(self.position)
        except Exception as error:
            raise (
                error if isinstance(source, Fetch) and "list" not in self._plan else forgiven(error)
            ) from error.__cause__

    def _read_at(self, at: Position) -> Coroutine[Any, Any, Chunk]:
        params, context = self.execution.params, self.execution.context
        return self.station.reader.read(self.run_id, self._plan, at, params, context, self._page_size)

    async def _handle(self) -> None:
        at, chunk, execution = self.position, self._chunk, self.execution
        records, keys = (chunk.records, chunk.keys) if chunk else ([], [])
        records, keys, self._invalid = validated(self.station.types.records, records, keys)
        self._page = page = Page(execution, at.attempt, at.page, records, keys, self._job.key, self._page_state)
        if self._job.uses is not None:
            few = len(keys) < self._job.uses.breaker_failures
            execution.suspects_records = few and at.pending is not None and at.pending.proven
        if keys or chunk is None:
            execution.handler_began = True
            await self.station.handler(page)
        self._result = result_of(page, self._invalid)

    async def _finish(self) -> None:
        try:
            row = await read_finish(self.worker.runtime.database, self.run_id)
        except Exception as error:
            raise forgiven(error) from error.__cause__
        states: list[dict[str, Any]] = [exact.decode(state) if state else {} for state in row["states"]]
        step: Finish = Finish(self.execution, self.position.attempt, dict(row), states)
        if self.station.finisher is not None:  # A newer release may have dropped it.
            self.execution.handler_began = True
            await self.station.finisher(step)
        self._result = Result(step._writes)

    def _salvage(self, error: Outcome | None) -> Result:
        assert error is not None
        if self._page is None:
            return Result(error=error)
        interrupted = self.execution.interruption is not None
        return salvage(self._page, self._invalid, error, interrupted=interrupted, at_most_once=self._job.at_most_once)

    def _settle(self, result: Result) -> Settlement:
        try:
            settlement = settle(self._job, self.position, self._chunk, result)
        except InvalidInput as error:  # A record that cannot be stored for its retry.
            if result.writes:
                raise WritesRefused(Outcome.of(error)) from None
            settlement = settle(self._job, self.position, None, Result(error=Outcome.of(error)))
        to = settlement.position
        if "alone" in to.memo:
            to.memo = {name: value for name, value in to.memo.items() if name != "alone"}
        if settlement.state == "done" and "watermark" in to.memo and "exhausted" in to.memo and to.step == "page":
            settlement.ledger = settlement.ledger or Ledger()
            settlement.ledger.watermark = params_key(self._params), to.memo["watermark"]
        return settlement

    def _abandon(self) -> None:
        """The handler will not stop. The lane moves on without it, and its task keeps its slot."""
        self.abandoned = True
        self.worker.spawn(self._commit(self._salvage(_HUNG), self._settle))

    async def _commit(self, result: Result, decide: Callable[[Result], Settlement], began: float | None = None) -> bool:
        committed = await Commit(self, result, decide, began or time.monotonic()).run()
        if committed is None:
            return False
        settlement, was = committed.settlement, self.position
        if began is not None and self.execution.handler_began:
            queries = self.execution.queries + committed.statements
            self.station.meter.record(settlement, time.monotonic() - began, queries, committed.rows)
        if settlement.ledger is not None and (trouble := settlement.ledger.trouble) is not None:
            level = logging.INFO if settlement.phase == "Retrying" else logging.WARNING
            log.log(level, "%s", settlement.fatal or settlement.message or trouble.message)
            if self.worker.runtime.settings.tracing:
                mark_failed(trouble.message)
        self.version += 1
        self.position = to = settlement.position
        self._page_state = settlement.page_state or self._page_state
        is_news = not committed.holds_next or to.page != was.page or to.attempt != was.attempt
        if settlement.state == "ready" and not committed.halted and is_news:
            continuation = (self.run_id, self._job.name, self.lane, to.page, to.attempt, to.cursor)
            self.worker.continuations.send(self._job.queue, (*continuation, committed.holds_next))
        return committed.holds_next
