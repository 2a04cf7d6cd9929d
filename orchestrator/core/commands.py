"""Consumes commands. Each gets an answer, and none holds up those behind it.

A start whose job is unknown, or a pause, resume or cancel whose run is, waits in PostgreSQL for the grace. Offsets
are committed after the answer, so a command can come again: obeying it twice only repeats a status event.
"""

import functools
import time
from collections.abc import Awaitable, Callable, Sequence

from orchestrator_events import StartRun

from orchestrator.bus.base import COMMANDS, Consumer
from orchestrator.core.command_batch import Batch
from orchestrator.core.command_orders import BATCH_BYTES, Order, in_batches
from orchestrator.core.command_refusals import refuse
from orchestrator.runtime import Runtime, is_passing
from orchestrator.store import commands
from orchestrator.store.catalog import Catalog
from orchestrator.store.database import Queries
from orchestrator.store.starts import BATCH

_POLL = 0.25


class Commands:
    def __init__(self, runtime: Runtime, catalog: Catalog) -> None:
        self._runtime, self._catalog = runtime, catalog
        self._held_are_due = False
        self._looked_at_held = 0.0

    async def run(self) -> None:
        async with self._runtime.bus.consume([COMMANDS], group="core", start="earliest") as consumer:
            await self._runtime.repeat("commands", lambda: self._consume(consumer), 1)

    async def _consume(self, consumer: Consumer) -> bool:
        records = await consumer.poll(0 if self._held_are_due else _POLL)
        for orders in in_batches(records):
            # Retried here, since another pass would poll the next records and lose these.
            await self._runtime.patiently("commands", functools.partial(self.obey, orders))
        if records:
            await consumer.commit({record.partition: record.offset + 1 for record in records})
        else:
            self._held_are_due = await commands.any_held_is_due(self._runtime.database)
            if self._held_are_due:
                await self.obey([])
        return True

    async def obey(self, orders: Sequence[Order]) -> None:
        """These, and the held commands that are due."""
        try:
            await self._transact(orders, self._together)
        except Exception as error:
            if is_passing(error):
                raise
            await self._transact(orders, self._one_by_one)

    async def _transact(
        self, orders: Sequence[Order], obey: Callable[[Queries, Sequence[Order]], Awaitable[None]]
    ) -> None:
        # Looking reads all that are held, so a flood of commands for unknown runs must not do it once for each.
        look_at_held = (
            not orders
            or time.monotonic() - self._looked_at_held >= _POLL
            or any(isinstance(order.command, StartRun) for order in orders)
        )
        async with self._runtime.database.transaction() as queries:
            if not look_at_held:
                return await obey(queries, orders)
            earlier = await commands.take_due_starts(queries, BATCH, BATCH_BYTES)
            await obey(queries, [*map(Order.released, earlier), *orders])
            # In the transaction of its start, a cancel that overtook it takes effect before the first page.
            await obey(queries, [*map(Order.released, await commands.take_due_controls(queries))])
        self._looked_at_held = time.monotonic()

    async def _together(self, queries: Queries, orders: Sequence[Order]) -> None:
        await Batch(queries, self._catalog, self._runtime.settings.job_grace).obey(orders)

    async def _one_by_one(self, queries: Queries, orders: Sequence[Order]) -> None:
        """Finds the command behind an error that nobody foresaw. If even refusing it fails, core stops loudly."""
        for order in orders:
            try:
                async with commands.savepoint(queries):
                    await self._together(queries, [order])
            except Exception as error:
                if is_passing(error):
                    raise
                # The error's own text may quote a parameter.
                reason = f"The command could not be obeyed ({type(error).__name__}). Check its ids and parameters."
                await refuse(queries, order, reason)
