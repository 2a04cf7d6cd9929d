"""Connections to PostgreSQL. Our SQL writes `ns.` wherever the namespace's schema belongs."""

import asyncio
import contextlib
import functools
import re
from collections.abc import AsyncIterator, Callable
from typing import Any, Self

import asyncpg
lazy import pydantic_core

from orchestrator.errors import InvalidInput
from orchestrator.settings import Settings
from orchestrator.store.pool import Pool

type Connection = asyncpg.Connection[asyncpg.Record]
type Row = asyncpg.Record

_OUTAGES = (
    OSError,
    TimeoutError,
    asyncpg.PostgresConnectionError,
    asyncpg.OperatorInterventionError,
    asyncpg.InsufficientResourcesError,
    asyncpg.ReadOnlySQLTransactionError,  # a primary that a failover has demoted
    asyncpg.IdleInTransactionSessionTimeoutError,
)
_LOST = (
    ConnectionResetError,
    asyncpg.ConnectionDoesNotExistError,
    asyncpg.InternalClientError,  # the server's goodbye arrived between two statements
)

# A plan cached while the lanes were few would scan them all once they are many.
_BY_INDEX = "; SET LOCAL enable_seqscan = off; SET LOCAL jit = off"


def is_outage(error: BaseException) -> bool:
    """Whether the server, not the statement, is at fault. The statement may or may not have taken effect."""
    return is_lost_connection(error) or isinstance(error, _OUTAGES)


def is_lost_connection(error: BaseException) -> bool:
    closed = type(error) is asyncpg.InterfaceError and "closed" in str(error)
    return closed or type(error) is ConnectionError or isinstance(_behind_rollbacks(error), _LOST)


def _behind_rollbacks(error: BaseException) -> BaseException:
    """A COPY that meets the server's goodbye leaves asyncpg busy, so each rollback after it raises in its place."""
    while type(error) is asyncpg.InterfaceError and "in progress" in str(error) and error.__context__:
        error = error.__context__
    return error


def is_transient(error: BaseException) -> bool:
    """An outage, a deadlock or a serialization failure: the same statement can be tried again."""
    return is_outage(error) or isinstance(error, asyncpg.TransactionRollbackError)


@functools.lru_cache(maxsize=4096)
def qualify(sql: str, namespace: str) -> str:
    return re.sub(r"\bns\.", f'"{namespace}".', sql)


class Queries:
    """Runs our SQL on one connection. Store functions take this, so they work in and out of transactions."""

    def __init__(self, connection: Connection, namespace: str) -> None:
        self.connection = connection
        self.namespace = namespace

    async def fetch(self, sql: str, *args: Any) -> list[Row]:
        return await self.connection.fetch(qualify(sql, self.namespace), *args)

    async def fetchrow(self, sql: str, *args: Any) -> Row | None:
        rows = await self.fetch(sql, *args)
        return rows[0] if rows else None

    async def fetchval(self, sql: str, *args: Any) -> Any:
        rows = await self.fetch(sql, *args)
        return rows[0][0] if rows else None

    async def execute(self, sql: str, *args: Any) -> None:
        await self.fetch(sql, *args)


