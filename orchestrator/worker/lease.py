"""The worker's one lease. A thread renews it, so that a handler that blocks the loop is not taken for a death."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from datetime import datetime

from orchestrator.runtime import Runtime, is_passing
from orchestrator.store import workers
from orchestrator.store.database import Session
from orchestrator.store.starts import new_id

log = logging.getLogger("orchestrator.worker")


class Lease:
    """`tokens` gives the last token issued and then those in use. It is called from the thread.

    `newcomers` grows when another worker joins. `on_lapse` is called on the worker's loop.
    """

    def __init__(
        self,
        runtime: Runtime,
        identity: workers.Identity,
        tokens: Callable[[], tuple[int, list[int]]],
        on_lapse: Callable[[], None],
    ) -> None:
        self._runtime, self._identity, self._tokens, self._on_lapse = runtime, identity, tokens, on_lapse
        self._seconds = runtime.settings.lease
        self._interval = min(1, self._seconds / 5)
        self._ending = threading.Event()
        self._renewed_at, self._troubled_at = time.monotonic(), 0.0
        self._newest_peer: datetime | None = None
        self.id = new_id()
        self.newcomers = 0

    async def begin(self) -> None:
        await workers.add_worker(self._runtime.database, self.id, self._identity, self._seconds)
        self._renewed_at = time.monotonic()

    async def keep(self) -> None:
        """Until cancelled."""
        loop = asyncio.get_running_loop()
        fault: asyncio.Future[None] = loop.create_future()

        def run() -> None:
            try:
                asyncio.run(self._renew_until_ended(loop))
            except Exception as error:
                if not self._ending.is_set():
                    loop.call_soon_threadsafe(fault.set_exception, error)

        threading.Thread(target=run, name="lease", daemon=True).start()
        try:
            await fault
        finally:
            self.end()

    def end(self) -> None:
        self._ending.set()

    def troubled_since(self, moment: float) -> bool:
        """Whether PostgreSQL has been out of reach at any time since then."""
        return self._is_overdue() or self._troubled_at >= moment  # In this order, a renewal meanwhile hides nothing.

    def _is_overdue(self) -> bool:
        return time.monotonic() - self._renewed_at > 2 * self._interval + 1

    async def _renew_until_ended(self, worker_loop: asyncio.AbstractEventLoop) -> None:
        session = Session(self._runtime.database)
        try:
            while not self._ending.wait(self._interval):  # Blocking is fine: this loop has no other task.
                try:
                    async with asyncio.timeout(max(self._seconds / 3, 2)):
                        await self._renew(session, worker_loop)
                    if self._is_overdue():  # A stall, or a frozen process, that ended without any error.
                        self._troubled_at = time.monotonic()
                    self._renewed_at = time.monotonic()
                except Exception as error:
                    if not is_passing(error):
                        raise
                    self._troubled_at = time.monotonic()
        finally:
            session.close()

    async def _renew(self, session: Session, worker_loop: asyncio.AbstractEventLoop) -> None:
        last_token, held = self._tokens()
        renewal = await workers.renew_lease(session, self.id, self._seconds, held, last_token)
        if renewal is None:
            if not self._ending.is_set():
                log.warning("The lease lapsed and this worker's pages went to others. Going on under a new identity")
                successor = new_id()
                await workers.add_worker(session, successor, self._identity, self._seconds)
                self.id = successor
                worker_loop.call_soon_threadsafe(self._on_lapse)
            return
        if renewal.has_strays:
            await workers.release_strays(session, self.id, held, last_token)
        if renewal.newest_peer and (self._newest_peer is None or renewal.newest_peer > self._newest_peer):
            self._newest_peer = renewal.newest_peer
            self.newcomers += 1
