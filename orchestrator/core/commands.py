"""Obeys commands. Each gets an answer, and none holds up those behind it."""

import contextlib
import json
import logging
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from orchestrator_events import CancelRun, Command, PauseRun, ResumeRun, StartRun
from pydantic import TypeAdapter

from orchestrator.bus.base import COMMANDS, Consumer, Record
from orchestrator.bus.commands import BadCommand, Received, derived_id, read_command
from orchestrator.errors import Conflict, InvalidInput, UnknownJob
from orchestrator.jobs.params import encode_params
from orchestrator.jobs.staging import Start
from orchestrator.jobs.text import clean
from orchestrator.runtime import Runtime, alongside
from orchestrator.store import commands, starts
from orchestrator.store.catalog import Catalog
from orchestrator.store.control import Action, control_run, repeat_status
from orchestrator.store.database import Queries
from orchestrator.store.dead_letters import add_dead_letter

log = logging.getLogger("orchestrator.core")

_ACTIONS: dict[str, Action] = {"PauseRun": "pause", "ResumeRun": "resume", "CancelRun": "cancel"}
_COMMAND: TypeAdapter[Command] = TypeAdapter(Command)
_HELD_POLL = 0.25


@dataclass(slots=True)
class Order:
    """A command with where it came from. `key` is the same each time its record is delivered."""

    received: Received | BadCommand
    key: str
    origin: dict[str, Any]
    out_of_grace: bool = False

    def dumps(self) -> str:
        assert isinstance(self.received, Received)
        command, *rest = self.received
        return json.dumps([command.model_dump(mode="json"), rest, self.key, self.origin])

    @classmethod
    def loads(cls, text: str, out_of_grace: bool) -> "Order":
        command, rest, key, origin = json.loads(text)
        return cls(Received(_COMMAND.validate_python(command), *rest), key, origin, out_of_grace)


class Commands:
    def __init__(self, runtime: Runtime, catalog: Catalog) -> None:
        self._runtime, self._catalog = runtime, catalog
        self._topic = f"{runtime.settings.namespace}.{COMMANDS}"

    async def run(self) -> None:
        runtime = self._runtime
        async with runtime.bus.consume([COMMANDS], group="core", start="earliest") as consumer:
            await alongside(
                runtime.repeat("commands", lambda: self._consume(consumer), 1),
                runtime.repeat("held commands", self.retry_held, _HELD_POLL),
            )

    async def _consume(self, consumer: Consumer) -> bool:
        records = await consumer.poll(1)
        for first in range(0, len(records), starts.BATCH):
            orders = [self._order(record) for record in records[first : first + starts.BATCH]]
            await self._runtime.patiently("commands", lambda: self._obey_new(orders))  # noqa: B023
        if records:
            await consumer.commit({record.partition: record.offset + 1 for record in records})
        return True

    def _order(self, record: Record) -> Order:
        origin = {"topic": self._topic, "partition": record.partition.number, "offset": record.offset}
        key = f"{record.partition.number}:{record.offset}:{record.timestamp_ms}"
        try:
            return Order(read_command(record), key, origin)
        except BadCommand as bad:
            return Order(bad, derived_id(record), origin)

    async def _obey_new(self, orders: Sequence[Order]) -> None:
        async with self._runtime.database.transaction() as queries:
            # A pause may be waiting for its start, and a resume must not overtake it.
            held_targets = await self._held_targets(queries) if any(map(_target, orders)) else set()
            for order in await _Batch(queries, self._catalog, held_targets).obey(orders):
                await commands.hold_command(queries, order.key, order.dumps(), self._runtime.settings.job_grace)

    async def _held_targets(self, queries: Queries) -> set[str]:
        held = [Order.loads(text, False) for _, text, _ in await commands.held_commands(queries, 0, 100_000)]
        return {target for order in held if (target := _target(order))}

    async def retry_held(self) -> None:
        database, after = self._runtime.database, 0
        if not await commands.holds_commands(database):
            return
        while True:
            async with database.transaction() as queries:
                held = await commands.held_commands(queries, after, starts.BATCH)
                if not held:
                    return
                orders = [Order.loads(text, expired) for _, text, expired in held]
                waiting = {order.key for order in await _Batch(queries, self._catalog, set()).obey(orders)}
                done = [row[0] for row, order in zip(held, orders, strict=True) if order.key not in waiting]
                await commands.forget_held_commands(queries, done)
            after = held[-1][0]


def _target(order: Order) -> str | None:
    """The run that a pause, resume or cancel names."""
    command = order.received.command if isinstance(order.received, Received) else None
    return command.run_id or command.command_id if isinstance(command, PauseRun | ResumeRun | CancelRun) else None