class Database(Queries):
    """A pool, opened lazily. Each statement takes any free connection; `transaction()` holds one."""

    def __init__(
        self,
        settings: Settings,
        *,
        url: str | None = None,
        name: str = "orchestrator",
        from_json: Callable[[bytes], Any] | None = None,
    ) -> None:
        """The default `from_json` is quick to run but slow to import."""
        self._from_json = from_json or pydantic_core.from_json
        self._url = url or settings.database_url
        if not self._url:
            raise InvalidInput(
                "No database is configured. Set ORCHESTRATOR_DATABASE_URL, or run `orchestrator dev APP` "
                "in this folder for a private one."
            )
        if not self._url.startswith(("postgresql://", "postgres://")):
            raise InvalidInput("The database URL must look like postgresql://user:password@host:5432/name.")
        self.settings = settings
        self.namespace = settings.namespace
        self.application_name = name
        self.writers = asyncio.Semaphore(max(1, settings.database_connections - 1))
        """Staged writes leave one connection to reads. Or a lane's next read would queue behind every other lane's
        commit, and all lanes would wait on their vendors together while the database stood idle."""

    async def __aenter__(self) -> Self:
        size = self.settings.database_connections
        self._pool = Pool(
            await asyncpg.create_pool(min_size=0, max_size=size, connect=self.connect, reset=_keep_session)
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._pool.close()

    async def connect(self, *_: Any, name: str | None = None, **__: Any) -> Connection:
        """A connection outside the pool, which the caller closes. JSON columns take and give Python values."""
        from_json = self._from_json
        try:
            connection: Connection = await asyncpg.connect(
                self._url,
                timeout=min(10, self.settings.database_timeout),
                command_timeout=self.settings.database_timeout,
                statement_cache_size=0 if self.settings.pgbouncer else 256,
                max_cached_statement_lifetime=0,
                server_settings={"application_name": name or self.application_name},
            )
        except OSError:  # A certificate's error is a ValueError too.
            raise
        except (ValueError, OverflowError) as error:  # asyncpg's own text may quote a part of the password.
            detail = f" {error}." if isinstance(error, asyncpg.ClientConfigurationError) and "`" in str(error) else ""
            raise InvalidInput(
                f"The database URL cannot be read.{detail} Write it like postgresql://user:password@host:5432/name, "
                "with characters such as / @ # in the password percent-encoded."
            ) from None
        await connection.set_type_codec(
            "json", schema="pg_catalog", format="binary", encoder=_to_json, decoder=from_json
        )
        await connection.set_type_codec(
            "jsonb",
            schema="pg_catalog",
            format="binary",
            encoder=lambda value: b"\x01" + _to_json(value),
            decoder=lambda data: from_json(data[1:]),
        )
        return connection

    @contextlib.asynccontextmanager
    async def acquire(self, *, for_author: bool = False) -> AsyncIterator[Connection]:
        connection = await self._pool.take()
        try:
            yield connection
        except TimeoutError, asyncio.CancelledError:
            # A silent server would not answer the clean-up either.
            with contextlib.suppress(asyncpg.InterfaceError):
                connection.terminate()
            raise
        finally:
            await self._pool.give_back(connection, revoke=for_author)

    @contextlib.asynccontextmanager
    async def transaction(self, *, may_idle: bool = False, may_nest: bool = False) -> AsyncIterator[Queries]:
        """The server ends it after a silence, so that a frozen process or a dead connection keeps no locks.

        That is a lease, or as long as a statement may take if it `may_idle`, which is for authors' writes.
        `may_nest` costs a round trip, and lets an author open `connection.transaction()` inside.
        """
        seconds = min(max(self.settings.lease, self.settings.database_timeout if may_idle else 2), 86400)
        limits = f"SET LOCAL idle_in_transaction_session_timeout = {seconds * 1000:.0f}{'' if may_idle else _BY_INDEX}"
        async with self.acquire(for_author=may_nest) as connection:
            if may_nest:
                async with connection.transaction():
                    await connection.execute(limits)
                    yield Queries(connection, self.namespace)
                    await connection.execute("SELECT")  # Fails if an error was swallowed.
                return
            await connection.execute(f"BEGIN; {limits}")
            try:
                yield Queries(connection, self.namespace)
            except Exception as error:
                if not is_outage(error):
                    await connection.execute("ROLLBACK")
                raise
            if await connection.execute("COMMIT") != "COMMIT":
                raise asyncpg.InFailedSQLTransactionError("A statement failed and its error was swallowed.")

    async def fetch(self, sql: str, *args: Any) -> list[Row]:
        async with self.acquire() as connection:
            return await connection.fetch(qualify(sql, self.namespace), *args)


class Session(Queries):
    """One connection for a hot loop, which saves the pool's cost. It reconnects on the call after an outage."""

    def __init__(self, database: Database, *, name: str | None = None) -> None:
        self.namespace = database.namespace
        self._database, self._name = database, name
        self._open: Connection | None = None

    async def connected(self) -> Connection:
        if self._open is None or self._open.is_closed():
            self._open = await self._database.connect(name=self._name)
        return self._open

    async def fetch(self, sql: str, *args: Any) -> list[Row]:
        try:
            return await (await self.connected()).fetch(qualify(sql, self.namespace), *args)
        except BaseException as error:
            if is_outage(error) or not isinstance(error, Exception):
                self.close()
            raise

    def close(self) -> None:
        if self._open is not None:
            self._open.terminate()
            self._open = None


def _to_json(value: Any) -> bytes:
    return pydantic_core.to_json(value)


async def _keep_session(_: Any) -> None:
    """Replaces the pool's reset, which costs a round trip. Our SQL changes no session state."""
