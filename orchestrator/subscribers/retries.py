"""Delivers a subscriber's parked events when they are due. Any replica may take a run, under a lease."""

import asyncio
import contextlib
import time
import uuid

from orchestrator_events import JobStatus

from orchestrator.runtime import Alarm, Runtime, is_passing
from orchestrator.store import deliveries
from orchestrator.store.deliveries import Claim, Parked
from orchestrator.subscribers.courier import Courier, Failure

POLL = 0.5
_PARTING = 2.0
_TURN = 1.0  # After this long, a run with more to deliver goes to the back of the line.


class Retries:
    def __init__(self, runtime: Runtime, courier: Courier) -> None:
        self.alarm = Alarm()
        # Half of the handler's slots, so that runs which keep failing slowly leave room for the others.
        self.slots = max(1, courier.subscriber.concurrency // 2)
        self._runtime, self._courier = runtime, courier
        self._database, self._name = runtime.database, courier.subscriber.name
        self._token = str(uuid.uuid4())
        self._held: set[str] = set()
        self._claiming = asyncio.Lock()
        self._claimed: asyncio.Queue[Claim | None] = asyncio.Queue()

    def expect(self, delay: float) -> None:
        """Only shortens the wait: polling finds the event anyway."""
        if delay < POLL:
            asyncio.get_running_loop().call_later(delay + 0.001, self.alarm.ring)

    async def claim(self) -> None:
        async with self._claiming:
            if (free := self.slots - len(self._held)) and not self._runtime.stopping.is_set():
                database, lease = self._database, self._runtime.settings.lease
                for claim in await deliveries.claim_due(database, self._name, self._token, free, lease, self._held):
                    self._held.add(claim.run_id)
                    self._claimed.put_nowait(claim)

    async def renew(self) -> None:
        await self._hold_for(self._runtime.settings.lease)

    async def hand_back(self) -> None:
        """Lets another replica take the runs of calls that a stop cut off. Failing that, their lease runs out."""
        try:
            await asyncio.wait_for(self._hold_for(0), _PARTING)
        except Exception as error:
            if not is_passing(error):
                raise

    async def deliver(self) -> None:
        """Run once for each slot. Returns after `close`, when the event in hand is finished."""
        while (claim := await self._claimed.get()) is not None:
            await self._take_turn(claim)
            self._held.remove(claim.run_id)
            self.alarm.ring()

    async def close(self) -> None:
        """Waits for a claim that is under way, or its runs would stay ours for a whole lease."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_PARTING), self._claiming:
                pass
        for _ in range(self.slots):
            self._claimed.put_nowait(None)

    async def _hold_for(self, seconds: float) -> None:
        if self._held:
            await deliveries.renew_claims(self._database, self._name, self._token, self._held, seconds)

    async def _take_turn(self, claim: Claim) -> None:
        patiently, until, delay = self._courier.patiently, time.monotonic() + _TURN, None
        while delay is None and time.monotonic() < until and not self._runtime.stopping.is_set():
            if (event := await patiently(lambda: deliveries.next_due(self._database, claim))) is None:
                break
            delay = await self._attempt(claim, event)
        await patiently(lambda: self._release(claim))
        if delay is not None:
            self.expect(delay)

    async def _attempt(self, claim: Claim, event: Parked) -> float | None:
        """Returns the wait, if the event is still parked."""
        status, patiently = JobStatus.model_validate_json(event.event), self._courier.patiently
        failure = await self._courier.attempt(status, event.attempt)
        if failure is None:
            await patiently(lambda: deliveries.unpark(self._database, claim, event.sequence))
            return None
        if failure.delay is None:
            await patiently(lambda: self._give_up(claim, status, event, failure))
        else:
            later = event._replace(attempt=failure.attempt, delay=failure.delay, reason=failure.reason)
            await patiently(lambda: deliveries.postpone(self._database, claim, later))
        return failure.delay

    async def _give_up(self, claim: Claim, status: JobStatus, event: Parked, failure: Failure) -> None:
        async with self._database.transaction() as queries:
            removed, replay_of = await deliveries.unpark(queries, claim, event.sequence)
            if removed:
                await self._courier.give_up(queries, status, event.event, failure, replay_of)

    async def _release(self, claim: Claim) -> None:
        async with self._database.transaction() as queries:
            await deliveries.release(queries, claim)