class _Batch:
    """Commands that are obeyed in one transaction. Starts are collected, so that they share a statement."""

    def __init__(self, queries: Queries, catalog: Catalog, held_targets: set[str]) -> None:
        self._queries, self._catalog = queries, catalog
        self._held_targets = held_targets
        self._starts: list[tuple[Order, Start, starts.NewRun]] = []
        self._held: list[Order] = []
        self._catalog_is_fresh = False

    async def obey(self, orders: Sequence[Order]) -> list[Order]:
        """Returns those that must wait for their job or run."""
        await self._catalog.refresh(queries=self._queries)
        for order in orders:
            received = order.received
            if isinstance(received, BadCommand):
                answered = None if received.type in _ACTIONS else received.command_id
                await self._refuse(
                    order, received.reason, received.job, received.command_id, answer=answered is not None
                )
            elif isinstance(received.command, StartRun):
                await self._start(order, received.command, received.traceparent)
            else:
                await self._store_starts()
                await self._control(order, received.command)
        await self._store_starts()
        return self._held

    async def _start(self, order: Order, command: StartRun, traceparent: str | None) -> None:
        start = Start(
            command.job, "{}", command.ids, command.id, command.limit, command.page_size, command.start_at, None,
            command.unique_key,
        )  # fmt: skip
        try:
            start.params = encode_params(command.params)
            self._starts.append(
                (order, start, starts.prepare(start, self._catalog[start.job], traceparent=traceparent))
            )
        except (InvalidInput, UnknownJob) as error:
            if not self._catalog_is_fresh:  # A worker may just have registered or changed the job.
                self._catalog_is_fresh = True
                await self._catalog.refresh(older_than=0, queries=self._queries)
                await self._start(order, command, traceparent)
            elif isinstance(error, UnknownJob) and not order.out_of_grace:
                self._held.append(order)
            else:
                await self._store_starts()
                await self._answer_refused_start(order, start, str(error))

    async def _store_starts(self) -> None:
        while self._starts:
            batch, self._starts = self._starts, []
            _, refused = await starts.insert_runs(self._queries, [run for _, _, run in batch])
            for order, start, run in batch:
                if run.row.id in refused and not await self._answer_refused_start(order, start, None):
                    self._starts.append((order, start, run))

    async def _answer_refused_start(self, order: Order, start: Start, reason: str | None) -> bool:
        """False if nothing stands in its way after all."""
        fingerprint = starts.fingerprint(start)
        holder = await starts.holder_of(self._queries, start.id, fingerprint, start.job, start.unique_key)
        if holder and holder.same_payload:
            await repeat_status(self._queries, [holder.run_id])
        elif holder and holder.by_command:
            reason = f"The id {start.id!r} was used by another command, for the run {holder.run_id}. Use a new id."
            await self._refuse(order, reason, start.job, start.id, answer=False, start=start)
        elif holder or reason:
            reason = (
                reason or f"The run {holder and holder.run_id} is live and holds this unique_key. Wait for its end."
            )
            await self._refuse(order, reason, start.job, start.id, answer=True, start=start)
        return bool(holder or reason)

    async def _control(self, order: Order, command: PauseRun | ResumeRun | CancelRun) -> None:
        assert command.id is not None
        target = command.run_id or command.command_id
        run_id = await commands.run_of(self._queries, command.run_id, command.command_id)
        if target in self._held_targets or (run_id is None and not order.out_of_grace):
            self._held_targets.add(str(target))
            self._held.append(order)
        elif run_id is None:
            await self._refuse(
                order, f"{command.type} names {target!r}, but no run has that id.", None, command.id, answer=False
            )
        else:
            changed = False
            if await commands.is_first_time(self._queries, f"{command.type} {run_id} {command.id}"):
                with contextlib.suppress(Conflict):  # Its final status is the answer.
                    changed = await control_run(self._queries, run_id, _ACTIONS[command.type])
            if not changed:
                await repeat_status(self._queries, [run_id])

    async def _refuse(
        self,
        order: Order,
        reason: str,
        job: str | None,
        command_id: str | None,
        *,
        answer: bool,
        start: Start | None = None,
    ) -> None:
        """A command that could be read keeps its payload, so that it can be replayed once its job is there."""
        reason, run_id, received = clean(reason, 1000), None, order.received
        traceparent = received.traceparent if isinstance(received, Received) else None
        if answer and command_id is not None:
            await self._store_starts()  # An earlier, good command with the same id comes first.
            fingerprint = starts.fingerprint(start) if start else None
            run_id = await starts.insert_failed_run(
                self._queries, job or "", command_id, fingerprint, reason, traceparent
            )
        await add_dead_letter(
            self._queries,
            "command",
            reason,
            id=str(uuid.uuid5(uuid.NAMESPACE_OID, order.key)),
            payload=received.command.model_dump_json() if start and isinstance(received, Received) else None,
            run_id=run_id,
            job=job,
            command_id=command_id,
            **order.origin,
        )
        log.warning(
            "Refused the command at partition %(partition)d, offset %(offset)d. %(reason)s",
            order.origin | {"reason": reason},
        )
