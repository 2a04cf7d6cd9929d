"""Applies the numbered files in `migrations/`, once, however many processes try together."""

from pathlib import Path

import asyncpg

from orchestrator.errors import OrchestratorError, Unavailable
from orchestrator.store.database import Database, Queries, qualify

_FILES = sorted((Path(__file__).parent / "migrations").glob("*.sql"))
_PATIENCE = 3600


async def migrate(database: Database) -> list[str]:
    """Returns the names of the migrations that this call applied."""
    try:
        return await _migrate(database)
    except asyncpg.InsufficientPrivilegeError as error:
        raise OrchestratorError(
            f"PostgreSQL refused to migrate: {error.args[0]}. The role must own the schema. Have an administrator run "
            f'CREATE SCHEMA "{database.namespace}" AUTHORIZATION <role>, or migrate as its owner.'
        ) from None


async def _migrate(database: Database) -> list[str]:
    async with database.transaction() as queries:
        connection, namespace = queries.connection, database.namespace
        await connection.execute(
            "SELECT pg_advisory_xact_lock(hashtext($1))", f"{namespace} migrate", timeout=_PATIENCE
        )
        # CREATE SCHEMA IF NOT EXISTS needs a privilege that the owner of a ready-made schema may lack.
        if not await queries.fetchval("SELECT true FROM pg_namespace WHERE nspname = $1", namespace):
            await queries.execute(f'CREATE SCHEMA "{namespace}"')
        await queries.execute(
            "CREATE TABLE IF NOT EXISTS ns.migrations"
            " (version int PRIMARY KEY, name text NOT NULL, applied_at timestamptz NOT NULL DEFAULT now())"
        )
        missing = await _missing(queries)
        for file in missing:
            await connection.execute(qualify(file.read_text("utf-8"), namespace), timeout=_PATIENCE)
            await queries.execute("INSERT INTO ns.migrations VALUES ($1, $2)", _version(file), file.stem)
        return [file.stem for file in missing]


async def check_schema(queries: Queries) -> None:
    """Raises `Unavailable` while a migration is missing, since `migrate` may be about to run."""
    try:
        missing = await _missing(queries)
    except asyncpg.UndefinedTableError:
        raise Unavailable(f"The schema {queries.namespace!r} does not exist. Run `orchestrator migrate`.") from None
    except asyncpg.InsufficientPrivilegeError:
        raise OrchestratorError(
            f"This role may not use the schema {queries.namespace!r}. Connect as the role that migrated it."
        ) from None
    if missing:
        raise Unavailable(f"The schema {queries.namespace!r} is older than this release. Run `orchestrator migrate`.")


async def _missing(queries: Queries) -> list[Path]:
    applied = {row["version"] for row in await queries.fetch("SELECT version FROM ns.migrations")}
    if unknown := applied - {_version(file) for file in _FILES}:
        raise OrchestratorError(
            f"The schema {queries.namespace!r} is at version {max(unknown)}, which is newer than this release. "
            "Upgrade heartbeat-orchestrator."
        )
    return [file for file in _FILES if _version(file) not in applied]


def _version(file: Path) -> int:
    return int(file.name.partition("_")[0])
