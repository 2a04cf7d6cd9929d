"""The client's connection."""

import contextlib
import json
from dataclasses import replace
from pathlib import Path
from typing import Self

import asyncpg

from orchestrator.embedded.discovery import running_database_url
from orchestrator.errors import Unavailable
from orchestrator.jobs.text import clean
from orchestrator.settings import Settings
from orchestrator.store.catalog import Catalog
from orchestrator.store.database import Database, is_outage
from orchestrator.store.migrate import check_schema

PRIVATE_FOLDER = Path(".orchestrator")


def with_database(settings: Settings) -> Settings:
    """With no URL set, finds the private database of an `orchestrator dev` that runs in this folder."""
    return settings if settings.database_url else replace(settings, database_url=running_database_url(PRIVATE_FOLDER))


class Connected:
    def __init__(
        self, database_url: str | None = None, *, namespace: str | None = None, settings: Settings | None = None
    ) -> None:
        """What is not given comes from the `ORCHESTRATOR_*` variables."""
        settings = settings or Settings.from_environment()
        self.settings = with_database(
            replace(
                settings, database_url=database_url or settings.database_url, namespace=namespace or settings.namespace
            )
        )
        self.database = Database(self.settings, name="orchestrator client", from_json=json.loads)
        self._catalog = Catalog(self.database)

    async def __aenter__(self) -> Self:
        async with contextlib.AsyncExitStack() as stack:
            await stack.enter_async_context(self.database)
            try:
                await check_schema(self.database)
            except Exception as error:
                if is_outage(error) or isinstance(error, asyncpg.PostgresError):
                    cause = clean(str(error) or "no answer in time", 300).rstrip(".")
                    raise Unavailable(f"Cannot use PostgreSQL: {cause}. Check ORCHESTRATOR_DATABASE_URL.") from error
                raise
            stack.pop_all()
        return self

    async def __aexit__(self, *details: object) -> None:
        await self.database.__aexit__(*details)
