"""Lets pages that finish together commit in one statement. A batch is whatever finished during the last one."""

import asyncio
from collections.abc import Collection
from typing import Any

from orchestrator.store.database import Database, Session
from orchestrator.store.lanes import Fenced, commit_pages

_CONNECTIONS = 2  # Python fills one batch while PostgreSQL works on the other.
_LARGEST = 128

_Answer = Collection[str]
_TOKEN = 2


class SharedCommits:
    def __init__(self, database: Database) -> None:
        self._sessions = [Session(database) for _ in range(_CONNECTIONS)]
        self._idle = list(self._sessions)
        self._waiting: list[tuple[tuple[Any, ...], asyncio.Future[_Answer]]] = []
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
        if self._idle and (not self._writers or len(self._waiting) > _LARGEST):
            self._writers.add(asyncio.create_task(self._write(self._idle.pop(0))))  # In turn, so both are warm.
        return await answer

    async def _write(self, session: Session) -> None:
        try:
            while self._waiting:
                batch, self._waiting = self._waiting[:_LARGEST], self._waiting[_LARGEST:]
                try:
                    result = await commit_pages(session, [checkpoint for checkpoint, _ in batch])
                except Fenced as fenced:
                    self._waiting[:0] = [entry for entry in batch if entry[0][_TOKEN] not in fenced.tokens]
                    for checkpoint, answer in batch:
                        if checkpoint[_TOKEN] in fenced.tokens and not answer.done():
                            answer.set_exception(Fenced())
                except Exception as error:
                    for _, answer in batch:
                        if not answer.done():
                            answer.set_exception(error)
                else:
                    for _, answer in batch:
                        if not answer.done():
                            answer.set_result(result)
        finally:
            self._idle.append(session)
            self._writers.discard(asyncio.current_task())

    def close(self) -> None:
        for writer in self._writers:
            writer.cancel()
        for session in self._sessions:
            session.close()
