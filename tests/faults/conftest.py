"""Fixtures for the fault suite."""

from collections.abc import AsyncIterator

import pytest

from tests.faults.deployment import Deployment, deploy


@pytest.fixture
async def deployment(kafka_settings, tmp_path) -> AsyncIterator[Deployment]:
    """On the suite's shared servers, with nothing running yet."""
    async with deploy(kafka_settings, tmp_path) as deployment:
        yield deployment
