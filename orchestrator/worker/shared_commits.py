"""Lets pages that finish together commit in one statement. A batch is whatever finished during the last one."""

import asyncio
from collections.abc import Collection
from typing import Any

from orchestrator.store.database import Database, Session
from orchestrator.store.lanes import Fenced, commit_pages, complete_runs, may_complete, token_of

_CONNECTIONS = 2  # Python fills one batch while PostgreSQL works on the other.
_WORTH_SPLITTING, _LARGEST = 128, 256

_Answer = Collection[str]
_Entry = tuple[tuple[Any, ...], asyncio.Future[_Answer]]


class SharedCommits:
    def __init__(self, database: Database) -> None:
        self._sessions = [Session(database) for _ in range(_CONNECTIONS)]
        self._idle = list(self._sessions)
        self._waiting: list[_Entry] = []
        self._writers: set[asyncio.Task[None]] = set()

    async def commit(self, checkpoint: tuple[Any, ...], *, alone: bool) -> _Answer:
        """A page that is `alone` in its worker has nobody to share with, and skips the hand-over to a task."""
        if alone and len(self._idle) == _CONNECTIONS:
            session = self._idle.pop()
            try:
                return await commit_pages(session, [checkpoint])
            finally:
                self._idle.append(session)
        answer: asyncio.Future[_Answer] = asyncio.get_running_loop().create_future()
        self._waiting.append((checkpoint, answer))
        if self._idle and (not self._writers or len(self._waiting) > _WORTH_SPLITTING):
            self._writers.add(asyncio.create_task(self._write(self._idle.pop(0))))  # In turn, so both are warm.
        return await answer

    async def _write(self, session: Session) -> None:
        try:
            while self._waiting:
                size = _LARGEST if len(self._waiting) >= _LARGEST else _WORTH_SPLITTING
                batch, self._waiting = self._waiting[:size], self._waiting[size:]
                try:
                    await _commit_batch(session, batch)
                except Fenced as fenced:
                    for checkpoint, answer in batch:
                        if token_of(checkpoint) in fenced.tokens and not answer.done():
                            answer.set_exception(Fenced())
                    self._waiting[:0] = [entry for entry in batch if not entry[1].done()]
                except Exception as error:
                    for _, answer in batch:
                        if not answer.done():
                            answer.set_exception(error)
        finally:
            self._idle.append(session)
            self._writers.discard(asyncio.current_task())

    def close(self) -> None:
        for writer in self._writers:
            writer.cancel()
        for session in self._sessions:
            session.close()


async def _commit_batch(session: Session, batch: list[_Entry]) -> None:
    """Last pages take their short cut only if they are most of the batch, since the rest must wait for it."""
    last_pages = [entry for entry in batch if may_complete(entry[0])]
    if 2 * len(last_pages) > len(batch):
        left = await complete_runs(session, [checkpoint for checkpoint, _ in last_pages])
        _answer([entry for entry in last_pages if token_of(entry[0]) not in left] if left else last_pages, ())
    if rest := [entry for entry in batch if not entry[1].done()]:
        _answer(rest, await commit_pages(session, [checkpoint for checkpoint, _ in rest]))


def _answer(entries: list[_Entry], halted: _Answer) -> None:
    for _, answer in entries:
        if not answer.done():
            answer.set_result(halted)
