"""Picks one replica to publish. Two leaders at once would only send duplicates, so this needs no fence."""

import time

from orchestrator.runtime import Runtime
from orchestrator.store import timers
from orchestrator.store.starts import new_id

_TERM = 2.5
_RENEW = 0.5


class Leader:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._id = runtime, new_id()
        self._stands_again_at = 0.0
        self.leads = False

    async def run(self) -> None:
        await self._runtime.repeat("leader", self._stand, _RENEW)

    async def _stand(self) -> None:
        if time.monotonic() >= self._stands_again_at:
            self.leads = await timers.try_to_lead(self._runtime.database, self._id, _TERM)

    async def resign(self) -> None:
        """Gives the others a moment to take over, in case they can reach Kafka and this one cannot."""
        self.leads, self._stands_again_at = False, time.monotonic() + 2 * _RENEW
        await timers.resign(self._runtime.database, self._id)
