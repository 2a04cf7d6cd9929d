"""Commits one step of a lane: its writes, its ledger and its checkpoint, together or not at all."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import asyncpg
import orjson

from orchestrator.errors import InvalidInput, UnknownJob
from orchestrator.jobs.outcomes import Outcome
from orchestrator.jobs.result import Result
from orchestrator.jobs.staging import NOBODY
from orchestrator.store import lanes, record_errors
from orchestrator.store.database import Queries, is_transient
from orchestrator.store.dead_letters import add_dead_letter
from orchestrator.store.joined import Joined
from orchestrator.store.lanes import Fenced
from orchestrator.store.runs import get_run
from orchestrator.store.staged import StagedWrites, WritesRefused
from orchestrator.store.starts import BATCH, NewRun, insert_runs, prepare
from orchestrator.worker.position import Ledger, Settlement
lazy from orchestrator.worker.hold import Hold

# These look like an outage, but in an author's statement they do not pass. Nor does writing to a replica.
_LASTING = (asyncpg.ConfigurationLimitExceededError, asyncpg.OutOfMemoryError)


@dataclass(slots=True)
class Committed:
    settlement: Settlement
    holds_next: bool
    halted: bool
    statements: int = 0
    rows: int = 0


class Commit:
    """`decide` turns the result into a settlement. It is asked again whenever the database changes the result."""

    def __init__(self, hold: Hold, result: Result, decide: Callable[[Result], Settlement], began: float) -> None:
        self._hold, self._worker, self._station = hold, hold.worker, hold.station
        self._result, self._decide, self._began = result, decide, began
        self._written_abroad = False

    async def run(self) -> Committed | None:
        """None if the lane was lost. Through an outage the result is kept, and only the commit is repeated."""
        pause, health = 0.02, self._worker.runtime.health
        while True:
            try:
                committed = await self._attempt()
            except Fenced:
                if pause > 0.02:  # An earlier try may have gone through, and claimed the next page.
                    hold = self._hold
                    await self._worker.runtime.patiently(
                        "commit",
                        lambda: lanes.release_lane(self._worker.runtime.database, *hold.identity),  # noqa: B023
                    )
                return None
            except WritesRefused as refusal:
                self._fail_page(refusal.outcome)
            except Exception as error:
                if not is_transient(error):
                    raise
                health.trouble("commit", error)
                self._forgive()
                await asyncio.sleep(pause)
                pause = min(pause * 2, 1)
            else:
                if pause > 0.02:
                    health.well("commit")
                return committed

    def _fail_page(self, outcome: Outcome) -> None:
        final = outcome.kind != "retry" or self._station.job.at_most_once
        self._result = Result(error=replace(outcome, kind="dead" if final else "retry"))

    def _forgive(self) -> None:
        """What failed while PostgreSQL was away may have failed because of that."""

        def free(outcome: Outcome) -> Outcome:
            return (
                replace(outcome, kind="snooze", announce=True, oversized=False) if outcome.kind == "retry" else outcome
            )

        result = self._result
        outcomes = {key: free(outcome) for key, outcome in result.outcomes.items()}
        self._result = replace(result, outcomes=outcomes, error=result.error and free(result.error))

    async def _attempt(self) -> Committed:
        if (self._result.error or self._result.outcomes) and self._worker.lease.troubled_since(self._began):
            self._forgive()
        if self._result.writes:
            async with self._station.database.writers:
                return await self._with_writes()
        settlement = self._decide(self._result)
        if settlement.ledger is None:
            return await self._checkpoint(None, settlement)
        async with self._worker.runtime.database.transaction() as queries:
            return await self._checkpoint(queries, settlement)

    async def _with_writes(self) -> Committed:
        station, database = self._station, self._worker.runtime.database
        children = await self._prepare_children()
        result = self._result
        writes = [write for write in result.writes if write.kind != "start"]
        staged = StagedWrites(station.database, station.shapes, [] if self._written_abroad else writes)
        reached_ours = False

        async def finish(queries: Queries) -> Committed:
            nonlocal reached_ours
            reached_ours = not isinstance(queries, Joined)
            final = replace(result, outcomes=result.outcomes | staged.refused) if staged.refused else result
            for batch in _batches([run for owner, run in children if final.keeps_rows_of(owner)]):
                await insert_runs(queries, batch)
            committed = await self._checkpoint(queries, self._decide(final))
            committed.statements = staged.statements
            committed.rows = sum(len(write.rows) for write in writes) - len(staged.refused)
            return committed

        async def check_fence(_: Queries) -> None:
            if not await lanes.holds_lane(database, *self._hold.identity, self._hold.version):
                raise Fenced

        began = time.monotonic()
        try:
            async with asyncio.timeout(station.job.timeout + database.settings.database_timeout) as limit:
                if not station.foreign:
                    is_plain = not (children or result.outcomes or result.error or self._decide(result).ledger)
                    return await staged.commit(finish, may_join=is_plain)
                await staged.commit(check_fence)
        except Fenced, WritesRefused:
            raise
        except Exception as error:
            too_slow = isinstance(error, TimeoutError) or getattr(error, "sqlstate", None) == "57014"
            blameless = is_transient(error) and (not too_slow or self._worker.lease.troubled_since(began))
            if isinstance(error, _LASTING) or (
                station.foreign and isinstance(error, asyncpg.ReadOnlySQLTransactionError)
            ):
                blameless = False
            if blameless or (reached_ours and not limit.expired()):
                raise
            raise WritesRefused(Outcome.of(error)) from error
        self._written_abroad = True
        self._result = replace(result, outcomes=result.outcomes | staged.refused)
        async with database.transaction() as queries:
            return await finish(queries)

    async def _prepare_children(self) -> list[tuple[Any, NewRun]]:
        """Each run to start, with the record it belongs to."""
        hold, catalog, children = self._hold, self._worker.catalog, []
        deepest = self._worker.runtime.settings.max_depth
        for write in self._result.writes:
            if write.kind != "start":
                continue
            try:
                if hold.depth >= deepest:
                    raise InvalidInput(
                        f"This chain of runs is {deepest} deep. End it, or raise ORCHESTRATOR_MAX_DEPTH."
                    )
                job = await catalog.get(write.target)
                run = prepare(
                    write.rows[0], job, parent_id=hold.run_id, depth=hold.depth + 1, traceparent=hold.traceparent
                )
                children.append((write.owners[0], run))
            except (InvalidInput, UnknownJob) as error:
                outcome = Outcome.of(error)
                if write.owners[0] is NOBODY or outcome.kind == "retry":
                    raise WritesRefused(outcome) from None
                self._result = self._result.without(write.owners[0], outcome)
        return children

    async def _checkpoint(self, queries: Queries | None, settlement: Settlement) -> Committed:
        """Without a transaction, it shares a statement with other pages."""
        hold, job, to, ledger = self._hold, self._station.job, settlement.position, settlement.ledger
        holds_next = settlement.state == "ready" and settlement.fatal is None and hold.may_go_on(settlement)
        checkpoint = (
            *hold.identity, hold.version, "running" if holds_next else settlement.state,
            to.step, to.page, to.attempt, to.crashes, to.cursor, _text(to.memo), _text(to.pending),
            settlement.page_state, None if holds_next else settlement.delay, settlement.reason,
            settlement.success, len(ledger.failures) if ledger else 0, settlement.skipped, settlement.pages,
            settlement.phase, settlement.message, settlement.fatal, job.max_failed,
            job.finisher is not None and to.step != "finish",
        )  # fmt: skip
        if queries is None:
            halted = await self._worker.commits.commit(checkpoint, alone=len(self._worker.holds) == 1)
        else:
            if ledger is not None:
                await self._write_ledger(queries, settlement, ledger)
            halted = await lanes.commit_pages(queries, [checkpoint])
        is_halted = hold.run_id in halted
        return Committed(settlement, holds_next and not is_halted, is_halted)

    async def _write_ledger(self, queries: Queries, settlement: Settlement, ledger: Ledger) -> None:
        hold, at = self._hold, self._hold.position
        place = (hold.run_id, hold.lane, at.page, at.attempt)
        error = ledger.trouble or (ledger.failures[-1].outcome if ledger.failures else None)
        await lanes.update_run(  # First, since it takes the run's lock.
            queries,
            hold.run_id,
            last_error=error.message if error else None,
            total=ledger.total,
            new_lanes=max(0, len(ledger.plans) - 1),
            watermark=ledger.watermark,
        )
        if ledger.plans:
            if not await lanes.holds_lane(queries, *hold.identity, hold.version):
                raise Fenced
            await lanes.store_plans(queries, hold.run_id, hold.lane, ledger.plans)
        if ledger.failures:
            await record_errors.add_record_errors(queries, *place, ledger.failures)
        if ledger.trouble is None:
            return
        event = "Retrying" if settlement.phase == "Retrying" else "PageFailed"
        await record_errors.add_to_timeline(queries, *place, event, ledger.trouble)
        if ledger.refused_start or ledger.dead_records is not None:
            await add_dead_letter(
                queries,
                "command" if ledger.refused_start else "page",
                ledger.trouble.message,
                job=self._station.job.name,
                records=ledger.dead_records,
                command_id=(await get_run(queries, hold.run_id)).command_id,
                run_id=hold.run_id,
                lane=hold.lane,
                page=at.page,
                attempt=at.attempt,
            )


def _text(value: Any) -> str | None:
    return orjson.dumps(value).decode() if value else None


def _batches(runs: list[NewRun]) -> list[list[NewRun]]:
    return [runs[start : start + BATCH] for start in range(0, len(runs), BATCH)]
