"""Applies staged writes in a transaction, and narrows a refusal down to the records that cause it."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

import asyncpg

from orchestrator.errors import InvalidInput
from orchestrator.jobs.outcomes import Outcome
from orchestrator.jobs.staging import NOBODY, Write
from orchestrator.store.database import Database, Queries
from orchestrator.store.shapes import Shapes
from orchestrator.store.table_writes import BadRow, write_rows

T = TypeVar("T")


class WritesRefused(Exception):
    """The database will not take a write, and no single record is to blame."""

    def __init__(self, outcome: Outcome) -> None:
        super().__init__(outcome.message)
        self.outcome = outcome


class _StartOver(Exception):
    """A record turned out bad after some of its rows were written."""


class StagedWrites:
    """`refused` collects the records whose rows are left out, by key."""

    def __init__(self, database: Database, shapes: Shapes, writes: Sequence[Write]) -> None:
        self._database, self._shapes, self._writes = database, shapes, writes
        self.refused: dict[Any, Outcome] = {}
        self.statements = 0

    async def commit(self, then: Callable[[Queries], Awaitable[T]]) -> T:
        """`then` runs last in the same transaction. It may be called again after a rollback.

        The first try takes no savepoints. The second halves what is refused. The third also checks deferred
        constraints at once, since a refusal at COMMIT names no statement.
        """
        level = 0
        while True:
            try:
                async with self._database.transaction(may_idle=True) as queries:
                    await self._apply_all(queries, level)
                    return await then(queries)
            except _StartOver:
                pass
            except Exception as error:
                if (outcome := _refusal(error)) is None:
                    raise
                if not _may_be_a_row(error):
                    self._shapes.clear()
                if level == 2 or (level == 1 and not _may_be_a_row(error)):
                    self._shapes.clear()
                    raise WritesRefused(outcome) from error
                level += 1

    async def _apply_all(self, queries: Queries, level: int) -> None:
        if level:
            await queries.connection.execute(
                ("SET CONSTRAINTS ALL IMMEDIATE; " if level == 2 else "") + "SAVEPOINT good"
            )
        for number, staged in enumerate(self._writes):
            write = staged.only(lambda owner: owner not in self.refused) if self.refused else staged
            known = len(self.refused)
            if write.rows:
                await (self._halve(queries, write) if level else self._apply(queries, write))
            if len(self.refused) > known:
                new = set(list(self.refused)[known:])
                if any(not new.isdisjoint(earlier.owners) for earlier in self._writes[:number]):
                    raise _StartOver

    async def _halve(self, queries: Queries, write: Write, known_bad: bool = False) -> bool:
        """Says whether all of it went in."""
        owners = list(dict.fromkeys(write.owners))
        if not known_bad or len(owners) == 1:
            try:
                await self._apply(queries, write)
                await queries.connection.execute("RELEASE good; SAVEPOINT good")
                return True
            except Exception as error:
                if (outcome := _refusal(error)) is None or not _may_be_a_row(error):
                    raise
                await queries.connection.execute("ROLLBACK TO good")
                if len(owners) == 1:
                    self._refuse(owners[0], outcome)
                    return False
        first = set(owners[: len(owners) // 2])
        first_passed = await self._halve(queries, write.only(first.__contains__))
        await self._halve(queries, write.only(lambda owner: owner not in first), known_bad=first_passed)
        return False

    async def _apply(self, queries: Queries, write: Write) -> None:
        connection = queries.connection
        self.statements += 1
        if write.kind == "execute":
            if len(write.rows) > 1 and write.rows[0]:
                await connection.executemany(write.target, write.rows)
            else:
                for (
                    arguments
                ) in write.rows:  # Without arguments it may be several statements, which cannot be prepared.
                    await connection.execute(write.target, *arguments)
        elif write.kind == "write":
            await write.target(connection, list(write.rows))
        elif unmatched := await write_rows(connection, await self._shapes.get(connection, write.target), write):
            for position in unmatched:
                key = ", ".join(f"{name} = {write.rows[position][name]!r:.80}" for name in write.key)
                self._refuse(write.owners[position], Outcome.of(InvalidInput(f"No row of {write.target} has {key}")))
            if sum(owner in self.refused for owner in write.owners) > len(unmatched):
                raise _StartOver

    def _refuse(self, owner: Any, outcome: Outcome) -> None:
        if owner is NOBODY:
            raise WritesRefused(outcome)
        self.refused[owner] = outcome


def _refusal(error: Exception) -> Outcome | None:
    """None unless trying the same write again would be no use."""
    if isinstance(error, WritesRefused | _StartOver):
        return None
    if isinstance(error, asyncpg.InFailedSQLTransactionError):
        return Outcome("terminal", "A statement failed inside `write`, and its error was swallowed. Let it be raised")
    outcome = Outcome.of(error)
    return outcome if outcome.kind == "terminal" else None


def _may_be_a_row(error: Exception) -> bool:
    """False for a fault of the statement itself, such as a missing column, which every half would share."""
    if isinstance(error, InvalidInput):
        return isinstance(error, BadRow)
    return not isinstance(error, asyncpg.SyntaxOrAccessError | asyncpg.InvalidSchemaNameError)
