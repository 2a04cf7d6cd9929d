"""The demo's tables. A few accounts have a name that the vendor refuses or does not know."""

import asyncio

import asyncpg
import click

from orchestrator.client.base import with_database
from orchestrator.errors import OrchestratorError
from orchestrator.jobs.text import clean
from orchestrator.runtime import Health, patiently
from orchestrator.settings import Settings
from orchestrator.store.database import Database

accounts_option = click.option(
    "--accounts", type=click.IntRange(1, 5_000_000), default=100_000, show_default=True, help="How many accounts."
)


async def seed(database: Database, accounts: int) -> bool:
    """False if there is a table `account` already. It is left as it is, since it may not be the demo's."""
    async with database.transaction() as queries:
        if await queries.fetchval("SELECT to_regclass('account') IS NOT NULL"):
            return False
        await queries.execute("CREATE TABLE account (id bigint PRIMARY KEY, name text NOT NULL, industry text)")
        await queries.execute(
            """
            INSERT INTO account (id, name)
            SELECT id, CASE WHEN id % 30000 = 137 THEN '' WHEN id % 40000 = 512 THEN 'Unlisted ' || id
                            ELSE 'Company ' || id END
            FROM generate_series(1, $1::int) id
            """,
            accounts,
        )
        await queries.execute(
            "CREATE TABLE IF NOT EXISTS run_outcome (run_id text PRIMARY KEY, phase text, success int, failed int)"
        )
        await queries.execute("ANALYZE account")
    return True


async def outcome_is_recorded(database: Database, run_id: str) -> bool:
    return bool(await database.fetchval("SELECT true FROM run_outcome WHERE run_id = $1", run_id))


async def count_enriched(database: Database) -> int:
    return int(await database.fetchval("SELECT count(industry) FROM account"))


@click.command()
@accounts_option
def main(accounts: int) -> None:
    """Create the demo's tables in ORCHESTRATOR_DATABASE_URL. It waits for PostgreSQL, and is safe to repeat."""

    async def run() -> bool:
        async with Database(with_database(Settings.from_environment())) as database:
            return await patiently(Health(), "seed", lambda: seed(database, accounts))

    try:
        created = asyncio.run(run())
    except (OrchestratorError, asyncpg.PostgresError) as error:
        raise click.ClickException(clean(str(error))) from None
    click.echo(f"Created {accounts:,} accounts." if created else "The table account exists, and was left as it is.")


if __name__ == "__main__":
    main()
