"""asyncpg's pool, with a shelf in front: handing a connection back to it costs a task and two turns of the loop."""

import asyncio
import contextlib
from typing import Any

import asyncpg

_SHELF_LIFE = 1.0


class Pool:
    """Shelved connections go back within a second, so that asyncpg still closes those that stay idle."""

    def __init__(self, pool: asyncpg.Pool[asyncpg.Record]) -> None:
        self._pool = pool
        self._turns = asyncio.Semaphore(pool.get_max_size())
        self._is_closing = False
        self._shelf: list[Any] = []
        self._clearing: asyncio.Task[None] | None = None

    async def take(self) -> Any:
        await self._turns.acquire()
        try:
            while self._shelf:
                if _is_sound(connection := self._shelf.pop()):
                    return connection
                await self._pool.release(connection)
            return await self._pool.acquire()
        except BaseException:
            self._turns.release()
            raise

    async def give_back(self, connection: Any, *, revoke: bool) -> None:
        """`revoke` makes the object useless to anyone who has kept it."""
        try:
            if revoke or self._is_closing or not _is_sound(connection):
                await self._pool.release(connection)
            else:
                self._shelf.append(connection)
                self._clearing = self._clearing or asyncio.create_task(self._clear_later())
        finally:
            self._turns.release()

    async def close(self) -> None:
        self._is_closing = True
        if self._clearing is not None:
            self._clearing.cancel()
        try:
            with contextlib.suppress(Exception):
                async with asyncio.timeout(1):
                    await self._clear()
                    await self._pool.close()
        finally:
            self._pool.terminate()

    async def _clear_later(self) -> None:
        await asyncio.sleep(_SHELF_LIFE)
        self._clearing = None
        with contextlib.suppress(Exception):  # asyncpg drops a connection that it cannot take back.
            await self._clear()

    async def _clear(self) -> None:
        shelved, self._shelf = self._shelf, []
        await asyncio.gather(*map(self._pool.release, shelved))


def _is_sound(connection: Any) -> bool:
    try:
        return not (connection.is_closed() or connection.is_in_transaction())
    except asyncpg.InterfaceError:  # It was lost, and the pool has taken it back.
        return False
