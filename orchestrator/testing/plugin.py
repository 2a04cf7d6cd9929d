"""pytest fixtures. Enable them with `pytest_plugins = ["orchestrator.testing.plugin"]` in the top `conftest.py`."""

import functools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from orchestrator.testing.engine import StartEngine


@pytest.fixture(scope="session")
def orchestrator_server_url() -> Iterator[str]:
    """The PostgreSQL that ORCHESTRATOR_TEST_DATABASE_URL names, or else a private one for this session."""
    if url := os.environ.get("ORCHESTRATOR_TEST_DATABASE_URL"):
        yield url
        return
    from orchestrator.embedded.postgres import private_postgres

    with tempfile.TemporaryDirectory(prefix="orchestrator-test-") as folder, private_postgres(Path(folder)) as url:
        yield url


@pytest.fixture
def orchestrator_database_url(orchestrator_server_url: str) -> Iterator[str]:
    """A new, empty database, dropped after the test."""
    from orchestrator.store.scratch import scratch_database

    with scratch_database(orchestrator_server_url) as url:
        yield url


@pytest.fixture
def start_engine(orchestrator_database_url: str) -> StartEngine:
    """`async with start_engine(app) as engine` runs the app's jobs, schedules and subscribers on that database."""
    from orchestrator.testing.engine import open_engine

    return functools.partial(open_engine, database_url=orchestrator_database_url)
