"""Obeys commands in order, within one transaction."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

from orchestrator_events import CancelRun, PauseRun, ResumeRun, StartRun

from orchestrator.bus.commands import BadCommand
from orchestrator.core.command_orders import Order
from orchestrator.core.command_refusals import refuse
from orchestrator.errors import Conflict, InvalidInput, UnknownJob
from orchestrator.jobs.staging import Start
from orchestrator.store import commands, starts
from orchestrator.store.catalog import Catalog
from orchestrator.store.control import Action, control_run, repeat_status
from orchestrator.store.database import Queries

_ACTIONS: dict[str, Action] = {"PauseRun": "pause", "ResumeRun": "resume", "CancelRun": "cancel"}


class _Prepared(NamedTuple):
    order: Order
    run: starts.NewRun


class Batch:
    """Starts that follow each other share a statement. Anything else stores them first, which keeps the order."""

    def __init__(self, queries: Queries, catalog: Catalog, grace: float) -> None:
        self._queries, self._catalog, self._grace = queries, catalog, grace
        self._prepared: list[_Prepared] = []
        self._held: list[Order] = []
        self._catalog_is_fresh = False

    async def obey(self, orders: Sequence[Order]) -> None:
        await self._catalog.refresh(queries=self._queries)
        for order in orders:
            if isinstance(order.command, StartRun):
                await self._start(order, order.command)
                continue
            await self._store_starts()
            if isinstance(order.command, BadCommand):
                await self._store_held()  # Its id may be that of a held start.
                await refuse(self._queries, order, order.command.reason)
            else:
                await self._control(order, order.command)
        await self._store_starts()
        await self._store_held()

    async def _store_held(self) -> None:
        if self._held:
            await commands.hold_commands(self._queries, [order.held() for order in self._held], self._grace)
            self._held = []

    async def _start(self, order: Order, command: StartRun) -> None:
        start = None
        try:
            start = Start.of(
                command.job,
                command.params,
                ids=command.ids,
                id=command.id,
                limit=command.limit,
                page_size=command.page_size,
                start_at=command.start_at,
                unique_key=command.unique_key,
            )
            run = starts.prepare(start, self._catalog[start.job], traceparent=order.traceparent)
        except (InvalidInput, UnknownJob) as error:
            if not self._catalog_is_fresh:  # A worker may just have registered or changed the job.
                self._catalog_is_fresh = True
                await self._catalog.refresh(older_than=0, queries=self._queries)
                return await self._start(order, command)
            await self._store_starts()
            fingerprint = starts.fingerprint(start) if start else None
            if await self._answer_by_holder(order, command.id, fingerprint, command.job, None):
                return
            if isinstance(error, UnknownJob) and not order.was_held:
                self._held.append(order)
            else:
                await refuse(self._queries, order, str(error), fingerprint)
        else:
            self._prepared.append(_Prepared(order, run))

    async def _store_starts(self) -> None:
        while self._prepared:
            batch, self._prepared = self._prepared, []
            _, left_out = await starts.insert_runs(self._queries, [run for _, run in batch])
            for order, run in batch:
                row = run.row
                if row.id in left_out and not await self._answer_by_holder(
                    order, row.command_id, row.fingerprint, row.job, row.unique_key
                ):
                    self._prepared.append(_Prepared(order, run))  # The run in its way has ended meanwhile.

    async def _answer_by_holder(
        self, order: Order, command_id: str | None, fingerprint: str | None, job: str, unique_key: str | None
    ) -> bool:
        """False if no run has the start's id or holds its uniqueness key."""
        holder = await starts.holder_of(self._queries, command_id, fingerprint, job, unique_key)
        if holder is None:
            return False
        if holder.same_payload:
            await repeat_status(self._queries, [holder.run_id])
        elif holder.by_command:
            reason = f"The id {command_id!r} was used by another command, for the run {holder.run_id}. Use a new id."
            await refuse(self._queries, order, reason, fingerprint)
        else:
            reason = f"The run {holder.run_id} is live and holds this unique_key. Wait for its end."
            await refuse(self._queries, order, reason, fingerprint)
        return True

    async def _control(self, order: Order, command: PauseRun | ResumeRun | CancelRun) -> None:
        queries = self._queries
        run_id = await commands.run_of(queries, command.run_id, command.command_id)
        if not order.was_held and (run_id is None or await commands.holds_control_for(queries, run_id)):
            self._held.append(order)  # It has overtaken its start, or would overtake an earlier command that did.
        elif run_id is None:
            target = command.run_id or command.command_id
            await refuse(queries, order, f"{command.type} names {target!r}, but no run has that id.")
        else:
            changed = False
            if await commands.is_first_time(queries, f"{command.type} {run_id} {command.id}"):
                with contextlib.suppress(Conflict):  # The run has ended, and its final status is the answer.
                    changed = await control_run(queries, run_id, _ACTIONS[command.type])
            if not changed:
                await repeat_status(queries, [run_id])
