"""Lets a quiet worker begin a lone page on PostgreSQL's notice, without waiting for its continuation to be relayed."""

import time
from collections.abc import Callable

from orchestrator.store import outbox
from orchestrator.store.database import Connection, Session

_MOST_A_SECOND = 100
_REST = 10.0


class Notices:
    """Every notice wakes every listener's backend, so a worker stops listening for a while when they come thick."""

    def __init__(self, session: Session, hear: Callable[[outbox.Notice], None]) -> None:
        self._session, self._hear = session, hear
        self._listening: Connection | None = None
        self._heard, self._counting_until, self._resting_until = 0, 0.0, 0.0

    async def attend(self) -> None:
        """Call it between the session's statements."""
        if time.monotonic() < self._resting_until:
            if self._listening is not None:
                self._session.close()
                self._listening = None
        elif (connection := await self._session.connected()) is not self._listening:
            await outbox.listen_for_work(connection, self._session.namespace, self._count)
            self._listening = connection

    def _count(self, notice: outbox.Notice | None) -> None:
        if (now := time.monotonic()) > self._counting_until:
            self._heard, self._counting_until = 0, now + 1
        self._heard += 1
        if self._heard > _MOST_A_SECOND:
            self._resting_until = now + _REST
        elif notice is not None:
            self._hear(notice)
