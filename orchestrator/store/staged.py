"""Applies staged writes in a transaction, and narrows a refusal down to the records that cause it."""

import itertools
import re
from collections.abc import Awaitable, Callable, Sequence
from typing import Any
from uuid import UUID

import asyncpg

from orchestrator.errors import InvalidInput
from orchestrator.jobs.outcomes import Outcome
from orchestrator.jobs.staging import NOBODY, Write
from orchestrator.store.database import Database, Queries
from orchestrator.store.joined import joined
from orchestrator.store.shapes import Shapes
from orchestrator.store.table_writes import write_rows
from orchestrator.store.values import BadRow

_WORD = re.compile(r"[^\s(),]+")
_NAMEABLE = (int, str, UUID)
_COMMITTED = Outcome("terminal", "A staged write ended the page's transaction. Take out its BEGIN and COMMIT")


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

    async def commit[T](self, then: Callable[[Queries], Awaitable[T]], *, may_join: bool = False) -> T:
        """`then` runs last in the same transaction. It may be called again after a rollback.

        `may_join` says that it is one plain SELECT unless a record is refused, so that it can carry the write.

        The first try takes no savepoints. The second halves each write that is refused. If COMMIT itself is then
        refused, a deferred constraint is at fault, and the third begins by finding the records that break it.
        """
        level, may_nest = 0, any(write.kind == "write" for write in self._writes)
        while True:
            try:
                if may_join and not level and (statement := joined(self._database, self._shapes, self._writes)):
                    self.statements += 1
                    return await then(statement)
                async with self._database.transaction(may_idle=True, may_nest=may_nest) as queries:
                    if level:
                        await queries.connection.execute("SAVEPOINT good")
                    if level == 2:
                        owners = dict.fromkeys(owner for write in self._writes for owner in write.owners)
                        suspects = [owner for owner in owners if owner is not NOBODY and owner not in self.refused]
                        await self._halve_records(queries, {NOBODY}, suspects)
                    await self._apply_all(queries, careful=level > 0)
                    return await then(queries)
            except _StartOver:
                pass
            except Exception as error:
                if (outcome := _refusal(error)) is None:
                    raise
                self._shapes.clear()  # The table may have been altered.
                if level == 2 or (level == 1 and not _may_be_a_row(error)):
                    raise WritesRefused(outcome) from error
                level += 1

    async def _apply_all(self, queries: Queries, *, careful: bool) -> None:
        for number, staged in enumerate(self._writes):
            write = staged.only(lambda owner: owner not in self.refused) if self.refused else staged
            known = len(self.refused)
            if write.rows:
                await (self._apply_carefully(queries, write) if careful else self._apply(queries, write))
                if not queries.connection.is_in_transaction():
                    raise WritesRefused(_COMMITTED)
            if len(self.refused) > known:
                new = set(list(self.refused)[known:])
                if any(not new.isdisjoint(earlier.owners) for earlier in self._writes[:number]):
                    raise _StartOver

    async def _apply_carefully(self, queries: Queries, write: Write) -> None:
        """A row may refer to one in a later half, so those that a foreign key refused get another turn."""
        while True:
            count, failed = len(set(write.owners)), dict[Any, Outcome]()
            await self._halve(queries, write, failed)
            orphans = {o: why for o, why in failed.items() if isinstance(why.error, asyncpg.ForeignKeyViolationError)}
            is_stuck = len(failed) == count
            for owner, outcome in failed.items():
                if is_stuck or owner not in orphans:
                    self._refuse(owner, outcome)
            if is_stuck or not orphans:
                return
            write = write.only(orphans.__contains__)

    async def _halve(self, queries: Queries, write: Write, failed: dict[Any, Outcome], known_bad: bool = False) -> bool:
        """Says whether all of it went in."""
        owners = list(dict.fromkeys(write.owners))
        cuts = {0, len(owners) // 2, len(owners)}
        if not known_bad or len(owners) == 1:
            outcome = await self._refusal_of(queries, self._apply(queries, write), "RELEASE good; SAVEPOINT good")
            if outcome is None:
                return True
            if len(owners) == 1:
                failed[owners[0]] = outcome
                return False
            if (row := _likeliest_row(write, outcome.error)) is not None:
                cuts |= {place := owners.index(write.owners[row]), place + 1}
        all_passed = True
        for start, stop in itertools.pairwise(sorted(cuts)):
            part = write.only(set(owners[start:stop]).__contains__)
            all_passed &= await self._halve(queries, part, failed, known_bad=all_passed and stop == len(owners))
        return False

    async def _halve_records(self, queries: Queries, good: set[Any], suspects: list[Any]) -> None:
        """Tries all the writes of some records, on top of those found good, and undoes them."""

        async def rehearse() -> None:
            for write in self._writes:
                if (kept := write.only(good.union(suspects).__contains__)).rows:
                    await self._apply(queries, kept)

        outcome = await self._refusal_of(queries, rehearse(), "SET CONSTRAINTS ALL IMMEDIATE; ROLLBACK TO good")
        if outcome is None:
            good.update(suspects)
        elif len(suspects) <= 1:
            self._refuse(suspects[0] if suspects else NOBODY, outcome)
        else:
            await self._halve_records(queries, good, suspects[: len(suspects) // 2])
            await self._halve_records(queries, good, suspects[len(suspects) // 2 :])

    async def _refusal_of(self, queries: Queries, attempt: Awaitable[None], then: str) -> Outcome | None:
        try:
            await attempt
            await queries.connection.execute(then)
        except Exception as error:
            if (outcome := _refusal(error)) is None or not _may_be_a_row(error):
                raise
            await queries.connection.execute("ROLLBACK TO good")
            return outcome
        return None

    async def _apply(self, queries: Queries, write: Write) -> None:
        connection = queries.connection
        self.statements += 1
        if write.kind == "execute":
            if len(write.rows) > 1 and write.rows[0]:
                await connection.executemany(write.target, write.rows)
            else:
                # Without arguments it may be several statements, which cannot be prepared.
                for arguments in write.rows:
                    await connection.execute(write.target, *arguments)
        elif write.kind == "write":
            try:
                await write.target(connection, list(write.rows))
            except OSError as error:
                if connection.is_closed() or isinstance(error, TimeoutError):
                    raise
                raise WritesRefused(Outcome.of(error)) from error  # The function's own, and no outage of PostgreSQL.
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


def _likeliest_row(write: Write, error: BaseException | None) -> int | None:
    """The row with the most values in the error's detail. A guess, which only decides where to cut."""
    named = set(_WORD.findall(getattr(error, "detail", None) or ""))
    if not named or write.kind not in ("update", "insert", "upsert"):
        return None
    matches = [sum(isinstance(v, _NAMEABLE) and str(v) in named for v in row.values()) for row in write.rows]
    return matches.index(most) if (most := max(matches)) else None


def _may_be_a_row(error: Exception) -> bool:
    """False for a fault of the statement itself, such as a missing column, which every half would share."""
    if isinstance(error, InvalidInput):
        return isinstance(error, BadRow)
    if getattr(error, "server_source_function", None) == "ExecWithCheckOptions":  # Row-level security.
        return True
    return not isinstance(error, asyncpg.SyntaxOrAccessError | asyncpg.InvalidSchemaNameError)
