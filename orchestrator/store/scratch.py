"""Databases that last for one test."""

import asyncio
import contextlib
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import asyncpg


@contextlib.contextmanager
def scratch_database(server_url: str) -> Iterator[str]:
    """Yields the URL of a new, empty database on that server, and drops it afterwards."""
    name, server = f"test_{uuid.uuid4().hex}", urlsplit(server_url)
    _administer(server_url, f"CREATE DATABASE {name} TEMPLATE template0")
    try:
        yield f"{server.scheme}://{server.netloc}/{name}" + (f"?{server.query}" if server.query else "")
    finally:
        _administer(server_url, f"DROP DATABASE IF EXISTS {name} WITH (FORCE)")


def _administer(url: str, statement: str) -> None:
    async def run() -> None:
        connection = await asyncpg.connect(url)
        try:
            await connection.execute(statement)
        finally:
            await connection.close()

    # In a thread, so that sync and async tests can both use it and the test's own loop is left alone.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(asyncio.run, run()).result()
