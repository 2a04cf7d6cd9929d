"""Prunes history that is older than `settings.retention`, without getting in the way of live work."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Concatenate

from orchestrator.runtime import Runtime
from orchestrator.store import retention
from orchestrator.store.database import Queries
from orchestrator.store.journal import Journal

log = logging.getLogger("orchestrator.core")

_NAME = "retention"
# Kafka deletes whole segments, and by default fills each for a week, so a message can outlive its retention by that.
_SEGMENT_MARGIN = 8 * 86400
_REST_FACTOR = 50


async def keep_retention(runtime: Runtime) -> None:
    """Until cancelled. Any number of replicas may run it. A retention of zero keeps everything."""
    period = runtime.settings.retention
    while period > 0:
        sweep = Sweep(runtime)
        with contextlib.suppress(retention.Busy):
            await sweep.run()
        if sweep.pruned:
            log.debug("Pruned %d runs", sweep.pruned)
        # Old runs that are spared are read again by every sweep. However many there are, that stays a small load.
        rest = max(min(max(period / 10, 1), 60), _REST_FACTOR * sweep.seconds_on_spared)
        runtime.health.due[_NAME] = time.monotonic() + rest
        await asyncio.sleep(rest)


class Sweep:
    """One pass over the history. It can be interrupted anywhere, and the next takes up what is left."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._last_batch_took = 0.0
        self.pruned = 0
        self.seconds_on_spared = 0.0

    async def run(self) -> int:
        """Returns how many runs it pruned. Raises `Busy` if another replica is at it."""
        settings = self._runtime.settings
        # The local bus keeps all its topics for the same time.
        journal_keeps = max(settings.kafka_commands_retention, settings.kafka_status_retention)
        topic_keeps = settings.kafka_commands_retention if settings.kafka_servers else journal_keeps
        commands = topic_keeps + _SEGMENT_MARGIN
        # A duplicate command repeats a run's last event for as long as the run is kept.
        events = max(settings.retention, commands) + journal_keeps + _SEGMENT_MARGIN
        before = await self._batch(retention.cutoffs, settings.retention, commands, events)
        await self._runtime.patiently(_NAME, lambda: Journal(self._runtime.database).prune(journal_keeps))
        await self._clear_remains()
        after: str | None = retention.FIRST_ID
        while after is not None:
            window = await self._batch(retention.delete_runs, before, after)
            self.pruned += window.deleted
            self.seconds_on_spared += self._last_batch_took * (window.deleted == 0 and window.next_after is not None)
            if window.deleted:
                await self._clear_remains(after)
            after = window.next_after
        while await self._batch(retention.delete_side_tables, before):
            pass
        return self.pruned

    async def _clear_remains(self, after: str = retention.FIRST_ID) -> None:
        while run_ids := await self._batch(retention.pruned_runs, after):
            for remains in retention.REMAINS:
                left, position = run_ids, remains.lowest
                while left:
                    left, position = await self._batch(retention.delete_remains, remains, left, position)
            await self._batch(retention.forget_pruned_runs, run_ids)
            after = run_ids[-1]

    async def _batch[**P, T](
        self, step: Callable[Concatenate[Queries, P], Awaitable[T]], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Rests for as long as the batch before took, so that pruning uses half of one connection at most."""

        async def attempt() -> T:
            began = self._runtime.health.due[_NAME] = time.monotonic()
            async with retention.batch(self._runtime.database) as queries:
                result = await step(queries, *args, **kwargs)
            self._last_batch_took = time.monotonic() - began
            return result

        await asyncio.sleep(min(self._last_batch_took, 1))
        return await self._runtime.patiently(_NAME, attempt)
