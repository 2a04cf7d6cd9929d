"""Reviewing dead letters, and replaying or discarding them."""

lazy from orchestrator_events import StartRun

from orchestrator.client.base import Connected
from orchestrator.errors import Conflict, OrchestratorError
from orchestrator.jobs.staging import Start
from orchestrator.store import dead_letters, deliveries, starts
from orchestrator.store.database import Queries
from orchestrator.store.dead_letters import Letter
from orchestrator.store.replay import replay_page, replay_run


class DeadLetterOperations(Connected):
    async def dead_letters(
        self,
        *,
        state: str | None = "open",
        kind: str | None = None,
        job: str | None = None,
        run_id: str | None = None,
        before: str | None = None,
        limit: int = 50,
    ) -> list[Letter]:
        """Newest first. For the next list, pass the last id as `before`."""
        return await dead_letters.list_dead_letters(
            self.database, state=state, kind=kind, job=job, run_id=run_id, before=before, limit=limit
        )

    async def dead_letter(self, id: str) -> Letter:
        return await dead_letters.get_dead_letter(self.database, id)

    async def replay_dead_letter(self, id: str) -> Letter:
        """Its `replay_id` is then the run that took it up; a delivery needs none. Asked again, this changes nothing."""
        letter = await self.dead_letter(id)
        async with self.database.transaction() as queries:
            state, payload = await dead_letters.lock_payload(queries, id)
            if state == "discarded":
                remedy = " `runs replay` still covers its run's records." if letter.kind == "page" else ""
                raise Conflict(f"The dead letter {id} was discarded.{remedy}")
            if state == "open":
                replay_id = await self._replay(queries, letter, payload)
                await dead_letters.resolve_dead_letter(queries, id, "replayed", replay_id)
        return await self.dead_letter(id)

    async def discard_dead_letter(self, id: str) -> Letter:
        await dead_letters.resolve_dead_letter(self.database, (await self.dead_letter(id)).id, "discarded")
        letter = await self.dead_letter(id)
        if letter.state == "replayed":
            raise Conflict(f"The dead letter {id} has been replayed already.")
        return letter

    async def resolve_dead_letters(
        self, *, replay: bool, kind: str | None = None, job: str | None = None, run_id: str | None = None
    ) -> tuple[list[Letter], list[tuple[Letter, str]]]:
        """Replays or discards every open one that matches. Returns those done, and the others with the reason."""
        letters: list[Letter] = []
        before = None
        while more := await self.dead_letters(kind=kind, job=job, run_id=run_id, before=before, limit=500):
            letters += more
            before = more[-1].id
        done, refused = [], []
        for letter in reversed(letters):  # Oldest first, so that a subscriber gets a run's events in order.
            try:
                done.append(await (self.replay_dead_letter if replay else self.discard_dead_letter)(letter.id))
            except OrchestratorError as error:
                refused.append((letter, str(error)))
        return done, refused

    async def _replay(self, queries: Queries, letter: Letter, payload: str | None) -> str | None:
        if letter.kind == "delivery":
            if payload is None or letter.subscriber is None:
                raise Conflict(
                    f"The record in {letter.id} is not a status event, so it cannot be replayed. Discard it."
                )
            await deliveries.park_replay(queries, letter.subscriber, payload, letter.id)
            return None
        if letter.run_id is not None and letter.lane is not None and letter.page is not None:
            if letter.records:
                return await replay_page(queries, letter.run_id, letter.lane, letter.page)
            return await replay_run(queries, letter.run_id)
        if payload is None:
            raise Conflict(f"The command in {letter.id} cannot be replayed. Send it again, corrected, with a new id.")
        command = StartRun.model_validate_json(payload)
        options = command.model_dump(include={"limit", "page_size", "start_at", "unique_key"})
        start = Start.of(command.job, command.params, ids=command.ids, **options)
        await self._catalog.refresh(older_than=0, queries=queries)
        run = starts.prepare(start, self._catalog[start.job], parent_id=letter.run_id)
        if (await starts.insert_runs(queries, [run]))[1]:
            raise Conflict("A live run holds this command's unique_key. Replay it when that has ended.")
        return run.row.id
